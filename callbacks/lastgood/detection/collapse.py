"""Notices a run that loses what it had learnt, without ever going non-finite.

The loss alone cannot show that: it also climbs back for good on new data, under a curriculum and
in a GAN. What sets a divergence apart is that the weights swell while the loss gets worse.
"""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median, quantiles
from typing import Any

from lastgood.detection.spikes import BLOCK

_LEARNT = 0.3  # the least fall of the loss, as a share of its start, that counts as a gain
_GOOD, _BAD = 0.1, 0.6  # shares of the gain that were given back
_WARY_GOOD, _WARY_BAD = 0.04, 0.08  # the same, in a run that has diverged before

# Counts of blocks.
_HOLD = 3  # bad ones in a row before a collapse
_FLAT = 5  # over which a dead model's loss is flat
_RECENT = 30  # within which the weights must swell
_PATIENCE = 25  # in doubt, after which the loss has a new normal if the weights are still
_HORIZON = 200  # the same, whatever the weights do
_LEAD = 2  # by which the weights move before the loss's median does


@dataclass
class CollapseDetector:
    """Follows the median of the last two blocks of losses, called the level.

    Attributes:
        start: The first level, or the last one that was taken as the new normal.
        best: The lowest level since.
        losses, levels, sizes: Since shortly before the last good level.
        doubt: The blocks since that level.
        bad: Of those, the latest ones in a row that were bad.
        found: The evidence, once there is a collapse.
    """

    eager: bool = False
    start: float = 0.0
    best: float = 0.0
    losses: list[float] = field(default_factory=list)
    levels: list[float] = field(default_factory=list)
    sizes: list[float] = field(default_factory=list)
    doubt: int = 0
    bad: int = 0
    found: str | None = None

    def dump(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name != "eager"}
        return {name: list(v) if isinstance(v, list) else v for name, v in own.items()}

    def swelling(self, size: float, blocks: int = _RECENT) -> float:
        """The factor by which weights of this size have grown, over at most that many blocks."""
        before = self.sizes[-blocks:]
        return size / before[0] if before and before[0] > 0 else 1.0

    def passed(self, losses: list[float], size: float, wary: bool) -> None:
        """Takes one block: its losses, and the size of the weights after it.

        `wary` is for a run that has diverged before, where a relapse needs less evidence.
        """
        if not losses:
            self.sizes = [*self.sizes[-_LEAD:], size]
            return
        self.losses += losses
        self.sizes.append(size)
        self.levels.append(level := median(self.losses[-2 * len(losses) :]))
        if len(self.levels) == 1:
            self._begin()
        self.best = min(self.best, level)

        wary = wary and self._learnt
        good, bad = (_WARY_GOOD, _WARY_BAD) if wary else (_GOOD, _BAD)
        self.doubt = self.doubt + 1 if level > self._given_back(good) else 0
        self.bad = self.bad + 1 if self.doubt and level >= self._given_back(bad) else 0
        self.found = self.found or self._evidence(wary)
        still = self.doubt > _PATIENCE and self.swelling(size, _HORIZON) < 1.2
        if (still or self.doubt > _HORIZON) and not self.found:
            self._begin()
        if not self.doubt:
            del self.losses[: -_FLAT * BLOCK], self.levels[: -_LEAD - 1], self.sizes[: -_LEAD - 1]

    @property
    def _learnt(self) -> bool:
        return self.start - self.best > _LEARNT * abs(self.start)

    @property
    def _span(self) -> float:
        """The gain, or for a run with none the size of its loss."""
        return self.start - self.best if self._learnt else abs(self.start)

    def _given_back(self, share: float) -> float:
        return self.best + share * self._span

    def _begin(self) -> None:
        self.start = self.best = self.levels[-1]
        self.doubt = self.bad = 0

    def _evidence(self, wary: bool) -> str | None:
        size, level = self.sizes[-1], self.levels[-1]
        relapse = wary and self.bad >= _HOLD and self.swelling(size) >= 1.2
        if relapse or (self.bad and self._span and self._has_fallen()):
            return (
                f"the loss rose from {self.best:.3g} to {level:.3g}, and the weights' size changed "
                f"{self.swelling(size, _HORIZON):.3g}-fold"
            )
        return None

    def _has_fallen(self) -> bool:
        level, size, span = self.levels[-1], self.sizes[-1], self._span
        earlier, swelling = self.levels[-_HOLD - 1 :][0], self.swelling(size)
        recovering = level < earlier - 0.1 * (earlier - self.best)
        low, high = min(self.levels[-_HOLD:]), max(self.levels[-_HOLD:])
        stuck = self._learnt and low >= self._given_back(_BAD) and not recovering
        untrained = stuck and high <= self.start + span / 2
        if self.eager and stuck:
            return True
        lost_much = untrained and span >= 0.7 * abs(self.start)
        if lost_much and self.swelling(size, _HORIZON) >= 1.5 and self._is_dead():
            return True
        if self._came_with_the_data():
            return untrained and swelling >= 10
        exploded = max(self.losses) >= self.start + 3 * span
        return (exploded and swelling >= 5) or (untrained and not 0.25 < swelling < 2)

    def _came_with_the_data(self) -> bool:
        """Larger targets also make the weights grow, but their first loss is the worst."""
        bad, since = self._given_back(_BAD), self.losses[-(self.doubt + _LEAD) * BLOCK :]
        first = next((a for a, b in pairwise(since) if min(a, b) >= bad), -math.inf)
        return first >= self.start + self._span and first >= max(since) / 4

    def _is_dead(self) -> bool:
        """A model that ignores its input has an untrained one's loss, on every batch."""
        if len(self.losses) < _FLAT * BLOCK:
            return False
        low, middle, high = quantiles(self.losses[-_FLAT * BLOCK :])
        span = self._span
        return -0.15 * span < middle - self.start < 0.5 * span and high - low <= 0.04 * span
