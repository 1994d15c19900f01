"""All of one row's scores are masked to -inf, and the normalisation subtracts -inf from -inf."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

SOURCE = "https://github.com/deep-spin/entmax/issues/19"
EXPECT = {"step": 2, "phase": "forward", "ops": ["softmax"], "rows": [4], "hint": "Every score"}

TX = optax.adam(1e-3)


def loss_fn(params, batch):
    scores = jnp.where(batch > 0, batch * params, -jnp.inf)
    weights = jax.nn.softmax(scores)  # culprit
    return jnp.mean(weights * batch)


def train_step(state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(state["params"], batch)
    updates, opt = TX.update(grads, state["opt"])
    return {"params": optax.apply_updates(state["params"], updates), "opt": opt}, loss


def build():
    rng = np.random.default_rng(0)
    batches = rng.normal(size=(4, 6, 5)).astype(np.float32)
    batches[..., 0] = 1.0
    batches[2, 4] = -1.0
    params = jnp.ones(5)
    return {"params": params, "opt": TX.init(params)}, train_step, list(batches)
