"""Copies a leaf to the host and back, so that it returns as it was and nothing recompiles."""

import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lastgood.flax.leaves import Leaf, is_global, is_key, sharding_of
from lastgood.recovery.snapshot_file import SnapshotFile, SpilledArray

_ALIGNMENT = 64  # bytes, at which JAX takes a NumPy array with no copy
_MIN_ALIGNED = 2**16


class HostArray(NamedTuple):
    """A JAX array on the host.

    Attributes:
        parts: This process's shards, or all of it under `...`.
        source: The array that it was copied from, for as long as that lives.
    """

    parts: dict[Any, np.ndarray[Any, Any] | SpilledArray]
    shape: tuple[int, ...]
    sharding: Any
    weak: bool
    key_impl: Any
    source: "weakref.ref[jax.Array] | None" = None


def to_host(leaf: Leaf, file: SnapshotFile | None = None) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
    impl = jax.random.key_impl(leaf) if is_key(leaf) else None
    data = leaf if impl is None else jax.random.key_data(leaf)
    # An array on an accelerator keeps its host view alive, so the file is given a copy's.
    parts: dict[Any, Any] = {
        place: file.put(np.asarray(part.copy())) if file else _copy_of(np.asarray(part))
        for place, part in parts_of(data).items()
    }
    sharding = data.sharding if is_global(data) else sharding_of(leaf)
    weak = impl is None and leaf.weak_type
    return HostArray(parts, data.shape, sharding, weak, impl, weakref.ref(leaf))


def placed_like(leaf: jax.Array, copy: HostArray) -> HostArray:
    """`copy`, which has the same values, as if it had been made of `leaf`."""
    return copy._replace(sharding=sharding_of(leaf), weak=leaf.weak_type, source=weakref.ref(leaf))


def parts_of(array: jax.Array) -> dict[Any, jax.Array]:
    """As in `HostArray.parts`."""
    if is_global(array):
        return {str(shard.index): shard.data for shard in array.addressable_shards}
    return {...: array}


def values_for(leaf: Leaf, copy: object) -> np.ndarray | None:
    """The memory of `copy`, if that was made of this very array and holds all of it."""
    if not (isinstance(copy, HostArray) and copy.source and copy.source() is leaf):
        return None
    values = copy.parts.get(...)
    return values if isinstance(values, np.ndarray) and copy.key_impl is None else None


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


def _copy_of(values: np.ndarray) -> np.ndarray:
    """On a CPU, `values` is a view of the buffer that a step may donate."""
    if values.nbytes < _MIN_ALIGNED:
        return values.copy()
    memory = np.empty(values.nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy
