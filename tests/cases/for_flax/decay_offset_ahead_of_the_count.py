"""A decay rate is a fractional power of the step count less an offset, which a fresh count is
below. Neither the data nor the weights have any part in it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

SOURCE = "https://github.com/google-deepmind/optax/pull/1791"
EXPECT = {
    "step": 0,
    "phase": "update",
    "ops": ["pow"],
    "rows": None,
    "hint": "^A fractional power of -2 is NaN, within the optimizer[^:]*$",
}
OPTIMIZER = optax.adafactor(0.01, decay_offset=3)


def train_step(state, x):
    loss, gradient = jax.value_and_grad(lambda w: jnp.square(x @ w).mean())(state["params"])
    update, moments = OPTIMIZER.update(gradient, state["opt_state"], state["params"])  # culprit
    return {"params": state["params"] + update, "opt_state": moments}, loss


def build():
    weights = jnp.ones((4, 2))
    data = np.random.default_rng(0).normal(size=(3, 6, 4)).astype(np.float32)
    return {"params": weights, "opt_state": OPTIMIZER.init(weights)}, train_step, list(data)
