"""Counts a tensor's NaNs and infinities, a block at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lastgood.scan.readers import arrays
from lastgood.scan.readers.contents import Block, StoredTensor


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
        if arrays.is_finite(block.values):
            self.finite += block.values.size
            return
        values = arrays.widened(block.values)
        nan = np.isnan(values)
        inf = np.isinf(values) & ~nan
        negative = inf & (values.real < 0)
        self.finite += int(np.isfinite(values).sum())
        self.nan += int(nan.sum())
        self.negative += int(negative.sum())
        self.positive += int((inf & ~negative).sum())
        # A view that overlaps itself many times over comes flat, and so matches no mask.
        if starting_signs and starting_signs[0].ndim == values.ndim:
            region = arrays.region(block.start, values.shape)
            signs = np.where(negative, -1, 1)
            same = np.any([start[region] == signs for start in starting_signs], axis=0)
            self.exempt += int((inf & same).sum())


def finite_values(tensor: StoredTensor, most: int) -> set[Any] | None:
    """The distinct ones, or None if there are more than `most`."""
    found: set[Any] = set()
    for block in tensor.blocks():
        values = arrays.widened(block.values)
        found.update(np.unique(values[np.isfinite(values)])[: most + 1].tolist())
        if len(found) > most:
            return None
    return found
