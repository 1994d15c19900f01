"""Tests whether a number that was only taken for the loss is one, before a rollback rests on it."""

import logging

import jax
import jax.numpy as jnp

from lastgood.flax.leaves import Leaf, is_float, shape_of, to_numpy
from lastgood.flax.pytree import PyTree
from lastgood.flax.step.attempt import StepResult
from lastgood.flax.step.probe import with_batch
from lastgood.runtime.distributed import Communicator

log = logging.getLogger("lastgood")


class GuessedLosses:
    """An accuracy or a reward rises in a healthy run, just as the loss does in a collapse.

    A loss has fallen, or the update goes down its slope in the weights. An accuracy has no slope.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._slopes: dict[str, float] = {}
        self._warned: set[str] = set()

    def is_borne_out(self, step: StepResult, old: list[Leaf], has_fallen: bool) -> bool:
        if has_fallen:
            return True
        name = step.attempt.updater
        if name not in self._slopes:
            self._slopes[name] = sum(self._comm.all_gather(_slope_along_update(step, old)))
        slope = self._slopes[name]
        if slope < 0:
            return True
        if name not in self._warned:
            self._warned.add(name)
            log.warning(
                "The number that %s returns has risen, but nothing shows that it is a loss, so "
                "that is not taken for a collapse. Pass `loss=` to say where the loss is.",
                name,
            )
        return False


def _slope_along_update(step: StepResult, old: list[Leaf]) -> float:
    """Of a step with no momentum, which follows its own gradient. 0 if that cannot be had."""
    attempt = step.attempt
    positions = attempt.roles.weights
    shapes = {shape_of(old[i]) for i in positions} - {()}

    def rise(batch: PyTree, leaves: dict[int, Leaf]) -> jax.Array:
        def run(weights: list[Leaf]) -> tuple[list[Leaf], Leaf]:
            replaced = leaves | dict(zip(positions, weights, strict=True))
            return attempt.run_again([replaced.get(i, leaf) for i, leaf in enumerate(old)], batch)

        before = [leaves[i] for i in positions]
        after, _ = run(before)
        update = [after[i] - leaves[i] for i in positions]
        gradients = jax.grad(lambda weights: jnp.mean(run(weights)[1]))(before)
        return sum(map(jnp.vdot, gradients, update), jnp.zeros(())).real

    leaves = {i: leaf for i, leaf in enumerate(old) if isinstance(leaf, jax.Array)}
    for i in leaves.keys() - positions:
        if is_float(leaves[i]) and shape_of(leaves[i]) in shapes:
            leaves[i] = jnp.zeros_like(leaves[i])
    try:
        return float(to_numpy(with_batch(rise, attempt.batch)(leaves)))
    except Exception:
        return 0.0
