"""Every advantage in one group is the same, so normalising them is 0/0.
The groups' time slices are normalised one by one in a while loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

SOURCE = "https://github.com/thu-ml/tianshou/pull/1298"
EXPECT = {"step": 1, "phase": "forward", "ops": ["div"], "rows": [3], "iteration": 2, "hint": "0/0"}

TX = optax.adam(1e-3)


def normalised(advantages):
    def body(carry):
        index, done = carry
        centred = advantages[:, index] - advantages[:, index].mean(-1, keepdims=True)
        scaled = centred / centred.std(-1, keepdims=True)  # culprit
        return index + 1, done.at[:, index].set(scaled)

    return jax.lax.while_loop(lambda carry: carry[0] < 4, body, (0, advantages))[1]


def loss_fn(params, batch):
    return jnp.mean(normalised(batch) * params)


def train_step(state, batch):
    loss, grads = jax.value_and_grad(loss_fn)(state["params"], batch)
    updates, opt = TX.update(grads, state["opt"])
    return {"params": optax.apply_updates(state["params"], updates), "opt": opt}, loss


def build():
    rng = np.random.default_rng(0)
    batches = rng.normal(size=(3, 5, 4, 6)).astype(np.float32)
    batches[1, 3, 2] = 1.0
    params = jnp.ones(6)
    return {"params": params, "opt": TX.init(params)}, train_step, list(batches)
