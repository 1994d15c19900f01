"""Trains a workload with Optax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from lastgood import TrainingHalted
from lastgood.flax import Guard

PEER = "optax.apply_if_finite"


@functools.cache
def _compiled(losses, optimizer, peer):
    tx = optax.trace(0.9) if optimizer == "sgd" else optax.scale_by_adam()
    tx = optax.apply_if_finite(tx, 10**6) if peer else tx

    def own(weights, prefix):
        return {name: value for name, value in weights.items() if name.startswith(prefix)}

    @jax.jit
    def step(state, batch, rates):
        weights, moments, total = state["params"], {}, 0
        for prefix, loss in losses:
            value, grads = jax.value_and_grad(lambda w, f, rest: f(jnp, rest | w, batch))(
                own(weights, prefix), loss, weights
            )
            updates, moments[prefix] = tx.update(grads, state["moments"][prefix])
            moved = {n: weights[n] - rates[state["step"]] * u for n, u in updates.items()}
            weights, total = weights | moved, total + value
        return {"params": weights, "moments": moments, "step": state["step"] + 1}, total

    def start(weights):
        moments = {prefix: tx.init(own(weights, prefix)) for prefix, _ in losses}
        return {"params": weights, "moments": moments, "step": jnp.zeros((), int)}

    return start, step


def train(workload, seed, folder=None, peer=False, **options):
    """Returns the weights. The run is guarded if there is a `folder`."""
    start, step = _compiled(tuple(workload.losses.items()), workload.optimizer, peer)
    rates = jnp.array([workload.rate(i) for i in range(workload.steps)])
    state, guard = start(workload.start(seed)), folder and Guard(folder, **options)
    step = guard.wrap(step) if guard else step
    try:
        for batch in workload.data(seed):
            state, _ = step(state, batch, rates)
    except TrainingHalted:
        state = guard.restore(state)
    if guard:
        guard.close()
    return jax.tree.map(np.asarray, state["params"])
