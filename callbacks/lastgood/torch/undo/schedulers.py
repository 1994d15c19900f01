"""Holds back the per-step LR schedulers that the user's own code steps."""

from collections.abc import Sequence
from typing import Any

from lastgood.torch.state import TrainingState
from lastgood.torch.undo import saved_state


class SchedulerHold:
    """A scheduler counts as per-step until a healthy step goes by without moving it.

    The others are left alone: undoing a scheduler's one step of the epoch would lose it for good.
    """

    def __init__(self) -> None:
        self._idle: set[int] = set()
        self._seen_to_move: set[int] = set()
        self._held: list[tuple[Any, Any, saved_state.SavedState]] = []
        self._options: saved_state.SavedState = saved_state.SavedGroup()
        self._updated = False

    def hold(self, parts: TrainingState) -> None:
        if self._updated:
            for scheduler, position, _ in self._held:
                (self._seen_to_move if _moved(scheduler, position) else self._idle).add(
                    id(scheduler)
                )
        self._updated = False
        per_step = [s for s in parts.hand_stepped if id(s) not in self._idle]
        self._held = [(s, _position(s), saved_state.SavedStateDict(s, "device")) for s in per_step]
        self._options = saved_state.SavedGroupOptions(
            parts.optimizers if per_step else (), "device"
        )

    def updated(self) -> None:
        """The attempt was healthy, and stepped an optimizer."""
        self._updated = True

    def restore(self) -> None:
        moved = [saved for scheduler, position, saved in self._held if _moved(scheduler, position)]
        if moved:
            saved_state.SavedGroup(*moved, self._options).restore()

    def overdue(self) -> Sequence[Any]:
        """Those that the loop steps after each attempt, and has yet to step for the last one."""
        waiting = [s for s, position, _ in self._held if not _moved(s, position)]
        return [s for s in waiting if self._updated and id(s) in self._seen_to_move]


def _position(scheduler: Any) -> Any:
    """The scheduler's count of its steps, or None if it keeps none."""
    if hasattr(scheduler, "last_epoch"):
        return scheduler.last_epoch
    # A ChainedScheduler leaves the counting to its members.
    return _counts(scheduler.state_dict()) or None


def _moved(scheduler: Any, position: Any) -> bool:
    return position is None or _position(scheduler) != position


def _counts(state: Any) -> list[int]:
    if isinstance(state, dict | list):
        values = state.values() if isinstance(state, dict) else state
        return [count for value in values for count in _counts(value)]
    return [state] if type(state) is int else []
