"""The models and the variants of a step in Flax. A variant runs a number of steps."""

import tempfile
from functools import cache, partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import checkify

from benchmarks.cost import passes
from lastgood.flax import Guard, skip_nonfinite

VARIANTS = [
    "unguarded",
    "the same again",
    "lastgood",
    "lastgood, hook",
    "lastgood, low_memory",
    "lastgood, late",
    "lastgood, hook, late",
    "waiting for the loss",
    "bare check",
    "the hook alone",
    "apply_if_finite",
    "jax_debug_nans",
    "checkify",
]
WRAPPERS = {
    "lastgood, hook": skip_nonfinite,
    "lastgood, hook, late": skip_nonfinite,
    "the hook alone": skip_nonfinite,
    "apply_if_finite": partial(optax.apply_if_finite, max_consecutive_errors=5),
}


class Transformer(nn.Module):
    layers: int = 6
    width: int = 256
    dtype: object = None

    @nn.compact
    def __call__(self, tokens):
        x, dense = nn.Embed(1024, self.width)(tokens), partial(nn.Dense, dtype=self.dtype)
        for _ in range(self.layers):
            x += nn.MultiHeadAttention(self.width // 64, self.dtype)(nn.LayerNorm()(x))
            x += dense(self.width)(nn.relu(dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(1024)(x)


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        def convolution(x, width, size, stride):
            x = nn.Conv(width, (size, size), stride, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=False)(x)

        x = nn.relu(convolution(x, 64, 3, 1))
        for width in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = width // x.shape[-1]
            inner = convolution(nn.relu(convolution(x, width, 3, stride)), width, 3, 1)
            x = nn.relu(inner + (convolution(x, width, 1, stride) if stride > 1 else x))
        return nn.Dense(10)(x.mean((1, 2)))


def _floats(*shape):
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), jnp.float32)


def _labels(classes, *shape):
    return jnp.asarray(np.random.default_rng(0).integers(classes, size=shape))


def transformer(*size, shape=(8, 128)):
    return Transformer(*size), optax.adamw(1e-4), tuple(_labels(1024, 2, *shape))


def resnet():
    return ResNet(), optax.sgd(1e-3, 0.9), (_floats(32, 32, 32, 3), _labels(10, 32))


def mlp():
    layers = [nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(10)]
    return nn.Sequential(layers), optax.adam(1e-6), (_floats(32, 64), _labels(10, 32))


def narrow():
    net = nn.Sequential([nn.Dense(8) for _ in range(75)])
    return net, optax.adamw(1e-6), (_floats(4, 8), _labels(8, 4))


MODELS = {
    "transformer": transformer,
    "ResNet-18": resnet,
    "tiny MLP": mlp,
    "150 tensors": narrow,
    "transformer 10 times larger": lambda: transformer(16, 512),
    "transformer of 87M": lambda: transformer(12, 768, jnp.bfloat16, shape=(32, 512)),
}


def wait(result):
    """With no result, for all arrays: the guard's copy is still being made when a step begins."""
    jax.block_until_ready(result or jax.live_arrays())


class Timed:
    """A jitted step under the stopwatch. A guard still knows it for one, by its `lower`."""

    def __init__(self, step):
        self._step, self._timed = step, passes.timed(step, wait)

    def __call__(self, *args):
        return self._timed(*args)

    def lower(self, *args):
        return self._step.lower(*args)


def device_peak():
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


@cache
def compiled(make, wrapper, donate):
    """Shared among the variants, since compiling takes longer than measuring."""
    net, tx, batch = make()
    tx = wrapper(tx) if wrapper else tx

    def begin():
        state = net.init(jax.random.key(0), batch[0])
        return state | {"moments": tx.init(state["params"])}

    def update(state, batch):
        def loss_of(params):
            variables = {"params": params, "batch_stats": state.get("batch_stats", {})}
            logits, changed = net.apply(variables, batch[0], mutable="batch_stats")
            chosen = jax.nn.log_softmax(logits) * jax.nn.one_hot(batch[1], logits.shape[-1])
            return -chosen.sum(-1).mean(), changed

        (loss, changed), grads = jax.value_and_grad(loss_of, has_aux=True)(state["params"])
        updates, moments = tx.update(grads, state["moments"], state["params"])
        new = {"params": optax.apply_updates(state["params"], updates), "moments": moments}
        return new | (changed if "batch_stats" in state else {}), loss

    return jax.jit(begin), update, jax.jit(update, donate_argnums=donate), batch


squares = jax.jit(lambda leaves: sum(jnp.sum(leaf * leaf) for leaf in leaves))


def bare_check(leaves):
    """The least that the guard's check could cost, with no way to undo the step."""
    if len(leaves) < 30 and jax.default_backend() == "cpu":
        values = np.frombuffer(b"".join(leaves), np.float32)
        return np.vdot(values, values)
    return squares(leaves).item()


def flax(variant, make, donate=()):
    begin, update, step, batch = compiled(make, WRAPPERS.get(variant), donate)
    state, folder = begin(), tempfile.TemporaryDirectory()
    step = Timed(step) if passes.enabled else step
    if variant.startswith("lastgood"):
        modes = set(variant.split(", ")) & {"low_memory", "late"}
        step = Guard(folder.name, **dict.fromkeys(modes, True)).wrap(step)
    if variant == "checkify":
        checked = jax.jit(checkify.checkify(update, checkify.nan_checks), donate_argnums=donate)

        def step(state, batch):
            error, result = checked(state, batch)
            error.get()
            return result

    def run(steps, folder=folder):
        nonlocal state
        with jax.debug_nans(variant == "jax_debug_nans"):
            for _ in range(steps):
                state, loss = step(state, batch)
                if variant == "waiting for the loss":
                    loss.item()
                if variant == "bare check":
                    bare_check(jax.tree.leaves((state, loss)))
            jax.block_until_ready(state)

    return run


def donating(variant, make):
    return flax(variant, make, donate=0)


def scans(shapes, dtype):
    """One flat read of some arrays' bytes, and the guard's scan of them."""
    from lastgood.detection.finite import FiniteChecker
    from lastgood.flax.check import StateLayout

    arrays = [_floats(*shape).astype(dtype) for shape in shapes]
    flat, layout = (
        jnp.asarray(np.concatenate([np.ravel(a) for a in arrays])),
        StateLayout(arrays, FiniteChecker(())),
    )
    total = jax.jit(lambda values: values.sum(dtype=jnp.float32))
    return lambda: total(flat).item(), lambda: np.asarray(layout.squares(arrays))
