"""A norm is made safe at zero with where, which still differentiates the branch that it drops.
The step runs under vmap and pmap."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

SOURCE = "https://github.com/jax-ml/jax/issues/9159"
EXPECT = {"step": 2, "phase": "backward", "ops": ["norm", "sqrt"], "rows": [6]}


def length(vector):
    return jnp.linalg.norm(vector)  # culprit


def loss_fn(params, x):
    def safe_length(vector):
        return jnp.where(vector.any(), length(vector), 0.0)

    return jnp.mean(jax.vmap(safe_length)(x @ params["w"]))


def train_step(state, x):
    def on_device(params, x):
        return jax.lax.pmean(jax.value_and_grad(loss_fn)(params, x), "devices")

    shards = x.reshape(min(jax.device_count(), 2), -1, 3)
    loss, grads = jax.pmap(on_device, "devices", in_axes=(None, 0), out_axes=None)(
        state.params, shards
    )
    return state.apply_gradients(grads=grads), loss


def build():
    xs = np.random.default_rng(0).normal(size=(5, 8, 3)).astype(np.float32)
    xs[2, 6] = 0.0
    state = TrainState.create(apply_fn=None, params={"w": jnp.eye(3)}, tx=optax.sgd(1e-2))
    return state, train_step, list(xs)
