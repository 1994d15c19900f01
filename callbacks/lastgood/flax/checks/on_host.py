"""A small state on a CPU is read in place, since a compiled call costs more than its step."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Self

import jax
import numpy as np

from lastgood.flax import _compat
from lastgood.flax.leaves import Leaf, dtype_of, pick

_BYTES = 2**20
_LEAVES = 64  # beyond which the compiled call is the cheaper


class HostCheck:
    """The check of a small state in NumPy, for leaves that are all float32."""

    def __init__(self, positions: list[int], sizes: list[int]) -> None:
        self._positions = positions
        self._starts = np.array([0, *accumulate(sizes)][:-1])
        self._bytes = 4 * sum(sizes)

    @classmethod
    def if_small(cls, leaves: Sequence[Leaf], positions: list[int]) -> Self | None:
        chosen = pick(leaves, positions)
        if not 0 < len(chosen) <= _LEAVES:
            return None
        if not all(is_in_memory(leaf) and dtype_of(leaf) == np.float32 for leaf in chosen):
            return None
        sizes = [leaf.size for leaf in chosen]
        return cls(positions, sizes) if all(sizes) and 4 * sum(sizes) <= _BYTES else None

    def squares(self, leaves: Sequence[Leaf], loss: Leaf) -> np.ndarray | None:
        """As `kernels.squares` gives them. None unless all is well and as expected."""
        try:
            joined = b"".join(pick(leaves, self._positions))
            mean = None if loss is None else np.asarray(memoryview(loss)).item()
        except (BufferError, RuntimeError, TypeError, ValueError):
            return None
        if len(joined) != self._bytes or isinstance(mean, complex):
            return None
        values = np.frombuffer(joined, np.float32)
        # A dot product overflows without a warning, where the squares below would give one.
        total = float(np.vdot(values, values))
        if not math.isfinite(total + (mean or 0.0)) or abs(mean or 0.0) > 1e38:
            return None
        found = np.add.reduceat(values * values, self._starts)
        return found if mean is None else np.array([*found.tolist(), mean])


def is_in_memory(leaf: Leaf) -> bool:
    """Whether it is a JAX array that Python can read where it is."""
    if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
        return False
    try:
        memoryview(leaf).release()
    except (BufferError, RuntimeError, TypeError, ValueError):
        return False
    return True


def pin(leaves: Sequence[Leaf]) -> list[memoryview] | None:
    """While these views live, JAX copies the arrays that a step would donate, in the same call."""
    if not _compat.VIEWS_BLOCK_DONATION:
        return None
    try:
        return [memoryview(leaf) for leaf in leaves]
    except (BufferError, RuntimeError, TypeError, ValueError):
        return None
