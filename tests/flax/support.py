"""Small states, steps and data for the JAX tests."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState

import lastgood.flax
from lastgood.flax import Guard


def batches(count=8, bad=()):
    rng = np.random.default_rng(0)
    xs = rng.normal(size=(count, 6, 4)).astype(np.float32)
    ys = np.sin(xs.sum(-1, keepdims=True))
    xs[list(bad), 2, 1] = np.nan
    return list(zip(xs, ys, strict=True))


def without(data, dropped):
    return [batch for index, batch in enumerate(data) if index not in dropped]


def stacked(data):
    return tuple(np.stack(part) for part in zip(*data, strict=True))


def values(tree):
    """Each leaf's dtype and bytes."""

    def value(leaf):
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return str(leaf.dtype), np.asarray(jax.random.key_data(leaf)).tobytes()
        return leaf if callable(leaf) else (str(np.asarray(leaf).dtype), np.asarray(leaf).tobytes())

    return [value(leaf) for leaf in jax.tree.leaves(tree)]


def trained(tree):
    """The `values` of all but the hook's records."""
    named = jax.tree.leaves_with_path(tree)
    return values([leaf for path, leaf in named if "lastgood" not in jax.tree_util.keystr(path)])


def is_finite(tree):
    return all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(tree))


class Net(nn.Module):
    dtype: object = jnp.float32

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(8, param_dtype=self.dtype)(x.astype(self.dtype))
        x = nn.BatchNorm(use_running_average=False)(x)
        return nn.Dense(1, param_dtype=self.dtype)(nn.tanh(x))


class State(TrainState):
    batch_stats: dict


class Hooked(lastgood.flax.TrainState):
    batch_stats: dict


ADAM = optax.adam(0.01)
SGD = optax.sgd(0.1)
CHAINS = {
    "sgd": SGD,
    "adam": optax.adam(0.1),
    "adafactor": optax.adafactor(0.1),
    "lion": optax.lion(0.1),
    "clip_by_global_norm": optax.chain(optax.clip_by_global_norm(1.0), SGD),
    "masked": optax.masked(SGD, {"params": True}),
    "multi_steps": optax.MultiSteps(SGD, 3),
    "clip": optax.chain(optax.clip(1.0), SGD),
    "sign_sgd": optax.sign_sgd(0.1),
    "rprop": optax.rprop(0.1),
    "zero_nans": optax.chain(optax.zero_nans(), SGD),
    "set_to_zero": optax.set_to_zero(),
    "apply_if_finite": optax.apply_if_finite(SGD, 5),
    "skip_not_finite": optax.MultiSteps(SGD, 3, should_skip_update_fn=optax.skip_not_finite),
    "lookahead": optax.lookahead(optax.chain(optax.clip(1.0), SGD), 2, 0.5),
}


def linen_state(tx=ADAM, dtype=jnp.float32, kind=State, **fields):
    net = Net(dtype)
    variables = net.init(jax.random.key(0), jnp.zeros((6, 4)))
    return kind.create(apply_fn=net.apply, tx=tx, **variables, **fields)


def linen_loss(params, state, batch):
    variables = {"params": params, "batch_stats": state.batch_stats}
    out, changed = state.apply_fn(variables, batch[0], mutable="batch_stats")
    return jnp.mean((out - batch[1]) ** 2), changed


def linen_step(state, batch):
    (loss, changed), grads = jax.value_and_grad(linen_loss, has_aux=True)(
        state.params, state, batch
    )
    return state.apply_gradients(grads=grads, **changed), loss


jitted_step = jax.jit(linen_step)


def scaled_step(state, batch):
    def loss_fn(params):
        half = jax.tree.map(lambda p: p.astype(jnp.float16), params)
        # Or a GPU's compiler would leave out the cast, and with it the overflow.
        return linen_loss(jax.lax.optimization_barrier(half), state, batch)

    scale, finite, (loss, changed), grads = state.dynamic_scale.value_and_grad(
        loss_fn, has_aux=True
    )(state.params)
    new = state.apply_gradients(grads=grads, **changed)
    keep = functools.partial(jax.tree.map, functools.partial(jnp.where, finite))
    params, opt_state = keep((new.params, new.opt_state), (state.params, state.opt_state))
    return new.replace(params=params, opt_state=opt_state, dynamic_scale=scale), loss


class Model(nnx.Module):
    def __init__(self, dropout=0.0):
        rngs = nnx.Rngs(0)
        self.first, self.last = nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.drop = nnx.Dropout(dropout, rngs=rngs) if dropout else nnx.data(None)

    def __call__(self, x):
        x = nnx.tanh(self.norm(self.first(x)))
        return self.last(self.drop(x) if self.drop else x)


def nnx_state(dropout=0.0):
    model = Model(dropout)
    metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))
    return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param), metrics


def nnx_step(model, optimizer, metrics, batch):
    loss, grads = nnx.value_and_grad(lambda m: jnp.mean((m(batch[0]) - batch[1]) ** 2))(model)
    optimizer.update(model, grads)
    metrics.update(loss=loss)


def line(weight=1.0, **more):
    return {"params": jnp.full(3, weight), **more}


@jax.jit
def line_step(state, push):
    """Moves each weight by `push`, so that every expected value can be worked out by hand."""
    return state | {"params": state["params"] + push}, jnp.float32(push)


def train(folder, state, step, data, wrap=None, **options):
    """The design's loop."""
    with Guard(folder, **options) as guard:
        state = guard.restore(state)
        step = guard.wrap(step, **wrap or {})
        for i in range(guard.step, len(data)):
            state, _ = step(state, data[i])
    return state


def unguarded(state, step, data):
    for batch in data:
        state, _ = step(state, batch)
    return state
