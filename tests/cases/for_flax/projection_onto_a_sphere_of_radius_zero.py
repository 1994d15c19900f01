"""An optimizer keeps each matrix at its first norm. One matrix starts as zeros."""

import jax
import jax.numpy as jnp
import numpy as np

SOURCE = "https://github.com/marin-community/marin/issues/9054"
EXPECT = {
    "step": 0,
    "phase": "update",
    "ops": ["div"],
    "rows": None,
    "hint": r"weight params\.gate is all zeros",
}


def moved(weight, gradient):
    radius = jnp.linalg.norm(weight)
    new = weight - 0.01 * radius * gradient / (jnp.linalg.norm(gradient) + 1e-10)
    return new * radius / jnp.linalg.norm(new)  # culprit


def train_step(state, x):
    def loss_fn(params):
        return jnp.square(x @ params["value"] * jax.nn.sigmoid(x @ params["gate"])).mean()

    loss, gradients = jax.value_and_grad(loss_fn)(state["params"])
    return {"params": jax.tree.map(moved, state["params"], gradients)}, loss


def build():
    params = {"value": jnp.ones((4, 2)), "gate": jnp.zeros((4, 2))}
    data = np.random.default_rng(0).normal(size=(3, 6, 4)).astype(np.float32)
    return {"params": params}, train_step, list(data)
