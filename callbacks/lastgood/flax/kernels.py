"""The guard's own work on the device: check, copy and back off. Each is one compiled call."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def flags(leaves: Sequence[Any], exempt: Sequence[Any]) -> Any:
    """For each leaf, whether it holds NaN, or an infinity whose sign `exempt` does not give."""
    return _fused(_flags, leaves, exempt) if leaves else np.zeros(0, bool)


def spared(leaves: Sequence[Any], donated: bool) -> list[Any]:
    """Copies of the leaves that a step may change in place or, if it donates them, delete."""
    if donated:
        arrays = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
        leaves = _replaced(leaves, arrays, _fused(_copies, [leaves[i] for i in arrays]))
    return [leaf.copy() if type(leaf) is np.ndarray else leaf for leaf in leaves]


def backed_off(old: Sequence[Any], new: Sequence[Any], weights: list[int], scale: Any) -> list[Any]:
    """`new`, with the weights moved only `scale` of the way from `old`."""
    arrays = [i for i in weights if isinstance(new[i], jax.Array)]
    columns = [old[i] for i in arrays], [new[i] for i in arrays], [scale] * len(arrays)
    leaves = _replaced(new, arrays, _fused(_blend, *columns))
    for i in set(weights).difference(arrays):
        leaves[i] = old[i] + scale * (new[i] - old[i])
    return leaves


def _fused(kernel: Any, *columns: Sequence[Any]) -> Any:
    try:
        return kernel(*columns)
    except ValueError:
        # One call cannot take arrays that are pinned to different sets of devices.
        return [kernel(*([item] for item in row))[0] for row in zip(*columns, strict=True)]


def _replaced(leaves: Sequence[Any], positions: list[int], values: Sequence[Any]) -> list[Any]:
    result = list(leaves)
    for position, value in zip(positions, values, strict=True):
        result[position] = value
    return result


def _wide(leaf: jax.Array) -> jax.Array:
    return leaf.astype(jnp.float32) if leaf.dtype.itemsize < 4 else leaf


@jax.jit
def _flags(leaves: Sequence[jax.Array], exempt: Sequence[jax.Array | None]) -> jax.Array:
    found = []
    for leaf, signs in zip(map(_wide, leaves), exempt, strict=True):
        if signs is not None:
            leaf = jnp.where(
                jnp.isinf(leaf) & (jnp.sign(leaf) == signs.astype(leaf.dtype)), 0, leaf
            )
        # Times zero, so that the sum cannot overflow. `max` would not do: it can drop a NaN.
        found.append(jnp.isnan(jnp.sum(leaf * 0)))
    return jnp.stack(found)


@jax.jit
def _copies(leaves: Sequence[jax.Array]) -> list[jax.Array]:
    return [jnp.copy(leaf) for leaf in leaves]


@jax.jit
def _blend(old: Sequence[jax.Array], new: Sequence[jax.Array], scales: Any) -> list[jax.Array]:
    blended = []
    for before, after, scale in zip(map(_wide, old), new, scales, strict=True):
        moved = before + scale * (_wide(after) - before)
        # An exempt infinity stays as it is, where the difference would be NaN.
        blended.append(jnp.where(jnp.isfinite(before), moved.astype(after.dtype), after))
    return blended
