"""`TrainState` and `skip_nonfinite` by themselves, with no guard."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization, struct
from flax.training import train_state
from flax.training.dynamic_scale import DynamicScale
from jax import P
from jax.sharding import AxisType, NamedSharding

from lastgood.flax import TrainState, health, skip_nonfinite
from tests.flax.support import (
    ADAM,
    CHAINS,
    Hooked,
    Model,
    batches,
    jitted_step,
    linen_loss,
    linen_state,
    linen_step,
    scaled_step,
    stacked,
    trained,
    unguarded,
    values,
    without,
)
from tests.versions import needs

NAN, INF = float("nan"), float("inf")
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), ADAM)


def pair(tx=CLIPPED, kind=TrainState, **fields):
    params = {"innocent": jnp.array([1.0, -0.0]), "offender": jnp.ones(2)}
    return kind.create(apply_fn=None, params=params, tx=tx, **fields)


def gradients(value):
    return {"innocent": jnp.ones(2), "offender": jnp.ones(2) * value}


def scanned(state, data):
    return jax.jit(lambda s, xs: jax.lax.scan(linen_step, s, xs)[0])(state, stacked(data))


FORMS = {
    "jit": lambda state, data: unguarded(state, jitted_step, data),
    "donating": lambda state, data: unguarded(state, jax.jit(linen_step, donate_argnums=0), data),
    "scan": scanned,
    "eager": lambda state, data: unguarded(state, linen_step, data),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_run_with_bad_batches_equals_flaxs_own_without_them(form):
    state = FORMS[form](linen_state(kind=Hooked), batches(bad=[0, 5]))
    twin = FORMS[form](linen_state(), without(batches(), [0, 5]))
    assert (state.step, trained(state)[1:]) == (6, trained(twin)[1:])
    assert health(state).skipped == 2
    assert "Dense_0.kernel" in health(state).bad_gradients


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAINS)
def test_no_optimizer_hides_a_bad_gradient_and_the_hook_never_gives_up(name):
    tx, params = skip_nonfinite(CHAINS[name]), {"params": jnp.array([1.0, -0.0, 1.0])}
    if name == "lookahead":
        params = optax.LookaheadParams.init_synced(params)

    @jax.jit
    def step(params, state, value):
        updates, state = tx.update({"params": jnp.array([0.5, value, 0.5])}, state, params)
        return optax.apply_updates(params, updates), state

    after, state = params, tx.init(params)
    for value in [NAN, INF, -INF] * 7:
        after, state = step(after, state, value)
    assert values((after, state.inner_state)) == values((params, CHAINS[name].init(params)))
    assert health(state).skipped == 21
    assert all(name.endswith("params") for name in health(state).bad_gradients or ["none"])
    assert health(step(after, state, 0.5)[1]).skipped == 21


@pytest.mark.parametrize("hooked_by", ["state", "optimizer"])
def test_only_the_bad_gradient_is_named_and_an_overflow_in_the_update_is_skipped(hooked_by):
    def start(tx):
        return (
            pair(tx) if hooked_by == "state" else pair(skip_nonfinite(tx), train_state.TrainState)
        )

    step = jax.jit(lambda state, value: state.apply_gradients(grads=gradients(value)))
    state = step(step(start(CLIPPED), INF), 1.0)
    assert (health(state).skipped, health(state).bad_gradients) == (1, ("offender",))

    state = step(start(ADAM), 1e30)
    assert (health(state).skipped, health(state).bad_gradients) == (1, ())
    assert values(state.params) == values(pair().params)


def test_the_fields_go_back_but_keys_move_on_and_old_infinities_are_no_fault():
    class Rich(TrainState):
        mean: jax.Array
        best: jax.Array
        key: jax.Array
        label: str = struct.field(pytree_node=False)

    @jax.jit
    def step(state, value, mean):
        fields = {"mean": mean, "best": state.best * 2, "key": jax.random.split(state.key)[0]}
        return state.apply_gradients(grads=gradients(value), label="new", **fields)

    start = pair(kind=Rich, mean=0.0, best=INF, key=jax.random.key(0), label="old")
    for value, mean in [(NAN, 1.0), (1.0, NAN), (1.0, INF)]:
        state = step(start, value, mean)
        assert (state.step, state.mean, health(state).skipped) == (0, 0, 1)
        assert values(state.params) == values(start.params)
        assert state.key != start.key
    assert (step(start, 1.0, 1.0).step, step(start, 1.0, 1.0).mean) == (1, 1)


def test_under_vmap_each_member_is_skipped_by_itself():
    def run(pushes):
        body = lambda state, value: (state.apply_gradients(grads=gradients(value)), None)  # noqa: E731
        return jax.lax.scan(body, pair(), pushes)[0]

    sweep = jax.jit(jax.vmap(run, axis_name="seed"))
    states = sweep(jnp.array([[1.0, 2.0, 3.0], [1.0, NAN, 3.0]]))
    clean = sweep(jnp.array([[1.0, 2.0, 3.0]] * 2))
    assert health(states).skipped.tolist() == [0, 1]
    assert states.step.tolist() == [3, 2]
    assert values(states.params["offender"][0]) == values(clean.params["offender"][0])


class WithMean(TrainState):
    mean: jax.Array


def test_under_pmap_the_replicas_agree_and_an_ensemble_does_not():
    def step(state, value, mean):
        return state.apply_gradients(grads=gradients(value), mean=mean)

    def skips(value, mean, axis_name, **fields):
        state = pair(kind=WithMean, mean=0.0, **fields)
        replicas = jax.tree.map(lambda leaf: np.stack([leaf] * 2), state)
        after = jax.pmap(step, axis_name)(replicas, np.array(value), np.array(mean))
        return health(after).skipped.tolist()

    assert skips([1.0, NAN], [1.0, 1.0], "batch") == [1, 1]
    assert skips([1.0, 1.0], [NAN, 1.0], "batch") == [1, 1]
    assert skips([1.0, NAN], [1.0, 1.0], None) == [0, 1]
    assert skips([1.0, NAN], [1.0, 1.0], "ensemble", lastgood_axis_name=()) == [0, 1]


@pytest.mark.parametrize("how", ["shard_map", "unchecked", "auto", "explicit"])
def test_all_shards_of_a_model_skip_together(how):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh, state = jax.make_mesh((2,), ("model",), (kind,)), pair(ADAM)
    specs = jax.tree.map(lambda leaf: P("model") if np.ndim(leaf) else P(), state)
    place = lambda tree, spec: jax.device_put(tree, NamedSharding(mesh, spec))  # noqa: E731
    state = jax.tree.map(place, state, specs)

    def step(state, grad):
        return state.apply_gradients(grads={"innocent": state.params["innocent"], "offender": grad})

    if how in ("shard_map", "unchecked"):
        options = {"mesh": mesh, "check_vma": how == "shard_map"}
        step = jax.shard_map(step, in_specs=(specs, P("model")), out_specs=specs, **options)
    with jax.set_mesh(mesh):
        after = jax.jit(step)(state, place(jnp.array([1.0, NAN]), P("model")))
        assert values(after.params) == values(state.params)
        assert (health(after).skipped, health(after).bad_gradients) == (1, ("offender",))
        assert jax.jit(step)(after, place(jnp.ones(2), P("model"))).step == 1


def test_a_sweep_under_shard_map_skips_each_device_by_itself():
    def step(states, value):
        return jax.vmap(lambda s, v: s.apply_gradients(grads=gradients(v)))(states, value)

    mesh = jax.make_mesh((2,), ("seed",), (AxisType.Auto,))
    sweep = jax.shard_map(step, mesh=mesh, in_specs=P("seed"), out_specs=P("seed"))
    states = jax.vmap(lambda _: pair())(jnp.arange(2))
    assert health(jax.jit(sweep)(states, jnp.array([NAN, 1.0]))).skipped.tolist() == [1, 0]


def test_nnx_and_equinox():
    model = Model()
    optimizer = nnx.Optimizer(model, skip_nonfinite(ADAM), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda m: m.last(x).sum())(model))

    before = values(nnx.state(model, nnx.Param))
    step(model, optimizer, jnp.full((1, 8), NAN))
    assert values(nnx.state(model, nnx.Param)) == before
    for holder in (optimizer, optimizer.opt_state, nnx.state((model, optimizer))):
        assert (health(holder).skipped, health(holder).bad_gradients) == (1, ("last.kernel",))

    net, tx = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0)), skip_nonfinite(ADAM)
    grads = eqx.filter_grad(lambda m: m(jnp.ones(2)).sum() + jnp.sqrt(0 * m.layers[1].bias[0]))(net)
    updates, state = eqx.filter_jit(tx.update)(grads, tx.init(eqx.filter(net, eqx.is_array)), net)
    assert values(eqx.apply_updates(net, updates)) == values(net)
    assert health(state).bad_gradients == ("layers.1.bias",)


def test_a_loss_scalers_overflow_is_no_skip_until_the_scale_collapses():
    class Scaled(Hooked):
        dynamic_scale: DynamicScale

    def run(kind, scale, data):
        state = linen_state(kind=kind, dynamic_scale=DynamicScale(scale=scale))
        return unguarded(state, jax.jit(scaled_step), data)

    class Plain(train_state.TrainState):
        batch_stats: dict
        dynamic_scale: DynamicScale

    state = run(Scaled, 2.0**22, batches(12))
    assert (health(state).skipped, state.dynamic_scale.scale < 2.0**22) == (0, True)
    assert trained(state) == trained(run(Plain, 2.0**22, batches(12)))
    assert health(run(Scaled, 4.0, [(x, y + 1e9) for x, y in batches(5)])).skipped == 2


def test_an_update_can_be_differentiated_through():
    def final(rate, kind):
        state = linen_state(optax.sgd(rate), **kind)
        state, _ = linen_step(state, batches()[0])
        return linen_loss(state.params, state, batches()[1])[0]

    hooked, plain = (
        jax.jit(jax.grad(lambda r, k=k: final(r, k)))(0.1) for k in ({"kind": Hooked}, {})
    )
    assert hooked == pytest.approx(plain)


def test_a_users_own_checkpoint_from_before_the_hook_loads(tmp_path):
    old = unguarded(linen_state(), jitted_step, batches(2))
    for new in (linen_state(kind=Hooked), linen_state(skip_nonfinite(ADAM))):
        loaded = serialization.from_bytes(new, serialization.to_bytes(old))
        assert (trained(loaded)[1:], loaded.step) == (trained(old)[1:], 2)
        loaded, _ = jitted_step(loaded, batches(bad=[0])[0])
        assert health(serialization.from_bytes(new, serialization.to_bytes(loaded))).skipped == 1


@needs("orbax-checkpoint>=0.12")
def test_so_does_an_orbax_one_with_a_partial_restore(tmp_path):
    old = unguarded(linen_state(), jitted_step, batches(2))
    with ocp.PyTreeCheckpointer() as orbax:
        orbax.save(tmp_path / "old", old)
        hooked = linen_state(kind=Hooked)
        restore = ocp.args.PyTreeRestore(hooked, partial_restore=True)
        assert values(orbax.restore(tmp_path / "old", args=restore).params) == values(old.params)


def test_optaxs_tools_see_through_the_wrapper():
    tx = skip_nonfinite(optax.inject_hyperparams(optax.adam)(0.5))
    state = tx.init(pair().params)
    assert optax.tree.get(state, "learning_rate") == 0.5
    doubled = optax.tree.map_params(tx, lambda moment: moment + 2, state)
    assert optax.tree.get(doubled, "mu")["offender"].tolist() == [2, 2]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="no hook in this State"):
        health(linen_state())
    with pytest.raises(TypeError, match="takes an Optax optimizer"):
        skip_nonfinite(optax.adam)
