"""Copies a leaf to the host and back, so that it returns as it was and nothing recompiles."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lastgood.flax.leaves import Leaf, is_global, is_key, sharding_of
from lastgood.recovery.snapshot_file import SnapshotFile, SpilledArray


class HostArray(NamedTuple):
    """A JAX array on the host. `parts` are this process's shards, or all of it under `...`."""

    parts: dict[Any, np.ndarray[Any, Any] | SpilledArray]
    shape: tuple[int, ...]
    sharding: Any
    weak: bool
    key_impl: Any


def to_host(leaf: Leaf, file: SnapshotFile | None = None) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
    impl = jax.random.key_impl(leaf) if is_key(leaf) else None
    data = leaf if impl is None else jax.random.key_data(leaf)
    own = (
        {str(s.index): s.data for s in data.addressable_shards} if is_global(data) else {...: data}
    )
    # np.array copies: on a CPU, asarray would share the buffer that a step may donate. And an
    # array on an accelerator keeps its host view alive, so the file is given a copy's.
    parts: dict[Any, Any] = {
        place: file.put(np.asarray(part.copy())) if file else np.array(part)
        for place, part in own.items()
    }
    sharding = data.sharding if is_global(data) else sharding_of(leaf)
    return HostArray(parts, data.shape, sharding, impl is None and leaf.weak_type, impl)


def from_host(leaf: Leaf) -> Any:
    if not isinstance(leaf, HostArray):
        return to_host(leaf)

    def part(place: object) -> np.ndarray:
        kept = leaf.parts[place]
        return kept.get() if isinstance(kept, SpilledArray) else kept.copy()

    local = ... in leaf.parts
    values: Any
    if local:
        values = part(...)
    else:
        values = jax.make_array_from_callback(leaf.shape, leaf.sharding, lambda at: part(str(at)))
    if leaf.key_impl is not None:
        values = jax.random.wrap_key_data(values, impl=leaf.key_impl)
    elif leaf.weak and local:
        # A weak type decides how a value promotes, and only a Python scalar can make one.
        values = jnp.full(values.shape, values.dtype.type(0).item()).at[...].set(values)
    return jax.device_put(values, leaf.sharding) if local else values
