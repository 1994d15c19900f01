"""When a checkpoint is due."""

import math
import time

# Timed saves.
_MIN_INTERVAL_S = 10.0
_MAX_INTERVAL_S = 1800.0
_MAX_FIRST_INTERVAL_S = 300.0  # while only one save has been timed
_TIMED_SHARE = 0.008  # of the run's time
_BACKGROUND_COST = 0.25  # the share of a background save's time that training is taken to lose

# The wait after a failed save, which doubles with each further one.
_MAX_RETRY_S = 120.0

# The waits between the tries at a save that nothing follows: a run's trial, or its last one.
RETRY_PAUSES_S = (1.0, 2.0, 4.0, 8.0, 16.0)
HURRIED_RETRIES = 3  # of those, where a signal or an error has ended the run

# Saves after a skip.
_SKIP_GAP = 10  # attempts after one in which there is no other
_SKIP_SHARE = 0.05  # of the run's time
_SKIP_ALLOWANCE_S = 5.0

# Copies that are kept in reserve.
_RESERVE_SHARE = 0.005
_RESERVE_ALLOWANCE_S = 1.0


class SaveSchedule:
    """Spaces saves by `every` attempts, or with None by what they cost. A failed one is retried.

    Attributes:
        due_at: The time before which no save is due but by count.
    """

    def __init__(self, every: int | None) -> None:
        self._every = every
        self._began = time.monotonic()
        self.due_at = math.inf
        self._patience_s = 0.0
        self._last_cost: float | None = None
        self._retry_s = _MIN_INTERVAL_S
        self._last_skip: int | None = None
        self._spent_on_skips = 0.0
        self._spent_on_reserves = 0.0
        self._wait_if_timed(_MIN_INTERVAL_S)

    def due_by_time(self, may_wait: bool) -> bool:
        """With `may_wait`, a save that copies the state is due only after twice its interval."""
        return time.monotonic() >= self.due_at + (self._patience_s if may_wait else 0.0)

    def due_by_count(self, before: int, step: int) -> bool:
        """Whether the count has reached a multiple of `every` in going from `before` to `step`."""
        return bool(self._every and step // self._every > before // self._every)

    def due_after_skip(self, step: int) -> bool:
        if self._last_skip is None:
            return True
        budget = _SKIP_ALLOWANCE_S + _SKIP_SHARE * (time.monotonic() - self._began)
        return step - self._last_skip >= _SKIP_GAP and self._spent_on_skips < budget

    def affords_reserve(self) -> bool:
        budget = _RESERVE_ALLOWANCE_S + _RESERVE_SHARE * (time.monotonic() - self._began)
        return self._spent_on_reserves < budget

    def steps_until_due(self, step: int) -> int | None:
        return self._every - step % self._every if self._every else None

    def record_wait(self, step: int, reason: str, paused_s: float) -> None:
        """Takes the time that training waited for a save, whatever became of it."""
        if reason == "skip":
            self._last_skip = step
            self._spent_on_skips += paused_s

    def record_reserve(self, paused_s: float) -> None:
        self._spent_on_reserves += paused_s

    def record_save(self, paused_s: float, writing_s: float, copied: bool) -> None:
        """Takes the times of a save that succeeded. It takes two slow ones to space saves out."""
        cost = paused_s + _BACKGROUND_COST * writing_s if writing_s > paused_s else paused_s
        if self._last_cost is None:
            interval = min(cost / _TIMED_SHARE, _MAX_FIRST_INTERVAL_S)
        else:
            interval = min(min(cost, self._last_cost) / _TIMED_SHARE, _MAX_INTERVAL_S)
        self._last_cost = cost
        self._retry_s = _MIN_INTERVAL_S
        interval = max(_MIN_INTERVAL_S, interval)
        self._patience_s = min(interval, _MAX_INTERVAL_S - interval) if copied else 0.0
        self._wait_if_timed(interval)

    def record_failure(self) -> None:
        self._patience_s = 0.0
        self.due_at = time.monotonic() + self._retry_s
        self._retry_s = min(2 * self._retry_s, _MAX_RETRY_S)

    def record_refusal(self) -> None:
        """A state that is not finite would otherwise be offered again at every step."""
        self._wait_if_timed(_MIN_INTERVAL_S)

    def _wait_if_timed(self, seconds: float) -> None:
        self.due_at = time.monotonic() + seconds if self._every is None else math.inf
