"""The cheap statistics that raise a doubt about a run, and the test by which a probe settles it.

A loss curve cannot tell a worse model from harder data. The loss of older weights on the same
batches can, but each such probe costs a forward pass.

The level is the loss's median over two blocks, and a setback is measured from the best snapshot's.
It is a collapse if that snapshot's weights are better on 7 of 8 batches, by the share in doubt.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any, Literal

from lastgood.detection.spikes import BLOCK

# Shares of a baseline's `scale` by which the loss is worse.
_AS_GOOD = 0.02
SLIGHT = 0.03
CLEAR = 0.1
SETTLING = 0.15  # what a falling rate may yet make good, in the mean of the weights
GRAVE = 0.3

# The more the weights have grown, the smaller the setback that is worth a probe.
GROWN = 1.2
BLOWN_UP = 20  # which no falling rate takes back
_SHARE_BY_GROWTH = ((1.5, SLIGHT), (GROWN, 0.06))
_RESTART = 2  # the factor by which a rate has risen again
_RATE_MARGIN = 1.25  # since rates are seen only at snapshots
_FAST_GROWTH = 1.015  # in a block
_GAIN_FOR_GROWTH = 0.1  # the share by which the loss should fall while they grow e-fold

# A hot start: the loss has overshot, the weights have swollen, and little has been learnt.
_HOT_OVERSHOOT = 2
_HOT_GROWTH = 5
_HOT_SHARE = -0.3

# Counts of blocks.
_START = range(6, 21)  # at which a hot start is looked for
_TREND = 4  # over which a recovery is measured
_FEWEST = 4  # batches, on which a baseline may be found no better than the live weights
_AVERAGED = 3  # the last batches of an inquiry, on which the mean of the weights is tried too
_HORIZON = 500  # after which a baseline that nothing has matched is given up


@dataclass
class Baseline:
    """How well the run was doing when a snapshot was taken.

    Attributes:
        level: The median of the last losses. At a start it is the first loss that follows.
        gain: How far that is below the highest level that the loss has held.
        size: The weights' mean norm, or 0 if it is not known.
        is_untrained: It is the run's starting state.
        rate: The learning rate, or 0 if it is not known.
        highest_rate: Of those that the run had come through by then.
    """

    level: float | None
    gain: float
    size: float
    is_untrained: bool = False
    rate: float = 0.0
    highest_rate: float = 0.0

    def is_restarted_by(self, rate: float) -> bool:
        """Whether a schedule has gone back up to a rate which the run has borne before."""
        return 0 < _RESTART * self.rate <= rate <= _RATE_MARGIN * self.highest_rate

    def scale(self, loss: float) -> float:
        """What a setback is measured in. A pretrained model has no gain, so its loss stands in."""
        return max(self.gain, loss)

    def growth(self, size: float) -> float:
        return size / self.size if size and self.size else 1.0


class SetbackWatch:
    """Follows the loss's level since the best baseline. It is the same on every rank."""

    def __init__(self) -> None:
        self.baseline: Baseline | None = None
        self._lowest = math.inf
        self._losses: deque[float] = deque(maxlen=2 * BLOCK)
        self._levels: list[float] = []
        self._highest = -math.inf
        self._distrusted_steps = 0
        self._highest_rate = 0.0

    def add_loss(self, loss: float) -> None:
        self._losses.append(loss)
        self._highest = max(self._highest, loss)
        self._distrusted_steps -= 1
        if self.baseline and self.baseline.level is None:
            self.baseline.level = self._lowest = loss

    def end_block(self) -> None:
        if self._losses and self.baseline:
            self._levels.append(median(self._losses))
        if len(self._levels) > _HORIZON:
            self.start_afresh()

    def distrust_next_steps(self) -> None:
        """After an odd batch or a sign of death, whose damage the level may not show."""
        self._distrusted_steps = 3 * BLOCK

    def describe(self, usual_loss: float, size: float, is_untrained: bool, rate: float) -> Baseline:
        """The live state's baseline."""
        level = median(self._losses) if len(self._losses) >= BLOCK else None
        gain = 0.0 if level is None else usual_loss - level
        self._highest_rate = max(self._highest_rate, rate)
        return Baseline(level, gain, size, is_untrained, rate, self._highest_rate)

    def offer(self, new: Baseline) -> bool:
        """Goes by `new` from now on if it is as good as any so far, and says whether it does."""
        if self.baseline and self.baseline.level is not None:
            if new.level is None or self._distrusted_steps > 0:
                return False
            # Weights that swell fast for no gain are on their way to a collapse.
            growth = self.baseline.growth(new.size)
            swells = growth > _FAST_GROWTH ** len(self._levels)
            allowed = -_GAIN_FOR_GROWTH * math.log(growth) if swells else _AS_GOOD
            if new.level > self._lowest + allowed * self.baseline.scale(self._lowest):
                return False
        self._lowest = min(self._lowest, math.inf if new.level is None else new.level)
        self.baseline = new
        self._levels = []
        return True

    def start_afresh(self, baseline: Baseline | None = None) -> None:
        """Forgets the losses so far. With no `baseline`, the next snapshot gives one."""
        self.baseline = None
        self._lowest = math.inf
        self._highest = -math.inf
        self._losses.clear()
        self._levels = []
        if baseline:
            self._highest_rate = baseline.highest_rate
            self.offer(baseline)

    @property
    def level(self) -> float:
        return self._levels[-1] if self._levels else math.nan

    @property
    def excess(self) -> float:
        """By how much the level is above the baseline's, as a share of its scale."""
        baseline = self.baseline
        if not (baseline and self._levels) or baseline.level is None:
            return 0.0
        scale = baseline.scale(baseline.level)
        return (self._levels[-1] - baseline.level) / scale if scale > 0 else 0.0

    def share_in_doubt(self, size: float, after_odd_batch: bool) -> float | None:
        """The setback that probes must show for a collapse, if the curve shows it. Else None."""
        if self.baseline is None:
            return None
        if self.is_hot_start(size):
            return _HOT_SHARE
        if after_odd_batch and self.excess >= GRAVE:
            return GRAVE  # to go back is quicker than to recover
        share = CLEAR if after_odd_batch else GRAVE
        if not self._has_made_up(0.4, self._levels):
            growth = self.baseline.growth(size)
            share = next((own for least, own in _SHARE_BY_GROWTH if growth >= least), share)
        return share if self.excess >= share and not self.is_recovering else None

    def is_hot_start(self, size: float) -> bool:
        baseline = self.baseline
        if not (baseline and baseline.is_untrained and len(self._levels) in _START):
            return False
        has_overshot = self._highest > _HOT_OVERSHOOT * (baseline.level or 0) > 0
        return has_overshot and self.excess > _HOT_SHARE and baseline.growth(size) >= _HOT_GROWTH

    @property
    def is_recovering(self) -> bool:
        """Whether the loss has lately made up a good part of its setback."""
        return self._has_made_up(0.4, self._levels[-_TREND - 1 :])

    @property
    def is_stuck(self) -> bool:
        """Whether the level has all but ceased to fall."""
        lately = self._levels[-_TREND:]
        return bool(lately) and lately[0] - lately[-1] < SLIGHT * abs(lately[0])

    def _has_made_up(self, share: float, levels: list[float]) -> bool:
        best = self.baseline.level if self.baseline else None
        if best is None or not levels:
            return False
        return max(levels) - levels[-1] > share * (max(levels) - best)


