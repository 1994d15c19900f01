"""A hand-written derivative of a focal weight raises zero to a negative power."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

SOURCE = "https://github.com/fizyr/keras-retinanet/issues/706"
EXPECT = {"step": 3, "phase": "backward", "ops": ["focal", "pow"], "rows": [1]}

TX = optax.adam(1e-3)


@jax.custom_vjp
def focal_weight(miss):
    return miss**0.5


focal_weight.defvjp(lambda miss: (miss**0.5, miss), lambda miss, up: (up * 0.5 * miss**-0.5,))


def loss_fn(params, batch):
    logits = batch @ params
    weight = focal_weight(1 - jax.nn.sigmoid(logits))  # culprit
    return jnp.mean(weight * jax.nn.softplus(-logits))


def train_step(state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(state["params"], batch)
    updates, opt = TX.update(grads, state["opt"])
    return {"params": optax.apply_updates(state["params"], updates), "opt": opt}, loss


def build():
    rng = np.random.default_rng(0)
    batches = rng.normal(size=(5, 4, 3)).astype(np.float32)
    batches[3, 1] = 30.0
    params = jnp.ones(3)
    return {"params": params, "opt": TX.init(params)}, train_step, list(batches)
