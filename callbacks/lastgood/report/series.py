"""A run's history as curves, thinned to what a chart can show."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lastgood.storage.history import Stretch

BUCKETS = 900  # about one for each pixel

Floats = NDArray[np.float64]


class Curve(NamedTuple):
    """`steps` rise. A NaN among the `values` breaks the line."""

    steps: Floats
    values: Floats

    def between(self, first: int, last: int) -> "Curve":
        part = slice(*np.searchsorted(self.steps, [first, last + 1]))
        return Curve(self.steps[part], self.values[part])


def curve(stretches: Sequence[Stretch], column: str) -> Curve:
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
