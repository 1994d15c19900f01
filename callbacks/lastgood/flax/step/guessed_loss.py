"""Tests whether a number that was only taken for the loss is one, before a rollback rests on it."""

import logging

import jax
import jax.numpy as jnp

from lastgood.core.stats import LossCourse
from lastgood.flax.leaves import Leaf
from lastgood.flax.step.attempt import StepResult

log = logging.getLogger("lastgood")


class GuessedLosses:
    """An accuracy or a reward rises in a healthy run, just as the loss does in a collapse.

    A loss has fallen, or the update goes down its slope in the weights. An accuracy has no slope.
    """

    def __init__(self, can_replay: bool) -> None:
        self._can_replay = can_replay
        self._slopes: dict[str, float | None] = {}
        self._warned: set[str] = set()

    def is_borne_out(self, step: StepResult, old: list[Leaf], course: LossCourse) -> bool:
        if course == "fell":
            return True
        name = step.attempt.updater
        if name not in self._slopes:
            self._slopes[name] = _slope_along_update(step, old) if self._can_replay else None
        slope = self._slopes[name]
        if slope != 0 and (course == "fell and soared" or (slope or 0) < 0):
            return True
        if name not in self._warned:
            self._warned.add(name)
            log.warning(
                "The number that %s returns has risen, but nothing shows that it is a loss, so "
                "that is not taken for a collapse. Pass `loss=` to say where the loss is.",
                name,
            )
        return False


def _slope_along_update(step: StepResult, old: list[Leaf]) -> float | None:
    """None if the step cannot be differentiated."""
    attempt = step.attempt
    positions = attempt.roles.weights

    def loss_at(weights: list[Leaf]) -> jax.Array:
        replaced = dict(zip(positions, weights, strict=True))
        leaves = [replaced.get(i, leaf) for i, leaf in enumerate(old)]
        return jnp.mean(attempt.run_again(leaves, attempt.batch.get())[1])

    @jax.jit
    def slope(before: list[Leaf], after: list[Leaf]) -> jax.Array:
        return jax.jvp(loss_at, [before], [jax.tree.map(jnp.subtract, after, before)])[1]

    try:
        found = slope([old[i] for i in positions], [step.leaves[i] for i in positions])
        return float(found) if positions else None
    except Exception:
        return None
