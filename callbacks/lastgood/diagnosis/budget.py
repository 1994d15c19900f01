"""Limits a diagnosis by its work, so that a busy machine gives the same answer as an idle one."""

import math
import time
from collections.abc import Callable

OPERATIONS = 600_000  # that are run one by one, in all of a diagnosis
HANG_S = 900.0  # after which a diagnosis is taken to hang


class OverBudget(BaseException):
    """Not an `Exception`, which the user's step might catch."""


class Budget:
    """So many operations, within so many seconds.

    Args:
        agree: For processes that replay together, so that all give up at one point.
        whole: The budget that this one draws on.

    Attributes:
        checks: How often it has been checked. A replay does so once for each operation.
    """

    def __init__(
        self,
        operations: float = math.inf,
        seconds: float = math.inf,
        agree: Callable[[bool], bool] = bool,
        whole: "Budget | None" = None,
    ) -> None:
        self.checks = 0
        self._operations = operations
        self._end = time.monotonic() + seconds
        self.agree = agree
        self._whole = whole

    def check(self) -> None:
        self.checks += 1
        if self._whole:
            self._whole.check()
        if self.agree(time.monotonic() > self._end) or self.checks > self._operations:
            raise OverBudget

    def part(self, operations: int) -> "Budget":
        """One that draws on this one, and ends after so many operations at the latest."""
        return Budget(operations, whole=self)
