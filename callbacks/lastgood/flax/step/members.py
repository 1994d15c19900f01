"""Keeps the good part of a step: the healthy members of a sweep, or the updates that were made."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from lastgood.flax.leaves import Leaf, as_suspect, shape_of
from lastgood.flax.state import JaxState
from lastgood.flax.step.attempt import StepResult
from lastgood.flax.step.reading import Reading, has_grown
from lastgood.flax.step.skips import describe, name_members


class PartialStep(NamedTuple):
    """The leaves to go on with, and what has failed."""

    leaves: list[Leaf]
    remark: str


def salvage(step: StepResult, reading: Reading, state: JaxState) -> PartialStep | None:
    """The good part of a bad step. None if it has none, or if that would not be finite."""
    layout = step.layout
    if not layout.records or reading.scale_collapsed or has_grown(step, state):
        return None
    members = layout.records.member_shape(step.leaves)
    skips = reading.skips
    remark = describe(skips, members) if skips else ""
    if not members:
        made_some = skips and not skips.failed.any() and not reading.bad_leaves
        return PartialStep(step.leaves, remark) if made_some else None

    names = {tensor.name for tensor in reading.bad_leaves}
    spoilt = [leaf for name, leaf in zip(layout.names, step.leaves, strict=True) if name in names]
    failed = _with_bad_values(members, spoilt)
    lost = _with_bad_values(members, [step.loss] if reading.bad_loss else [])
    if skips and skips.skipped.shape == members:
        # Where some updates were left out and others made, their losses are NaN and do no harm.
        failed |= skips.failed | (lost & (skips.skipped == 0))
    elif skips or not (failed | lost).any():
        return None
    else:
        failed |= lost
    if failed.all():
        return None
    leaves = step.leaves
    if failed.any() and state.intact:
        leaves = _undo(failed, state.leaves, leaves, step.attempt.roles.advancing)
    if names and state.checker.find_bad(layout.suspects(leaves)):
        return None
    return PartialStep(leaves, remark or f"in {name_members(failed)}")


def _with_bad_values(members: tuple[int, ...], arrays: Iterable[Leaf]) -> np.ndarray:
    """For each member, whether its part of one of the arrays holds NaN or Inf.

    An infinity that all members have in the same place is a mask.
    """
    found = np.zeros(members, bool)
    for array in arrays:
        if shape_of(array)[: len(members)] == members:
            values = as_suspect("", array).values.reshape(found.size, -1)
            bad = ~np.isfinite(values) & ~np.isinf(values).all(axis=0)
            found |= bad.any(axis=1).reshape(members)
    return found


def _undo(
    failed: np.ndarray, old: Sequence[Leaf], new: Sequence[Leaf], advancing: Collection[int]
) -> list[Leaf]:
    """`new`, with the failed members' parts from `old`."""
    leaves = list(new)
    for i, leaf in enumerate(new):
        shape = shape_of(leaf)
        if shape[: failed.ndim] == failed.shape and i not in advancing:
            mask = failed.reshape(failed.shape + (1,) * (len(shape) - failed.ndim))
            leaves[i] = jnp.where(mask, old[i], leaf)
    return leaves
