"""Turns SIGTERM into an exit that unwinds, and holds signals back while the state is in flux."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], object]

_STOPPING = (signal.SIGTERM, signal.SIGINT)
# What schedulers and users send to ask for a save. These are held if they have a handler.
_REQUESTS = [
    getattr(signal, name)
    for name in ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGQUIT", "SIGXCPU", "SIGURG")
    if hasattr(signal, name)
]

_LOOP_GRACE_S = 3.0  # for the loop to reach its next batch
_RANKS_GRACE_S = 20.0  # for a requeue signal to reach the other ranks with a step
# A scheduler and a launcher each pass a signal on, so only a later repeat means "at once".
_REPEAT_AFTER_S: dict[int, float] = {signal.SIGINT: 0.5, signal.SIGTERM: 60.0}
_ECHO_S = 10.0  # after the ranks have acted on a signal, in which its copies are dropped

_installed: list["SignalHandler"] = []


class SignalHandler:
    """Delays signals. While it is entered with `with`, all wait until the block ends.

    With several processes, those given to `installed` wait until all ranks have heard of them and
    call `deliver`. A signal that ends the process, and is repeated after a while, acts at once.

    Attributes:
        waits_for_loop: A signal that ends the process waits a little for a call to `release`.
        cut_short: A repeated signal has broken into a block, so the state may be half made.
        save_requested: A signal has asked for a save, and none has taken that request.
    """

    def __init__(self, several_processes: bool) -> None:
        self.waits_for_loop = False
        self.cut_short = False
        self.save_requested = False
        self._several_processes = several_processes
        self._given: Sequence[int] = ()
        self._replacements: Mapping[int, Handler] = {}
        self._previous: dict[int, Any] = {}
        self._waiting: dict[int, float] = {}  # since when
        self._delivered: dict[int, float] = {}
        self._timers: dict[int, threading.Timer] = {}
        self._timed_out: set[int] = set()  # whose timer has sent them again
        self._overdue: set[int] = set()
        self._depth = 0
        self._in_step = False

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if self._waiting:
            self._deliver_due()

    def hold_handlers(self, held: bool) -> None:
        """While a step is under way other code's handlers wait, since they may save the state."""
        self._in_step = held
        if self._waiting and not held:
            self._deliver_due()

    def end_step(self, was_entered: bool) -> None:
        """Lets go of the handlers, and leaves the block that the step's update has entered."""
        self._in_step = False
        self._depth -= was_entered
        if self._waiting:
            self._deliver_due()

    @contextmanager
    def installed(
        self, numbers: Sequence[int], replacements: Mapping[int, Handler] | None = None
    ) -> Iterator[None]:
        """A block in which these signals act only where the run can be saved, on all ranks alike.

        One with no handler unwinds the stack. `replacements` are called in place of the handlers
        that were there. Only the main thread can handle signals.
        """
        if not _is_main_thread() or self._given:
            yield
            return
        self._given = numbers
        self._replacements = replacements or {}
        self._delivered = {}
        _installed.append(self)
        for number in numbers:
            # None is a handler set from C, which could not be put back.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._previous[number] = signal.signal(number, self._handle)
        self.adopt_handlers()
        try:
            yield
        finally:
            if _is_main_thread():
                self._uninstall()

    def adopt_handlers(self) -> None:
        """Also holds the signals that have been given a handler since `installed`."""
        if self._given and _is_main_thread():
            for number in _REQUESTS:
                if number not in self._previous and callable(signal.getsignal(number)):
                    self._previous[number] = signal.signal(number, self._handle)

    @property
    def has_delivered(self) -> bool:
        """Whether a handler has been called since `installed`."""
        return bool(self._delivered)

    def is_waiting(self, number: int | None) -> bool:
        return number in self._waiting

    @property
    def requeue_signal(self) -> int | None:
        """The one given to `installed` that does not stop the run."""
        return next((number for number in self._given if number not in _STOPPING), None)

    def take_save_request(self) -> bool:
        """Whether a signal has asked for a save since the last call."""
        requested = self.save_requested
        self.save_requested = False
        return requested

    def release(self) -> None:
        """Lets the signals act that have waited for the loop."""
        if self._waiting and not self._several_processes:
            self._overdue.update(self._waiting)
            self._deliver_due()

    def deliver(self, number: int, frame: FrameType | None = None) -> None:
        self._waiting.pop(number, None)
        self._overdue.discard(number)
        self._delivered[number] = time.monotonic()
        if number in self._timers:
            self._timers[number].cancel()
        handler = self._handler_of(number)
        if not callable(handler):
            raise SystemExit(128 + number)
        # The user's own handler may let the run go on, until a scheduler kills it outright.
        if number in self._given and not self._several_processes:
            self.save_requested = True
        handler(number, frame)

    def leave_to_parent(self) -> None:
        """In a forked child, which takes no steps, and so would never act on a signal."""
        for number in self._replacements.keys() & self._previous.keys():
            self._previous[number] = signal.SIG_DFL
        self._waiting = {}
        self._timers = {}
        self._restore_handlers()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if number in self._timed_out:
            self._timed_out.discard(number)
            # Between ranks, a step that is under way will carry it.
            if number in self._waiting and not (self._is_agreed(number) and self._in_step):
                self._overdue.add(number)
        elif number in self._waiting:
            insists = now - self._waiting[number] > _REPEAT_AFTER_S.get(number, 0)
            if insists and self._ends_process(number):
                self.cut_short = self._depth > 0
                self.deliver(number, frame)
        elif not self._is_echo(number, now):
            self._waiting[number] = now
            self._start_timer(number)
        self._deliver_due(frame)

    def _deliver_due(self, frame: FrameType | None = None) -> None:
        for number in list(self._waiting):
            held = self._depth or (self._in_step and not self._ends_process(number))
            patient = self._is_agreed(number) or self._awaits_loop(number)
            if number in self._waiting and not held and (number in self._overdue or not patient):
                self.deliver(number, frame)

    def _handler_of(self, number: int) -> Any:
        return self._replacements.get(number) or self._previous.get(number)

    def _ends_process(self, number: int) -> bool:
        handler = self._handler_of(number)
        return not callable(handler) or handler is signal.default_int_handler

    def _is_agreed(self, number: int) -> bool:
        return self._several_processes and number in self._given

    def _awaits_loop(self, number: int) -> bool:
        return self.waits_for_loop and self._ends_process(number)

    def _is_echo(self, number: int, now: float) -> bool:
        recent = now - self._delivered.get(number, -_ECHO_S) < _ECHO_S
        return recent and self._is_agreed(number) and number != signal.SIGINT

    def _start_timer(self, number: int) -> None:
        """The next step may be a whole validation away, which a scheduler does not wait for."""
        if self._is_agreed(number):
            grace = None if number in _STOPPING else _RANKS_GRACE_S
        else:
            grace = _LOOP_GRACE_S if self._awaits_loop(number) else None
        if grace is not None:
            timer = threading.Timer(grace, self._time_out, [number])
            timer.daemon = True
            self._timers[number] = timer
            timer.start()

    def _time_out(self, number: int) -> None:
        self._timed_out.add(number)
        main = threading.main_thread().ident
        if main and hasattr(signal, "pthread_kill"):
            signal.pthread_kill(main, number)  # which also ends a sleep
        else:
            signal.raise_signal(number)

    def _uninstall(self) -> None:
        """A signal that is still waiting acts now."""
        while self._timers:
            _, timer = self._timers.popitem()
            timer.cancel()
            timer.join()
        try:
            for number in list(self._waiting):
                self.deliver(number)
        finally:
            self._waiting = {}
            self._restore_handlers()

    def _restore_handlers(self) -> None:
        self._given = ()
        if self in _installed:
            _installed.remove(self)
        while self._previous:
            number, previous = self._previous.popitem()
            if signal.getsignal(number) == self._handle:
                signal.signal(number, previous)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _after_fork() -> None:
    # Guards that are nested have each taken the handler of the one before.
    while _installed:
        _installed[-1].leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
