"""The hook's pure check of one update, and its choice between the old state and the new."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from lastgood.flax import _compat, pytree
from lastgood.flax.hook.record import HookRecord
from lastgood.flax.leaves import Leaf, dtype_of, is_float, is_stream, shape_of, widened
from lastgood.flax.pytree import PyTree

AxisName = Hashable | tuple[Hashable, ...] | None

_SMALL = 2**13  # values in an array that is cheaper to join with others than to reduce alone
_LARGEST_NORM = 1e19  # its square still fits float32

# A leaf before the update, or None if it had no value then, and after it.
Change = tuple[Leaf, Leaf]


class HookCheck(NamedTuple):
    """What an update's check has found, alike on all devices that share the weights.

    Attributes:
        bad_gradients: By name, counted as in `HookRecord`.
        bad_results: For each group of changes, whether it holds a new NaN or Inf.
    """

    gradient_norm: jax.Array
    bad_gradients: dict[str, jax.Array]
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
    named = {name: leaf for name, leaf in pytree.named(grads) if is_float(leaf)}
    gradients = lax.stop_gradient(list(named.values()))
    floats = [
        [(old, new) for old, new in group if is_float(new) and new is not old] for group in groups
    ]
    axes = _shared_axes(record, gradients, axis_name)
    norm, counts, has_bad_gradient, bad_results = _check(gradients, lax.stop_gradient(floats), axes)
    return HookCheck(norm, dict(zip(named, counts, strict=True)), has_bad_gradient, bad_results)


def keep_old_if(bad: jax.Array, old: PyTree, new: PyTree) -> PyTree:
    """`new`, or if `bad` then `old`. Random keys move on, or a bad draw would repeat for ever."""
    leaves = []
    for (name, _), (before, after) in zip(pytree.named(new), changed_leaves(old, new), strict=True):
        if before is after or dtype_of(after) is None or is_stream(name, after):
            leaves.append(after)
            continue
        chosen = jnp.where(bad, jnp.zeros_like(after) if before is None else before, after)
        dtype = jax.typeof(after).dtype
        leaves.append(chosen if chosen.dtype == dtype else chosen.astype(dtype))
    return jax.tree.structure(new).unflatten(leaves)


def updated_record(
    record: HookRecord, check: HookCheck, skipped: jax.Array, applied: jax.Array
) -> HookRecord:
    bad_gradients = record.bad_gradients
    if isinstance(bad_gradients, dict):
        found = check.bad_gradients
        bad_gradients = {
            # Lookahead's weights are `fast.kernel` and `slow.kernel`, and their gradient `kernel`.
            name: jnp.where(skipped, found.get(name, found.get(name.partition(".")[2], 0)), count)
            for name, count in bad_gradients.items()
        }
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
) -> tuple[jax.Array, list[jax.Array], jax.Array, list[jax.Array]]:
    results = [new for group in groups for _, new in group]
    on_a_mesh = any(map(_compat.is_on_a_mesh, (*gradients, *results)))
    if jax.default_backend() == "cpu" and not (axes or on_a_mesh):
        # A CPU fuses no reductions, so a quick sum spares it the exact check. On an accelerator
        # the branch would cost more, since the host has to take it. Without the branch, a CPU's
        # compiler fuses the check into the update, which changes the last bit of the weights.
        squares = _pooled_squares(gradients)
        nothing = jnp.zeros((2, len(gradients)), jnp.int32), jnp.zeros(len(groups), jnp.int32)
        counts, bad_results = lax.cond(
            jnp.isfinite(squares + _pooled_squares(results)),
            lambda: nothing,
            lambda: _count_bad(gradients, groups),
        )
    else:
        squares = jnp.zeros((), jnp.float32)
        for gradient in gradients:
            split = tuple(axis for axis in axes if axis in _compat.varying_axes(gradient))
            squares += lax.psum(_squares(gradient), split) if split else _squares(gradient)
        counts, bad_results = _count_bad(gradients, groups)
        if axes:
            squares, counts, bad_results = lax.pmax((squares, counts, bad_results), axes)
    bad_values, nans = counts
    signed = jnp.where(nans > 0, bad_values, -bad_values)
    norm = jnp.minimum(jnp.sqrt(squares), _LARGEST_NORM)
    return norm, list(signed), bad_values.any(), list(bad_results > 0)


def _count_bad(
    gradients: list[jax.Array], groups: list[list[Change]]
) -> tuple[jax.Array, jax.Array]:
    """Each gradient's bad values and whether it has a NaN, and whether each group is bad."""
    bad_values = [jnp.sum(~jnp.isfinite(gradient), dtype=jnp.int32) for gradient in gradients]
    nans = [jnp.isnan(gradient).any() for gradient in gradients]
    bad = [jnp.array([_is_newly_bad(*change) for change in group]).any() for group in groups]
    return jnp.array([bad_values, nans], jnp.int32), jnp.array(bad, jnp.int32)


def _is_newly_bad(old: Leaf, new: Leaf) -> jax.Array:
    """A mask, or a best score that starts at Inf, is not bad while it stays as it was."""
    bad = ~jnp.isfinite(new)
    if old is not None:
        bad &= ~((new == old) | (jnp.isnan(new) & jnp.isnan(old)))
    return bad.any()


def _squares(array: jax.Array) -> jax.Array:
    wide = widened(array)
    return jnp.sum((wide * wide.conj()).real).astype(jnp.float32)


def _pooled_squares(arrays: list[jax.Array]) -> Any:
    total = sum(_squares(array) for array in arrays if array.size > _SMALL)
    small = [widened(array).ravel() for array in arrays if array.size <= _SMALL]
    joined = jnp.concatenate(small or [jnp.zeros(0)])
    return total + jnp.vdot(joined, joined).real.astype(jnp.float32)
