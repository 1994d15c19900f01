"""Small models as functions of a dict of weights, so that one definition serves both frameworks.

`xp` is `torch` or `jax.numpy`.
"""

import math
import sys
from itertools import pairwise

import numpy as np


def dense(rng, name, inputs, outputs):
    bound = inputs**-0.5
    return {
        f"{name}_w": rng.uniform(-bound, bound, (inputs, outputs)),
        f"{name}_b": np.zeros(outputs),
    }


def layer(w, name, x):
    return x @ w[f"{name}_w"] + w[f"{name}_b"]


def relu(xp, x):
    return xp.where(x > 0, x, 0)


def stop_gradient(xp, x):
    return x.detach() if hasattr(x, "detach") else sys.modules["jax"].lax.stop_gradient(x)


def gelu(xp, x):
    return 0.5 * x * (1 + xp.tanh(0.7978846 * xp.clip(x + 0.044715 * x * x * x, -20, 20)))


def softplus(xp, x):
    return xp.logaddexp(x, xp.zeros_like(x))


def log_softmax(xp, x):
    x = x - xp.amax(x, -1)[..., None]
    return x - xp.log(xp.exp(x).sum(-1))[..., None]


def cross_entropy(xp, logits, one_hot):
    return -(log_softmax(xp, logits) * one_hot).sum(-1).mean()


def squared_error(xp, outputs, targets):
    return ((outputs - targets) ** 2).sum(-1).mean()


def mlp_weights(rng, sizes, name="mlp"):
    layers = (dense(rng, f"{name}{i}", *pair) for i, pair in enumerate(pairwise(sizes)))
    return {key: value for weights in layers for key, value in weights.items()}


def mlp(xp, w, x, activation=gelu, name="mlp"):
    x, depth = layer(w, f"{name}0", x), 1
    while f"{name}{depth}_w" in w:
        x, depth = layer(w, f"{name}{depth}", activation(xp, x)), depth + 1
    return x


def rnn_weights(rng, width=64):
    return (
        dense(rng, "in", 8, width) | dense(rng, "loop", width, width) | dense(rng, "out", width, 10)
    )


def rnn(xp, w, x):
    """Reads a digit row by row. With ReLU, nothing bounds its state."""
    inputs = layer(w, "in", x.reshape(-1, 8, 8))
    state = relu(xp, inputs[:, 0])
    for row in range(1, 8):
        state = relu(xp, inputs[:, row] + layer(w, "loop", state))
    return layer(w, "out", state)


def transformer_weights(rng, vocabulary, length, width=32):
    w = {"tokens": rng.normal(size=(vocabulary, width)), "places": rng.normal(size=(length, width))}
    for block in "01":
        w |= mlp_weights(rng, (width, 2 * width, width), f"ff{block}_")
        for part in "qkvo":
            w |= dense(rng, part + block, width, width)
    return w | dense(rng, "out", width, vocabulary)


def transformer(xp, w, one_hot, mask, heads=2):
    """Two blocks, normalized after each residual as in the first transformers."""

    def norm(x):
        x = x - x.mean(-1)[..., None]
        return x / xp.sqrt((x * x).mean(-1)[..., None] + 1e-5)

    x = one_hot @ w["tokens"] + w["places"]
    for block in "01":
        q, k, v = (layer(w, p + block, x).reshape(*x.shape[:2], heads, -1) for p in "qkv")
        scores = xp.einsum("bihd,bjhd->bhij", q, k) / math.sqrt(q.shape[-1]) + mask
        mixed = xp.einsum("bhij,bjhd->bihd", xp.exp(log_softmax(xp, scores)), v)
        x = norm(x + layer(w, "o" + block, mixed.reshape(x.shape)))
        x = norm(x + mlp(xp, w, x, name=f"ff{block}_"))
    return layer(w, "out", x)
