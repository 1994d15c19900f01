"""Turns SIGTERM into an exit that unwinds, and holds signals back while the state is in flux."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any


class SignalHandler:
    """Delays signals. While it is entered with `with`, the first one waits until the block ends.

    A second signal acts at once. With several processes the first one always waits, until all
    ranks have heard of it and call `deliver`.

    Attributes:
        waiting: The signal that is being delayed.
    """

    def __init__(self, several_processes: bool) -> None:
        self.waiting: int | None = None
        self._several_processes = several_processes
        self._save_requested = False
        self._previous: dict[int, Any] = {}
        self._depth = 0

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if self.waiting is not None and not (self._depth or self._several_processes):
            self.deliver(self.waiting)

    @contextmanager
    def installed(self, numbers: Sequence[int]) -> Iterator[None]:
        """Handles these signals for a block. Only the main thread can."""
        if threading.current_thread() is not threading.main_thread() or self._previous:
            yield
            return
        for number in numbers:
            # None is a handler set from C, which could not be put back.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._previous[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            if threading.current_thread() is threading.main_thread():
                self._uninstall()

    def take_save_request(self) -> bool:
        """Whether a signal has asked for a save since the last call."""
        requested = self._save_requested
        self._save_requested = False
        return requested

    def deliver(self, number: int, frame: FrameType | None = None) -> None:
        self.waiting = None
        previous = self._previous.get(number)
        if not callable(previous):
            raise SystemExit(128 + number)
        # The user's own handler may let the run go on, until a scheduler kills it outright.
        self._save_requested = not self._several_processes
        previous(number, frame)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if (self._depth or self._several_processes) and self.waiting is None:
            self.waiting = number
        else:
            self.deliver(number, frame)

    def _uninstall(self) -> None:
        while self._previous:
            number, previous = self._previous.popitem()
            if signal.getsignal(number) == self._handle:
                signal.signal(number, previous)
        waiting = self.waiting
        if waiting:
            self.waiting = None
            signal.raise_signal(waiting)
