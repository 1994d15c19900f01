"""The guard's own work on the device: check, copy and back off. Each is one compiled call."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from lastgood.flax.leaves import Leaf, array_positions, pick, widened

Exact = Literal[True] | frozenset[int]
Squares = jax.Array | np.ndarray  # what `squares` gives


def squares(
    leaves: Sequence[Leaf], allowed_signs: Sequence[Any], loss: Leaf = None, exact: Exact = True
) -> Squares:
    """Each leaf's sum of squares, and then the loss's mean if there is one.

    An entry is NaN if the leaf holds NaN, or an infinity that `allowed_signs` lacks. That
    takes a second operation on each value, so a leaf not in `exact` may give Inf for an infinity.
    """
    if not leaves and loss is None:
        return np.zeros(0, np.float32)
    try:
        return _squares(leaves, allowed_signs, loss, exact)
    except ValueError:
        # One call cannot take arrays that are pinned to different sets of devices.
        pairs = zip(leaves, allowed_signs, strict=True)
        apart = [_squares([leaf], [signs], None, True) for leaf, signs in pairs]
        return np.concatenate(apart + ([] if loss is None else [_squares([], [], loss, True)]))


def flags(leaves: Sequence[Leaf]) -> np.ndarray:
    """For each leaf, whether it holds NaN or Inf."""
    return np.isnan(np.asarray(squares(leaves, [None] * len(leaves))))


def copy_at_risk(leaves: Sequence[Leaf], donated: bool, spare: Sequence[Leaf] = ()) -> list[Leaf]:
    """Copies of the leaves that a step may change in place or, if it donates them, delete.

    `spare` is an earlier result that nothing needs any more. Its memory is used again if it fits.
    """
    if donated:
        arrays = array_positions(leaves)
        sources = pick(leaves, arrays)
        targets = pick(spare, array_positions(spare))
        if targets and _kinds(targets) == _kinds(sources):
            copies = _fused(_copies_into, targets, sources)
        else:
            copies = _fused(_copies, sources)
        leaves = _replaced(leaves, arrays, copies)
    if np.ndarray not in map(type, leaves):
        return list(leaves)
    return [leaf.copy() if type(leaf) is np.ndarray else leaf for leaf in leaves]


def copy_some(leaves: list[Leaf], positions: list[int]) -> list[Leaf]:
    if not positions:
        return leaves
    return _replaced(leaves, positions, copy_at_risk([leaves[i] for i in positions], donated=True))


def scale_update(
    old: Sequence[Leaf], new: Sequence[Leaf], weights: list[int], scale: ArrayLike
) -> list[Leaf]:
    """`new`, with the weights moved only `scale` of the way from `old`."""
    arrays = [i for i in weights if isinstance(new[i], jax.Array)]
    columns = [old[i] for i in arrays], [new[i] for i in arrays], [scale] * len(arrays)
    leaves = _replaced(new, arrays, _fused(_blend, *columns))
    for i in set(weights).difference(arrays):
        leaves[i] = old[i] + scale * (new[i] - old[i])
    return leaves


def old_if_bad(
    bad: jax.Array, old: Sequence[Leaf], new: Sequence[Leaf], positions: list[int]
) -> list[Leaf]:
    """`new`, with the arrays at `positions` from `old` if the device's flag `bad` is set."""
    return _replaced(
        new, positions, _chosen(bad, [old[i] for i in positions], [new[i] for i in positions])
    )


def _fused(kernel: Callable[..., Any], *columns: Sequence[Any]) -> Any:
    try:
        return kernel(*columns)
    except ValueError:
        # One call cannot take arrays that are pinned to different sets of devices.
        return [kernel(*([item] for item in row))[0] for row in zip(*columns, strict=True)]


def _replaced(leaves: Sequence[Leaf], positions: list[int], values: Sequence[Leaf]) -> list[Leaf]:
    new = dict(zip(positions, values, strict=True))
    return [*map(new.get, range(len(leaves)), leaves)]


def _kinds(arrays: Sequence[jax.Array]) -> list[Leaf]:
    return [*map(attrgetter("aval", "sharding"), arrays)]


@partial(jax.jit, static_argnums=3)
def _squares(
    leaves: Sequence[Leaf], allowed_signs: Sequence[Any], loss: Leaf, exact: Exact
) -> jax.Array:
    found: list[Any] = []
    for position, (leaf, signs) in enumerate(zip(map(widened, leaves), allowed_signs, strict=True)):
        if signs is not None:
            leaf = jnp.where(
                jnp.isinf(leaf) & (jnp.sign(leaf) == signs.astype(leaf.dtype)), 0, leaf
            )
        # An overflow gives Inf, and only an infinity times zero gives NaN. `max` can drop a NaN.
        parts = (leaf.real, leaf.imag) if jnp.iscomplexobj(leaf) else (leaf,)
        careful = exact is True or position in exact
        found.append(sum(jnp.sum(p * p + p * 0 if careful else p * p) for p in parts))
    if loss is not None:
        loss = widened(loss)
        found.append(jnp.where(jnp.isfinite(loss).all(), jnp.nan_to_num(loss.real.mean()), jnp.nan))
    return jnp.stack([value.astype(jnp.float32) for value in found])


@jax.jit
def _chosen(bad: jax.Array, old: list[jax.Array], new: list[jax.Array]) -> list[jax.Array]:
    pairs = zip(old, new, strict=True)
    return [jnp.where(bad, before, after) for before, after in pairs]


@jax.jit
def _copies(leaves: Sequence[jax.Array]) -> list[jax.Array]:
    return [jnp.copy(leaf) for leaf in leaves]


@partial(jax.jit, donate_argnums=0, keep_unused=True)
def _copies_into(targets: Sequence[jax.Array], leaves: Sequence[jax.Array]) -> list[jax.Array]:
    return [jnp.copy(leaf) for leaf in leaves]


@jax.jit
def _blend(
    old: Sequence[jax.Array], new: Sequence[jax.Array], scales: Sequence[ArrayLike]
) -> list[jax.Array]:
    blended = []
    for before, after, scale in zip(map(widened, old), new, scales, strict=True):
        moved = before + scale * (widened(after) - before)
        # An allowed infinity stays as it is, where the difference would be NaN.
        blended.append(jnp.where(jnp.isfinite(before), moved.astype(after.dtype), after))
    return blended
