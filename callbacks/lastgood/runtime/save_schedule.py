"""When a checkpoint is due."""

import time

_SHORTEST = 10.0  # seconds between timed saves
_TIMED_SHARE = 0.008
_BACKGROUND = 0.25  # the share of a background save's time that training is taken to lose
_BURST = 10  # attempts after a skip's save in which no other skip is saved
_SKIP_SHARE = 0.05
_SKIP_ALLOWANCE = 5.0  # seconds


class SaveSchedule:
    def __init__(self, every: int | None) -> None:
        self._every = every
        self._began = time.monotonic()
        self._due = self._began + _SHORTEST
        self._last_skip: int | None = None
        self._spent_on_skips = 0.0

    def by_time(self) -> bool:
        return self._every is None and time.monotonic() >= self._due

    def by_count(self, step: int) -> bool:
        return bool(self._every and step % self._every == 0)

    def steps_to_periodic(self, step: int) -> int | None:
        return self._every - step % self._every if self._every else None

    def after_skip(self, step: int) -> bool:
        if self._last_skip is None:
            return True
        budget = _SKIP_ALLOWANCE + _SKIP_SHARE * (time.monotonic() - self._began)
        return step - self._last_skip >= _BURST and self._spent_on_skips < budget

    def tried(self, step: int, reason: str, paused: float, writing: float) -> None:
        """`paused` is the time that training waited, and `writing` the time that the write took."""
        cost = paused + _BACKGROUND * writing if writing > paused else paused
        self._due = time.monotonic() + max(_SHORTEST, cost / _TIMED_SHARE)
        if reason == "skip":
            self._last_skip = step
            self._spent_on_skips += paused
