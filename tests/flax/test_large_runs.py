"""What the generated loops on meshes leave out: replicas, lost sources, and steps with no loss."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state

import lastgood
from lastgood.flax import Guard, TrainState, diagnose, health
from tests.flax.support import line, line_step, train, values
from tests.support import actions, unseen
from tests.versions import needs


def replicate(tree, count=2):
    return jax.pmap(lambda own: own)(jax.tree.map(lambda leaf: jnp.stack([leaf] * count), tree))


def replica_start():
    return line(mean=jnp.zeros(2), mask=jnp.array([0, -jnp.inf]), step=0, key=jax.random.key(0))


def replica_step(state, x):
    """Each replica keeps a mean and a key of its own."""
    key = jax.random.fold_in(state["key"], jax.lax.axis_index("d"))
    params = state["params"] + jax.lax.pmean(x + state["mean"][0] + jax.random.uniform(key), "d")
    new = {"params": params, "mean": state["mean"] + x, "step": state["step"] + 1, "key": key}
    return state | new, {"loss": x}


def train_replicas(folder, steps, count=2):
    with Guard(folder) as guard:
        state = guard.restore(replica_start())
        assert state["params"].shape == (3,) and int(state["step"]) == guard.step
        state, step = replicate(state, count), guard.wrap(jax.pmap(replica_step, "d"))
        for index in range(guard.step, steps):
            state, _ = step(state, np.arange(count, dtype="f4") + index)
    return state


def test_a_state_that_is_restored_and_then_replicated_resumes_with_each_replicas_own(tmp_path):
    train_replicas(tmp_path / "resumed", 3)
    assert values(train_replicas(tmp_path / "resumed", 6)) == values(
        train_replicas(tmp_path / "whole", 6)
    )
    assert train_replicas(tmp_path / "resumed", 7, count=1)["step"].tolist() == [7]
    assert actions(tmp_path / "resumed") == []


def test_a_sweeps_checkpoint_is_not_taken_for_replicas(tmp_path):
    train(tmp_path, {"params": jnp.ones((2, 3))}, line_step, [1.0])
    with pytest.raises(ValueError, match=r"saved with shape \(2, 3\)"):
        train(tmp_path, line(), line_step, [])


def root_step(state, x, power=1):
    return state | {"params": state["params"] + 1}, jnp.sqrt(x).sum() ** power


ROOTS = [np.array([1, root], "f4") for root in (1, 1, 1, 1, -1, 1)]


def test_a_compiled_step_is_traced_through_the_function_in_its_module(tmp_path):
    compiled = jax.jit(root_step, donate_argnums=0).lower(line(), ROOTS[0]).compile()
    state = train(tmp_path, line(), lambda state, x: compiled(state, x), ROOTS)
    (incident,) = lastgood.incidents(tmp_path)
    assert (state["params"][0], incident.origin.op, incident.origin.rows) == (6, "sqrt", (1,))


def test_a_compiled_step_whose_function_is_gone_says_so(tmp_path):
    jitted = jax.jit(lambda state, x: root_step(state, x, 2), donate_argnums=0)
    compiled = jitted.lower(line(), ROOTS[0]).compile()
    del jitted
    assert train(tmp_path, line(), compiled, ROOTS)["params"][0] == 6
    (incident,) = lastgood.incidents(tmp_path)
    assert "compiled ahead of time" in incident.diagnosis
    assert (incident.origin.hint, incident.origin.rows) == (None, (1,))


def test_a_step_that_escapes_the_trace_donates_a_copy_and_is_not_blamed_on_fusion(tmp_path):
    donating = jax.jit(root_step, donate_argnums=0)

    def step(state, x):
        with jax.ensure_compile_time_eval():
            return donating(state, x)

    assert train(tmp_path, line(), step, ROOTS)["params"][0] == 6
    (incident,) = lastgood.incidents(tmp_path)
    assert "outside of JAX's tracing" in incident.diagnosis


def test_the_origin_lies_ahead_of_a_callback_that_raises_on_nan(tmp_path):
    def rank(values):
        return np.argsort(np.asarray_chkfinite(values)).astype(np.int32)

    @jax.jit
    def step(state, x):
        roots = jnp.sqrt(x)
        order = jax.pure_callback(rank, jax.ShapeDtypeStruct((2,), jnp.int32), roots)
        return state, roots[order[0]]

    train(tmp_path, line(), step, ROOTS)
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.action, incident.origin.op, incident.origin.rows) == ("skip", "sqrt", (1,))


@pytest.mark.parametrize("kind", [pytest.param(np.asarray, marks=needs("jax>=0.10")), jnp.asarray])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_data_that_the_step_closes_over_is_named_as_data(kind, value, tmp_path):
    features = np.arange(1.0, 13).reshape(6, 2)
    features[4, 1] = value
    features = kind(features)

    @jax.jit
    def step(state, rows):
        return state, jnp.asarray(features)[rows].sum()

    train(tmp_path, line(), step, [np.array([0, 1]), np.array([2, 3]), np.array([5, 4])])
    origin = lastgood.incidents(tmp_path)[0].origin
    assert (origin.phase, origin.rows) == ("input", (1,))
    assert "closes over" in origin.hint and "in features" in origin.hint


def test_a_mask_that_the_step_closes_over_is_still_a_constant():
    mask = jnp.array([0, -jnp.inf])
    assert diagnose(lambda x: (x * mask).sum(), jnp.array([1.0, 0.0])).op == "mul"


def test_the_users_transfer_guard_holds_in_their_step_and_nowhere_else(tmp_path):
    state, push = line(), jnp.ones(())
    hooked = TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=optax.sgd(0.1))
    xs = jnp.array([1.0, jnp.nan, 1.0])
    with jax.transfer_guard("disallow"), Guard(tmp_path, extra={"seen": {"key": push}}) as guard:
        state, _ = guard.scan(line_step, guard.restore(state), xs)
        state, _ = guard.wrap(line_step)(state, push)
        assert guard.protect(lambda tree: True)({"w": xs}) is False
        assert health(hooked).skipped == 0
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed"):
            guard.wrap(line_step)(state, np.float32(1))
    assert state["params"].tolist() == [4, 4, 4]


def regression(rate):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 16, rngs=rngs), nnx.gelu, nnx.Linear(16, 1, rngs=rngs))
    return model, nnx.Optimizer(model, optax.adam(rate), wrt=nnx.Param)


def update(model, optimizer, x):
    target = jnp.tanh(2 * x[:, :1]) + x[:, 1:2] ** 2
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - target) ** 2))(model)
    optimizer.update(model, grads)
    return loss


XS = np.random.default_rng(0).normal(size=(240, 8, 4)).astype("f4")


@pytest.mark.parametrize("restored", [True, False])
def test_a_loss_in_a_metric_is_watched_like_one_that_is_returned(restored, tmp_path, caplog):
    caplog.set_level(logging.INFO, "lastgood")
    objects = regression(optax.piecewise_constant_schedule(0.01, {150: 60.0}))
    metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))

    @nnx.jit(donate_argnums=2)
    def step(model, optimizer, metrics, x):
        metrics.update(loss=update(model, optimizer, x))

    with Guard(tmp_path) as guard:
        guard.restore(*objects, *[metrics] * restored)
        guarded = guard.wrap(step)
        for index, x in guard.steps(XS):
            guarded(*objects, metrics, x)
            if index % 40 == 39:
                metrics.reset()
    assert "the loss rose" in next(
        i.reason for i in lastgood.incidents(tmp_path) if i.action == "rollback"
    )
    assert caplog.text.count("read from its metric") == 1


@pytest.mark.parametrize(("factor", "expected"), [(1, set()), (30, {"warn"})])
def test_a_step_with_no_loss_says_so_once_and_its_weights_are_watched(
    factor, expected, tmp_path, said
):
    objects = regression(optax.piecewise_constant_schedule(0.01, {150: factor}))
    idle = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))

    @nnx.jit
    def step(model, optimizer, idle, x):
        update(model, optimizer, x)

    with Guard(tmp_path) as guard:
        guard.restore(*objects, idle)
        guarded = guard.wrap(step)
        for x in XS:
            guarded(*objects, idle, x)
    assert {action for _, action in actions(tmp_path)} == expected
    assert len(said("returns no loss")) == 1


def test_a_step_that_returns_only_its_state_is_guarded(tmp_path, said):
    with Guard(tmp_path) as guard:
        step = guard.wrap(lambda state, push: line_step(state, push)[0])
        assert step(step(line(), 1.0), np.nan)["params"].tolist() == [2, 2, 2]
    assert len(said("returns no loss")) == 1


@pytest.mark.parametrize("traceable", [True, False])
def test_a_loss_that_has_exploded_under_accumulation_is_not_doubted(traceable, tmp_path, said):
    tx = optax.MultiSteps(optax.adam(optax.piecewise_constant_schedule(0.02, {37: 100.0})), 4)
    rng = np.random.default_rng(0)
    params = {"a": rng.normal(0, 0.5, (4, 16)), "b": rng.normal(0, 0.25, (16, 1))}
    state = TrainState.create(apply_fn=None, params=jax.tree.map(jnp.asarray, params), tx=tx)
    seen = unseen(losses=[])

    @jax.jit
    def jitted(state, x):
        def loss_of(w):
            return jnp.mean((jax.nn.gelu(x @ w["a"]) @ w["b"] - x[:, :1] - 1) ** 2)

        loss, grads = jax.value_and_grad(loss_of)(state.params)
        return state.apply_gradients(grads=grads), loss

    def logging_step(state, x):
        state, loss = jitted(state, x)
        seen.losses.append(float(loss))
        return state, loss

    train(tmp_path, state, jitted if traceable else logging_step, XS)
    assert "rollback" in {action for _, action in actions(tmp_path)}
    assert not said("nothing shows that it is a loss")


@pytest.mark.parametrize("kind", [TrainState, train_state.TrainState])
def test_a_donated_state_of_which_numpy_holds_one_shard_is_known_to_be_gone(kind, tmp_path):
    mesh = jax.sharding.Mesh(jax.devices(), ("d",))
    state = kind.create(apply_fn=None, params={"w": jnp.ones(1024)}, tx=optax.sgd(1.0))
    state = jax.device_put(state, jax.NamedSharding(mesh, jax.P()))

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, push):
        return state.apply_gradients(grads={"w": jnp.full(1024, push)}), {"loss": push}

    with Guard(tmp_path) as guard:
        guarded = guard.wrap(step)
        for push in [1.0] * 5 + [np.nan, 1.0]:
            views = [np.asarray(leaf.addressable_data(0)) for leaf in jax.tree.leaves(state)]
            state, _ = guarded(state, push)
    assert (actions(tmp_path), views[1][0], state.params["w"][0]) == ([(5, "skip")], -4, -5)


@pytest.mark.parametrize("bad_step", [0, 5])
def test_a_rerun_on_a_mesh_is_given_no_array_that_the_step_has_donated(bad_step, tmp_path):
    """JAX would end the process."""
    replicated = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("d",)), jax.P())
    add = jax.jit(lambda total, x: (total + 1, 2 * x), donate_argnums=(0, 1))
    total = jax.device_put(jnp.zeros(2), replicated)

    def step(state, x):
        nonlocal total
        total, x = add(total, x)
        return root_step(state, x)

    data = [jax.device_put(ROOTS[4 * (i == bad_step)], replicated) for i in range(6)]
    state = train(tmp_path, jax.device_put(line(), replicated), step, data)
    assert (actions(tmp_path), state["params"][0], total[0]) == ([(bad_step, "skip")], 6, 6)
    assert "donate" in lastgood.incidents(tmp_path)[0].diagnosis or not bad_step
