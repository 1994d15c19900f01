"""The processes of a run, and how they come to act as one."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Communicator:
    """One process. A framework's subclass connects several.

    Every process must make the same calls in the same order.
    """

    rank = 0
    size = 1
    neighbours = 1  # the processes on this machine

    def sum(self, values: list[float]) -> list[float]:
        """The one collective of a healthy step."""
        return values

    def gather(self, value: T) -> list[T]:
        return [value]

    def convene(self, name: str, seconds: float) -> bool:
        """Whether every process turns up in time. The only call that some may leave out.

        Meetings are counted by name, so one that some leave out spoils the later ones of its name.
        """
        return True

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def each(self, action: Callable[[], T]) -> list[T]:
        """Runs `action` everywhere, and gives all the results. One's error is raised by all."""
        if self.size == 1:
            return [action()]
        own: Exception | None = None
        try:
            outcome: tuple[Any, Exception | None] = action(), None
        except Exception as error:
            own, outcome = error, (None, _portable(error, self.rank))
        outcomes = self.gather(outcome)
        if failure := own or next((error for _, error in outcomes if error), None):
            raise failure
        return [result for result, _ in outcomes]

    def lead(self, action: Callable[[], T]) -> T:
        """Runs `action` in the first process. All get its result, or its error."""
        result: T = self.each(lambda: action() if self.leads else None)[0]  # type: ignore[assignment]
        return result


def _portable(error: Exception, rank: int) -> Exception:
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    copy.add_note(f"This happened on rank {rank}.")
    return copy
