"""Under a guard, the hook's record is the verdict. Without the hook, Optax's own records are."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state

import lastgood
from lastgood.flax import Guard, TrainState, checked, health, skip_nonfinite
from tests.flax.support import (
    ADAM,
    Hooked,
    Model,
    batches,
    jitted_step,
    linen_state,
    linen_step,
    stacked,
    train,
    trained,
    unguarded,
    values,
)
from tests.support import actions

CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), ADAM)


def pair(tx, kind=train_state.TrainState):
    return kind.create(apply_fn=None, params={"innocent": jnp.ones(3), "bad": jnp.ones(3)}, tx=tx)


@jax.jit
def norm_step(state, scale):
    """With a scale of 0 the loss is finite, and one gradient is NaN."""

    def loss_fn(params):
        return jnp.sum(params["innocent"] ** 2) + jnp.linalg.norm(scale * params["bad"])

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def run(form, folder, state, step, data):
    if form != "scan":
        return train(folder, state, step, data, **dict.fromkeys({form} - {"wrap"}, True))
    with Guard(folder) as guard:
        xs = jax.tree.map(lambda *rows: np.stack(rows), *data)
        return guard.scan(step, guard.restore(state), xs)[0]


STATES = {
    "TrainState": lambda: pair(CLIPPED, TrainState),
    "skip_nonfinite": lambda: pair(skip_nonfinite(CLIPPED)),
    "checked": lambda: pair(checked(CLIPPED)),
    "zero_nans": lambda: pair(optax.chain(optax.zero_nans(), ADAM)),
    "apply_if_finite": lambda: pair(optax.apply_if_finite(ADAM, 5)),
}


@pytest.mark.parametrize("name", STATES)
@pytest.mark.parametrize("form", ["wrap", "scan", "late"])
def test_a_hidden_gradient_is_an_incident_that_names_it(name, form, tmp_path):
    state = run(form, tmp_path, STATES[name](), norm_step, [1.0, 0.0, 1.0])
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.step, incident.action, incident.origin.phase) == (1, "skip", "backward")
    assert "jnp.linalg.norm" in incident.origin.source
    if name == "checked":
        assert "bad" in f"{incident.tensors[0].name} {incident.origin.hint} {incident.reason}"
    elif name != "apply_if_finite":
        assert [tensor.name for tensor in incident.tensors] == ["params.bad.grad"]
    assert values(state.params) == values(unguarded(STATES[name](), norm_step, [1.0, 1.0]).params)


def test_a_run_that_relies_on_zero_nans_goes_on(tmp_path, said):
    state = train(tmp_path, STATES["zero_nans"](), norm_step, [0.0] * 30)
    assert {action for _, action in actions(tmp_path)} == {"skip"}
    assert state.step > 20
    assert said("left to `zero_nans`")


def test_a_spike_goes_by_the_gradients_norm_ahead_of_the_clipping(tmp_path):
    @jax.jit
    def step(state, push):
        grads = jax.tree.map(lambda p: jnp.full(3, push), state.params)
        return state.apply_gradients(grads=grads), {"loss": 1.0}

    pushes = np.random.default_rng(0).uniform(0.9, 1.1, 260)
    pushes[250] = 1e6
    train(tmp_path, pair(CLIPPED, TrainState), step, pushes)
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.step, incident.action) == (250, "skip")
    assert "gradient" in incident.reason


def epoch(state, xs):
    state, losses = jax.lax.scan(linen_step, state, xs)
    return state, losses.mean()


@pytest.mark.slow
def test_a_wrapped_epoch_keeps_its_good_updates(tmp_path):
    data = batches(8, bad=[5])
    state = train(
        tmp_path, linen_state(kind=Hooked), jax.jit(epoch), [stacked(data[:4]), stacked(data[4:])]
    )
    assert (state.step, health(state).skipped, actions(tmp_path)) == (7, 1, [(1, "skip")])


@pytest.mark.slow
@pytest.mark.parametrize("through", ["step", "save"])
def test_skips_outside_of_the_guard_are_journaled_once(through, tmp_path):
    for _ in range(2):
        with Guard(tmp_path) as guard:
            state = guard.restore(linen_state(kind=Hooked))
            if not guard.step:
                state, _ = jax.jit(epoch)(state, stacked(batches(bad=[1, 2])))
            if through == "save":
                guard.protect(lambda state: None)(state)
                assert len(actions(tmp_path)) == 1
            state, _ = guard.wrap(jitted_step)(state, batches()[0])
    (incident,) = lastgood.incidents(tmp_path)
    assert "skipped 2 updates" in incident.reason
    assert "params.Dense_0.kernel.grad" in [tensor.name for tensor in incident.tensors]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wrap", "scan", "low_memory"])
def test_a_failing_member_of_a_sweep_never_sets_the_others_back(form, tmp_path):
    def members():
        return jax.vmap(lambda _: pair(ADAM, TrainState))(jnp.arange(3))

    step = jax.jit(jax.vmap(norm_step))
    scales = [np.array([1, i < 3, 1], "f4") for i in range(15)]
    state = run(form, tmp_path, members(), step, scales)
    assert state.step.tolist() == [15, 3, 15]
    assert values(state.params) == values(unguarded(members(), step, scales).params)
    assert {action for _, action in actions(tmp_path)} == {"skip"}
    assert "member 1 of 3" in lastgood.incidents(tmp_path)[0].reason


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["TrainState", "skip_nonfinite", "both"])
def test_a_checkpoint_from_before_the_hook_restores(hook, tmp_path):
    data = batches()
    train(tmp_path, linen_state(), jitted_step, data[:4])
    kind = {} if hook == "skip_nonfinite" else {"kind": Hooked}
    hooked = linen_state(ADAM if hook == "TrainState" else skip_nonfinite(ADAM), **kind)
    with Guard(tmp_path) as guard:
        restored = guard.restore(hooked)
    assert trained(restored) == trained(unguarded(linen_state(), jitted_step, data[:4]))
    state = train(tmp_path, hooked, jitted_step, batches(bad=[6]))
    assert state.step == 7
    assert health(train(tmp_path, hooked, jitted_step, [])).skipped == 1


def test_an_nnx_checkpoint_from_before_the_hook_restores(tmp_path):
    @nnx.jit
    def step(model, optimizer, batch):
        loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(batch[0]) - batch[1]) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    seen = []
    for tx in (ADAM, skip_nonfinite(ADAM)):
        model = Model()
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        with Guard(tmp_path) as guard:
            guard.restore(model, optimizer)
            for _, batch in guard.steps(batches(3)):
                guard.wrap(step)(model, optimizer, batch)
        seen.append(trained(nnx.state((model, optimizer))))
    assert seen[0] == seen[1]
    assert (optimizer.step[...], health(optimizer).skipped) == (3, 0)
