"""What the two hand-written-loop guards share: their life cycle, and their place in the data."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from lastgood.core.incident import Incident
from lastgood.runtime.controller import Controller

T = TypeVar("T")

log = logging.getLogger("lastgood")


class DataCursor:
    """Which pass over the data `steps` is in, and how many of its batches attempts have used."""

    def __init__(self) -> None:
        self.passes = 0
        self.drawn = 0
        self.used: tuple[int, int] | None = None
        self.resume_at = (0, 0)

    @property
    def place(self) -> tuple[int, int]:
        return self.passes, self.drawn

    @contextmanager
    def at(self, place: tuple[int, int]) -> Iterator[None]:
        """For an attempt that ends when the loop has drawn the next batch already."""
        now, (self.passes, self.drawn) = self.place, place
        try:
            yield
        finally:
            self.passes, self.drawn = now

    def attempt_ended(self) -> None:
        self.used = (self.passes - 1, self.drawn) if self.passes else None

    def resume(self, used: Sequence[int] | None, step: int) -> None:
        """A run that did not use `steps` drew one batch for each attempt."""
        self.passes = 0
        self.resume_at = (used[0], used[1]) if used else (0, step)


class LoopGuard(ABC):
    def __init__(self, run: Controller, cursor: DataCursor) -> None:
        run.record.lock()
        self._run = run
        self._cursor = cursor
        self._signals = run.signals
        self._closed = False

    @property
    def step(self) -> int:
        """The index of the next attempt. Rejected ones count."""
        return self._run.step

    @property
    def last_incident(self) -> Incident | None:
        """The incident of the last attempt, or None if that was healthy."""
        return self._run.last_incident

    def steps(self, data: Iterable[T]) -> Iterator[tuple[int, T]]:
        """`enumerate(data)`, but past the batches that a resumed run has already used.

        Each call is one pass. After a resume, the passes that were finished yield nothing.
        """
        cursor = self._cursor
        this, (resumed, used) = cursor.passes, cursor.resume_at
        cursor.passes += 1
        if this < resumed:
            log.info("Pass %d over the data was finished before the resume.", this)
            self._pass_over(data)
            return
        start = cursor.drawn = used if this == resumed else 0
        for index, batch in enumerate(self._batches(data, start), start):
            cursor.drawn = index + 1
            yield index, batch

    def close(self) -> None:
        """Saves the last finite state, and ends the run."""
        self._close(None)

    def __enter__(self) -> Self:
        self._require_open()
        self._signals.install()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(error)

    @abstractmethod
    def _wind_down(self, interrupted: bool) -> bool:
        """Ends any open attempt, and says whether the live state is whole."""

    def _pass_over(self, data: Iterable[Any]) -> None:
        # Drawing the batches moves a generator, and whatever shuffles for it, to where it was.
        if not isinstance(data, Sequence):
            for _ in data:
                pass

    def _batches(self, data: Iterable[T], start: int) -> Iterator[T]:
        """The batches from `start` on. The earlier ones are drawn before this returns."""
        batches = iter(data)
        for _ in islice(batches, start):
            pass
        return batches

    @contextmanager
    def _resume_point(self) -> Iterator[Path | None]:
        """The file to resume from. A start that fails leaves the folder free for another."""
        self._require_open()
        self._run.saves.wait()
        try:
            if found := self._run.record.resume_point():
                with found[0].folder.fetched() as folder:
                    yield folder / found[1]
            else:
                yield None
        except BaseException:
            self._run.record.unlock()
            raise

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("This Guard is closed, so it would protect nothing. Make a new one.")

    def _close(self, error: BaseException | None) -> None:
        if self._closed:
            return
        self._closed = True
        self._signals.hold()
        try:
            intact = self._wind_down(error is not None)
            self._run.endings.finish("interrupt" if error else "end", intact)
        finally:
            self._run.release()
            try:
                self._signals.release()
            finally:
                self._signals.uninstall()
