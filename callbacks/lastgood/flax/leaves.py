"""Single leaves of a state: their kinds, and their values on the host."""

import functools
from collections.abc import Callable, Sequence
from enum import Enum
from itertools import compress
from operator import methodcaller
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from lastgood.detection.finite import ShardRegion, Suspect
from lastgood.flax import _compat

Leaf = Any  # an array, a Python number, or anything else that JAX does not flatten

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


def dtype_of(leaf: Leaf) -> Any:
    """None for a leaf that is no number, such as a function in an Equinox module."""
    if isinstance(leaf, _ARRAYS):
        return None if getattr(leaf.dtype, "kind", "") in ("O", "U", "S") else leaf.dtype
    is_number = isinstance(leaf, bool | int | float) and not isinstance(leaf, Enum)
    return np.dtype(type(leaf)) if is_number else None


def shape_of(leaf: Leaf) -> tuple[int, ...]:
    return tuple(leaf.shape) if isinstance(leaf, _ARRAYS) else ()


def is_array(leaf: Leaf) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def is_float(leaf: Leaf) -> bool:
    dtype = leaf.dtype if isinstance(leaf, jax.Array) else dtype_of(leaf)
    return dtype is not None and _is_inexact(dtype)


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    # NumPy's own issubdtype does not count bfloat16.
    return jnp.issubdtype(dtype, jnp.inexact)


def is_key(leaf: Leaf) -> bool:
    dtype = dtype_of(leaf)
    return dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def is_stream(name: str, leaf: Leaf) -> bool:
    """Whether it is a random key. A legacy one is uint32: two words, or four for rbg."""
    if is_key(leaf):
        return True
    words = shape_of(leaf)[-1:] if dtype_of(leaf) == np.uint32 else ()
    return words == (2,) or (words == (4,) and any(w in name.lower() for w in ("key", "rng")))


def widened(leaf: jax.Array) -> jax.Array:
    """On the device, and in float32 at least, since a sum in half precision overflows."""
    leaf = on_device(leaf)
    return leaf.astype(jnp.float32) if leaf.dtype.itemsize < 4 else leaf


def on_device(leaf: jax.Array) -> jax.Array:
    """JAX does no arithmetic between an array in host memory and one in a device's."""
    return jax.device_put(leaf, jax.memory.Space.Device) if is_offloaded(leaf) else leaf


def is_offloaded(array: jax.Array) -> bool:
    return bool(jax.typeof(array).memory_space != jax.memory.Space.Device)


def sum_of_squares(array: jax.Array) -> jax.Array:
    """In float32. It is NaN if the array holds NaN or Inf, and Inf if only the sum overflows."""
    array = widened(array)
    parts = (array.real, array.imag) if jnp.iscomplexobj(array) else (array,)
    # Only an infinity times zero gives NaN. `max` would not do, since it can drop a NaN.
    return jnp.asarray(sum(jnp.sum(part * part + part * 0) for part in parts), jnp.float32)


def is_deleted(leaf: Leaf) -> bool:
    return any_deleted([leaf])


def any_deleted(leaves: Sequence[Leaf]) -> bool:
    """Whether any shard of them is. On a mesh, to use such an array ends the process."""
    arrays = pick(leaves, _positions(leaves, _is_concrete))
    if any(map(methodcaller("is_deleted"), arrays)):
        return True
    # That asks only the first shard, which a CPU does not donate while NumPy has a view of it.
    return _has_several_cpus() and any(map(methodcaller("is_deleted"), _compat.shards_of(arrays)))


@functools.cache
def _has_several_cpus() -> bool:
    return jax.default_backend() == "cpu" and jax.local_device_count() > 1


def is_on_gpu(leaf: Leaf) -> bool:
    return _is_concrete(leaf) and any(d.platform == "gpu" for d in leaf.sharding.device_set)


def array_positions(leaves: Sequence[Leaf]) -> list[int]:
    """Those of the JAX arrays."""
    return _positions(leaves, lambda leaf: isinstance(leaf, jax.Array))


def pick(leaves: Sequence[Leaf], positions: Sequence[int]) -> list[Leaf]:
    return [*map(leaves.__getitem__, positions)]


def replaced(
    leaves: Sequence[Leaf], positions: Sequence[int], values: Sequence[Leaf]
) -> list[Leaf]:
    new = list(leaves)
    for position, value in zip(positions, values, strict=True):
        new[position] = value
    return new


def _positions(leaves: Sequence[Leaf], test: Callable[[Leaf], bool]) -> list[int]:
    """Of those that pass `test`, which is given only one leaf of each type."""
    kinds = [*map(type, leaves)]
    passes = {kind: test(leaf) for kind, leaf in dict(zip(kinds, leaves, strict=True)).items()}
    return [*compress(range(len(kinds)), map(passes.get, kinds))]


def _is_concrete(leaf: Leaf) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def require_untraced(leaves: Sequence[Leaf]) -> None:
    if any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, leaves))):
        raise TypeError(
            "A guarded step cannot run under a JAX trace (jit, scan, vmap, pmap or shard_map), "
            "since the guard decides on the host. Wrap the compiled step, as in "
            "guard.wrap(jax.jit(step)), or use guard.scan for many steps in one compiled loop."
        )


def is_global(leaf: Leaf) -> bool:
    """Whether other processes hold parts of it, or copies."""
    return _is_concrete(leaf) and not leaf.is_fully_addressable


def to_numpy(leaf: Leaf) -> np.ndarray:
    """All of its values. For a global array this may be a collective."""
    if is_global(leaf) and not leaf.is_fully_replicated:
        return process_allgather(leaf, tiled=True)
    return np.asarray(leaf)


def as_suspect(name: str, leaf: Leaf) -> Suspect:
    values = to_numpy(leaf)
    return Suspect(name, str(values.dtype), values.astype("f4") if values.itemsize < 4 else values)


def local_shards(array: jax.Array) -> dict[str, Any]:
    """This process's different shards, by their place."""
    return {str(shard.index): shard for shard in array.addressable_shards}


def local_suspects(name: str, leaf: Leaf) -> list[Suspect]:
    """This process's parts of a leaf, with no collective."""
    if not is_global(leaf):
        return [as_suspect(name, leaf)]
    shards = local_shards(leaf).values()
    return [
        as_suspect(name, s.data)._replace(shard=ShardRegion(leaf.shape, s.index)) for s in shards
    ]


def local_part(leaf: Leaf) -> Any:
    """This process's shards of a global array, one after another on the first axis."""
    if not is_global(leaf):
        return leaf
    parts = [np.asarray(shard.data) for shard in local_shards(leaf).values()]
    return np.concatenate(parts) if leaf.ndim else parts[0]


def local_nbytes(leaf: Leaf) -> int:
    if not is_global(leaf):
        return int(leaf.nbytes)
    return sum(shard.data.nbytes for shard in local_shards(leaf).values())


def abstract(leaf: Leaf) -> Leaf:
    """An array without its values. Any other leaf stays as it is."""
    if not is_array(leaf) or dtype_of(leaf) is None:
        return leaf
    sharding = sharding_of(leaf) if _is_concrete(leaf) else None
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)


def sharding_of(leaf: Leaf) -> jax.sharding.Sharding | None:
    """None for an array that JAX is free to move. Pinning it would recompile the step."""
    if isinstance(leaf, jax.Array) and not leaf.committed and len(leaf.sharding.device_set) == 1:
        return None
    return getattr(leaf, "sharding", None)
