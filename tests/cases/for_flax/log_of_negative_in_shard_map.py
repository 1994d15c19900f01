"""The loss is computed under shard_map, and differentiated from outside. One count is negative."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

SOURCE = "https://github.com/jax-ml/jax/issues/26796"
EXPECT = {"step": 3, "phase": "forward", "ops": ["log"], "rows": [5]}


def local_loss(params, counts):
    features = jnp.log(counts)  # culprit
    return jax.lax.pmean(jnp.mean((features @ params["w"] - 1) ** 2), "data")


def train_step(state, counts):
    mesh = Mesh(jax.devices()[:2], ("data",))
    loss_fn = jax.shard_map(local_loss, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    loss, grads = jax.value_and_grad(loss_fn)(state.params, counts)
    return state.apply_gradients(grads=grads), loss


def build():
    counts = np.random.default_rng(0).uniform(1, 9, (6, 8, 3)).astype(np.float32)
    counts[3, 5, 1] = -1.0
    state = TrainState.create(apply_fn=None, params={"w": jnp.ones(3)}, tx=optax.adam(1e-3))
    return state, train_step, list(counts)
