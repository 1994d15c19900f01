"""Whether a bad step's batch is at fault."""

from collections import deque

from lastgood.diagnosis.diagnoser import Batch

_FIRST = 10
_EVERY = 50
_LIGHT = 2**20  # bytes of a batch that is kept to be read later, which spares a wait for the device


class BadDataDetector:
    """NaN in a batch may mark a missing label, so it counts only where healthy batches had none."""

    def __init__(self) -> None:
        self.last_healthy: Batch | None = None
        self._harmless: set[str] = set()
        self._healthy = 0
        self._unread: deque[Batch] = deque(maxlen=_FIRST)

    def passed(self, batch: Batch) -> None:
        self.last_healthy = batch
        if self._healthy < _FIRST or self._healthy % _EVERY == 0:
            if _is_light(batch):
                self._unread.append(batch)
            else:
                self._harmless |= _names(batch)
        self._healthy += 1

    def failed(self, batch: Batch) -> bool:
        self._harmless.update(*map(_names, (*self._unread, self.last_healthy)))
        self._unread.clear()
        return bool(_names(batch) - self._harmless)


def _is_light(batch: Batch) -> bool:
    try:
        return batch.size() <= _LIGHT
    except Exception:
        return False


def _names(batch: Batch | None) -> frozenset[str]:
    try:
        return batch.nonfinite() if batch else frozenset()
    except Exception:
        # A batch can be any object, and may be gone by now. One that is unreadable proves nothing.
        return frozenset()
