"""A step's loss: one of its results, or else what it adds to an NNX metric named `loss`."""

import logging
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from lastgood.core.loss_argument import ADVICE, Default, Loss
from lastgood.flax import pytree
from lastgood.flax.capture import copy_at_risk
from lastgood.flax.leaves import Leaf, dtype_of, is_float, shape_of, to_numpy
from lastgood.flax.pytree import PyTree

Totals = list[jax.Array]  # a running average's total and count

_FROM_METRIC = (
    "The loss of %s is read from its metric, which rounds it more the longer it goes without a "
    "reset. Return the loss from the step to give it exactly."
)

log = logging.getLogger("lastgood")


class StepLoss:
    """Reads the loss of one step function, whether wrapped or in a compiled loop.

    Args:
        arguments: Those that the step changes, in which its metric may be.

    Attributes:
        is_guessed: The loss is just the only number that the step returns. It may be an accuracy.
    """

    def __init__(self, name: str, where: Loss, arguments: Sequence[PyTree]) -> None:
        self.is_guessed = False
        self._name = name
        self._where = where
        self._metric = _find_metric(arguments) if where is None or where is Default.FIND else ()

    def totals(self, arguments: Sequence[PyTree]) -> Totals:
        """Those of its metric, if it has one, ahead of a step that may donate them."""
        totals = self._totals(arguments)
        is_traced = any(isinstance(total, jax.core.Tracer) for total in totals)
        return copy_at_risk(totals) if totals and not is_traced else totals

    def review(self, others: Sequence[Any], before: Totals, arguments: Sequence[PyTree]) -> None:
        """Call ahead of `read`, for the first call. A metric that has not moved is no loss."""
        is_silent = all(other is None for other in others)
        if is_silent and before and _has_risen(before[1], self._totals(arguments)[1]):
            log.info(_FROM_METRIC, self._name)
        else:
            self._metric = ()
        is_unnamed = self._where is Default.FIND and not is_float(_entry(others, "loss"))
        self.is_guessed = is_unnamed and not is_silent and _default(others) is not None
        if self.is_guessed:
            log.info("The number that %s returns is taken for its loss (`loss=`).", self._name)

    def read(
        self,
        results: Sequence[Any],
        others: Sequence[Any],
        before: Totals,
        arguments: Sequence[PyTree],
    ) -> Leaf:
        """None if there is none to check. `others` are the `results` that are not state."""
        where = self._where
        is_silent = all(other is None for other in others)
        if is_silent and self._metric:
            return _mean_added(*before, *self._totals(arguments))
        if where is None or where is Default.FIND:
            return None if where is None or is_silent else _default(others)
        try:
            if isinstance(where, str):
                loss = _entry(others, where)
            elif isinstance(where, int):
                loss = results[where]
            else:
                loss = where(others[0] if len(others) == 1 else tuple(others))
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(
                f"`loss={where!r}` failed on the step's results: {error!r}."
            ) from error
        if dtype_of(loss) is None:
            raise ValueError(f"`loss={where!r}` found no array in the step's results. {ADVICE}")
        return loss if is_float(loss) else None

    def _totals(self, arguments: Sequence[PyTree]) -> Totals:
        if not self._metric:
            return []
        average = reduce(pytree.child, self._metric, arguments)
        return jax.tree.leaves([pytree.child(average, name) for name in ("total", "count")])


def _default(others: Sequence[Any]) -> Any:
    if len(others) == 1 and is_float(others[0]):
        return others[0]
    loss = _entry(others, "loss")
    if is_float(loss):
        return loss
    scalars = [other for other in others if is_float(other) and shape_of(other) == ()]
    if len(scalars) == 1:
        return scalars[0]
    kinds = [sorted(map(str, o)) if isinstance(o, Mapping) else type(o).__name__ for o in others]
    raise ValueError(
        f"Cannot tell which result is the loss: beside its state the step returns {kinds}. {ADVICE}"
    )


def _entry(others: Sequence[Any], key: str) -> Any:
    found = (o.get(key) if isinstance(o, Mapping) else getattr(o, key, None) for o in others)
    return next((entry for entry in found if entry is not None), None)


def _find_metric(arguments: Sequence[PyTree]) -> tuple[Any, ...]:
    """The keys that lead to a running average named `loss`, if there is one."""
    for index, argument in enumerate(arguments):
        for keys, node in nnx.iter_graph(argument) if pytree.nnx_objects(argument) else ():
            if type(node) is nnx.metrics.Average and "loss" in (node.argname, *keys[-1:]):
                return index, *keys
    return ()


def _has_risen(count: Leaf, new_count: Leaf) -> bool:
    if isinstance(new_count, jax.core.Tracer):
        return new_count is not count
    return bool(np.any(to_numpy(new_count) > to_numpy(count)))


@jax.jit
def _mean_added(total: Leaf, count: Leaf, new_total: Leaf, new_count: Leaf) -> Any:
    """The mean of what a step has added to a total. If that cannot be told, the mean so far."""
    is_known = (new_count > count) & jnp.isfinite(total)
    so_far = jnp.nan_to_num(total / count, posinf=0, neginf=0)
    return jnp.where(is_known, (new_total - total) / (new_count - count), so_far)
