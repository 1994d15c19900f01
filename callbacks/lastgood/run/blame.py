"""Whether a bad step's batch is at fault."""

from lastgood.diagnosis.inquiry import Batch

_FIRST = 10
_EVERY = 50


class Blame:
    """NaN in a batch may mark a missing label, so it counts only where healthy batches had none."""

    def __init__(self) -> None:
        self.last_healthy: Batch | None = None
        self._harmless: set[str] = set()
        self._healthy = 0

    def passed(self, batch: Batch) -> None:
        self.last_healthy = batch
        if self._healthy < _FIRST or self._healthy % _EVERY == 0:
            self._harmless |= _names(batch)
        self._healthy += 1

    def failed(self, batch: Batch) -> bool:
        self._harmless |= _names(self.last_healthy)
        return bool(_names(batch) - self._harmless)


def _names(batch: Batch | None) -> frozenset[str]:
    try:
        return batch.nonfinite() if batch else frozenset()
    except Exception:
        # A batch can be any object, and may be gone by now. One that is unreadable proves nothing.
        return frozenset()
