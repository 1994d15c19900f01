"""The bytes that a pickle's tensors are views of, read at a cost that goes by their size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from lastgood.scan.readers import arrays
from lastgood.scan.readers.contents import Block, Keys, Shape, StoredTensor, Unreadable

_LARGEST_OVERLAP = 2**24  # elements of a view that overlaps itself, and is still read as such
_PASSES = 2  # over a storage by its views, after which it is checked as a whole


@dataclass(eq=False)
class Storage:
    """A flat run of values. Its views may overlap each other, and themselves."""

    dtype: str
    count: int
    byteorder: str
    read: arrays.Read
    _visited: int = 0  # elements, with repeats
    _finite_as: dict[str, bool] = field(default_factory=dict)

    def view(self, keys: Keys, offset: int, shape: Shape, steps: Shape, dtype: str) -> StoredTensor:
        """`offset` and `steps` count elements of `dtype`."""
        tensor = arrays.raw(keys, shape, dtype, self.read, offset, steps, self.byteorder)

        def blocks() -> Iterator[Block]:
            if 0 in shape or not arrays.can_be_bad(dtype):
                return
            length = self._length(dtype)
            span = arrays.span(shape, steps)
            if offset + span > length:
                raise Unreadable(f"it is damaged: {tensor.name} reaches past the end of its data")
            size = math.prod(n for n, step in zip(shape, steps, strict=True) if step)
            self._visited += max(size, span)
            if self._visited > _PASSES * length and self._is_finite(dtype):
                return
            if size <= max(span, _LARGEST_OVERLAP):
                yield from tensor.blocks()
                return
            covered = _coverage(shape, steps)
            for start, values in self._stretch(dtype, offset, span):
                yield Block((0,), values[covered[start[0] : start[0] + len(values)]])

        return replace(tensor, blocks=blocks)

    def _length(self, dtype: str) -> int:
        return self.count * arrays.itemsize(self.dtype) // arrays.numpy_dtype(dtype).itemsize

    def _stretch(self, dtype: str, offset: int, length: int) -> Iterator[Block]:
        flat = arrays.raw((), (length,), dtype, self.read, offset, None, self.byteorder)
        return iter(flat.blocks())

    def _is_finite(self, dtype: str) -> bool:
        if dtype not in self._finite_as:
            whole = self._stretch(dtype, 0, self._length(dtype))
            self._finite_as[dtype] = all(arrays.is_finite(block.values) for block in whole)
        return self._finite_as[dtype]


def _coverage(shape: Shape, steps: Shape) -> NDArray[np.bool_]:
    """Which elements of its span a view holds. Each shift doubles the reach along an axis."""
    covered = np.zeros(arrays.span(shape, steps), bool)
    covered[0] = True
    for length, step in zip(shape, steps, strict=True):
        reached = 1
        while step and reached < length:
            shift = min(reached, length - reached)
            covered[shift * step :] |= covered[: -shift * step].copy()
            reached += shift
    return covered
