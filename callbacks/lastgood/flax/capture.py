"""Copies of leaves, on the device or the host. A JAX array never changes, so the old leaves are
themselves the capture of a step, and are copied only if it donates them.

A leaf comes back from the host as it was, so that nothing recompiles.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from lastgood.flax import _compat
from lastgood.flax.leaves import (
    Leaf,
    array_positions,
    is_global,
    is_key,
    is_offloaded,
    local_shards,
    on_device,
    pick,
    replaced,
    sharding_of,
    widened,
)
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

    def part(self, place: object) -> np.ndarray:
        kept = self.parts[place]
        return kept.get() if isinstance(kept, SpilledArray) else kept

    def holds(self, array: jax.Array) -> bool:
        """Whether `array` has these very bytes, in these places."""
        parts = _parts_of(array)
        is_alike = array.shape == self.shape and set(parts) == set(self.parts)
        return is_alike and all(
            _are_equal(self.part(place), np.asarray(part)) for place, part in parts.items()
        )

    def placed_like(self, leaf: jax.Array) -> "HostArray":
        """As if it had been made of `leaf`, which has the same values."""
        return self._replace(
            sharding=sharding_of(leaf), weak=leaf.weak_type, source=weakref.ref(leaf)
        )


def to_host(leaf: Leaf, file: SnapshotFile | None = None) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
    impl = jax.random.key_impl(leaf) if is_key(leaf) else None
    data = leaf if impl is None else jax.random.key_data(leaf)
    # An array on an accelerator keeps its host view alive, so the file is given a copy's.
    parts: dict[Any, Any] = {
        place: file.put(np.asarray(part.copy())) if file else _copy_of(np.asarray(part))
        for place, part in _parts_of(data).items()
    }
    sharding = data.sharding if is_global(data) else sharding_of(leaf)
    weak = impl is None and leaf.weak_type
    return HostArray(parts, data.shape, sharding, weak, impl, weakref.ref(leaf))


def _parts_of(array: jax.Array) -> dict[Any, jax.Array]:
    """As in `HostArray.parts`."""
    if is_global(array):
        return {place: shard.data for place, shard in local_shards(array).items()}
    return {...: array}


def is_made_of(copy: object, leaf: Leaf) -> bool:
    """Whether `to_host` has made it of this very array, or has passed this leaf through."""
    if isinstance(copy, HostArray):
        return copy.source is not None and copy.source() is leaf
    return copy is leaf


def values_for(leaf: Leaf, copy: object) -> np.ndarray | None:
    """The memory of `copy`, if that was made of this very array and holds all of it."""
    if not (isinstance(copy, HostArray) and is_made_of(copy, leaf)):
        return None
    values = copy.parts.get(...)
    return values if isinstance(values, np.ndarray) and copy.key_impl is None else None


def from_host(leaf: Leaf) -> Any:
    if not isinstance(leaf, HostArray):
        return to_host(leaf)

    def part(place: object) -> np.ndarray:
        values = leaf.part(place)
        return values.copy() if values is leaf.parts[place] else values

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


def local_parts(leaf: Leaf) -> list[np.ndarray]:
    """Copies of this process's parts of it."""
    with _compat.without_mesh():
        copy = to_host(leaf)
    parts = copy.parts.values() if isinstance(copy, HostArray) else [copy]
    return [np.asarray(part) for part in parts]


def local_bytes(leaf: Leaf) -> list[bytes]:
    return [part.tobytes() for part in local_parts(leaf)]


def move_to_disk(copies: Iterable[HostArray], folder: Path | None) -> None:
    file = None
    for copy in copies:
        for place, values in copy.parts.items():
            if isinstance(values, np.ndarray):
                file = file or SnapshotFile(folder)
                copy.parts[place] = file.put(values)


def _are_equal(left: np.ndarray, right: np.ndarray) -> bool:
    one, other = (values.reshape(-1).view(np.uint8) for values in (left, right))
    return left.dtype == right.dtype and np.array_equal(one, other)


def _copy_of(values: np.ndarray) -> np.ndarray:
    """On a CPU, `values` is a view of the buffer that a step may donate."""
    if values.nbytes < _MIN_ALIGNED:
        return values.copy()
    memory = np.empty(values.nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


# On the device, each of these is one compiled call.


def copy_at_risk(leaves: Sequence[Leaf], donated: bool = True) -> list[Leaf]:
    """Copies of the leaves that a step may change in place or, if it donates them, delete."""
    if donated and (arrays := array_positions(leaves)):
        leaves = replaced(leaves, arrays, _fused(_copies, pick(leaves, arrays)))
    if np.ndarray not in map(type, leaves):
        return list(leaves)
    return [leaf.copy() if type(leaf) is np.ndarray else leaf for leaf in leaves]


def scale_update(
    old: Sequence[Leaf], new: Sequence[Leaf], weights: list[int], scale: ArrayLike
) -> list[Leaf]:
    """`new`, with the weights moved only `scale` of the way from `old`."""
    arrays = [i for i in weights if isinstance(new[i], jax.Array)]
    blended = _fused(_blend, pick(old, arrays), pick(new, arrays), [scale] * len(arrays))
    leaves = replaced(new, arrays, blended)
    for i in set(weights).difference(arrays):
        leaves[i] = old[i] + scale * (new[i] - old[i])
    return leaves


def old_if_bad(
    bad: jax.Array, old: Sequence[Leaf], new: Sequence[Leaf], positions: list[int]
) -> list[Leaf]:
    """`new`, with the arrays at `positions` from `old` if the device's flag `bad` is set."""
    return replaced(new, positions, _chosen(bad, pick(old, positions), pick(new, positions)))


def _placed_like(arrays: list[jax.Array], originals: Sequence[jax.Array]) -> list[jax.Array]:
    """Under a trace: back in host memory, where the originals are offloaded."""
    pairs = zip(arrays, originals, strict=True)
    host = jax.memory.Space.Host
    return [jax.device_put(new, host) if is_offloaded(own) else new for new, own in pairs]


def _fused(kernel: Callable[..., Any], *columns: Sequence[Any]) -> Any:
    try:
        return kernel(*columns)
    except ValueError:
        # One call cannot take arrays that are pinned to different sets of devices.
        return [kernel(*([item] for item in row))[0] for row in zip(*columns, strict=True)]


@jax.jit
def _copies(leaves: Sequence[jax.Array]) -> list[jax.Array]:
    return [jnp.copy(leaf) for leaf in leaves]


@jax.jit
def _chosen(bad: jax.Array, old: list[jax.Array], new: list[jax.Array]) -> list[jax.Array]:
    chosen = [jnp.where(bad, on_device(a), on_device(b)) for a, b in zip(old, new, strict=True)]
    return _placed_like(chosen, new)


@jax.jit
def _blend(
    old: Sequence[jax.Array], new: Sequence[jax.Array], scales: Sequence[ArrayLike]
) -> list[jax.Array]:
    blended = []
    for before, after, scale in zip(map(widened, old), new, scales, strict=True):
        after = on_device(after)
        moved = before + scale * (widened(after) - before)
        # An allowed infinity stays as it is, where the difference would be NaN.
        blended.append(jnp.where(jnp.isfinite(before), moved.astype(after.dtype), after))
    return _placed_like(blended, new)
