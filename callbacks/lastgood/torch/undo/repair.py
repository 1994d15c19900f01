"""Mends buffers and plain attributes that were spoilt outside of a step."""

from collections.abc import Callable
from typing import NamedTuple

from lastgood.torch.state import TensorIndex
from lastgood.torch.undo.attributes import SavedPlainAttributes
from lastgood.torch.undo.saved_state import (
    SavedBuffers,
    SavedGroup,
    SavedState,
    SavedWeights,
    StateSnapshot,
)


class _Generation(NamedTuple):
    """The buffers and plain attributes ahead of one healthy step."""

    step: int
    parts: list[SavedBuffers | SavedPlainAttributes]


class CarriedStateHistory:
    """Keeps the buffers and plain attributes from before the last healthy step, and the first.

    Validation may spoil a buffer, and a healthy step may leave NaN in an attribute that only a
    later one reads. An undo would bring that NaN back for ever. NaN in an attribute that nothing
    reads is harmless, so nothing is mended until a step fails.
    """

    def __init__(self) -> None:
        self._first: _Generation | None = None
        self._last: _Generation | None = None

    def add_healthy(self, step: int, before: SavedState) -> None:
        self._last = _Generation(step, parts_of(before))
        self._first = self._first or self._last

    def repair(self, ignores: Callable[[str], bool]) -> str:
        """Puts back what is spoilt, and says what that was. Empty if nothing is."""
        remarks = []
        for generation in filter(None, (self._last, self._first)):
            names = [name for part in generation.parts for name in part.repair(ignores)]
            if names:
                listed = ", ".join(dict.fromkeys(names))
                remarks.append(
                    f"{listed} had been spoilt in step {generation.step} or between steps since, "
                    "and went back to before that step"
                )
        return "; ".join(remarks)


def from_snapshot(
    snapshot: StateSnapshot, index: TensorIndex, ignores: Callable[[str], bool]
) -> str:
    """Puts back the spoilt buffers and untrained weights, such as an average's, and says so."""
    trained = set(map(id, snapshot.trained_weights))
    untrained = {id(w): name for name, w in index.weights() if id(w) not in trained}
    names = [name for part in parts_of(snapshot) for name in part.repair(ignores)]
    for part in _members(snapshot):
        if isinstance(part, SavedWeights):
            names += part.repair({key: n for key, n in untrained.items() if not ignores(n)})
    return f"{', '.join(names)} had been spoilt, and went back to a snapshot" if names else ""


def parts_of(saved: SavedState) -> list[SavedBuffers | SavedPlainAttributes]:
    """The copies of buffers and plain attributes in `saved`."""
    return [
        part for part in _members(saved) if isinstance(part, SavedBuffers | SavedPlainAttributes)
    ]


def _members(saved: SavedState) -> list[SavedState]:
    if isinstance(saved, SavedGroup):
        return [part for member in saved.members for part in _members(member)]
    return [saved]
