"""A first verdict on the device, for a compiled loop and for a step whose verdict is late.

It flags every step that the host might reject. The host then judges that step in the usual way.
"""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from lastgood.flax.checks import stats
from lastgood.flax.checks.kernels import Squares
from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.checks.stats import StatsReader
from lastgood.flax.leaves import Leaf
from lastgood.flax.roles import LeafRoles
from lastgood.runtime.verdict import StepPlan


def limits_of(plan: StepPlan) -> ArrayLike:
    """The plan's spike limits as a vector, a little low so that rounding hides no spike."""
    limits = [0.99 * plan.spike_limits.get(name, math.inf) for name in stats.ON_DEVICE]
    with np.errstate(over="ignore"):
        return np.array([-1.0] * len(limits) if plan.collapsed else limits, np.float32)


def looks_bad(
    layout: StateLayout,
    reader: StatsReader,
    squares: Squares,
    limits: ArrayLike,
    roles: LeafRoles,
    old: Sequence[Leaf],
    new: Sequence[Leaf],
) -> jax.Array:
    """Whether the step from `old` to `new`, which has these `squares`, may be bad."""
    bad: jax.Array = _is_nan_or_above(reader, squares, limits)
    for scale in roles.loss_scales:
        bad |= jnp.any(scale.collapsed(old, new))
    return bad | layout.records.any_skipped(old, new) if layout.records else bad


@partial(jax.jit, static_argnums=0)
def _is_nan_or_above(reader: StatsReader, squares: jax.Array, limits: jax.Array) -> jax.Array:
    return jnp.isnan(squares).any() | jnp.any(reader.stats_on_device(squares) > limits)
