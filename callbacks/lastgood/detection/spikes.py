"""Tells a huge but finite step from the ordinary ones.

A statistic's usual size is the highest that the run has held, taking the third largest value of
each block. The first block is not judged.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from lastgood.core.stats import GRADIENT_NORM, LOSS, WEIGHT_NORM, StepStats

BLOCK = 10  # healthy steps between updates of the statistics

# How many times its usual level a statistic must be in a spike.
_FACTORS = {LOSS: 1e3, GRADIENT_NORM: 1e3, WEIGHT_NORM: 10.0}
_EAGER_FACTOR = 20.0
_ABSURD_FACTOR = 1e6


class Spike(NamedTuple):
    """A statistic that is far above its usual level."""

    name: str
    value: float
    usual: float

    @property
    def absurd(self) -> bool:
        """Whether it is too large to come from new data on another scale."""
        return self.value > _ABSURD_FACTOR * max(self.usual, 1)

    def __str__(self) -> str:
        return f"the {self.name} was {self.value:.3g}, and is usually {self.usual:.3g} at most"


@dataclass
class SpikeDetector:
    """Compares each statistic with the highest level that it has ever held.

    The recent level would not do: in many a healthy run, a loss near zero is followed by a hard
    example or by new data. A level is the third largest value of a block, so one or two outliers
    do not raise it. Of a statistic that is seldom read, it is the largest.

    Attributes:
        usual: Each statistic's highest level.
        block: The steps of the unfinished block.
        limits: The value above which a step is a spike. Empty during the first block.
    """

    eager: bool = False
    usual: dict[str, float] = field(default_factory=dict)
    block: list[StepStats] = field(default_factory=list)
    limits: dict[str, float] = field(init=False)

    def __post_init__(self) -> None:
        self._set_limits()

    def find(self, stats: StepStats) -> Spike | None:
        for name, limit in self.limits.items():
            if abs(stats.get(name, 0.0)) > limit:
                return Spike(name, abs(stats[name]), self.usual[name])
        return None

    def add_step(self, stats: StepStats) -> None:
        self.block.append(stats)
        if len(self.block) < BLOCK:
            return
        for name in _FACTORS:
            values = sorted(abs(step[name]) for step in self.block if name in step)
            if values:
                self.usual[name] = max(self.usual.get(name, 0.0), values[-1 - len(values) // 5])
        self.block = []
        self._set_limits()

    def take_as_usual(self, stats: StepStats) -> None:
        """Raises the usual levels to those of one step."""
        for name, usual in self.usual.items():
            self.usual[name] = max(usual, abs(stats.get(name, 0.0)))
        self._set_limits()

    def _set_limits(self) -> None:
        self.limits = {}
        for name, usual in self.usual.items():
            if name not in _FACTORS:
                continue  # from an earlier release's checkpoint
            # A run may begin at nearly zero, where no multiple of the usual level is huge.
            self.limits[name] = _FACTORS[name] * max(usual, 1.0)
            if self.eager and usual:
                self.limits[name] = min(self.limits[name], _EAGER_FACTOR * usual)
