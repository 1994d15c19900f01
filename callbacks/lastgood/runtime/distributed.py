"""The collectives through which the processes of a run act as one."""

import logging
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

T = TypeVar("T")

log = logging.getLogger("lastgood")


class Communicator:
    """The collectives of a run with one process. A framework's subclass connects several.

    Every process must make the same calls in the same order.
    """

    rank = 0
    world_size = 1
    local_world_size = 1  # the processes on this machine
    lone_rank: int | None = None  # within `alone`, the rank that this process has otherwise

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_reduce(self, values: list[float]) -> list[float]:
        """Sums a vector over the ranks. It is the only collective of a healthy step."""
        return values

    def all_gather(self, value: T) -> list[T]:
        return [value]

    def gather(self, value: T) -> list[T]:
        """`all_gather` for rank 0 alone. The others may get nothing."""
        return self.all_gather(value)

    def barrier(self, name: str, timeout_s: float) -> bool:
        """Whether every process arrives in time. It is the only call that some may leave out.

        Barriers are counted by name, so one that some leave out spoils the later ones of its name.
        """
        return True

    def is_first_to(self, name: str) -> bool:
        """Whether no other process has asked under that name. It waits for none."""
        return True

    @contextmanager
    def alone(self) -> Iterator[None]:
        """A block in which this process acts as a whole run, since the others cannot be reached."""
        before = self.rank, self.world_size
        self.lone_rank = self.rank
        self.rank = 0
        self.world_size = 1
        try:
            yield
        finally:
            self.rank, self.world_size = before
            self.lone_rank = None

    def on_all_ranks(self, action: Callable[[], T]) -> list[T]:
        """Runs `action` everywhere. All ranks get all the results, or any one's error."""
        if self.world_size == 1:
            return [action()]
        result: Any = None
        own_error: Exception | None = None
        try:
            result = action()
        except Exception as error:
            own_error = error
        outcomes = self.all_gather((result, own_error and _picklable(own_error, self.rank)))
        failure = own_error or next((error for _, error in outcomes if error), None)
        if failure:
            raise failure
        return [result if rank == self.rank else other for rank, (other, _) in enumerate(outcomes)]

    def on_each_rank(self, action: Callable[[], T]) -> T:
        """Runs `action` everywhere. Each rank keeps its own result, and all get any one's error."""
        results: list[T] = []
        self.on_all_ranks(lambda: results.append(action()))
        return results.pop()

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Runs `action` in the first process. All get its result, or its error."""
        return cast(T, self.on_all_ranks(lambda: action() if self.is_rank_zero else None)[0])

    def warn(self, message: str, *args: object) -> None:
        """Logs on rank 0 what every process has to say alike."""
        if self.is_rank_zero:
            log.warning(message, *args)


class WarnOnce:
    """Logs each message on rank 0, the first time that it is given."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._logged: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            self._comm.warn(message)


def _picklable(error: Exception, rank: int) -> Exception:
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    copy.add_note(f"This happened on rank {rank}.")
    return copy
