"""Decides whether a bad step's batch is at fault."""

from collections import deque
from contextlib import suppress

from lastgood.core.batch import SMALL_BYTES, Batch
from lastgood.diagnosis.rows import Rows

# The healthy batches that are read: the first few, and then one in so many.
_FIRST = 10
_EVERY = 50
_KEPT_EVERY = 5  # of those that a bad one is compared with, each of which may cost a copy
_MAX_REPEATS = 100  # bad steps in a row on the same data, after which each one counts again


class BadDataDetector:
    """Learns which parts of a batch hold NaN or Inf in healthy steps.

    NaN in a batch may mark a missing label, so it counts only where healthy batches had none.

    Attributes:
        last_healthy: The batch of one of the last few healthy steps.
    """

    def __init__(self) -> None:
        self.last_healthy: Batch | None = None
        self._harmless: set[str] = set()
        self._healthy_steps = 0
        self._unread: deque[Batch] = deque(maxlen=_FIRST)
        self._bad_rows: set[int] = set()  # of the batches at fault since the last healthy step
        self._repeats = 0

    def add_healthy(self, batch: Batch) -> None:
        is_kept = self._healthy_steps < _FIRST or self._healthy_steps % _KEPT_EVERY == 0
        if is_kept:
            with suppress(Exception):
                batch = batch.keep()
            self.last_healthy = batch
        self._bad_rows.clear()
        self._repeats = 0
        if self._healthy_steps < _FIRST or self._healthy_steps % _EVERY == 0:
            if _is_small(batch):
                # Read later, which spares a wait for the device.
                self._unread.append(batch)
            else:
                self._harmless |= _nonfinite_parts(batch)
        self._healthy_steps += 1

    def is_at_fault(self, batch: Batch) -> bool:
        for healthy in (*self._unread, self.last_healthy):
            self._harmless |= _nonfinite_parts(healthy)
        self._unread.clear()
        return bool(_nonfinite_parts(batch) - self._harmless)

    def is_repeat(self, batch: Batch) -> bool:
        """Whether a batch that is at fault is mostly made of rows that have just failed.

        PPO makes many updates from one rollout. Those say no more about the data than the first.
        """
        try:
            rows = Rows(batch.arrays(own=True)).checksums()
        except Exception:
            return False
        repeat = len(rows) > 1 and 2 * len(rows & self._bad_rows) > len(rows)
        self._bad_rows |= rows
        self._repeats += repeat
        return repeat and self._repeats <= _MAX_REPEATS


def _is_small(batch: Batch) -> bool:
    try:
        return batch.nbytes() <= SMALL_BYTES
    except Exception:
        return False


def _nonfinite_parts(batch: Batch | None) -> frozenset[str]:
    try:
        return batch.nonfinite() if batch else frozenset()
    except Exception:
        # A batch can be any object, and may be gone by now. One that is unreadable proves nothing.
        return frozenset()
