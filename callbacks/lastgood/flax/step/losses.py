"""Finds the loss among what a step returns beside its state."""

from collections.abc import Mapping, Sequence
from typing import Any

from lastgood.core.loss_argument import ADVICE, Default, Loss
from lastgood.flax.leaves import dtype_of, is_float, shape_of


def find_loss(where: Loss, results: Sequence[Any], others: Sequence[Any]) -> Any:
    """`others` are the `results` that are not state."""
    if where is None:
        return None
    if where is Default.FIND:
        return _default(others)
    try:
        if isinstance(where, str):
            loss = _entry(others, where)
        elif isinstance(where, int):
            loss = results[where]
        else:
            loss = where(others[0] if len(others) == 1 else tuple(others))
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"`loss={where!r}` failed on the step's results: {error!r}.") from error
    if dtype_of(loss) is None:
        raise ValueError(f"`loss={where!r}` found no array in the step's results. {ADVICE}")
    return loss if is_float(loss) else None


def is_guessed(where: Loss, others: Sequence[Any]) -> bool:
    """Whether the loss is just the only number that the step returns. It may be an accuracy."""
    unnamed = where is Default.FIND and not is_float(_entry(others, "loss"))
    return unnamed and _default(others) is not None


def _default(others: Sequence[Any]) -> Any:
    if len(others) == 1 and (others[0] is None or is_float(others[0])):
        return others[0]
    loss = _entry(others, "loss")
    if is_float(loss):
        return loss
    scalars = [other for other in others if is_float(other) and shape_of(other) == ()]
    if len(scalars) == 1:
        return scalars[0]
    kinds = [sorted(map(str, o)) if isinstance(o, Mapping) else type(o).__name__ for o in others]
    raise ValueError(
        f"Cannot tell which result is the loss: beside its state the step returns "
        f"{kinds or 'nothing'}. {ADVICE}"
    )


def _entry(others: Sequence[Any], key: str) -> Any:
    found = (o.get(key) if isinstance(o, Mapping) else getattr(o, key, None) for o in others)
    return next((entry for entry in found if entry is not None), None)
