"""The derivative of a running product is written as a sum divided by each factor. One ray meets a
point that lets no light through."""

import jax
import jax.numpy as jnp
import numpy as np

SOURCE = "https://github.com/tracel-ai/burn/issues/3864"
EXPECT = {"step": 2, "phase": "backward", "ops": ["div"], "rows": [3], "hint": "0/0|by zero"}


@jax.custom_vjp
def running_product(factors):
    return jnp.cumprod(factors, -1)


def backward(saved, upstream):
    factors, products = saved
    return (jax.lax.cumsum(upstream * products, 1, reverse=True) / factors,)


running_product.defvjp(lambda x: (jnp.cumprod(x, -1), (x, jnp.cumprod(x, -1))), backward)


def train_step(state, clear):
    def loss_fn(weights):
        return running_product(clear * jax.nn.sigmoid(weights)).sum()  # culprit

    loss, gradient = jax.value_and_grad(loss_fn)(state["params"])
    return {"params": state["params"] - 0.01 * gradient}, loss


def build():
    data = np.random.default_rng(0).uniform(0.2, 1, (4, 6, 5)).astype(np.float32)
    data[2, 3, 1] = 0
    return {"params": jnp.ones(5)}, train_step, list(data)
