"""Finds the rows that cause a failure, by swapping them for good ones and running the step again.

Swapping keeps the shapes and each row's random numbers, and sees through BatchNorm and means.
"""

import zlib
from collections.abc import Callable, Collection, Sequence

import numpy as np

from lastgood.core.batch import Arrays
from lastgood.diagnosis import layout
from lastgood.diagnosis.layout import Substitutes
from lastgood.diagnosis.provenance import Array

# Whether the step fails with these substitutes. None if it does not take them.
Fails = Callable[[Substitutes], bool | None]

_DONOR_TRIES = 14


class _Refused(Exception):
    """The step raised on a batch of swapped rows, so the search has no answer."""


class Rows:
    """The rows of a batch.

    Args:
        constant: The arrays that every step is given alike.
        device_axis: The arrays may have an axis of devices ahead of the rows, as `pmap` takes them.
            Rows are then counted through all devices.
    """

    def __init__(
        self, batch: Arrays, constant: Collection[str] = (), device_axis: bool = False
    ) -> None:
        varying = {n: v.shape[:2] for n, v in batch.items() if v.ndim > 1 and n not in constant}
        self._shapes: dict[str, tuple[int, ...]] = {}
        if device_axis and len(set(varying.values())) == 1:
            self._shapes = {name: batch[name].shape for name in varying}
            batch = self._flat({name: batch[name] for name in varying})
        self._arrays = batch
        self._layout = layout.find(batch, constant)
        self._healthy: Arrays | None = None
        self._donors = np.arange(self._layout.count)
        self.count = self._layout.count

    @property
    def is_stacked(self) -> bool:
        return not (self._layout.listed or self._layout.packed)

    def parts(self, row: int) -> list[Array]:
        return self._layout.row(self._arrays, row)

    def nonfinite(self) -> tuple[int, ...]:
        if not self.is_stacked:
            every = range(self.count)
            return tuple(r for r in every if not all(np.isfinite(p).all() for p in self.parts(r)))
        found = np.zeros(self.count, bool)
        for name, axis in self._layout.stacked.items():
            values = self._arrays[name]
            found |= ~np.isfinite(values).all(tuple(a for a in range(values.ndim) if a != axis))
        return tuple(np.flatnonzero(found).tolist())

    def checksums(self) -> set[int]:
        """One for each different row."""
        rows = map(self.parts, range(self.count))
        return {zlib.crc32(b"".join(part.tobytes() for part in parts)) for parts in rows}

    def culprits(self, fails: Fails, healthy: Arrays | None) -> tuple[int, ...] | None:
        """Each row that fails by itself, or else a smallest group. None if it takes all of them."""
        if self.count == 1 and healthy and not self.is_stacked:
            return (0,) if fails(healthy) is False else None
        if not self._find_donors(fails, healthy):
            return None

        def fails_with(rows: Sequence[int]) -> bool:
            failed = fails(self._mixed(rows))
            if failed is None:
                raise _Refused
            return failed

        try:
            found = _search(list(range(self.count)), fails_with)
        except _Refused:
            return None
        return tuple(found) if len(found) < self.count or self.count == 1 else None

    def passes_without(self, culprits: Collection[int], fails: Fails) -> bool | None:
        """After `culprits`: whether the step is finite once they alone are swapped."""
        failed = fails(self._mixed([row for row in range(self.count) if row not in culprits]))
        return None if failed is None else not failed

    def _find_donors(self, fails: Fails, healthy: Arrays | None) -> bool:
        """Rows that pass: those of the last healthy batch, or else some of this one, repeated."""
        names = self._layout.names
        shapes = {name: self._shapes.get(name, self._arrays[name].shape) for name in names}
        if healthy and self.is_stacked and all(healthy[n].shape == shapes[n] for n in names):
            self._healthy = self._flat({name: healthy[name] for name in names})
            if len(names) == len(healthy) or fails(self._mixed([])) is False:
                return True
        self._healthy = None
        parts = [p for n in (2, 4, 8) for p in np.array_split(range(self.count), n) if len(p)]
        for part in parts[:_DONOR_TRIES] if self.count > 1 else ():
            self._donors = np.resize(part, self.count)
            if fails(self._mixed([])) is False:
                return True
        return False

    def _mixed(self, rows: Sequence[int]) -> Substitutes:
        """The batch with `rows` as they are, and donors in place of the others."""
        if self._healthy is None:
            order = self._donors.copy()
            order[list(rows)] = rows
            mixed = dict(self._layout.take(self._arrays, order.tolist()))
        else:
            mixed = {}
            for name, axis in self._layout.stacked.items():
                index = (slice(None),) * axis + (list(rows),)
                values = self._healthy[name].copy()
                values[index] = self._arrays[name][index]
                mixed[name] = values
        return mixed | {name: np.reshape(mixed[name], self._shapes[name]) for name in self._shapes}

    def _flat(self, arrays: Arrays) -> Arrays:
        shapes = self._shapes
        return {n: v.reshape(-1, *v.shape[2:]) if n in shapes else v for n, v in arrays.items()}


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
