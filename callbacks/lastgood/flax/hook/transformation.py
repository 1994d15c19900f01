"""The hook as an Optax transformation, and `checked`, which leaves the skip to a guard."""

from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from lastgood.flax.hook.record import HookRecord, new_record, register_serialization
from lastgood.flax.hook.update import (
    ADDS_NOTHING,
    AxisName,
    changed_leaves,
    check_update,
    keep_old_if,
    updated_record,
)
from lastgood.flax.leaves import Leaf, is_float
from lastgood.flax.pytree import PyTree

INNER_STATE = "inner_state"


class SkipNonfiniteState(struct.PyTreeNode):
    """The state of `skip_nonfinite`: the wrapped optimizer's, and the hook's record."""

    inner_state: Any
    lastgood: HookRecord


register_serialization(SkipNonfiniteState, lambda stored: {INNER_STATE: stored})


def skip_nonfinite(
    tx: optax.GradientTransformation, *, axis_name: AxisName = None
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that it skips an update if that or its gradients hold NaN or Inf.

    A skipped update is all zeros, and leaves the optimizer's state as it was. Unlike
    `optax.apply_if_finite`, it never gives up. It is pure, and needs no `Guard`.

    Args:
        tx: The whole Optax chain, clipping included.
        axis_name: The axes of `pmap` or `shard_map` along which the devices share the weights, and
            so skip together. By default every named one. Pass `()` for an ensemble.

    Raises:
        TypeError: `tx` is no Optax optimizer.

    Example:
        >>> import jax.numpy as jnp, optax
        >>> from lastgood.flax import health, skip_nonfinite
        >>> tx = skip_nonfinite(optax.adamw(1e-3))
        >>> params = jnp.ones(2)
        >>> updates, opt_state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(params), params)
        >>> optax.apply_updates(params, updates).tolist(), health(opt_state).skipped
        ([1.0, 1.0], 1)
    """
    inner = require_optimizer("skip_nonfinite", tx)

    def init(params: PyTree) -> SkipNonfiniteState:
        return SkipNonfiniteState(inner.init(params), new_record(params))

    def update(
        grads: PyTree, state: SkipNonfiniteState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, SkipNonfiniteState]:
        updates, inner_state = inner.update(grads, state.inner_state, params, **extra)
        changes = changed_leaves(state.inner_state, inner_state)
        for weight, step in changed_leaves(params, updates):
            known = is_float(weight) and is_float(step)
            changes.append((weight, optax.apply_updates(weight, step)) if known else (None, step))
        found = check_update(state.lastgood, grads, [changes], axis_name)
        bad = found.has_bad_gradient | found.bad_results[0]
        # Without the weights, nothing shows that their sums with the updates are finite.
        with nullcontext() if params is None else jax.named_scope(ADDS_NOTHING):
            updates = jax.tree.map(lambda step: _nothing_if(bad, step), updates)
        return updates, SkipNonfiniteState(
            keep_old_if(bad, state.inner_state, inner_state),
            updated_record(state.lastgood, found, bad, ~bad),
        )

    return optax.GradientTransformationExtraArgs(init, update)


def require_optimizer(caller: str, tx: Any) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(
            f"`{caller}` takes an Optax optimizer, such as optax.adam(1e-3), not {tx!r}."
        )
    return optax.with_extra_args_support(tx)


def _nothing_if(bad: jax.Array, step: Leaf) -> Leaf:
    """Adding -0 leaves every bit of a weight as it was, where +0 would change a -0."""
    return jnp.where(bad, -0.0, step) if is_float(step) else step


def checked(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wraps an Optax chain so that a gradient with NaN or Inf gives NaN updates.

    Some transformations hide such a gradient: `clip`, `sign_sgd`, `rprop`, `zero_nans`,
    `set_to_zero` and `apply_if_finite`. Put this outermost. The optimizer's state keeps its
    structure. Use it only under a `Guard`, which is what keeps those updates from the weights.

    Args:
        tx: The whole Optax chain.

    Raises:
        TypeError: `tx` is no Optax optimizer.

    Example:
        >>> import jax.numpy as jnp, optax
        >>> from lastgood.flax import checked
        >>> tx = checked(optax.chain(optax.clip(1.0), optax.sgd(0.1)))
        >>> updates, _ = tx.update(jnp.array([jnp.inf]), tx.init(jnp.ones(1)))
        >>> updates.tolist()
        [nan]
    """
    inner = require_optimizer("checked", tx)

    def update(
        grads: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[Any, Any]:
        # The chain sees no bad value, so it spreads none, and the incident names only the weights
        # whose gradients were bad.
        updates, state = inner.update(jax.tree.map(_zero_if_bad, grads), state, params, **extra)
        if jax.tree.structure(grads) == jax.tree.structure(updates):
            return jax.tree.map(lambda g, u: _spoil(u, _finite([g])), grads, updates), state
        finite = _finite(jax.tree.leaves(grads))
        return jax.tree.map(lambda u: _spoil(u, finite), updates), state

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _finite(grads: list[Any]) -> jax.Array:
    return jnp.array([jnp.isfinite(grad).all() for grad in grads if is_float(grad)]).all()


def _zero_if_bad(grad: Leaf) -> Any:
    return jnp.where(_finite([grad]), grad, 0) if is_float(grad) else grad


def _spoil(update: Leaf, finite: jax.Array) -> Any:
    return jnp.where(finite, update, jnp.nan) if is_float(update) else update
