"""A run's history as curves, thinned and scaled to what a chart can show."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lastgood.storage.history import Stretch

BUCKETS = 900  # about one for each pixel

Floats = NDArray[np.float64]


_WIDE = 30.0  # the ratio of the largest value to a small one, beyond which a linear axis hides most
_EXTREME = 1e100
_TICKS = 6


class Curve(NamedTuple):
    """`steps` rise. A NaN among the `values` breaks the line."""

    steps: Floats
    values: Floats

    def between(self, first: int, last: int) -> "Curve":
        part = slice(*np.searchsorted(self.steps, [first, last + 1]))
        return Curve(self.steps[part], self.values[part])


def column_of(stretches: Sequence[Stretch], column: str) -> Curve:
    """The column's finite values. Of a repeated attempt, only the last counts."""
    steps = [np.empty(0)]
    values = [np.empty(0)]
    for first, columns in stretches:
        length = max(map(len, columns.values()), default=0)
        values.append(np.array(columns.get(column, [None] * length), dtype=np.float64))
        steps.append(first + np.arange(len(values[-1]), dtype=np.float64))
    at = np.concatenate(steps)
    found = np.concatenate(values)
    if (np.diff(at) <= 0).any():
        at, latest = np.unique(at[::-1], return_index=True)
        found = found[::-1][latest]
    known = np.isfinite(found)
    return Curve(at[known], found[known])


def thinned(whole: Curve, width: float) -> Curve:
    """The least and the greatest in each `width` steps, so that a lone spike stays."""
    steps, values = whole
    if len(steps) > 2 * BUCKETS:
        edges = np.flatnonzero(np.diff(steps // width)) + 1
        kept = {0, len(steps) - 1}
        for start, bucket in zip([0, *edges], np.split(values, edges), strict=True):
            kept |= {int(start + bucket.argmin()), int(start + bucket.argmax())}
        steps = steps[sorted(kept)]
        values = values[sorted(kept)]
    gaps = np.flatnonzero(np.diff(steps) > max(1, 2 * width)) + 1
    return Curve(np.insert(steps, gaps, steps[gaps]), np.insert(values, gaps, np.nan))


@dataclass(frozen=True)
class Scale:
    """An axis for values of any sign and size. A "signed log" is linear within `10 ** unit` of 0.

    Matplotlib's own logarithmic axes overflow near the largest floats, and label ticks with
    mathtext.
    """

    kind: Literal["linear", "log", "signed log"]
    unit: int = 0

    def heights(self, values: Floats) -> Floats:
        if self.kind == "linear":
            return values
        if self.kind == "log":
            return np.log10(values)
        size = np.abs(values)
        outer = np.log10(size) - self.unit + 1
        return np.sign(values) * np.where(outer < 1, size / 10.0**self.unit, outer)

    def ticks(self, low: float, high: float) -> dict[float, str]:
        """For an axis that is not linear: the labels at heights between `low` and `high`."""
        stride = max(1, math.ceil((high - low) / _TICKS))
        whole = range(math.ceil(low / stride) * stride, math.floor(high) + 1, stride)
        if self.kind == "log":
            return {height: _power(height) for height in whole}
        return {h: "-" * (h < 0) + _power(abs(h) - 1 + self.unit) if h else "0" for h in whole}


def fitting(values: Floats) -> Scale:
    known = values[np.isfinite(values)]
    sizes = np.abs(known[known != 0])
    if not sizes.size:
        return Scale("linear")
    positive = bool((known > 0).all())
    # Values that cross zero come close to it by chance, which is no reason for a wide axis.
    small = np.quantile(sizes, 0.5 if (known < 0).any() else 0.1, method="lower")
    if sizes.max() / _WIDE < small and 1 / _EXTREME < sizes.max() < _EXTREME:
        return Scale("linear")
    return Scale("log") if positive else Scale("signed log", max(-300, math.floor(np.log10(small))))


def _power(exponent: int) -> str:
    return f"{10.0**exponent:g}" if -4 < exponent < 4 else f"1e{exponent}"
