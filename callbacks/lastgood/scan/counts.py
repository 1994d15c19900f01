"""Counts a tensor's NaNs and infinities, a block at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lastgood.scan.readers import arrays
from lastgood.scan.readers.contents import Block, StoredTensor

# The exponent's bits, which are all set in NaN and Inf. NumPy is slow on the types themselves.
_EXPONENTS = {"float16": 0x7C00, "bfloat16": 0x7F80}


@dataclass
class ValueCounts:
    """`exempt` counts the infinities that the run's starting state had too."""

    finite: int = 0
    nan: int = 0
    positive: int = 0
    negative: int = 0
    exempt: int = 0

    @property
    def inf(self) -> int:
        return self.positive + self.negative

    def add(self, block: Block, starting_signs: Sequence[NDArray[np.int8]]) -> None:
        if _is_finite(block.values):
            self.finite += block.values.size
            return
        values = _widened(block.values)
        nan = np.isnan(values)
        inf = np.isinf(values) & ~nan
        negative = inf & (values.real < 0)
        self.finite += int(np.isfinite(values).sum())
        self.nan += int(nan.sum())
        self.negative += int(negative.sum())
        self.positive += int((inf & ~negative).sum())
        if starting_signs:
            region = arrays.region(block.start, values.shape)
            signs = np.where(negative, -1, 1)
            same = np.any([start[region] == signs for start in starting_signs], axis=0)
            self.exempt += int((inf & same).sum())


def finite_values(tensor: StoredTensor, most: int) -> set[Any] | None:
    """The distinct ones, or None if there are more than `most`."""
    found: set[Any] = set()
    for block in tensor.blocks():
        values = _widened(block.values)
        found.update(np.unique(values[np.isfinite(values)])[: most + 1].tolist())
        if len(found) > most:
            return None
    return found


def _is_finite(values: NDArray[Any]) -> bool:
    if not arrays.can_be_bad(values.dtype.name):
        return True
    if values.dtype.isnative and (exponent := _EXPONENTS.get(values.dtype.name)):
        return bool((values.view(np.uint16) & exponent).max(initial=0) != exponent)
    return bool(np.isfinite(_widened(values)).all())


def _widened(values: NDArray[Any]) -> NDArray[Any]:
    if values.itemsize >= 4:
        return values
    # Casting a signalling NaN warns.
    with np.errstate(invalid="ignore"):
        return values.astype(np.float32)
