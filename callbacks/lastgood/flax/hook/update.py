"""The hook's pure check of one update, and its choice between the old state and the new."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from lastgood.flax import _compat, pytree
from lastgood.flax.hook.record import HookRecord
from lastgood.flax.leaves import (
    Leaf,
    dtype_of,
    is_float,
    is_stream,
    shape_of,
    sum_of_squares,
    widened,
)
from lastgood.flax.pytree import PyTree

AxisName = Hashable | tuple[Hashable, ...] | None

_SMALL = 2**13  # values in an array that is cheaper to join with others than to reduce alone
_LARGEST_NORM = 1e19  # its square still fits float32

# The named scopes by which a guard knows the hook's choices in a traced step.
KEEPS_OLD = "lastgood_keeps_old"
ADDS_NOTHING = "lastgood_adds_nothing"

# A leaf before the update, or None if it had no value then, and after it.
Change = tuple[Leaf, Leaf]


class HookCheck(NamedTuple):
    """What an update's check has found, alike on all devices that share the weights.

    Attributes:
        axes: The mapped axes along which they do.
        bad_results: For each group of changes, whether it holds a new NaN or Inf.
    """

    gradients: dict[str, jax.Array]
    axes: tuple[Hashable, ...]
    gradient_norm: jax.Array
    has_bad_gradient: jax.Array
    bad_results: list[jax.Array]


def changed_leaves(old: PyTree, new: PyTree) -> list[Change]:
    """Each leaf of `new`, with the leaf of `old` that has its name and shape."""
    before = dict(pytree.named(old))
    found = []
    for name, leaf in pytree.named(new):
        fits = dtype_of(before.get(name)) is not None and shape_of(before[name]) == shape_of(leaf)
        found.append((before[name] if fits else None, leaf))
    return found


def check_update(
    record: HookRecord, grads: PyTree, groups: Sequence[list[Change]], axis_name: AxisName
) -> HookCheck:
    named = lax.stop_gradient({name: leaf for name, leaf in pytree.named(grads) if is_float(leaf)})
    gradients = list(named.values())
    floats = [
        [(old, new) for old, new in group if is_float(new) and new is not old] for group in groups
    ]
    axes = _shared_axes(record, gradients, axis_name)
    return HookCheck(named, axes, *_check(gradients, lax.stop_gradient(floats), axes))


def keep_old_if(bad: jax.Array, old: PyTree, new: PyTree) -> PyTree:
    """`new`, or if `bad` then `old`. Random keys move on, or a bad draw would repeat for ever."""
    leaves = []
    for (name, _), (before, after) in zip(pytree.named(new), changed_leaves(old, new), strict=True):
        if before is after or dtype_of(after) is None or is_stream(name, after):
            leaves.append(after)
            continue
        with jax.named_scope(KEEPS_OLD):
            chosen = jnp.where(bad, jnp.zeros_like(after) if before is None else before, after)
        dtype = jax.typeof(after).dtype
        leaves.append(chosen if chosen.dtype == dtype else chosen.astype(dtype))
    return jax.tree.structure(new).unflatten(leaves)


def updated_record(
    record: HookRecord, check: HookCheck, skipped: jax.Array, applied: jax.Array
) -> HookRecord:
    bad_gradients = record.bad_gradients
    if isinstance(bad_gradients, dict):
        bad_gradients = _counted_if(skipped, check.gradients, bad_gradients, check.axes)
    return HookRecord(
        record.skipped + skipped,
        record.applied + applied,
        jnp.where(applied, check.gradient_norm, record.gradient_norm),
        bad_gradients,
    )


def _shared_axes(
    record: HookRecord, gradients: list[jax.Array], axis_name: AxisName
) -> tuple[Hashable, ...]:
    """The axes of `pmap` or `shard_map` along which the devices train one model.

    That is each named one, unless the devices have both records and gradients of their own.
    """
    if axis_name is not None:
        return axis_name if isinstance(axis_name, tuple) else (axis_name,)
    own_gradients = frozenset[Hashable]().union(*map(_compat.varying_axes, gradients))
    independent = _compat.varying_axes(record.skipped) & own_gradients
    return tuple(axis for axis in _compat.named_device_axes() if axis not in independent)


@partial(jax.jit, static_argnums=2)
def _check(
    gradients: list[jax.Array], groups: list[list[Change]], axes: tuple[Hashable, ...]
) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
    if _is_on_one_cpu([*gradients, *(new for group in groups for _, new in group)], axes):
        # A quick sum spares it the exact check.
        gradients = _pooled(gradients)
        groups = [_pooled_changes(group) for group in groups]
        squares = _quick_squares(gradients)
        flags = lax.cond(
            jnp.isfinite(squares + _quick_squares([new for group in groups for _, new in group])),
            lambda: jnp.zeros(1 + len(groups), jnp.int32),
            lambda: _find_bad(gradients, groups),
        )
    else:
        squares = jnp.zeros((), jnp.float32)
        for gradient in gradients:
            split = tuple(axis for axis in axes if axis in _compat.varying_axes(gradient))
            own = sum_of_squares(gradient)
            squares += lax.psum(own, split) if split else own
        flags = _find_bad(gradients, groups)
        if axes:
            squares, flags = lax.pmax((squares, flags), axes)
    has_bad_gradient, *bad_results = flags > 0
    return jnp.minimum(jnp.sqrt(squares), _LARGEST_NORM), has_bad_gradient, bad_results


@partial(jax.jit, static_argnums=3)
def _counted_if(
    skipped: jax.Array,
    gradients: dict[str, jax.Array],
    old: dict[str, jax.Array],
    axes: tuple[Hashable, ...],
) -> dict[str, jax.Array]:
    """The record's counts of bad gradients: the `old` ones, unless this update was skipped."""

    def count() -> dict[str, jax.Array]:
        bad_values = [jnp.sum(~jnp.isfinite(g), dtype=jnp.int32) for g in gradients.values()]
        nans = [jnp.isnan(gradient).any() for gradient in gradients.values()]
        counts = jnp.array([bad_values, nans], jnp.int32)
        counts = lax.pmax(counts, axes) if axes else counts
        found = dict(zip(gradients, jnp.where(counts[1] > 0, counts[0], -counts[0]), strict=True))
        # Lookahead's weights are `fast.kernel` and `slow.kernel`, and their gradient `kernel`.
        return {
            name: jnp.where(skipped, found.get(name, found.get(name.partition(".")[2], 0)), before)
            for name, before in old.items()
        }

    if _is_on_one_cpu([skipped, *gradients.values(), *old.values()], axes):
        return dict(lax.cond(skipped, count, lambda: old))
    return count()


