"""Steps whose arguments and results are not the README's `(state, batch) -> (state, loss)`."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import lastgood
from lastgood import Policy
from lastgood.flax import Guard
from tests.flax.support import (
    ADAM,
    Model,
    batches,
    is_finite,
    jitted_step,
    line,
    line_step,
    linen_state,
    train,
    unguarded,
    values,
    without,
)
from tests.support import actions
from tests.versions import needs

NAN = float("nan")


def weights(fill=0.1):
    return {"w": jnp.full((4, 1), fill, "f4")}


def mse(params, batch):
    return jnp.mean((batch[0] @ params["w"] - batch[1]) ** 2)


@jax.jit
def optax_step(params, opt_state, batch):
    loss, grads = jax.value_and_grad(mse)(params, batch)
    updates, opt_state = ADAM.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss


@jax.jit
def state_step(state, batch):
    loss, grads = jax.value_and_grad(mse)(state.params, batch)
    return state.apply_gradients(grads=grads), loss


def network(fill=0.1):
    return TrainState.create(apply_fn=None, params=weights(fill), tx=ADAM)


@pytest.mark.parametrize("restored", ["both", "params", "neither"])
@pytest.mark.parametrize("bad", [0, 3])
def test_an_optimizer_state_beside_the_weights_is_kept_clean(restored, bad, tmp_path, said):
    def loop(step, params, opt_state, data):
        for batch in data:
            params, opt_state, _ = step(params, opt_state, batch)
        return params, opt_state

    state = weights(), ADAM.init(weights())
    with Guard(tmp_path) as guard:
        if restored != "neither":
            guard.restore(*state[: 1 + (restored == "both")])
        found = loop(guard.wrap(optax_step), *state, batches(bad=[bad]))
    assert values(found) == values(loop(optax_step, *state, without(batches(), [bad])))
    assert actions(tmp_path) == [(bad, "skip")]
    assert bool(said("state_argnums")) == (restored != "both")
    assert not said("which leaves")


def nnx_update(model, optimizer, batch):
    loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(batch[0]) - batch[1]) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def returning_state(model, optimizer, batch):
    loss = nnx_update(model, optimizer, batch)
    return nnx.state((model, optimizer)), loss


@pytest.mark.parametrize(
    "form", ["returns its state", "donates", pytest.param("view", marks=needs("flax>=0.12.8"))]
)
def test_nnx_steps_from_flaxs_examples(form, tmp_path):
    def loop(data, guard=None):
        model = Model()
        optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
        step = jax.jit(returning_state, donate_argnums=(0, 1) if form == "donates" else ())
        step = nnx.jit(nnx_update) if form == "view" else step
        if guard:
            guard.restore(model, optimizer)
            step = guard.wrap(step)
        view = nnx.view(model, use_running_average=False) if form == "view" else None
        for batch in data:
            if form == "view":
                step(view, optimizer, batch)
            else:
                nnx.update((model, optimizer), step(model, optimizer, batch)[0])
        return values(nnx.state((model, optimizer)))

    with Guard(tmp_path) as guard:
        assert loop(batches(bad=[2]), guard) == loop(without(batches(), [2]))
    assert actions(tmp_path) == [(2, "skip")]
    with Guard(tmp_path) as guard:
        assert loop([], guard) == loop(without(batches(), [2]))


@pytest.mark.parametrize("functions", [1, 2])
def test_two_states_of_one_shape_each_get_their_own_weights_back(functions, tmp_path):
    with Guard(tmp_path) as guard:
        one, two = guard.restore(network(0.1), network(2.0))
        steps = [guard.wrap(state_step) for _ in range(functions)]
        for first, second in zip(batches(), batches(bad=[4]), strict=True):
            one, _ = steps[0](one, first)
            two, _ = steps[-1](two, second)
    assert values(one) == values(unguarded(network(0.1), state_step, batches()))
    assert values(two) == values(unguarded(network(2.0), state_step, without(batches(), [4])))
    with Guard(tmp_path) as guard:
        assert values(guard.restore(network(), network())) == values((one, two))


def test_two_states_restored_apart_get_a_warning(tmp_path, said):
    with Guard(tmp_path) as guard:
        guard.restore(network(0.1))
        guard.restore(network(2.0))
    assert said("guard.restore(one, two)")


def test_a_step_that_always_fails_escalates_though_another_succeeds(tmp_path):
    @jax.jit
    def d_step(d, g, batch):
        return state_step(d, (batch[0], batch[0] @ g.params["w"] + batch[1]))

    with Guard(tmp_path) as guard:
        g, d = guard.restore(network(0.1), network(2.0))
        generator, critic = guard.wrap(state_step), guard.wrap(d_step)
        with pytest.raises(lastgood.TrainingHalted):
            for i, batch in enumerate(batches(100)):
                g, _ = generator(g, batch)
                d, _ = critic(d, g, (batch[0], batch[1] * (NAN if i > 2 else 1)))
    assert is_finite((g, d))
    assert actions(tmp_path)[-1][1] == "halt"


def test_a_rising_accuracy_is_no_collapse(tmp_path):
    rng = np.random.default_rng(0)
    teacher = rng.normal(size=(16, 10))

    @jax.jit
    def step(state, x):
        labels = (x @ teacher).argmax(1)

        def loss_fn(params):
            return optax.softmax_cross_entropy_with_integer_labels(x @ params["w"], labels).mean()

        accuracy = jnp.mean((x @ state.params["w"]).argmax(1) == labels)
        return state.apply_gradients(grads=jax.grad(loss_fn)(state.params)), accuracy

    params = {"w": jnp.asarray(0.02 * rng.normal(size=(16, 10)), "f4")}
    state = TrainState.create(apply_fn=None, params=params, tx=optax.adam(1e-3))
    data = rng.normal(size=(400, 64, 16)).astype("f4")
    assert train(tmp_path, state, step, data).step == 400
    assert actions(tmp_path) == []


class Shuffled:
    """An endless iterator with Grain's two methods."""

    def __init__(self):
        self.position = self.reads = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.position += 1
        self.reads += 1
        return float(self.position)

    def get_state(self):
        return str(self.position).encode()

    def set_state(self, state):
        self.position = int(state)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("through_steps", [False, True])
