"""When a checkpoint is due."""

import time

# Timed saves.
_MIN_INTERVAL_S = 10.0
_TIMED_SHARE = 0.008  # of the run's time
_BACKGROUND_COST = 0.25  # the share of a background save's time that training is taken to lose

# Saves after a skip.
_SKIP_GAP = 10  # attempts after one in which there is no other
_SKIP_SHARE = 0.05  # of the run's time
_SKIP_ALLOWANCE_S = 5.0


class SaveSchedule:
    """Spaces saves by `every` attempts, or with None by what the last one cost."""

    def __init__(self, every: int | None) -> None:
        self._every = every
        self._began = time.monotonic()
        self._due_at = self._began + _MIN_INTERVAL_S
        self._last_skip: int | None = None
        self._spent_on_skips = 0.0

    def due_by_time(self) -> bool:
        return self._every is None and time.monotonic() >= self._due_at

    def due_by_count(self, before: int, step: int) -> bool:
        """Whether the count has reached a multiple of `every` in going from `before` to `step`."""
        return bool(self._every and step // self._every > before // self._every)

    def due_after_skip(self, step: int) -> bool:
        if self._last_skip is None:
            return True
        budget = _SKIP_ALLOWANCE_S + _SKIP_SHARE * (time.monotonic() - self._began)
        return step - self._last_skip >= _SKIP_GAP and self._spent_on_skips < budget

    def steps_until_due(self, step: int) -> int | None:
        return self._every - step % self._every if self._every else None

    def record_save(self, step: int, reason: str, paused_s: float, writing_s: float) -> None:
        """Takes the time that training waited for a save, and the time that its write took."""
        cost = paused_s + _BACKGROUND_COST * writing_s if writing_s > paused_s else paused_s
        self._due_at = time.monotonic() + max(_MIN_INTERVAL_S, cost / _TIMED_SHARE)
        if reason == "skip":
            self._last_skip = step
            self._spent_on_skips += paused_s