def _is_on_one_cpu(arrays: list[jax.Array], axes: tuple[Hashable, ...]) -> bool:
    """A CPU fuses no reductions, and takes a branch for nothing. An accelerator is the reverse."""
    return jax.default_backend() == "cpu" and not (axes or any(map(_compat.is_on_a_mesh, arrays)))


def _find_bad(gradients: list[jax.Array], groups: list[list[Change]]) -> jax.Array:
    """Whether a gradient is bad, and then whether each group is."""
    every = [[(None, gradient) for gradient in gradients], *groups]
    bad = [jnp.array([_is_newly_bad(*change) for change in group]).any() for group in every]
    return jnp.array(bad, jnp.int32)


def _is_newly_bad(old: Leaf, new: Leaf) -> jax.Array:
    """A mask, or a best score that starts at Inf, is not bad while it stays as it was."""
    bad = ~jnp.isfinite(new)
    if old is not None:
        bad &= ~((new == old) | (jnp.isnan(new) & jnp.isnan(old)))
    return bad.any()


def _quick_squares(arrays: list[jax.Array]) -> jax.Array:
    return jnp.asarray(sum(jnp.vdot(a, a).real for a in map(widened, arrays)), jnp.float32)


def _pooled(arrays: list[jax.Array]) -> list[jax.Array]:
    """The large arrays, and one with the values of all the small ones."""
    small = [widened(array).ravel() for array in arrays if array.size <= _SMALL]
    return [*(a for a in arrays if a.size > _SMALL), jnp.concatenate(small or [jnp.zeros(0)])]


def _pooled_changes(group: list[Change]) -> list[Change]:
    olds = [jnp.zeros_like(new) if old is None else old for old, new in group]
    return list(zip(_pooled(olds), _pooled([new for _, new in group]), strict=True))
