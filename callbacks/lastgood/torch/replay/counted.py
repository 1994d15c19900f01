"""Dispatch modes for the searches of a diagnosis: other random numbers, and no rows of zeros."""

import pickle
import random
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lastgood.diagnosis.budget import Budget
from lastgood.diagnosis.searches import FillZeroRows, Redraw
from lastgood.torch import _compat, rng
from lastgood.torch._compat import OpOverload
from lastgood.torch.replay.changes import ChangedOps, is_real, writes
from lastgood.torch.replay.locations import OpLocator

# These count as random because they may apply dropout. Their results are no draws.
_ONLY_MAY_DRAW = ("attention", "rnn", "lstm", "gru")
_ON_HOST = (random.Random, np.random.RandomState, np.random.Generator)


class RedrawnOps(ChangedOps):
    """Replaces drawn numbers with later ones of the same stream, which it leaves as it would be.

    Args:
        reach: The objects that the step can reach, among which may be generators.
    """

    def __init__(
        self, budget: Budget, locator: OpLocator, change: Redraw, reach: Iterable[object]
    ) -> None:
        super().__init__(budget)
        self._locator = locator
        self._change = change
        self._on_host = [own for own in reach if type(own) in _ON_HOST]
        self._seeded = b""

    def before_call(self, position: int) -> None:
        self.after_calls()
        seed = 1000 * position + self._change.seed
        for own in (random, np.random, *self._on_host):
            if isinstance(own, np.random.Generator):
                own.bit_generator.state = type(own.bit_generator)(seed).state
            else:
                own.seed(seed)  # type: ignore[attr-defined]
        self._seeded = self._host_state()

    def after_calls(self) -> None:
        self.applied |= self._seeded not in (b"", self._host_state())

    def _host_state(self) -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state(legacy=False), self._on_host))

    def _run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        name = _compat.op_name(op)
        is_draw = torch.Tag.nondeterministic_seeded in op.tags
        if not is_draw or any(word in name for word in _ONLY_MAY_DRAW):
            return op(*args, **kwargs)
        flat, structure = _compat.flatten_arguments((args, kwargs))
        written = writes(op, args, kwargs)
        spare = [a.clone() if any(a is w for w in written) else a for a in flat]
        result = op(*args, **kwargs)
        drawn = _tensors(result)
        shape = drawn[0].shape
        values = partial(_on_host, drawn[0])
        chosen = self._change.choose(tuple(shape), values, partial(self._locator.here, name))
        if chosen.any():
            self.applied = True
            args, kwargs = _compat.unflatten_arguments(spare, structure)
            others = self._draw_again(op, args, kwargs, drawn[0])
            for own, other in zip(drawn, others, strict=True):
                if own.shape == shape:
                    own.copy_(torch.where(torch.as_tensor(chosen, device=own.device), other, own))
        return result

    def _draw_again(self, op: OpOverload, args: Any, kwargs: Any, first: Tensor) -> list[Tensor]:
        flat = _compat.flatten_arguments((args, kwargs))[0]
        generators = [value for value in flat if isinstance(value, torch.Generator)]
        state = rng.capture(first.device, generators)
        for _ in range(self._change.seed + 1):
            result = op(*args, **kwargs)
        rng.restore(state, first.device, generators)
        return _tensors(result)


class FilledZeroRows(ChangedOps):
    """Fills the zero vectors of activations, which are what weights or an embedding go into."""

    def __init__(self, budget: Budget, locator: OpLocator, change: FillZeroRows) -> None:
        super().__init__(budget)
        self._locator = locator
        self._change = change

    def _run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        name = _compat.op_name(op)
        is_forward = _compat.running_node() is None and torch.is_grad_enabled()
        is_activation = name == "embedding" or any(t.requires_grad for t in _tensors(args))
        if not (is_forward and is_activation) or _compat.is_view(op) or name.endswith("_like"):
            return result
        for rows in filter(is_real, _tensors(result)[:1]):
            values = rows.detach()
            if values.ndim > 1 and values.shape[-1] > 1 and (is_zero := ~values.any(-1)).any():
                size = values.float().square().mean().sqrt().item()
                locate = partial(self._locator.here, name)
                vector = self._change.filling(_on_host(is_zero), values.shape[-1], size, locate)
                if vector is not None:
                    self.applied = True
                    values[is_zero] = torch.tensor(vector).to(values)
        return result


def _tensors(values: object) -> list[Tensor]:
    return [value for value in _compat.flatten_arguments(values)[0] if isinstance(value, Tensor)]


def _on_host(tensor: Tensor) -> np.ndarray:
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)
