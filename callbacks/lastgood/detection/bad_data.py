"""Decides whether a bad step's batch is at fault."""

from collections import deque

from lastgood.core.batch import Batch

# The healthy batches that are read: the first few, and then one in so many.
_FIRST = 10
_EVERY = 50
_SMALL_BYTES = 2**20  # a batch this small is kept to be read later, which spares a wait


class BadDataDetector:
    """Learns which parts of a batch hold NaN or Inf in healthy steps.

    NaN in a batch may mark a missing label, so it counts only where healthy batches had none.
    """

    def __init__(self) -> None:
        self.last_healthy: Batch | None = None
        self._harmless: set[str] = set()
        self._healthy_steps = 0
        self._unread: deque[Batch] = deque(maxlen=_FIRST)

    def add_healthy(self, batch: Batch) -> None:
        self.last_healthy = batch
        if self._healthy_steps < _FIRST or self._healthy_steps % _EVERY == 0:
            if _is_small(batch):
                self._unread.append(batch)
            else:
                self._harmless |= _nonfinite_parts(batch)
        self._healthy_steps += 1

    def is_at_fault(self, batch: Batch) -> bool:
        for healthy in (*self._unread, self.last_healthy):
            self._harmless |= _nonfinite_parts(healthy)
        self._unread.clear()
        return bool(_nonfinite_parts(batch) - self._harmless)


def _is_small(batch: Batch) -> bool:
    try:
        return batch.nbytes() <= _SMALL_BYTES
    except Exception:
        return False


def _nonfinite_parts(batch: Batch | None) -> frozenset[str]:
    try:
        return batch.nonfinite() if batch else frozenset()
    except Exception:
        # A batch can be any object, and may be gone by now. One that is unreadable proves nothing.
        return frozenset()
