"""Gumbel noise is made from a uniform draw, which in bfloat16 is exactly zero once in 128 times."""

import jax
import jax.numpy as jnp
import numpy as np

SOURCE = "https://github.com/pytorch/pytorch/issues/101620"
EXPECT = {
    "step": 14,
    "phase": "forward",
    "ops": ["log"],
    "rows": None,
    "blame": "draw",
    "hint": "random draw of 0 by uniform",
}


def loss_fn(weights, x, key):
    uniform = jax.random.uniform(key, (4, 3), jnp.bfloat16).astype(jnp.float32)
    noise = -jnp.log(-jnp.log(1 - 0.999 * uniform))  # culprit
    return (jax.nn.softmax(x @ weights + noise) * x[:, :3]).sum()


def train_step(state, x):
    key, own = jax.random.split(state["key"])
    loss, gradient = jax.value_and_grad(loss_fn)(state["params"], x, own)
    return {"params": state["params"] - 0.01 * gradient, "key": key}, loss


def build():
    data = np.random.default_rng(0).normal(size=(80, 4, 5)).astype(np.float32)
    return {"params": jnp.ones((5, 3)), "key": jax.random.key(0)}, train_step, list(data)
