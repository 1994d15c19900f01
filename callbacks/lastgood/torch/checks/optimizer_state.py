"""Decides when the optimizers' state, most of a run's bytes, need not be read after an update."""

import math
from collections.abc import Sequence

from lastgood.torch import _compat

_MAX_UNREAD_STEPS = 9


class OptimizerStateCheck:
    """Tracks whether the optimizers' state is known to be finite without a read.

    A predictable optimizer's update on moderate values leaves its state finite. So the state is
    read only after another kind of update, or if something else has changed it. A change through
    `data` leaves no mark. The next update takes a NaN from it into the weights, which are always
    read, and an infinity that stays hidden is found by every tenth step's read.

    Attributes:
        largest_norm: The greatest among the trained weights and that state, as last read.
    """

    def __init__(self) -> None:
        self._was_edited = False
        self.reset()

    @property
    def stands_still(self) -> bool:
        """Whether it follows a safe update, and has never been seen to change between two."""
        return self._marks is not None and not self._was_edited

    def reset(self) -> None:
        self.largest_norm = math.inf
        self._state_norm = math.inf
        self._unread_steps = 0
        self._marks: object = None

    def may_skip_read(self, values: Sequence[object]) -> bool:
        """Whether the state is as the last safe update left it, and has been read of late."""
        unchanged = self._marks == _compat.write_marks(values)
        self._was_edited |= self._marks is not None and not unchanged
        return unchanged and self._unread_steps < _MAX_UNREAD_STEPS

    def note_safe_update(self, values: Sequence[object]) -> None:
        self._marks = _compat.write_marks(values)

    def note_norms(self, weight_norm: float, state_norm: float | None) -> None:
        """Takes the greatest norms of a step. None if the state was not read."""
        if state_norm is None:
            self._unread_steps += 1
        else:
            self._unread_steps = 0
            self._state_norm = state_norm
        self.largest_norm = max(weight_norm, self._state_norm)
