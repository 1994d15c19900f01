"""In each kind of loop, a run with a bad batch equals the run without it."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from flax import nnx
from flax.training.dynamic_scale import DynamicScale
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta

import lastgood
from lastgood.flax import Guard
from tests.flax.support import (
    ADAM,
    State,
    batches,
    jitted_step,
    linen_state,
    linen_step,
    nnx_state,
    nnx_step,
    scaled_step,
    stacked,
    values,
    without,
)
from tests.support import actions


class NoGuard:
    step = 0
    steps = staticmethod(enumerate)

    def restore(self, *states):
        return states[0] if len(states) == 1 else states

    def wrap(self, fn, **options):
        return fn

    def scan(self, fn, init, xs, **options):
        return jax.lax.scan(fn, init, xs)


def looping(make_state, step, call=lambda step, state, batch: step(state, batch), **options):
    def loop(guard, data):
        state = guard.restore(make_state())
        guarded = guard.wrap(step, **options)
        for _, batch in guard.steps(data):
            state, _ = call(guarded, state, batch)
        return state

    return loop


def scanning(make_state, step):
    def loop(guard, data):
        state = guard.restore(make_state())
        return guard.scan(step, state, stacked(data[guard.step :]))[0]

    return loop


def linear_state(weights=None, tx=ADAM, **more):
    params = jnp.ones((4, 1)) if weights is None else weights
    return {"params": params, "opt": tx.init(params), **more}


def linear_step(state, batch, tx=ADAM):
    def loss_fn(params):
        return jnp.mean(jnp.abs(batch[0] @ params - batch[1]) ** 2)

    loss, grads = jax.value_and_grad(loss_fn)(state["params"])
    extra = {"value": loss} if tx is PLATEAU else {}
    updates, opt = tx.update(grads.conj(), state["opt"], state["params"], **extra)
    return state | {"params": state["params"] + updates, "opt": opt}, {"loss": loss, "x": jnp.nan}


PLATEAU = optax.chain(ADAM, optax.contrib.reduce_on_plateau(accumulation_size=5))


def infinite_state(best=np.inf):
    return linear_state(tx=PLATEAU, mask=jnp.triu(jnp.full((3, 3), -jnp.inf), 1), best=best)


def mutating_step(state, batch):
    state["seen"] += batch[0].sum(0)
    state.update(linear_step(state, batch)[0])
    return state, None


def growing_step(state, batch):
    state, metrics = linear_step(state, batch)
    return state | {"last": metrics["loss"]}, metrics


@functools.partial(jax.jit, static_argnames="mode", static_argnums=2)
def step_with_arguments(state, batch, repeats, *, mode, gain):
    assert (repeats, mode) == (1, "train")
    return linen_step(state, (batch[0] * gain, batch[1]))


class Scaled(State):
    dynamic_scale: DynamicScale


def scaled_state(scale=2.0**24):
    return linen_state(kind=Scaled, dynamic_scale=DynamicScale(scale=scale))


def sharded_state():
    sharding = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))
    return linear_state(jax.device_put(jnp.ones((4, 1)), sharding))


def regression(x, y):
    weights = numpyro.sample("weights", dist.Normal(jnp.zeros((4, 1))).to_event(2))
    numpyro.sample("y", dist.Normal(x @ weights, validate_args=False).to_event(2), obs=y)


def svi_loop(form, optimizer):
    def loop(guard, data):
        svi = SVI(regression, AutoDelta(regression), optimizer, Trace_ELBO())
        step = jax.jit(lambda state, batch: svi.update(state, *batch))
        state = form(lambda: svi.init(jax.random.key(0), *batches()[0]), step)(guard, data)
        return state.optim_state  # the key has moved on

    return loop


@eqx.filter_jit
def equinox_step(model, opt_state, x, y):
    loss, grads = eqx.filter_value_and_grad(lambda m: jnp.mean((jax.vmap(m)(x) - y) ** 2))(model)
    updates, opt_state = ADAM.update(grads, opt_state)
    return loss, eqx.apply_updates(model, updates), opt_state


def equinox(guard, data):
    model = eqx.nn.MLP(4, 1, 8, 1, key=jax.random.key(0))
    model, opt_state = guard.restore(model, ADAM.init(eqx.filter(model, eqx.is_array)))
    step = guard.wrap(equinox_step, state_argnums=(0, 1), state_outnums=(1, 2), params="0")
    for _, batch in guard.steps(data):
        _, model, opt_state = step(model, opt_state, *batch)
    return model, opt_state


def nnx_in_place(step, **options):
    def loop(guard, data):
        objects = nnx_state()
        guard.restore(*objects)
        guarded = guard.wrap(step, **options)
        for _, batch in guard.steps(data):
            guarded(*objects, batch=batch)
        return nnx.state(objects)

    return loop


def nnx_split(guard, data):
    graph, state = nnx.split(nnx_state())

    @jax.jit
    def step(graph, state, batch):
        objects = nnx.merge(graph, state)
        nnx_step(*objects, batch)
        return nnx.state(objects)

    state = guard.restore(state)
    guarded = guard.wrap(step, state_argnums=1, loss=None)
    for _, batch in guard.steps(data):
        state = guarded(graph, state, batch)
    return state


def nnx_as_pytrees(objects, batch):
    nnx_step(*objects, batch)
    return objects, None


donating = jax.jit(linen_step, donate_argnums=0)
LOOPS = {
    "linen": looping(linen_state, jitted_step),
    "not_jitted": looping(linen_state, linen_step),
    "donating": looping(linen_state, donating),
    "donating_inside_a_function": looping(linen_state, lambda state, batch: donating(state, batch)),
    "arguments": looping(
        linen_state,
        step_with_arguments,
        lambda step, state, batch: step(state, batch, 1, mode="train", gain=2.0),
    ),
    "state_by_keyword": looping(linen_state, jitted_step, lambda f, s, b: f(batch=b, state=s)),
    "dict": looping(linear_state, jax.jit(linear_step)),
    "mutated_in_place": looping(lambda: linear_state(seen=np.zeros(4)), mutating_step),
    "empty_and_plain_leaves": looping(
        lambda: linear_state(a=jnp.ones(0), b=3, c=None), linear_step
    ),
    "multi_steps": looping(lambda: linen_state(optax.MultiSteps(ADAM, 3)), jitted_step),
    "dynamic_scale": looping(lambda: scaled_state(2.0**18), jax.jit(scaled_step)),
    "bfloat16": looping(lambda: linen_state(dtype=jnp.bfloat16), jitted_step),
    "complex": looping(lambda: linear_state(jnp.full((4, 1), 1 + 1j)), jax.jit(linear_step)),
    "infinities": looping(infinite_state, jax.jit(functools.partial(linear_step, tx=PLATEAU))),
    "sharded": looping(sharded_state, jax.jit(linear_step)),
    "numpyro": svi_loop(looping, numpyro.optim.Adam(0.01)),
    "numpyro_optax": svi_loop(looping, ADAM),
    "equinox": equinox,
    "nnx_jit": nnx_in_place(nnx.jit(nnx_step)),
    "nnx_declared": nnx_in_place(nnx.jit(nnx_step), state_argnums=(0, 1, 2), loss=None),
    "nnx_donating": nnx_in_place(nnx.jit(nnx_step, donate_argnums=(0, 1))),
    "nnx_not_jitted": nnx_in_place(nnx_step),
    "nnx_split": nnx_split,
    "nnx_returned": looping(nnx_state, jax.jit(nnx_as_pytrees)),
    "scan": scanning(linen_state, linen_step),
    "scan_infinities": scanning(
        lambda: infinite_state(jnp.float32(np.inf)), functools.partial(linear_step, tx=PLATEAU)
    ),
    "scan_dynamic_scale": scanning(lambda: scaled_state(2.0**18), scaled_step),
    "scan_sharded": scanning(sharded_state, linear_step),
    "scan_numpyro": svi_loop(scanning, numpyro.optim.Adam(0.01)),
    "scan_nnx": scanning(nnx_state, nnx_as_pytrees),
}


def run(name, folder, data):
    with Guard(folder) as guard:
        return values(LOOPS[name](guard, data))


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_a_run_with_a_bad_batch_equals_the_run_without_it(name, tmp_path, said):
    expected = values(LOOPS[name](NoGuard(), without(batches(), [5])))
    assert run(name, tmp_path / "bad", batches(bad=[5])) == expected
    assert actions(tmp_path / "bad") == [(5, "skip")]
    assert len(said()) == 1 + len(said("returns no loss"))

    # On clean data, and stopped and resumed half way, it equals the unguarded run too.
    run(name, tmp_path / "clean", batches()[:3])
    assert run(name, tmp_path / "clean", without(batches(), [5])) == expected
    assert actions(tmp_path / "clean") == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linen", "donating", "nnx_donating", "scan"])
def test_the_first_and_last_batch_may_be_bad(name, tmp_path):
    expected = values(LOOPS[name](NoGuard(), without(batches(), [0, 7])))
    assert run(name, tmp_path, batches(bad=[0, 7])) == expected


def test_a_state_may_gain_a_leaf(tmp_path):
    loop = looping(lambda: linear_state(last=None), jax.jit(growing_step))
    with Guard(tmp_path) as guard:
        guarded = loop(guard, batches(bad=[0, 5]))
    assert values(guarded) == values(loop(NoGuard(), without(batches(), [0, 5])))


@pytest.mark.slow
@pytest.mark.parametrize("form", [looping, scanning])
def test_a_loss_scale_may_overflow_but_not_collapse(form, tmp_path):
    with Guard(tmp_path / "settles") as guard:
        state = form(scaled_state, jax.jit(scaled_step))(guard, batches(20))
    assert state.dynamic_scale.scale < 2.0**20
    assert actions(tmp_path / "settles") == []

    def always_overflows(state, batch):
        return scaled_step(state, (batch[0], batch[1] + 1e9))

    halts = pytest.raises(lastgood.TrainingHalted, match="loss scale has collapsed")
    with halts, Guard(tmp_path / "collapses") as guard:
        form(lambda: scaled_state(4.0), jax.jit(always_overflows))(guard, batches(40))
    assert actions(tmp_path / "collapses")[0] == (3, "skip")
