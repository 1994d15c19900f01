"""Journals the updates that a step has skipped by itself, and keeps the good part of it."""

import logging
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from lastgood.core.incident import BadTensor, listed
from lastgood.core.policy import Policy
from lastgood.flax.check import Reading, SkippedUpdates, StateLayout
from lastgood.flax.inventory import JaxInventory
from lastgood.flax.leaves import Leaf, as_suspect, dtype_of, is_float, shape_of, to_numpy
from lastgood.flax.pytree import shared_keys
from lastgood.flax.rerun import JaxAttempt
from lastgood.runtime.run import Run

_SEVERAL = 3  # steps that only `zero_nans` has found bad, before that may be taken for a habit

log = logging.getLogger("lastgood")


class SkipLedger:
    """Knows how many of each hook's skips are in the journal, whichever loop made them."""

    def __init__(self, run: Run, state: JaxInventory, policy: Policy) -> None:
        self._policy = policy
        self._run = run
        self._state = state
        self._journaled: dict[str, np.ndarray] = {}
        self._zeroed_steps = 0

    def settle(self, layout: StateLayout, leaves: Sequence[Leaf]) -> None:
        """Takes all skips in these leaves as dealt with."""
        for hook in layout.records.hooks:
            self._journaled[hook.prefix] = to_numpy(leaves[hook.skipped]).copy()

    def replicate(self, count: int) -> None:
        self._journaled = {hook: np.stack([n] * count) for hook, n in self._journaled.items()}

    def journal(self, layout: StateLayout, leaves: Sequence[Leaf]) -> None:
        """Journals the skips that a hook has made in these leaves, out of the guard's sight."""
        before = list(leaves)
        for hook in layout.records.hooks:
            known = self._journaled.get(hook.prefix)
            fits = known is not None and known.shape == np.shape(leaves[hook.skipped])
            before[hook.skipped] = known if fits else 0
        skips = layout.records.read(before, leaves)
        self.settle(layout, leaves)
        if skips is None or skips.recorders:
            return
        members = layout.records.member_shape(leaves)
        remark = f"{describe_skips(skips, members)}, outside of the guard"
        self._run.journal.record_skip(gradient_tensors(skips, layout, leaves), remark)

    def is_a_habit(self, skips: SkippedUpdates, layout: StateLayout) -> bool:
        """Whether the run relies on `zero_nans`. If so, those flags are no longer read."""
        if skips.recorders != ("zero_nans",):
            return False
        self._zeroed_steps += 1
        if self._zeroed_steps <= _SEVERAL or self._run.state.would_skip(self._policy):
            return False
        log.warning(
            "The gradient of %s holds NaN in too many steps to skip them. From now on that is left "
            "to `zero_nans`, and is no incident.",
            ", ".join(skips.bad_gradients),
        )
        zeroed = layout.records.zeroed
        layout.records.zeroed = {i: n for i, n in zeroed.items() if n not in skips.bad_gradients}
        return True


def describe_skips(skips: SkippedUpdates, members: tuple[int, ...]) -> str:
    """What the records say, for an incident's reason."""
    count = int(skips.skipped.max())
    if skips.recorders:
        said = f"{' and '.join(skips.recorders)} found a bad gradient"
    elif count == 1 and not (skips.applied * skips.skipped).any():
        said = "the hook skipped the update"
    else:
        said = f"the hook skipped {count} update{'s' * (count > 1)}"
    if not (skips.recorders or skips.bad_gradients):
        said += ", though the gradients were finite"
    return f"in {_name_members(skips.skipped > 0)}, {said}" if members else said


def _name_members(flags: np.ndarray) -> str:
    """The members of a sweep that are flagged, as in "member 2 of 8"."""
    found = [at[0] if len(at) == 1 else tuple(at) for at in np.argwhere(flags).tolist()]
    return f"member{'s' * (len(found) > 1)} {listed(found)} of {flags.size}"


def gradient_tensors(
    skips: SkippedUpdates, layout: StateLayout, leaves: Sequence[Leaf]
) -> tuple[BadTensor, ...]:
    """Each bad gradient, under the name of its weight."""
    floats = [i for i, leaf in enumerate(leaves) if is_float(leaf)]
    found = []
    for name, count in skips.bad_gradients.items():
        weight = min(floats, key=lambda i, name=name: _distance(name, layout.names[i]))  # type: ignore[misc]
        dtype = str(dtype_of(leaves[weight]))
        counts = max(count, 0), max(-count, 0)
        found.append(
            BadTensor(f"{layout.names[weight]}.grad", layout.shapes[weight], dtype, *counts)
        )
    return tuple(found)


def _distance(gradient: str, leaf: str) -> tuple[int, int, int]:
    """A weight has its gradient's ending, lies near the record, and is less deep than a moment."""
    ending = shared_keys(gradient, leaf, from_end=True)
    return -ending, leaf.count("."), -shared_keys(gradient, leaf)


class PartialStep(NamedTuple):
    """The leaves to go on with, and what has failed."""

    leaves: list[Leaf]
    remark: str


def salvage(step: JaxAttempt, reading: Reading, state: JaxInventory) -> PartialStep | None:
    """The good part of a bad step. None if it has none, or if that would not be finite."""
    layout = step.layout
    if not layout.records or reading.scale_collapsed or layout.names != state.layout.names:
        return None
    members = layout.records.member_shape(step.leaves)
    skips = reading.skips
    remark = describe_skips(skips, members) if skips else ""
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
        leaves = _undo(failed, state.leaves, leaves, step.roles.advancing)
    if names and state.checker.find_bad(layout.suspects(leaves)):
        return None
    return PartialStep(leaves, remark or f"in {_name_members(failed)}")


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
