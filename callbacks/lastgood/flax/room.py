"""Whether the devices have the memory for a copy of the state, beside what a step needs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax

from lastgood.flax.leaves import Leaf, is_key, is_offloaded

_MARGIN = 0.03  # of a device's memory, for fragments and for a longer batch


def has_room_for(leaves: Sequence[Leaf]) -> bool | None:
    """At the process's peak so far. None where the devices tell nothing, as a CPU does."""
    needed: Counter[Any] = Counter()
    for leaf in leaves:
        if isinstance(leaf, jax.Array) and not (is_key(leaf) or is_offloaded(leaf)):
            for shard in leaf.addressable_shards:
                needed[shard.device] += shard.data.nbytes
    free = {device: size for device in needed if (size := free_bytes(device)) is not None}
    return all(needed[device] <= free[device] for device in free) if free else None


def free_bytes(device: Any) -> float | None:
    stats = device.memory_stats() or {}
    if not stats.get("bytes_limit"):
        return None
    return float((1 - _MARGIN) * stats["bytes_limit"] - stats.get("peak_bytes_in_use", 0))


def is_out_of_memory(error: BaseException | None) -> bool:
    """XLA's errors have one type, and begin with their status."""
    is_xlas = isinstance(error, RuntimeError | ValueError)
    return isinstance(error, MemoryError) or (is_xlas and "RESOURCE_EXHAUSTED" in str(error))
