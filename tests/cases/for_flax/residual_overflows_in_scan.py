"""A float16 residual stream grows with each scanned layer, until adding the branch overflows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

SOURCE = "https://github.com/huggingface/transformers/pull/19229"
EXPECT = {
    "step": 2,
    "phase": "forward",
    "ops": ["add"],
    "rows": [0],
    "iteration": 7,
    "hint": "grew from 6e\\+02",
}

TX = optax.adam(1e-3)


def layer(hidden, gain):
    branch = jax.nn.relu(hidden) * gain.astype(hidden.dtype)
    return hidden + branch, None  # culprit


def loss_fn(params, batch):
    hidden, _ = jax.lax.scan(layer, batch.astype(jnp.float16), params)
    return hidden.astype(jnp.float32).mean() * 1e-3


def train_step(state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(state["params"], batch)
    updates, opt = TX.update(grads, state["opt"])
    return {"params": optax.apply_updates(state["params"], updates), "opt": opt}, loss


def build():
    rng = np.random.default_rng(0)
    batches = rng.uniform(size=(4, 3, 4)).astype(np.float32)
    batches[2, 0, 1] = 300
    params = jnp.ones(10)
    return {"params": params, "opt": TX.init(params)}, train_step, list(batches)
