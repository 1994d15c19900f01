"""Turns updates that were skipped inside a step into the guard's own rejections."""

import logging
from collections.abc import Sequence

import jax
import numpy as np

from lastgood.core.incident import BadTensor, listed
from lastgood.core.policy import Policy
from lastgood.flax import pytree
from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.checks.update_records import SkippedUpdates
from lastgood.flax.leaves import Leaf, dtype_of, is_float, to_numpy
from lastgood.flax.pytree import PyTree
from lastgood.flax.state import JaxState
from lastgood.runtime.run import Run
from lastgood.runtime.run_state import RunStatus

_SEVERAL = 3  # steps that only `zero_nans` has found bad, before that may be taken for a habit
_LIVE = (RunStatus.STARTED, RunStatus.RUNNING)

log = logging.getLogger("lastgood")


class SkipLedger:
    """Knows how many of each hook's skips are in the journal, whichever loop made them."""

    def __init__(self, run: Run, state: JaxState, policy: Policy) -> None:
        self._policy = policy
        self._run = run
        self._state = state
        self._journaled: dict[str, np.ndarray] = {}
        self._zeroed_steps = 0

    def settle(self, layout: StateLayout, leaves: Sequence[Leaf]) -> None:
        """Takes all skips in these leaves as dealt with."""
        for hook in layout.records.hooks:
            self._journaled[hook.prefix] = to_numpy(leaves[hook.skipped]).copy()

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
        remark = f"{describe(skips, members)}, outside of the guard"
        self._run.journal.record_skip(gradient_tensors(skips, layout, leaves), remark)

    def journal_in(self, saved: PyTree) -> None:
        """The same for each copy of the guard's state in something that the user saves."""
        state = self._state
        if self._run.state.status in _LIVE and state.layout.records.hooks:
            for _, node in pytree.subtrees(saved):
                if jax.tree.structure(node) == state.layout.structure:
                    self.journal(state.layout, jax.tree.leaves(node))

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


def describe(skips: SkippedUpdates, members: tuple[int, ...]) -> str:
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
    return f"in {name_members(skips.skipped > 0)}, {said}" if members else said


def name_members(flags: np.ndarray) -> str:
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
    ours = gradient.split(".")
    theirs = leaf.split(".")

    def shared(left: list[str], right: list[str]) -> int:
        pairs = enumerate(zip(left, right, strict=False))
        return next((i for i, (a, b) in pairs if a != b), min(len(left), len(right)))

    return -shared(ours[::-1], theirs[::-1]), len(theirs), -shared(ours, theirs)
