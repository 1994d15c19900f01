"""The loss of an NNX step that returns none, read from the metric to which it adds its loss."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from lastgood.flax import pytree
from lastgood.flax.capture import copy_at_risk
from lastgood.flax.pytree import PyTree


class Totals(NamedTuple):
    """What a running average holds."""

    total: jax.Array
    count: jax.Array  # type: ignore[assignment]


class LossMetric(NamedTuple):
    """Where a running average named `loss` is: in which of some arguments, and under which keys."""

    argument: int
    keys: tuple[Any, ...]

    def read(self, arguments: Sequence[PyTree]) -> Totals:
        average = reduce(pytree.child, self.keys, arguments[self.argument])
        return Totals(*jax.tree.leaves([pytree.child(average, n) for n in ("total", "count")]))

    def copy(self, arguments: Sequence[PyTree]) -> Totals:
        """For a step that may donate them."""
        return Totals(*copy_at_risk(self.read(arguments)))


def find_loss_metric(arguments: Sequence[PyTree]) -> LossMetric | None:
    for index, argument in enumerate(arguments):
        for keys, node in nnx.iter_graph(argument) if pytree.nnx_objects(argument) else ():
            if type(node) is nnx.metrics.Average and "loss" in (node.argname, *keys[-1:]):
                return LossMetric(index, keys)
    return None


@jax.jit
def mean_added(before: Totals, after: Totals) -> Any:
    """The mean of what a step has added to a total. If that cannot be told, the mean so far."""
    (total, count), (new_total, new_count) = before, after
    is_known = (new_count > count) & jnp.isfinite(total)
    so_far = jnp.nan_to_num(total / count, posinf=0, neginf=0)
    return jnp.where(is_known, (new_total - total) / (new_count - count), so_far)
