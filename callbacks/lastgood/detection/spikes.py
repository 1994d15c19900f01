"""Tells a huge but finite step from the ordinary ones."""

from collections.abc import Mapping
from typing import Any, NamedTuple

LOSS, GRADIENT_NORM, OPTIMIZER_STATE_NORM, WEIGHT_NORM = (
    "loss",
    "gradient norm",
    "optimizer state's norm",
    "weights' norm",
)
BLOCK = 10  # healthy steps between updates of the statistics

# What is known of one step, under the names above.
StepStats = Mapping[str, float]

_FACTORS = {LOSS: 1e3, GRADIENT_NORM: 1e3, OPTIMIZER_STATE_NORM: 1e3, WEIGHT_NORM: 10.0}
_EAGER = 20.0
_ABSURD = 1e6


class Spike(NamedTuple):
    name: str
    size: float
    usual: float

    @property
    def absurd(self) -> bool:
        """Too large for new data on another scale."""
        return self.size > _ABSURD * max(self.usual, 1)

    def __str__(self) -> str:
        return f"the {self.name} was {self.size:.3g}, and is usually {self.usual:.3g} at most"


class SpikeDetector:
    """Compares with the highest level that the run has ever held, and not with the recent one.

    A loss near zero is followed by a hard example or by new data in many a healthy run. A level is
    the third largest size of a block, so one or two outliers do not raise it.

    Attributes:
        limits: The size at which a step is a spike. Empty for the first block.
    """

    def __init__(self, eager: bool, stored: dict[str, Any] | None = None) -> None:
        self._eager = eager
        self._usual: dict[str, float] = dict(stored["usual"]) if stored else {}
        self._block: list[StepStats] = list(stored["block"]) if stored else []
        self.limits: dict[str, float] = {}
        self._set_limits()

    def dump(self) -> dict[str, Any]:
        return {"usual": dict(self._usual), "block": [dict(sizes) for sizes in self._block]}

    def judge(self, sizes: StepStats) -> Spike | None:
        for name, limit in self.limits.items():
            if abs(sizes.get(name, 0.0)) > limit:
                return Spike(name, abs(sizes[name]), self._usual[name])
        return None

    def passed(self, sizes: StepStats) -> None:
        self._block.append(sizes)
        if len(self._block) < BLOCK:
            return
        for name in _FACTORS:
            if seen := sorted(abs(step[name]) for step in self._block if name in step):
                self._usual[name] = max(self._usual.get(name, 0.0), seen[-3:][0])
        self._block = []
        self._set_limits()

    def accept(self, sizes: StepStats) -> None:
        """Takes a step's sizes as usual from now on."""
        for name, usual in self._usual.items():
            self._usual[name] = max(usual, abs(sizes.get(name, 0.0)))
        self._set_limits()

    def _set_limits(self) -> None:
        for name, usual in self._usual.items():
            # A run may begin at nearly zero, where no multiple of the usual size is huge.
            self.limits[name] = _FACTORS[name] * max(usual, 1.0)
            if self._eager and usual:
                self.limits[name] = min(self.limits[name], _EAGER * usual)
