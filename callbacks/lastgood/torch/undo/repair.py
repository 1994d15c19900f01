"""Mends buffers and plain attributes that were already spoilt when a step began."""

from collections.abc import Callable
from typing import NamedTuple

from lastgood.torch.undo.attributes import SavedPlainAttributes
from lastgood.torch.undo.saved_state import SavedBuffers, SavedGroup, SavedState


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


def parts_of(saved: SavedState) -> list[SavedBuffers | SavedPlainAttributes]:
    """The copies of buffers and plain attributes in `saved`."""
    if isinstance(saved, SavedGroup):
        return [part for member in saved.members for part in parts_of(member)]
    return [saved] if isinstance(saved, SavedBuffers | SavedPlainAttributes) else []
