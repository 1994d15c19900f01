"""A function given to `Guard.wrap`, and the calls of such functions that make up one step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lastgood.core.batch import Draw
from lastgood.core.loss_argument import ADVICE, Default, Loss
from lastgood.torch import rng
from lastgood.torch.batch import TorchBatch
from lastgood.torch.replay.runner import ReplayScript
from lastgood.torch.results import CarriedResults, ResultTemplate
from lastgood.torch.rng import RngState


class WrappedFunction:
    """A step function, where its loss is among its results, and what those results look like."""

    def __init__(self, fn: Callable[..., Any], loss: Loss) -> None:
        self.fn = fn
        self.loss = loss
        self.template = ResultTemplate()
        self.carried = CarriedResults()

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


class _WrappedCall(NamedTuple):
    """One call. `single` is set if its only argument is the batch."""

    wrapped: WrappedFunction
    single: bool
    batch: Any
    rng_state: RngState
    draw: Draw | None


class CallWindow:
    """The wrapped calls of one step: one call, or the micro-batches up to an update.

    Attributes:
        returned_losses: The positions of the calls whose loss was taken from their results.
    """

    def __init__(self, device: torch.device, generators: Sequence[torch.Generator]) -> None:
        self.returned_losses: set[int] = set()
        self._device = device
        self._generators = generators
        self._calls: list[_WrappedCall] = []
        self._passes_its_batches = True

    def __len__(self) -> int:
        return len(self._calls)

    def add(
        self,
        wrapped: WrappedFunction,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        draw: Draw | None,
    ) -> None:
        given = [*args, *kwargs.values()]
        only_indices = all(isinstance(value, int | str | None) for value in given)
        if only_indices or any(isinstance(value, Iterator) for value in given):
            self._passes_its_batches = False
        single = len(args) == 1 and not kwargs
        batch = args[0] if single else {"args": args, "kwargs": kwargs}
        rng_state = rng.capture(self._device, self._generators)
        self._calls.append(_WrappedCall(wrapped, single, batch, rng_state, draw))

    def recording(self) -> tuple[TorchBatch, ReplayScript | str]:
        """The batches, and the way to run the calls again or the reason why there is none."""
        batch = TorchBatch([call.batch for call in self._calls], [c.draw for c in self._calls])
        if not self._passes_its_batches:
            return batch, "the step is not passed its batch, so a replay might draw more data"
        states = [call.rng_state for call in self._calls]
        return batch, ReplayScript(self._run, states, self._device, self._generators, self._loss_in)

    def _run(self, position: int, batch: Any) -> Any:
        call = self._calls[position]
        if call.single:
            return call.wrapped.fn(batch)
        return call.wrapped.fn(*batch["args"], **batch["kwargs"])

    def _loss_in(self, position: int, result: Any) -> Tensor | None:
        if position not in self.returned_losses:
            return None
        return self._calls[position].wrapped.find_loss(result, saw_loss=False)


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
