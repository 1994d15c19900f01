"""When a checkpoint is due."""

import time

_SHORTEST = 10.0  # seconds between timed saves
_TIMED_SHARE = 0.008
_BURST = 10  # attempts after a skip's save in which no other skip is saved
_SKIP_SHARE = 0.05
_SKIP_ALLOWANCE = 5.0  # seconds


class Cadence:
    def __init__(self, every: int | None) -> None:
        self._every = every
        self._began = time.monotonic()
        self._due = self._began + _SHORTEST
        self._last_skip: int | None = None
        self._spent_on_skips = 0.0

    def periodic(self, step: int) -> bool:
        if self._every is None:
            return time.monotonic() >= self._due
        return self._every > 0 and step % self._every == 0

    def steps_to_periodic(self, step: int) -> int | None:
        return self._every - step % self._every if self._every else None

    def after_skip(self, step: int) -> bool:
        if self._last_skip is None:
            return True
        budget = _SKIP_ALLOWANCE + _SKIP_SHARE * (time.monotonic() - self._began)
        return step - self._last_skip >= _BURST and self._spent_on_skips < budget

    def tried(self, step: int, reason: str, seconds: float) -> None:
        self._due = time.monotonic() + max(_SHORTEST, seconds / _TIMED_SHARE)
        if reason == "skip":
            self._last_skip = step
            self._spent_on_skips += seconds