def test_extra_resumes_without_reading_the_data_again(late, through_steps, tmp_path):
    def loop(folder, until):
        data, counts = Shuffled(), {"seen": 0}
        rngs = np.random.default_rng(0), random.Random(0)
        extra = {"data": data, "numpy": rngs[0], "python": rngs[1], "counts": counts}
        with Guard(folder, extra=extra, late=late) as guard:
            state, step = guard.restore(line()), guard.wrap(line_step)
            source = guard.steps(data) if through_steps else enumerate(data, guard.step)
            for i, push in source:
                counts["seen"] += 1
                state, _ = step(state, push + rngs[0].random() + rngs[1].random())
                if i + 1 == until:
                    break
        return values(state), counts, data.reads

    loop(tmp_path / "cut", 5)
    assert loop(tmp_path / "cut", 8) == (*loop(tmp_path / "whole", 8)[:2], 3)


def test_extra_that_cannot_be_resumed_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"extra\['data'\].*generator"):
        Guard(tmp_path, extra={"data": (i for i in range(3))})


def test_a_run_that_adopts_the_guard_goes_on_from_its_own_step(tmp_path):
    with Guard(tmp_path) as guard:
        state = guard.restore(linen_state().replace(step=50_000))
        assert guard.step == 50_000
        guard.wrap(jitted_step)(state, batches(bad=[0])[0])
    assert actions(tmp_path) == [(50_000, "skip")]
    with Guard(tmp_path) as guard:
        assert (guard.restore(linen_state()).step, guard.step) == (50_000, 50_001)


def test_a_halt_in_scan_keeps_the_outputs_so_far(tmp_path):
    policy = Policy(max_skips=0, max_rollbacks=0)
    with Guard(tmp_path, policy=policy) as guard, pytest.raises(lastgood.TrainingHalted) as halt:
        guard.scan(line_step, line(), np.array([1, 2, NAN, 4], "f4"))
    np.testing.assert_array_equal(halt.value.outputs, [1, 2, NAN])


def test_periodic_saves_of_a_replicated_donated_state(tmp_path, caplog):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    state = jax.device_put({"params": jnp.zeros((600, 600))}, jax.NamedSharding(mesh, jax.P()))
    step = jax.jit(line_step, donate_argnums=0)
    train(tmp_path, state, step, [1.0] * 22, every_n_train_steps=5, keep=10)
    assert len(jax.devices()) > 1
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    assert len(list(tmp_path.glob("**/manifest.json"))) == 5
