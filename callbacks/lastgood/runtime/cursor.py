"""A hand-written loop's place in its data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class DataCursor:
    """Which pass over the data `Guard.steps` is in, and how many of its batches have been used.

    Attributes:
        passes: Those that have begun.
        drawn: The batches of this pass that the loop has been given.
        used: The pass and the count of its batches, at the end of the last attempt.
        resume_at: The `used` of the checkpoint that was resumed.
    """

    def __init__(self) -> None:
        self.passes = 0
        self.drawn = 0
        self.used: tuple[int, int] | None = None
        self.resume_at = (0, 0)

    @property
    def position(self) -> tuple[int, int]:
        return self.passes, self.drawn

    @contextmanager
    def at(self, position: tuple[int, int]) -> Iterator[None]:
        """Goes back for a block, for an attempt that ends after the next batch was drawn."""
        now = self.position
        self.passes, self.drawn = position
        try:
            yield
        finally:
            self.passes, self.drawn = now

    def end_attempt(self) -> None:
        self.used = (self.passes - 1, self.drawn) if self.passes else None

    def resume(self, used: Sequence[int] | None, step: int) -> None:
        """A run that did not use `steps` drew one batch for each attempt."""
        self.passes = 0
        self.resume_at = (used[0], used[1]) if used else (0, step)
