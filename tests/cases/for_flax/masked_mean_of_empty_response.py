"""The batch is a list of responses of different lengths, each with a mask of the tokens that
count. One response is masked whole."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

SOURCE = "https://github.com/verl-project/verl/pull/782"
EXPECT = {"step": 3, "phase": "forward", "ops": ["div"], "rows": [3]}


def response_loss(params, response):
    errors = (response["tokens"] @ params["w"] - 1) ** 2
    return jnp.sum(errors * response["mask"]) / jnp.sum(response["mask"])  # culprit


def train_step(state, responses):
    def loss_fn(params):
        return sum(response_loss(params, response) for response in responses)

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def build():
    rng = np.random.default_rng(0)
    batches = [
        [
            {"tokens": rng.normal(size=(n, 3)).astype("f4"), "mask": np.ones(n, "f4")}
            for n in (5, 2, 7, 4)
        ]
        for _ in range(5)
    ]
    batches[3][3]["mask"][:] = 0
    state = TrainState.create(apply_fn=None, params={"w": jnp.ones(3)}, tx=optax.adam(1e-3))
    return state, train_step, batches
