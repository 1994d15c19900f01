"""Single leaves of a state: their kinds, and their way to the host and back."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from lastgood.detection.finite import ShardRegion, Suspect
from lastgood.recovery.snapshot_file import SnapshotFile, SpilledArray

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


def dtype_of(leaf: Any) -> Any:
    """None for a leaf that is no number, such as a function in an Equinox module."""
    if isinstance(leaf, _ARRAYS):
        return None if getattr(leaf.dtype, "kind", "") in ("O", "U", "S") else leaf.dtype
    return np.dtype(type(leaf)) if isinstance(leaf, bool | int | float) else None


def shape_of(leaf: Any) -> tuple[int, ...]:
    return tuple(leaf.shape) if isinstance(leaf, _ARRAYS) else ()


def is_float(leaf: Any) -> bool:
    dtype = dtype_of(leaf)
    return dtype is not None and _is_inexact(dtype)


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    # NumPy's own issubdtype does not count bfloat16.
    return jnp.issubdtype(dtype, jnp.inexact)


def is_key(leaf: Any) -> bool:
    dtype = dtype_of(leaf)
    return dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def is_deleted(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.is_deleted()


def require_untraced(leaves: Sequence[Any]) -> None:
    if any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, leaves))):
        raise TypeError(
            "A guarded step cannot run under a JAX trace (jit, scan, vmap, pmap or shard_map), "
            "since the guard decides on the host. Wrap the compiled step, as in "
            "guard.wrap(jax.jit(step)), or use guard.scan for many steps in one compiled loop."
        )


def is_global(leaf: Any) -> bool:
    """Whether other processes hold parts of it, or copies."""
    concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return concrete and not leaf.is_fully_addressable


def whole(leaf: Any) -> Any:
    """In NumPy. For a global array this may be a collective."""
    if is_global(leaf) and not leaf.is_fully_replicated:
        return process_allgather(leaf, tiled=True)
    return np.asarray(leaf)


def suspect(name: str, leaf: Any) -> Suspect:
    values = whole(leaf)
    return Suspect(name, str(values.dtype), values.astype("f4") if values.itemsize < 4 else values)


def own_suspects(name: str, leaf: Any) -> list[Suspect]:
    """This process's parts of a leaf, with no collective."""
    if not is_global(leaf):
        return [suspect(name, leaf)]
    parts = {str(shard.index): shard for shard in leaf.addressable_shards}.values()
    return [suspect(name, s.data)._replace(part=ShardRegion(leaf.shape, s.index)) for s in parts]


def own_part(leaf: Any) -> Any:
    """This process's shards of a global array, one after another on the first axis."""
    if not is_global(leaf):
        return leaf
    parts = {str(shard.index): np.asarray(shard.data) for shard in leaf.addressable_shards}
    return np.concatenate(list(parts.values())) if leaf.ndim else parts.popitem()[1]


def own_bytes(leaf: Any) -> int:
    if not is_global(leaf):
        return int(leaf.nbytes)
    return sum({str(s.index): s.data.nbytes for s in leaf.addressable_shards}.values())


def sharding_of(leaf: Any) -> Any:
    """None for an array that JAX is free to move. Pinning it would recompile the step."""
    if isinstance(leaf, jax.Array) and not leaf.committed and len(leaf.sharding.device_set) == 1:
        return None
    return getattr(leaf, "sharding", None)


class HostArray(NamedTuple):
    """`parts` are this process's shards by their places, or all of the array under `...`."""

    parts: dict[Any, np.ndarray[Any, Any] | SpilledArray]
    shape: tuple[int, ...]
    sharding: Any
    weak: bool
    key_impl: Any


def to_host(leaf: Any, shelf: SnapshotFile | None = None) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
    impl = jax.random.key_impl(leaf) if is_key(leaf) else None
    data = leaf if impl is None else jax.random.key_data(leaf)
    own = (
        {str(s.index): s.data for s in data.addressable_shards} if is_global(data) else {...: data}
    )
    # np.array copies: on a CPU, asarray would share the buffer that a step may donate. And an
    # array on an accelerator keeps its host view alive, so the shelf is given a copy's.
    parts: dict[Any, Any] = {
        place: shelf.put(np.asarray(part.copy())) if shelf else np.array(part)
        for place, part in own.items()
    }
    sharding = data.sharding if is_global(data) else sharding_of(leaf)
    return HostArray(parts, data.shape, sharding, impl is None and leaf.weak_type, impl)


def from_host(leaf: Any) -> Any:
    if not isinstance(leaf, HostArray):
        return to_host(leaf)

    def part(place: Any) -> Any:
        kept = leaf.parts[place]
        return kept.get() if isinstance(kept, SpilledArray) else kept.copy()

    local = ... in leaf.parts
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
