"""Finds the rows that cause a failure, by swapping them for good ones and running the step again.

Swapping keeps the shapes and each row's random numbers, and sees through BatchNorm and means.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from lastgood.diagnosis.provenance import Array

Arrays = dict[str, Array]
Fails = Callable[[Arrays], bool]

_DONOR_TRIES = 14


class Rows:
    """The arrays of a batch that have rows, and the axis on which each has them."""

    def __init__(self, batch: Arrays) -> None:
        arrays = {name: values for name, values in batch.items() if values.ndim}
        # Rows are on the first axis, unless the arrays agree only if some are time-major.
        leading = Counter(values.shape[0] for values in arrays.values())
        shared = [n for n in leading if all(n in values.shape[:2] for values in arrays.values())]
        self.count = max(shared or leading, key=leading.__getitem__, default=0)
        axes = 2 if shared else 1
        self._arrays = {n: v for n, v in arrays.items() if self.count in v.shape[:axes]}
        self._axes = {name: v.shape.index(self.count) for name, v in self._arrays.items()}

    def nonfinite(self) -> tuple[int, ...]:
        found = np.zeros(self.count, bool)
        for name, values in self._arrays.items():
            others = tuple(axis for axis in range(values.ndim) if axis != self._axes[name])
            found |= ~np.isfinite(values).all(others)
        return tuple(np.flatnonzero(found).tolist())

    def checksums(self) -> set[int]:
        """One for each different row."""
        sums = [0] * self.count
        for name, values in self._arrays.items():
            rows = np.moveaxis(values, self._axes[name], 0)
            sums = [zlib.crc32(row.tobytes(), sum_) for row, sum_ in zip(rows, sums, strict=True)]
        return set(sums)

    def culprits(self, fails: Fails, healthy: Arrays | None) -> tuple[int, ...] | None:
        """Each row that fails by itself, or else a smallest group. None if it takes all of them."""
        donor = self._donor(fails, healthy)
        if donor is None:
            return None

        def fails_with(rows: Sequence[int]) -> bool:
            return fails(self._mixed(rows, donor))

        found = _search(list(range(self.count)), fails_with)
        return tuple(found) if len(found) < self.count or self.count == 1 else None

    def _donor(self, fails: Fails, healthy: Arrays | None) -> Arrays | None:
        """Rows that pass: those of the last healthy batch, or else some of this one, repeated."""
        if healthy and all(healthy[name].shape == v.shape for name, v in self._arrays.items()):
            donor = {name: healthy[name] for name in self._arrays}
            if len(donor) == len(healthy) or not fails(donor):
                return donor
        parts = [p for n in (2, 4, 8) for p in np.array_split(range(self.count), n) if len(p)]
        for part in parts[:_DONOR_TRIES] if self.count > 1 else ():
            chosen = np.resize(part, self.count)
            donor = {name: v.take(chosen, self._axes[name]) for name, v in self._arrays.items()}
            if not fails(donor):
                return donor
        return None

    def _mixed(self, rows: Sequence[int], donor: Arrays) -> Arrays:
        mixed = {}
        for name, values in self._arrays.items():
            index = (slice(None),) * self._axes[name] + (list(rows),)
            mixed[name] = donor[name].copy()
            mixed[name][index] = values[index]
        return mixed


def _search(rows: list[int], fails: Callable[[Sequence[int]], bool]) -> list[int]:
    """`rows` are known to fail."""
    if len(rows) == 1:
        return rows
    halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    if failing := [half for half in halves if fails(half)]:
        return [row for half in failing for row in _search(half, fails)]
    first = _needed(halves[0], halves[1], fails)
    return first + _needed(halves[1], first, fails)


def _needed(
    rows: list[int], beside: list[int], fails: Callable[[Sequence[int]], bool]
) -> list[int]:
    """The fewest of `rows` that still fail together with `beside`, as two equal rows may."""
    if len(rows) == 1:
        return rows
    low = rows[: len(rows) // 2]
    high = rows[len(rows) // 2 :]
    for half in (low, high):
        if fails(half + beside):
            return _needed(half, beside, fails)
    low = _needed(low, high + beside, fails)
    return low + _needed(high, low + beside, fails)
