"""Notices a run that loses what it had learnt, without ever going non-finite.

The loss alone cannot show that: it also climbs back for good on new data, under a curriculum and
in a GAN. What sets a divergence apart is that the weights grow while the loss gets worse.

These signs suffice where there are no probes. The gain is the loss's fall from its start.

- The loss has given back most of its gain, and the weights have doubled or fallen to a quarter.
- It has exceeded its start by three times its gain, and they have grown fivefold.
- During a back-off, it has given back a little, and they have grown by a fifth.

A jump whose first loss is its worst is put down to the data, and takes tenfold growth.
"""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from lastgood.detection.spikes import BLOCK

_LEARNT = 0.3  # the least fall of the loss, as a share of its start, that counts as a gain

# Shares of the gain that were given back. The wary ones are for a run that has diverged before.
_GOOD = 0.1
_BAD = 0.6
_WARY_GOOD = 0.04
_WARY_BAD = 0.08

# Counts of blocks.
_HOLD = 3  # bad ones in a row before a collapse
_RECENT = 30  # within which the weights must grow
_PATIENCE = 25  # in doubt, after which the loss has a new normal if the weights are still
_HORIZON = 200  # the same, whatever the weights do
_SUDDEN = 5  # over which the weights are steady, and then swell
_LEAD = 2  # by which the weights move before the loss's median does


@dataclass
class CollapseDetector:
    """Follows the loss's level, which is its median over two blocks, and the weights' norm.

    Attributes:
        start_level: The first level, or the last one that was taken as the new normal.
        best_level: The lowest level since.
        losses, levels, weight_norms: Since shortly before the last good level.
        doubtful_blocks: The blocks since that level.
        bad_blocks: Of those, the latest ones in a row that were bad.
        suspicion: What on the curve looks like a collapse, once something does.
        evidence: What shows the collapse, once that is settled.
    """

    eager: bool = False
    start_level: float = 0.0
    best_level: float = 0.0
    losses: list[float] = field(default_factory=list)
    levels: list[float] = field(default_factory=list)
    weight_norms: list[float] = field(default_factory=list)
    doubtful_blocks: int = 0
    bad_blocks: int = 0
    evidence: str | None = None
    suspicion: str | None = None

    def growth(self, weight_norm: float, blocks: int = _RECENT) -> float:
        """The factor by which weights of this norm have grown, over at most that many blocks."""
        before = self.weight_norms[-blocks:]
        return weight_norm / before[0] if before and before[0] > 0 else 1.0

    def add_block(self, losses: list[float], weight_norm: float, wary: bool) -> None:
        """Takes one block's losses, and the weights' mean norm after it.

        `wary` is for a run that has diverged before, where a relapse needs less evidence.
        """
        if not losses:
            self.weight_norms = [*self.weight_norms[-2 * _SUDDEN :], weight_norm]
            return
        self.losses += losses
        self.weight_norms.append(weight_norm)
        level = median(self.losses[-2 * len(losses) :])
        self.levels.append(level)
        if len(self.levels) == 1:
            self._take_as_normal()
        self.best_level = min(self.best_level, level)

        wary = wary and self.has_learnt
        doubtful = level > self._given_back(_WARY_GOOD if wary else _GOOD)
        bad = doubtful and level >= self._given_back(_WARY_BAD if wary else _BAD)
        self.doubtful_blocks = self.doubtful_blocks + 1 if doubtful else 0
        self.bad_blocks = self.bad_blocks + 1 if bad else 0
        self.suspicion = self.suspicion or self._find_signs(wary)
        if self.eager:
            self.evidence = self.evidence or self.suspicion
        still = self.doubtful_blocks > _PATIENCE and self.growth(weight_norm, _HORIZON) < 1.2
        if (still or self.doubtful_blocks > _HORIZON) and not (self.suspicion or self.evidence):
            self._take_as_normal()
        if not self.doubtful_blocks:
            del self.losses[: -(_LEAD + 1) * BLOCK]
            del self.levels[: -_LEAD - 1]
            del self.weight_norms[: -_LEAD - 1]

    def take_sudden_growth(self) -> float | None:
        """With no loss to go by: the factor by which steady weights have just doubled or more."""
        norms = self.weight_norms
        if self.levels or len(norms) <= 2 * _SUDDEN or not norms[0]:
            return None
        first, middle, last = norms[::_SUDDEN]
        if middle > 1.2 * first or last < 2 * middle or not middle:
            return None
        del norms[:-1]
        return last / middle

    @property
    def has_learnt(self) -> bool:
        return self.start_level - self.best_level > _LEARNT * abs(self.start_level)

    @property
    def _gain(self) -> float:
        """How far the loss has fallen. A run that has learnt nothing uses its loss's magnitude."""
        return self.start_level - self.best_level if self.has_learnt else abs(self.start_level)

    def _given_back(self, share: float) -> float:
        """The level at which that share of the gain is lost."""
        return self.best_level + share * self._gain

    def _take_as_normal(self) -> None:
        self.start_level = self.levels[-1]
        self.best_level = self.levels[-1]
        self.doubtful_blocks = 0
        self.bad_blocks = 0

    def _find_signs(self, wary: bool) -> str | None:
        weight_norm = self.weight_norms[-1]
        relapse = wary and self.bad_blocks >= _HOLD and self.growth(weight_norm) >= 1.2
        if relapse or (self.bad_blocks and self._gain and self._has_collapsed()):
            return (
                f"the loss rose from {self.best_level:.3g} to {self.levels[-1]:.3g}, and the "
                f"weights' size changed {self.growth(weight_norm, _HORIZON):.3g}-fold"
            )
        return None

    def _has_collapsed(self) -> bool:
        gain = self._gain
        earlier = self.levels[-_HOLD - 1 :][0]
        latest = self.levels[-_HOLD:]
        recovering = latest[-1] < earlier - 0.1 * (earlier - self.best_level)
        stuck = self.has_learnt and min(latest) >= self._given_back(_BAD) and not recovering
        if self.eager and stuck:
            return True
        untrained = stuck and max(latest) <= self.start_level + gain / 2
        growth = self.growth(self.weight_norms[-1])
        if self._came_with_the_data():
            return untrained and growth >= 10
        exploded = max(self.losses) >= self.start_level + 3 * gain
        return (exploded and growth >= 5) or (untrained and not 0.25 < growth < 2)

    def _came_with_the_data(self) -> bool:
        """Larger targets also make the weights grow, but their first loss is the worst."""
        bad_level = self._given_back(_BAD)
        since = self.losses[-(self.doubtful_blocks + _LEAD) * BLOCK :]
        first = next((a for a, b in pairwise(since) if min(a, b) >= bad_level), -math.inf)
        return first >= self.start_level + self._gain and first >= max(since) / 4
