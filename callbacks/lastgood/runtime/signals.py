"""Turns SIGTERM into an exit that unwinds, and holds signals back while the state is in flux."""

import signal
import threading
from types import FrameType
from typing import Any


class SignalHandler:
    """Between `hold` and `release`, the first signal waits. A second one acts at once.

    If `shared`, the first one waits until all processes have heard of it, and `deliver` it.
    """

    def __init__(self, shared: bool) -> None:
        self.waiting: int | None = None
        self._shared = shared
        self._save_requested = False
        self._previous: dict[int, Any] = {}
        self._holding = False

    def install(self, numbers: tuple[int, ...] = (signal.SIGTERM, signal.SIGINT)) -> None:
        if threading.current_thread() is not threading.main_thread() or self._previous:
            return
        for number in numbers:
            # None is a handler set from C, which could not be put back.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._previous[number] = signal.signal(number, self._handle)

    def uninstall(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        while self._previous:
            number, previous = self._previous.popitem()
            if signal.getsignal(number) == self._handle:
                signal.signal(number, previous)
        if waiting := self.waiting:
            self.waiting = None
            signal.raise_signal(waiting)

    def take_request(self) -> bool:
        """Whether a signal has asked for a save since the last call."""
        requested, self._save_requested = self._save_requested, False
        return requested

    def hold(self) -> None:
        self._holding = True

    def release(self) -> None:
        self._holding = False
        if self.waiting is not None and not self._shared:
            self.deliver(self.waiting)

    def deliver(self, number: int, frame: FrameType | None = None) -> None:
        self.waiting = None
        previous = self._previous.get(number)
        if not callable(previous):
            raise SystemExit(128 + number)
        # The user's own handler may let the run go on, until a scheduler kills it outright.
        self._save_requested = not self._shared
        previous(number, frame)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if (self._holding or self._shared) and self.waiting is None:
            self.waiting = number
        else:
            self.deliver(number, frame)
