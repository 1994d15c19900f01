"""What a step was given besides its state."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from lastgood.diagnosis.rows import Arrays
from lastgood.flax import trees
from lastgood.flax.leaves import dtype_of, is_float, is_key, suspect


class Batch:
    """Takes a function, since in a compiled loop even picking out a step's data is work."""

    def __init__(self, get: Callable[[], Any]) -> None:
        self.get = get

    def nonfinite(self) -> frozenset[str]:
        # On the host, since a compiled check would compile again for each new shape of batch.
        return frozenset(name for name, v in self.arrays().items() if not np.isfinite(v).all())

    def arrays(self) -> Arrays:
        return {
            name: suspect(name, leaf).values if is_float(leaf) else np.asarray(leaf)
            for name, leaf in trees.named(self.get())
            if dtype_of(leaf) is not None and not is_key(leaf) and not isinstance(leaf, int)
        }

    def substituted(self, substitutes: dict[str, Any]) -> Any:
        """The batch, with some leaves replaced by ones of the same kind, so nothing recompiles."""
        batch = self.get()
        leaves = [
            _like(substitutes[name], leaf) if name in substitutes else leaf
            for name, leaf in trees.named(batch)
        ]
        return jax.tree.structure(batch).unflatten(leaves)


def _like(values: Any, leaf: Any) -> Any:
    if isinstance(values, jax.core.Tracer):
        return values
    values = np.array(values, dtype_of(leaf))
    if isinstance(leaf, jax.Array):
        return jax.device_put(values, leaf.sharding if leaf.committed else None)
    return values.item() if type(leaf) is float else values
