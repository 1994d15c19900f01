"""Notices a network whose gradient no longer reaches most of its layers, so that it is dead.

A matrix's *flow* is its norm times its gradient's, which rescaling it does not change. In a healthy
network the flows keep their proportions, within a factor of ten or so.
"""

import math
from collections.abc import Sequence

from lastgood.core.stats import WeightNorm

_STARVED = 0.02  # of the greatest share of the flow that a matrix has had
_LASTING = 5  # blocks


class StarvationWatch:
    """Follows each matrix's flow, as a share of the greatest in its step.

    Attributes:
        starved: The matrices that were at the last look, if they are half of all or more.
    """

    def __init__(self) -> None:
        self.starved: list[str] = []
        self._peaks: dict[str, float] = {}
        self._blocks = 0

    @property
    def is_suspected(self) -> bool:
        return self._blocks > 0

    @property
    def has_lasted(self) -> bool:
        return self._blocks >= _LASTING

    @property
    def finding(self) -> str:
        """The starved matrices in words, or nothing if there are none."""
        if not (self.starved and self.is_suspected):
            return ""
        more = len(self.starved) - 1
        others = f" and {more} more" if more else ""
        return f"the gradient no longer reaches {self.starved[0]}{others}"

    def look(self, norms: Sequence[WeightNorm]) -> None:
        """Call after each block, and after the first step, since a network may die at once."""
        every = {n: n.value * n.gradient for n in norms if n.gradient is not None}
        flows = {n.name: flow for n, flow in every.items() if n.ndim > 1}
        self.starved = []
        if not (flows and math.isfinite(sum(every.values()))):
            return
        greatest = max(every.values())  # in a dead network, that of the last bias
        for name, flow in flows.items():
            share = flow / greatest if greatest else 0.0
            peak = self._peaks[name] = max(self._peaks.get(name, 0.0), share)
            if share < _STARVED * peak:
                self.starved.append(name)
        if 2 * len(self.starved) < len(flows):
            self.starved = []

    def end_block(self, counts: bool) -> None:
        """`counts` says that all ranks see layers starve, while the loss is poor."""
        self._blocks = self._blocks + 1 if counts else 0
