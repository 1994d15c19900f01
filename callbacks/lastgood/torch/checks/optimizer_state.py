"""When the optimizers' state, most of a run's bytes, need not be read after an update."""

import math
from typing import Any

from lastgood.torch import _compat

_SPARED = 9  # steps in a row


class OptimizerStateCheck:
    """A stock optimizer's update on moderate values leaves its state finite.

    So the state is read only after another kind of update, or if something else has changed it.
    A change through `data` leaves no mark. The next update takes a NaN from it into the weights,
    which are always read, and an infinity that stays hidden is found by every tenth step's read.

    Attributes:
        largest: The greatest norm among the trained weights and their moments, as last read.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.largest = self._moments = math.inf
        self._spared = 0
        self._mark: tuple[list[int], list[Any]] | None = None

    def untouched(self, values: list[Any]) -> bool:
        """Whether they are as the last update left them."""
        return self._mark == _mark(values)

    def updated(self, values: list[Any]) -> None:
        self._mark = _mark(values)

    def spare(self) -> bool:
        """For an update that was foreseen to be safe: whether this step may leave them unread."""
        return self._spared < _SPARED

    def saw(self, weights: float, moments: float | None) -> None:
        """The greatest norms at the end of a step. None for moments that were spared."""
        self._spared = self._spared + 1 if moments is None else 0
        self._moments = self._moments if moments is None else moments
        self.largest = max(weights, self._moments)


def _mark(values: list[Any]) -> tuple[list[int], list[Any]]:
    return [*map(id, values)], _compat.versions(values)
