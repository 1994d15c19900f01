"""A fixed-point solver runs while its residual is above a tolerance, and averages its iterates. A
NaN residual fails that test at once, so the average is over no iterates."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

SOURCE = "https://github.com/JuliaNLSolvers/NLSolvers.jl/pull/51"
EXPECT = {"step": 3, "phase": "forward", "ops": ["arccos", "acos"], "rows": [2]}


def solve(cosines):
    def iterate(carry):
        residual, total, count = carry
        return residual / 4, total + cosines / (count + 1), count + 1

    residual = jnp.arccos(cosines).sum()  # culprit
    start = residual, jnp.zeros_like(cosines), 0.0
    _, total, count = jax.lax.while_loop(lambda carry: carry[0] > 0.01, iterate, start)
    return total / count


def train_step(state, cosines):
    target = solve(cosines)
    loss, grads = jax.value_and_grad(lambda p: jnp.mean((p["w"] * cosines - target) ** 2))(
        state.params
    )
    return state.apply_gradients(grads=grads), loss


def build():
    cosines = np.random.default_rng(0).uniform(-0.9, 0.9, (6, 4)).astype(np.float32)
    cosines[3, 2] = 1.0000001
    state = TrainState.create(apply_fn=None, params={"w": jnp.ones(())}, tx=optax.adam(1e-3))
    return state, train_step, list(cosines)
