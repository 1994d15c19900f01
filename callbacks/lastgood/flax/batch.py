"""What a step was given besides its state."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from lastgood.core.batch import SMALL_BYTES, Arrays, Batch
from lastgood.core.errors import CannotRerun
from lastgood.diagnosis.layout import SampleOrder
from lastgood.flax import pytree
from lastgood.flax.capture import copy_at_risk
from lastgood.flax.check import suspects_in
from lastgood.flax.leaves import (
    Leaf,
    any_deleted,
    as_suspect,
    dtype_of,
    is_float,
    is_global,
    is_key,
    local_part,
    local_suspects,
    shape_of,
    to_numpy,
)
from lastgood.flax.pytree import PyTree

_LARGE = 2**18


class JaxBatch(Batch):
    """A step's batch. `get` gives it, since in a compiled loop even picking it out is work."""

    def __init__(self, get: Callable[[], PyTree], local: bool = False) -> None:
        self.get = get
        self._local = local

    def nbytes(self) -> float:
        """One row of a compiled loop's data keeps all of it alive."""
        leaves = jax.tree.leaves(getattr(self.get, "args", None) or self.get())
        return sum(leaf.nbytes for leaf in leaves if shape_of(leaf) and not is_key(leaf))

    def keep(self) -> "JaxBatch":
        """Only NumPy arrays can be refilled. A compiled loop's rows are picked out on demand."""
        if hasattr(self.get, "args"):
            return self
        leaves, structure = jax.tree.flatten(self.get())
        refillable = [leaf for leaf in leaves if type(leaf) is np.ndarray]
        if not refillable or sum(leaf.nbytes for leaf in refillable) > SMALL_BYTES:
            return self
        kept = structure.unflatten(copy_at_risk(leaves, donated=False))
        return JaxBatch(lambda: kept, self._local)

    def nonfinite(self) -> frozenset[str]:
        floats = ((name, leaf) for name, leaf in pytree.named(self.get()) if is_float(leaf))
        return frozenset(name for name, leaf in floats if not _is_finite(leaf))

    def arrays(self, own: bool = False) -> Arrays:
        found = {
            name: local_part(leaf) if own or self._local else leaf
            for name, leaf in pytree.named(self.get())
            if dtype_of(leaf) is not None and not is_key(leaf) and not isinstance(leaf, int)
        }
        return {
            n: as_suspect(n, v).values if is_float(v) else to_numpy(v) for n, v in found.items()
        }

    @property
    def is_global(self) -> bool:
        """Whether several processes are sure to have the same one: it is all global arrays."""
        leaves = jax.tree.leaves(self.get())
        return all(is_global(leaf) or not shape_of(leaf) for leaf in leaves)

    def local_rows(self) -> list[int]:
        """The rows of a shared batch that this process holds."""
        for leaf in jax.tree.leaves(self.get()):
            shards = leaf.addressable_shards if is_global(leaf) and leaf.ndim else []
            if shards and shards[0].index[0] != slice(None):
                rows = range(leaf.shape[0])
                return sorted({row for shard in shards for row in rows[shard.index[0]]})
        return []

    def with_substitutes(self, substitutes: Mapping[str, Any], copied: bool = False) -> PyTree:
        """The batch, with some leaves replaced by ones of the same kind, so nothing recompiles.

        If `copied`, a step is free to donate it.
        """
        batch = self.get()
        if any_deleted(jax.tree.leaves(batch)):
            raise CannotRerun("the step has donated its batch")
        orders = {n: order for n, order in substitutes.items() if isinstance(order, SampleOrder)}
        for path, node in pytree.subtrees(batch) if orders else ():
            if order := orders.get(pytree.name_of(path)):
                batch = pytree.replace(batch, {path: _reordered(node, order)})
        leaves = [
            _like(substitutes[name], leaf) if name in substitutes else leaf
            for name, leaf in pytree.named(batch)
        ]
        return jax.tree.structure(batch).unflatten(copy_at_risk(leaves, donated=copied))


def _reordered(samples: PyTree, order: SampleOrder) -> PyTree:
    items, structure = jax.tree.flatten(samples, is_leaf=lambda node: node is not samples)
    return structure.unflatten([items[position] for position in order.positions])


def _is_finite(leaf: Leaf) -> bool:
    # A check on the device compiles for each new shape, which only a large array is worth.
    if isinstance(leaf, jax.Array) and leaf.size > _LARGE and not is_global(leaf):
        return not suspects_in(leaf)
    return all(np.isfinite(part.values).all() for part in local_suspects("", leaf))


def _like(values: Any, leaf: Leaf) -> Any:
    if isinstance(values, jax.core.Tracer):
        return values
    values = np.array(values, dtype_of(leaf))
    if is_global(leaf):
        return jax.make_array_from_callback(values.shape, leaf.sharding, values.__getitem__)
    if isinstance(leaf, jax.Array):
        return jax.device_put(values, leaf.sharding if leaf.committed else None)
    return values.item() if type(leaf) is float else values
