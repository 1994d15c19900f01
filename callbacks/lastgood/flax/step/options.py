"""The keywords that `Guard.wrap` and `Guard.scan` share."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from lastgood.core import arguments
from lastgood.flax.pytree import PyTree
from lastgood.flax.roles import Selector
from lastgood.flax.step import losses

Params = str | Iterable[str] | Callable[[PyTree], PyTree] | None


class StepOptions(NamedTuple):
    """Where a step's loss is, which leaves are weights, and which move on after a rejection."""

    loss: losses.Loss
    params: Selector
    advance: tuple[str, ...]


def validate_step_options(loss: losses.Loss, params: Params, advance: object) -> StepOptions:
    losses.check_argument(loss)
    selector = (
        params if params is None or callable(params) else arguments.patterns("params", params)
    )
    return StepOptions(loss, selector, arguments.patterns("advance", advance))
