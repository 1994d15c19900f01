"""One matrix has two equal singular values, and the derivative divides by their gap."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

SOURCE = "https://github.com/jax-ml/jax/issues/8732"
EXPECT = {"step": 2, "phase": "backward", "ops": ["svd"], "rows": [1], "hint": "gaps"}

TX = optax.adam(1e-3)


def loss_fn(gain, matrices):
    left, values, right = jnp.linalg.svd(gain * matrices, full_matrices=False)  # culprit
    return jnp.sum((left * values[:, None]) @ right * jnp.arange(3.0))


def train_step(state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(state["params"], batch)
    updates, opt = TX.update(grads, state["opt"])
    return {"params": optax.apply_updates(state["params"], updates), "opt": opt}, loss


def build():
    rng = np.random.default_rng(0)
    batches = rng.normal(size=(4, 4, 3, 3)).astype(np.float32)
    batches[2, 1] = np.diag([1, 1, 2])
    params = jnp.ones(())
    return {"params": params, "opt": TX.init(params)}, train_step, list(batches)
