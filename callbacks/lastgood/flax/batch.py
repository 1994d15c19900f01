"""What a step was given besides its state."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from lastgood.diagnosis.rows import Arrays
from lastgood.flax import kernels, trees
from lastgood.flax.leaves import dtype_of, is_float, is_key, suspect

_LARGE = 2**18


class Batch:
    """Takes a function, since in a compiled loop even picking out a step's data is work."""

    def __init__(self, get: Callable[[], Any]) -> None:
        self.get = get

    def nonfinite(self) -> frozenset[str]:
        floats = ((name, leaf) for name, leaf in trees.named(self.get()) if is_float(leaf))
        return frozenset(name for name, leaf in floats if not _is_finite(leaf))

    def arrays(self) -> Arrays:
        return {
            name: suspect(name, leaf).values if is_float(leaf) else np.asarray(leaf)
            for name, leaf in trees.named(self.get())
            if dtype_of(leaf) is not None and not is_key(leaf) and not isinstance(leaf, int)
        }

    def substituted(self, substitutes: dict[str, Any], copied: bool = False) -> Any:
        """The batch, with some leaves replaced by ones of the same kind, so nothing recompiles.

        If `copied`, a step is free to donate it.
        """
        batch = self.get()
        leaves = [
            _like(substitutes[name], leaf) if name in substitutes else leaf
            for name, leaf in trees.named(batch)
        ]
        return jax.tree.structure(batch).unflatten(kernels.spared(leaves, donated=copied))


def _is_finite(leaf: Any) -> bool:
    # A check on the device compiles for each new shape, which only a large array is worth.
    if isinstance(leaf, jax.Array) and leaf.size > _LARGE:
        return not kernels.flags([leaf])[0]
    return bool(np.isfinite(suspect("", leaf).values).all())


def _like(values: Any, leaf: Any) -> Any:
    if isinstance(values, jax.core.Tracer):
        return values
    values = np.array(values, dtype_of(leaf))
    if isinstance(leaf, jax.Array):
        return jax.device_put(values, leaf.sharding if leaf.committed else None)
    return values.item() if type(leaf) is float else values