@dataclass
class Inquiry:
    """Compares the live weights with a baseline's on today's batches, one probe at a time.

    Attributes:
        share: Of the baseline's scale, by which the live weights must be worse.
        batches: How many it takes to show that. Fewer can refute it.
        interval: The steps between probes, since steps in a row may share their data.
        mean_share: If it is given, that by which the mean of the live weights must be worse too. At
            a high rate they may only jump about a good place, and settle there when it falls.
        mean: That mean, over the probes so far.
        averaged: By how much its loss is above the baseline's, on the last few batches.
    """

    baseline: Baseline
    share: float
    batches: int
    interval: int
    mean_share: float = -math.inf
    mean: Any = None
    averaged: list[float] = field(default_factory=list)
    live: list[float] = field(default_factory=list)
    old: list[float] = field(default_factory=list)

    @property
    def averages(self) -> bool:
        return self.mean_share > -math.inf

    @property
    def tries_mean(self) -> bool:
        """Whether the last batch is one of those."""
        return self.averages and len(self.live) > self.batches - _AVERAGED

    @property
    def mean_excess(self) -> float:
        """By how much the mean of the weights is worse, as a share. Inf if it was not tried."""
        scale = self.baseline.scale(median(self.old))
        return median(self.averaged) / scale if self.averaged and scale > 0 else math.inf

    @property
    def is_ruinous(self) -> bool:
        """Whether even the last batch has lost all that was gained, however fast that mends."""
        return self.gaps[-1] > self.baseline.scale(median(self.old))

    @property
    def gaps(self) -> list[float]:
        return [live - old for live, old in zip(self.live, self.old, strict=True)]

    @property
    def outcome(self) -> Literal["worse", "only noisy", "a little worse", "no worse"] | None:
        """What the live weights are. None while that is open."""
        gaps = self.gaps
        scale = self.baseline.scale(median(self.old))
        needed = self.share * scale
        clearly_better = fmean(gaps) < min(needed, 0) - CLEAR * scale
        if clearly_better or sum(gap <= min(needed, 0) for gap in gaps) > self.batches // 8:
            if fmean(gaps) > 0:
                return "a little worse"
            return "no worse" if len(gaps) >= _FEWEST else None
        if len(gaps) >= self.batches:
            if not (scale > 0 and median(gaps) > needed):
                return "a little worse"
            return "worse" if self.mean_excess > self.mean_share else "only noisy"
        return "a little worse" if gaps[2:] and median(gaps) < min(needed, needed / 2) else None

    def evidence(self, step: int) -> str:
        """`step` is the baseline's."""
        better = sum(gap > 0 for gap in self.gaps)
        compared = f"on {len(self.old)} recent batches the weights of step {step}"
        losses = f"{median(self.old):.3g}, against {median(self.live):.3g} now"
        if 2 * better <= len(self.old):
            return f"little has been learnt: {compared} have a median loss of {losses}"
        return f"{compared} have a median loss of {losses}, and are better on {better} of them"
