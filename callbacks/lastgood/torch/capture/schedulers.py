"""Holds back the per-step LR schedulers that the user's own code steps."""

from typing import NamedTuple

from lastgood.runtime.capture import Capture
from lastgood.torch import _compat, tree
from lastgood.torch.capture import entries
from lastgood.torch.state import Stateful, TrainingState


class _HeldScheduler(NamedTuple):
    """A scheduler as it was when the attempt began."""

    scheduler: Stateful
    position: object
    saved: Capture

    def has_moved(self) -> bool:
        return self.position is None or _position(self.scheduler) != self.position


class SchedulerHold:
    """Undoes a scheduler's step if the attempt that it belongs to was rejected.

    A scheduler counts as per-step until a healthy step goes by without moving it. The others are
    left alone: undoing a scheduler's one step of the epoch would lose it for good.
    """

    def __init__(self) -> None:
        self._per_epoch: set[int] = set()
        self._seen_to_move: set[int] = set()
        self._held: list[_HeldScheduler] = []
        self._options = Capture()
        self._updated = False

    def save(self, state: TrainingState, verdict_is_late: bool = False) -> None:
        """Call when an attempt begins. A late verdict comes after a framework's schedulers too."""
        if self._updated:
            for held in self._held:
                seen = self._seen_to_move if held.has_moved() else self._per_epoch
                seen.add(id(held.scheduler))
        self._updated = False
        self._held = [
            _HeldScheduler(
                scheduler, _position(scheduler), Capture([entries.state_dict(scheduler, "device")])
            )
            for scheduler in (state.schedulers if verdict_is_late else state.hand_stepped)
            if id(scheduler) not in self._per_epoch or scheduler not in state.hand_stepped
        ]
        if self._held:
            self._options = Capture(entries.group_options(o, "device") for o in state.optimizers)

    def note_update(self) -> None:
        """Call if the attempt was healthy, and stepped an optimizer."""
        self._updated = True

    def restore(self) -> None:
        moved = [held.saved for held in self._held if held.has_moved()]
        for saved in (*moved, self._options) if moved else ():
            saved.restore()

    def per_step(self) -> list[Stateful]:
        """Those that have moved with every healthy step so far."""
        return [held.scheduler for held in self._held if id(held.scheduler) in self._seen_to_move]

    def overdue(self) -> list[Stateful]:
        """Those that the loop steps after each attempt, and has yet to step for the last one."""
        waiting = [held.scheduler for held in self._held if not held.has_moved()]
        return [s for s in waiting if self._updated and id(s) in self._seen_to_move]


def _position(scheduler: Stateful) -> object:
    """The scheduler's count of its steps, or None if it keeps none."""
    scheduler = _compat.unwrap_scheduler(scheduler)
    if hasattr(scheduler, "last_epoch"):
        return scheduler.last_epoch
    # A ChainedScheduler leaves the counting to its members.
    counts = tree.leaves(scheduler.state_dict(), lambda value: type(value) is int)
    return [count for _, count in counts] or None
