"""The keywords that `Guard.wrap` and `Guard.scan` share."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from lastgood.core import arguments
from lastgood.core.loss_argument import Loss, check_loss_argument
from lastgood.flax.pytree import PyTree
from lastgood.flax.roles import Selector

Params = str | Iterable[str] | Callable[[PyTree], PyTree] | None


class StepOptions(NamedTuple):
    """Where a step's loss is, which leaves are weights, and which move on after a rejection."""

    loss: Loss
    params: Selector
    advance: tuple[str, ...]


def validate_step_options(loss: Loss, params: Params, advance: object) -> StepOptions:
    check_loss_argument(loss)
    selector = (
        params if params is None or callable(params) else arguments.patterns("params", params)
    )
    return StepOptions(loss, selector, arguments.patterns("advance", advance))
