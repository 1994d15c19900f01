"""A hand-written loop's place in its data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

from lastgood.runtime.capture import RandomStream
from lastgood.runtime.own_order import OwnOrder
from lastgood.storage.schema import StoredPassDraws


class Pass(NamedTuple):
    """A pass that is over: the batches that it drew, and whether the loop left before their end."""

    batches: int
    cut_short: bool


class DataCursor:
    """Which pass over the data `Guard.steps` is in, and how many of its batches have been used.

    Args:
        streams: The random streams that a checkpoint resumes, with text for their states.

    Attributes:
        passes: Those that have begun.
        drawn: The batches of this pass that the loop has been given.
        exhausted: This pass has reached the end of its data.
        order: What the loop has drawn ahead of its passes.
        used: The pass and the count of its batches, at the end of the last attempt.
        resume_at: The `used` of the checkpoint that was resumed.
    """

    def __init__(self, streams: Sequence[RandomStream]) -> None:
        self.order = OwnOrder(streams)
        self.passes = 0
        self.drawn = 0
        self.exhausted = False
        self.used: tuple[int, int] | None = None
        self.resume_at = (0, 0)
        self._resumed_step = 0
        self._earlier: list[Pass | None] = []  # None where a checkpoint did not record it

    @property
    def position(self) -> tuple[int, int]:
        return self.passes, self.drawn

    @property
    def used_pass(self) -> int:
        return self.used[0] if self.used else 0

    @property
    def previous_pass(self) -> Pass | None:
        return self._earlier[self.passes - 2] if self.passes > 1 else None

    @contextmanager
    def at(self, position: tuple[int, int]) -> Iterator[None]:
        """Goes back for a block, for an attempt that ends after the next batch was drawn."""
        now = self.position
        self.passes, self.drawn = position
        try:
            yield
        finally:
            self.passes, self.drawn = now

    def begin_pass(self) -> None:
        if self.passes > len(self._earlier):
            self._earlier.append(Pass(self.drawn, not self.exhausted))
        self.passes += 1
        self.drawn = 0
        self.exhausted = False

    def finished_pass(self, is_iterator: bool) -> Pass | None:
        """The pass that has just begun, as it went before the resume. None if that is unknown."""
        resumed_pass, used = self.resume_at
        each, rest = divmod(self._resumed_step - used, resumed_pass)
        # With no record, passes cut from one iterator are taken to be alike, at a batch a step.
        guess = Pass(each, True) if is_iterator and each > 0 and not rest else None
        return self._earlier[self.passes - 1] or guess

    def end_attempt(self) -> None:
        self.used = (self.passes - 1, self.drawn) if self.passes else None

    def dump_passes(self) -> list[list[int]]:
        """The passes ahead of `used`, with those that are alike counted. -1 is for unknown."""
        earlier = self._earlier[: self.used_pass]
        entries = ([done.batches, int(done.cut_short)] if done else [-1, 0] for done in earlier)
        return [[*entry, len(list(alike))] for entry, alike in groupby(entries)]

    def dump_draws(self) -> list[StoredPassDraws]:
        return self.order.dump(self.used_pass) if self.used else []

    def resume(
        self, used: Sequence[int] | None, step: int, passes: Sequence[Sequence[int]] = ()
    ) -> None:
        """A run that did not use `steps` drew one batch for each attempt."""
        self.passes = 0
        self.resume_at = (used[0], used[1]) if used else (0, step)
        self.used = self.resume_at if used else None
        self._resumed_step = step
        self._earlier = []
        for batches, cut_short, count in passes or [(-1, 0, self.resume_at[0])]:
            self._earlier += [Pass(batches, bool(cut_short)) if batches >= 0 else None] * count
