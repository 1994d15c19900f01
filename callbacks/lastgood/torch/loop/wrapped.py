"""A function given to `Guard.wrap`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lastgood.core.batch import Draw
from lastgood.core.loss_argument import ADVICE, Default, Loss
from lastgood.runtime.walk import Roots
from lastgood.torch.results import CarriedResults, ResultTemplate
from lastgood.torch.window import RecordedCall, TorchWindow

_INDICES = {int, bool, str, type(None)}


class WrappedFunction:
    """A step function, where its loss is among its results, and what those results look like."""

    def __init__(self, fn: Callable[..., Any], loss: Loss) -> None:
        self.fn = fn
        self.loss = loss
        self.template = ResultTemplate(torch.tensor(math.nan))
        self.carried = CarriedResults()
        inner = getattr(fn, "func", fn)
        self._kind: Any = getattr(inner, "__code__", type(inner))
        self._last_arguments: list[int] = []

    def describe_call(
        self, window: TorchWindow, args: tuple[Any, ...], kwargs: dict[str, Any], draw: Draw | None
    ) -> RecordedCall:
        given = [*args, *kwargs.values()]
        kinds = set(map(type, given))
        if kinds <= _INDICES or (kinds != {Tensor} and any(issubclass(k, Iterator) for k in kinds)):
            window.obstacle = "the step is not passed its batch, so a replay might draw more data"
        roots = partial(self._roots, given, self._last_arguments)
        self._last_arguments = [*map(id, given)]
        run, batch = as_one_batch(self.fn, args, kwargs)
        return RecordedCall(run, batch, self._kind, roots, draw)

    def _roots(self, given: list[Any], earlier: list[int]) -> Roots:
        """An argument that the call before had too is no batch, but something like a meter."""
        lasting = [
            (type(v).__name__, v) for v in given if id(v) in earlier and type(v) is not Tensor
        ]
        return [(getattr(self.fn, "__name__", "step"), self.fn), *lasting]

    def find_loss(self, result: Any, saw_loss: bool) -> Tensor | None:
        """The loss among the results. With no `loss=`, only if none went into a backward pass."""
        where = self.loss
        if where is None or (where is Default.FIND and saw_loss):
            return None
        if where is Default.FIND:
            return _evident_loss(result)
        try:
            if callable(where):
                found = where(result)
            elif isinstance(where, int):
                found = _as_sequence(result)[where]
            else:
                found = _entry(result, where)
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(
                f"`loss={where!r}` failed on the step's results: {error!r}."
            ) from error
        # A call that only accumulates gradients may return nothing.
        if not (result is None or isinstance(found, Tensor | float)):
            raise ValueError(f"`loss={where!r}` found no tensor in the step's results. {ADVICE}")
        return _as_tensor(found)


def as_one_batch(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[[Any], Any], Any]:
    """A call, as a function of one batch and that batch."""
    if len(args) == 1 and not kwargs:
        return fn, args[0]
    return lambda batch: fn(*batch["args"], **batch["kwargs"]), {"args": args, "kwargs": kwargs}


def _evident_loss(result: object) -> Tensor | None:
    """A result that is named "loss", the only one, or the first scalar that has a gradient."""
    several = _as_sequence(result)
    candidates = [
        _entry(result, "loss"),
        several[0] if len(several) == 1 else None,
        *(item for item in several if isinstance(item, Tensor) and item.requires_grad),
    ]
    scalars = (_as_tensor(candidate) for candidate in candidates)
    return next((loss for loss in scalars if loss is not None and loss.numel() == 1), None)


def _as_sequence(result: object) -> Sequence[object]:
    return result if isinstance(result, tuple | list) else [result]


def _entry(result: object, key: str) -> object:
    owners = [result, *_as_sequence(result)]
    found = (o.get(key) if isinstance(o, Mapping) else getattr(o, key, None) for o in owners)
    return next((entry for entry in found if entry is not None), None)


def _as_tensor(value: object) -> Tensor | None:
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float64)
    return value if isinstance(value, Tensor) else None
