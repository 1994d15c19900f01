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
from lastgood.runtime import _compat
from lastgood.runtime.cursor import DataCursor, Pass
from lastgood.runtime.run import Run

T = TypeVar("T")

log = logging.getLogger("lastgood")


class LoopGuard(ABC):
    """The base of `lastgood.torch.Guard` and `lastgood.flax.Guard`."""

    _maker: tuple[int, int] | None = None  # the process and thread, once the guard is made

    def __init__(self, run: Run, cursor: DataCursor) -> None:
        self._run = run
        self._cursor = cursor
        self._signal_handlers = ExitStack()
        self._closed = False
        self._left_at: tuple[int, int] | None = None  # in the code, until the next pass begins
        self._left_before_resume: list[int] | None = None
        self._maker = os.getpid(), threading.get_ident()
        run.directory.allow_takeover(self.close)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """A guard that is dropped frees its folder, with no last save."""
        if is_finalizing():  # by then, this module's names may be gone
            return
        if self._maker == (os.getpid(), threading.get_ident()) and not self._closed:
            self._run.close()

    @property
    def step(self) -> int:
        """The index of the next attempt. Rejected ones count."""
        return self._run.state.step

    @property
    def last_incident(self) -> Incident | None:
        """The incident of the last attempt, or None if that was healthy."""
        return self._run.state.last_incident

    @property
    def counters(self) -> dict[str, float]:
        """The run's figures for TensorBoard or W&B, under names that begin with `lastgood/`.

        They are `skips`, `rollbacks`, `refused_saves`, `lr_scale` and `steps_since_checkpoint`, and
        once they are measured `gradient_norm`, ahead of any clipping, and `weight_size`.

        Example:
            >>> guard.counters["lastgood/rollbacks"]
            0
        """
        return self._run.state.metrics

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
        self._left_at = None
        self._begin_pass()
        if this_pass <= resumed_pass and cursor.used:
            cursor.order.repeat_pass(this_pass, data, is_used=this_pass == resumed_pass)
        else:
            cursor.order.begin_pass(this_pass, data, cursor.used_pass)
        if this_pass < resumed_pass:
            log.info("Pass %d over the data was finished before the resume.", this_pass)
            done = cursor.finished_pass(isinstance(data, Iterator))
            self._skip_pass(data, done.batches if done and done.cut_short else None)
            cursor.order.await_pass(cursor.passes)
            return
        start = used if this_pass == resumed_pass else 0
        cursor.drawn = start
        was_left = start > 0 and (
            self._is_left_as_before() or self._place() == self._left_before_resume
        )
        batches = self._batches(data, start)
        batches = self._follow(data, iter(()) if was_left else batches, start)
        try:
            for index, batch in enumerate(batches, start):
                cursor.drawn = index + 1
                yield index, batch
        except GeneratorExit:
            self._note_leaving(this_pass, _compat.place_of_leaving())
            raise
        finally:
            if self._run.state.is_training and cursor.passes == this_pass + 1:
                cursor.order.await_pass(cursor.passes)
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
        self._run.directory.allow_takeover(None)
        handlers = self._run.signals.installed((signal.SIGTERM, signal.SIGINT))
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
        self._run.save_last(reason, intact)

    @contextmanager
    def _resuming(self, digest: Callable[[], int]) -> Iterator[Path | str | None]:
        """A block that starts the run. It is given the file to resume from, if there is one.

        If the loop has itself loaded a newer save that the guard has passed, the block is given
        the notes on that. `digest` gives that of the state which the loop has.
        """
        self._require_open()
        with self._run.starting():
            notes = self._run.directory.passed_notes(digest)
            found = None if notes else self._run.directory.resume_point()
            self._cursor.order.load([])
            if found is None:
                yield notes
                return
            with found.checkpoint.folder.fetched() as folder:
                yield folder / found.entry
            self._left_before_resume = self._run.directory.left_pass()

    def _place(self) -> list[int]:
        return [self.step, self._cursor.passes - 1, self._cursor.drawn]

    def _is_left_as_before(self) -> bool:
        """A loop that leaves each pass after so many steps has made all those of this one."""
        return self._cursor.previous_pass == Pass(self._cursor.drawn, cut_short=True)

    def _note_leaving(self, this_pass: int, place: tuple[int, int] | None) -> None:
        """Lets a resume after a crash know that the loop would take no more of this pass."""
        is_open = self._run.state.is_training and self._cursor.passes == this_pass + 1
        if place and is_open and not (self._is_left_as_before() or self._run.state.in_forked_child):
            self._left_at = place
            self._run.directory.record_left_pass(self._place())

    def _has_left_to_stop(self, error: BaseException | None) -> bool:
        """A loop that breaks off its pass to end the run wants the rest of that pass later."""
        if self._left_at is None:
            return False
        return (
            error is None or self._is_own_exit(error) or _compat.came_through(error, self._left_at)
        )

    def _is_own_exit(self, error: BaseException) -> bool:
        """Whether the loop has asked for the exit, and not a signal."""
        return isinstance(error, SystemExit) and not self._run.signals.has_delivered

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("This Guard is closed, so it would protect nothing. Make a new one.")

    def _close(self, error: BaseException | None) -> None:
        if self._closed:
            return
        self._closed = True
        if self._run.state.in_forked_child:
            return
        self._run.await_rest(False)
        with self._signal_handlers, self._run.signals:
            try:
                if self._has_left_to_stop(error):
                    self._run.directory.record_left_pass(None)
                intact = self._end_open_step(error)
                with ending_with(error):
                    self._save_last("interrupt" if error else "end", intact)
            finally:
                self._run.close(finished=error is None)
