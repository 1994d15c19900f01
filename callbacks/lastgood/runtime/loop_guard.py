"""What the guards for hand-written loops share: their life cycle, and `steps`."""

import logging
import os
import signal
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from lastgood.core.errors import ending_with
from lastgood.core.incident import Incident
from lastgood.runtime.controller import Controller
from lastgood.runtime.cursor import DataCursor, Pass

T = TypeVar("T")

log = logging.getLogger("lastgood")


class LoopGuard(ABC):
    """The base of `lastgood.torch.Guard` and `lastgood.flax.Guard`."""

    _maker: tuple[int, int] | None = None  # the process and thread, once the guard is made

    def __init__(self, controller: Controller, cursor: DataCursor) -> None:
        self._controller = controller
        self._cursor = cursor
        self._signal_handlers = ExitStack()
        self._closed = False
        self._maker = os.getpid(), threading.get_ident()
        controller.allow_takeover(self.close)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """A guard that is dropped frees its folder, with no last save."""
        if is_finalizing():  # by then, this module's names may be gone
            return
        if self._maker == (os.getpid(), threading.get_ident()) and not self._closed:
            self._controller.close()

    @property
    def step(self) -> int:
        """The index of the next attempt. Rejected ones count."""
        return self._controller.step

    @property
    def last_incident(self) -> Incident | None:
        """The incident of the last attempt, or None if that was healthy."""
        return self._controller.last_incident

    @property
    def counters(self) -> dict[str, float]:
        """The run's skips, rollbacks, refused saves and back-off, for TensorBoard or W&B.

        Example:
            >>> sorted(guard.counters)
            ['lastgood/lr_scale', 'lastgood/refused_saves', 'lastgood/rollbacks', 'lastgood/skips']
        """
        return self._controller.metrics()

    def steps(self, data: Iterable[T]) -> Iterator[tuple[int, T]]:
        """`enumerate(data)`, but past the batches that a resumed run has already used.

        Each call is one pass. After a resume, the passes that were finished yield nothing.

        Args:
            data: Any iterable of batches, such as a `DataLoader`.

        Yields:
            Each batch's index in this pass, and the batch.

        Example:
            >>> list(guard.steps(["first", "second"]))
            [(0, 'first'), (1, 'second')]
        """
        cursor = self._cursor
        resumed_pass, used = cursor.resume_at
        this_pass = cursor.passes
        cursor.begin_pass()
        self._begin_pass()
        if this_pass < resumed_pass:
            log.info("Pass %d over the data was finished before the resume.", this_pass)
            done = cursor.finished_pass(isinstance(data, Iterator))
            self._skip_pass(data, done.batches if done and done.cut_short else None)
            return
        start = used if this_pass == resumed_pass else 0
        cursor.drawn = start
        # A loop that leaves each pass after so many steps had made all those of this one.
        was_left = start > 0 and cursor.previous_pass == Pass(start, cut_short=True)
        batches = self._batches(data, start)
        batches = self._follow(data, iter(()) if was_left else batches, start)
        for index, batch in enumerate(batches, start):
            cursor.drawn = index + 1
            yield index, batch
        cursor.exhausted = not was_left

    def close(self) -> None:
        """Saves the last finite state, and ends the run. Leaving the `with` block does the same.

        Raises:
            OSError: That save has failed, and so have the tries in the half minute after it.

        Example:
            >>> guard.close()
        """
        self._close(None)

    def __enter__(self) -> Self:
        self._require_open()
        self._controller.allow_takeover(None)
        handlers = self._controller.handle_signals((signal.SIGTERM, signal.SIGINT))
        self._signal_handlers.enter_context(handlers)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(error)

    @abstractmethod
    def _end_open_step(self, error: BaseException | None) -> bool:
        """Ends any step that is under way, and says whether the live state is whole."""

    def _begin_pass(self) -> None:  # noqa: B027
        """Called at the start of each pass over the data, finished or not."""

    def _skip_pass(self, data: Iterable[Any], count: int | None) -> None:
        """Draws `count` batches, or all, to move a generator and its shuffling to where it was."""
        if not isinstance(data, Sequence):
            for _ in islice(data, count):
                pass

    def _batches(self, data: Iterable[T], start: int) -> Iterator[T]:
        """The batches from `start` on. The earlier ones are drawn before this returns."""
        batches = iter(data)
        for _ in islice(batches, start):
            pass
        return batches

    def _follow(self, data: Iterable[T], batches: Iterator[T], start: int) -> Iterator[T]:
        """`batches`, through which a front end may act on each draw."""
        return batches

    def _save_last(self, reason: str, intact: bool) -> None:
        self._controller.save_last(reason, intact)

    @contextmanager
    def _resuming(self, digest: Callable[[], int]) -> Iterator[Path | str | None]:
        """A block that starts the run. It is given the file to resume from, if there is one.

        If the loop has itself loaded a newer save that the guard has passed, the block is given
        the notes on that. `digest` gives that of the state which the loop has.
        """
        self._require_open()
        with self._controller.starting():
            notes = self._controller.passed_notes(digest)
            found = None if notes else self._controller.resume_point()
            if found is None:
                yield notes
                return
            with found.checkpoint.folder.fetched() as folder:
                yield folder / found.entry

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("This Guard is closed, so it would protect nothing. Make a new one.")

    def _close(self, error: BaseException | None) -> None:
        if self._closed:
            return
        self._closed = True
        if self._controller.in_forked_child:
            return
        self._controller.defer_saves(False)
        with self._signal_handlers, self._controller.hold_signals():
            try:
                intact = self._end_open_step(error)
                with ending_with(error):
                    self._save_last("interrupt" if error else "end", intact)
                if error is None:
                    self._controller.warn_if_nothing_was_trained()
            finally:
                self._controller.close()
