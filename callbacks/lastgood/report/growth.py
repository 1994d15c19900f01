"""Ranks weights by when their norms began to grow, on the way to a rollback or a halt."""

import math
from itertools import pairwise
from typing import NamedTuple

from lastgood.storage.history import Layers

GROWN = 1.5
_SURE = 3.0  # more than ordinary learning does to a norm in a few hundred steps
_DRIFT = 0.002  # in the norm's logarithm, per step
_SMALL = 0.1  # of a large weight's norm


class Growth(NamedTuple):
    """One weight.

    Attributes:
        since: The last measured step before it grew.
        before: Its norm at `since`.
        peak: Its largest norm from then on; infinite if that overflowed.
        pace: How fast it began, which orders those that began between the same measurements.
    """

    name: str
    since: int
    before: float
    peak: float
    pace: float


def ranked(layers: Layers) -> list[Growth]:
    """Only those that grew, earliest first."""
    starts = sorted(next(filter(None, norms), 0.0) for norms in layers.norms.values())
    # A bias starts at zero, so against its own start any learning at all looks like an explosion.
    floor = (starts and _SMALL * starts[len(starts) * 3 // 4]) or 1e-12
    found = (_growth(name, layers.steps, norms, floor) for name, norms in layers.norms.items())
    return sorted(filter(None, found), key=lambda growth: (growth.since, -growth.pace))


def _growth(name: str, steps: list[int], norms: list[float | None], floor: float) -> Growth | None:
    known = [(step, norm) for step, norm in zip(steps, norms, strict=False) if norm is not None]
    if known and norms[-1] is None:
        known.append((steps[-1], math.inf))
    if len(known) < 2:
        return None
    levels = [max(norm, floor) for _, norm in known]
    rates = [
        (math.log(high) - math.log(low)) / max(end - start, 1)
        for ((start, _), (end, _)), (low, high) in zip(
            pairwise(known), pairwise(levels), strict=True
        )
    ]
    steepest = max(rates)
    onset = rates.index(steepest)
    # Early learning is fastest at its start, and then settles.
    if onset == 0 and rates[-1] < steepest / 2 and max(levels) < _SURE * levels[0]:
        return None
    slow = min(_DRIFT, steepest / 4)
    while onset and (rates[onset - 1] >= slow or levels[onset] >= _SURE * levels[0]):
        onset -= 1
    peak = max(levels[onset:])
    if peak < GROWN * levels[onset]:
        return None
    return Growth(name, *known[onset], peak, rates[onset])
