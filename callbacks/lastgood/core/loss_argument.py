"""The `loss=` argument of `wrap` and `scan`, which finds the loss among a step's results."""

from collections.abc import Callable
from enum import Enum
from typing import Any


class Default(Enum):
    """The default of `loss=`, where None has a meaning of its own."""

    FIND = "find"


Loss = Default | str | int | Callable[[Any], Any] | None

ADVICE = (
    "Pass `loss=` with its key, its position among the results, or a function that picks it out; "
    "or `loss=None` if the step has none."
)


def check_loss_argument(loss: object) -> None:
    if isinstance(loss, bool) or not (
        isinstance(loss, Default | str | int | None) or callable(loss)
    ):
        raise TypeError(f"`loss={loss!r}` does not say where the loss is. {ADVICE}")
