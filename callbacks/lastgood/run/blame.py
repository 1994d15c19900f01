"""Whether a bad step's batch is at fault."""

from collections.abc import Callable

# Names the parts of one batch that hold NaN or Inf. A function, since most are never read.
Inputs = Callable[[], frozenset[str]]

_FIRST = 10
_EVERY = 50


class Blame:
    """NaN in a batch may mark a missing label, so it counts only where healthy batches had none."""

    def __init__(self) -> None:
        self._harmless: set[str] = set()
        self._unread: Inputs | None = None
        self._healthy = 0

    def passed(self, inputs: Inputs) -> None:
        self._unread = inputs
        if self._healthy < _FIRST or self._healthy % _EVERY == 0:
            self._read()
        self._healthy += 1

    def failed(self, inputs: Inputs) -> bool:
        self._read()
        return bool(_names(inputs) - self._harmless)

    def _read(self) -> None:
        if self._unread:
            self._harmless |= _names(self._unread)
        self._unread = None


def _names(inputs: Inputs) -> frozenset[str]:
    try:
        return inputs()
    except Exception:
        # A batch can be any object, and may be gone by now. One that is unreadable proves nothing.
        return frozenset()
