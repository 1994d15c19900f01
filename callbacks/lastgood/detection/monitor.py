"""The course of the loss and of the weights, and the alarms that it raises."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from lastgood.core.policy import Policy
from lastgood.detection.collapse import CollapseDetector
from lastgood.detection.spikes import BLOCK, LOSS, Spike, SpikeDetector, StepStats

_GROWING, _SWOLLEN = 1.1, 1.5
_REMEMBERED = 30  # blocks


class WeightNorm(NamedTuple):
    """The norm of one trained weight."""

    name: str
    rank: int
    value: float


Measure = Callable[[], list[WeightNorm]]


class Alarm(NamedTuple):
    """Finite trouble. Without a `spike`, the run has collapsed."""

    evidence: str
    spike: Spike | None = None


class DivergenceMonitor:
    """`measure` reads the weights' norms from the live state."""

    def __init__(self, policy: Policy, measure: Measure) -> None:
        self._mode = policy.spikes
        self._measure = measure
        self.load(None)

    def dump(self) -> dict[str, Any]:
        return {
            "spikes": self._spikes.dump(),
            "collapse": self._collapse.dump(),
            "losses": list(self._losses),
            "steps": self._steps,
        }

    def load(self, stored: dict[str, Any] | None) -> None:
        eager = self._mode == "eager"
        self._spikes = SpikeDetector(eager, stored and stored["spikes"])
        self._collapse = CollapseDetector(
            eager, **CollapseDetector(**stored["collapse"]).dump() if stored else {}
        )
        self._losses: list[float] = list(stored["losses"]) if stored else []
        self._norms: deque[tuple[int, list[WeightNorm]]] = deque(maxlen=_REMEMBERED)
        self._steps: int = stored["steps"] if stored else 0

    @property
    def doubt(self) -> int:
        """The latest healthy steps, over which the loss has been worse than it was.

        A little worse is noise, unless the weights are growing too.
        """
        collapse = self._collapse
        if not (self._mode and collapse.doubt):
            return 0
        growing = collapse.swelling(collapse.sizes[-1]) > _GROWING
        return collapse.doubt * BLOCK if growing or collapse.bad else 0

    @property
    def room(self) -> int | None:
        """The healthy steps until there are limits, if there are none yet."""
        return BLOCK - self._steps if self._mode and not self._collapse.sizes else None

    @property
    def ends_block(self) -> bool:
        """Whether the next healthy step needs the weights' norms."""
        return self._steps == BLOCK - 1

    @property
    def limits(self) -> dict[str, float]:
        return self._spikes.limits if self._mode else {}

    @property
    def collapsed(self) -> bool:
        return bool(self._mode and self._collapse.found)

    def alarm(self, sizes: StepStats) -> Alarm | None:
        if not self._mode:
            return None
        if self._collapse.found:
            return Alarm(self._collapse.found)
        spike = self._spikes.judge(sizes)
        return spike and Alarm(str(spike), spike)

    def passed(
        self, step: int, sizes: StepStats, wary: bool, measure: Measure | None, size: float | None
    ) -> None:
        """`measure` gives the weights' norms after this step, if they are known already.

        `size` is the one that several processes have agreed on.
        """
        self._spikes.passed(sizes)
        if LOSS in sizes:
            self._losses.append(sizes[LOSS])
        self._steps += 1
        if self._steps == BLOCK:
            self._norms.append((step, (measure or self._measure)()))
            self._collapse.passed(self._losses, size or size_of(self._norms[-1][1]), wary)
            self._losses, self._steps = [], 0

    def course(self, step: int) -> list[tuple[int, list[WeightNorm]]]:
        """The weights' norms at the latest ends of blocks, and now."""
        return [*self._norms, (step, self._measure())]

    def could_be_the_data(self, alarm: Alarm) -> bool:
        """Whether the weights are much as they were, and the size is within reason."""
        if alarm.spike is None or alarm.spike.absurd:
            return False
        return self._collapse.swelling(size_of(self._measure())) < _SWOLLEN

    def accept(self, sizes: StepStats) -> None:
        self._spikes.accept(sizes)

    def forgive(self) -> None:
        """For whoever goes on from a collapse that ended in a halt."""
        if self._collapse.found:
            self._collapse = CollapseDetector(self._collapse.eager)


def size_of(norms: list[WeightNorm]) -> float:
    """A geometric mean, since one large embedding would hide the rest in a plain norm.

    Biases begin at zero, so their growth means nothing. They count only where there is no matrix.
    """
    usable = [norm for norm in norms if 0 < norm.value < math.inf]
    logs = [math.log(n.value) for n in [n for n in usable if n.rank > 1] or usable]
    return math.exp(sum(logs) / len(logs)) if logs else 0.0
