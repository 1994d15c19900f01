"""Makes a bad gradient show in the new state, whatever the optimizer."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from lastgood.flax.hook.transformation import require_optimizer
from lastgood.flax.leaves import Leaf, is_float
from lastgood.flax.pytree import PyTree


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
