"""What a rejected step gives back, so that the user's loop can go on."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lastgood.torch import _compat, raw, tree
from lastgood.torch.tree import KeyPath

_REFRESH_INTERVAL = 64  # healthy calls between looks at a result whose type stays the same

UNKNOWN = object()


class _Blank(NamedTuple):
    """The shape and type of a tensor or an array, without its values. An array has no device."""

    shape: tuple[int, ...]
    dtype: Any
    device: torch.device | None

    def filled(self) -> object:
        if self.device is None:
            return np.full(self.shape, math.nan if self.dtype.kind in "fc" else 0, self.dtype)
        inexact = self.dtype.is_floating_point or self.dtype.is_complex
        fill = math.nan if inexact else 0
        return torch.full(self.shape, fill, dtype=self.dtype, device=self.device)


class ResultTemplate:
    """The form of a step's results, for a call that raised and so has none.

    Args:
        default: Stands in for a result until one has been seen.
    """

    def __init__(self, default: object) -> None:
        self._default = default
        self._template: object = UNKNOWN
        self._type: type | None = None
        self._calls = 0

    @property
    def known(self) -> bool:
        return self._template is not UNKNOWN

    def note(self, result: object) -> None:
        if type(result) is not self._type or self._calls % _REFRESH_INTERVAL == 0:
            self._type = type(result)
            self._template = tree.map_leaves(result, _is_number, _blank)
        self._calls += 1

    def placeholder(self) -> Any:
        """A result of that form with NaN for each number."""
        if not self.known:
            return self._default
        return tree.map_leaves(
            self._template, lambda node: isinstance(node, _Blank), lambda _, blank: blank.filled()
        )


class CarriedResults:
    """Recognizes a result that the loop passes to the next call, such as an RNN's hidden state."""

    def __init__(self) -> None:
        self._last: list[tuple[object, torch.Size, KeyPath]] = []

    def note(self, result: object) -> None:
        if isinstance(result, Tensor) and not result.ndim:
            self._last = []
            return
        self._last = [
            (_compat.storage_key(tensor), tensor.shape, path)
            for path, tensor in tree.leaves(result, _has_storage, plain_objects=False)
        ]

    def carried_in(self, arguments: object) -> dict[KeyPath, Tensor]:
        """The `arguments` that the last call returned, by their places in its result."""
        if not self._last:
            return {}
        return {
            path: tensor
            for _, tensor in tree.leaves(arguments, _has_storage, plain_objects=False)
            for storage, shape, path in self._last
            if shape == tensor.shape and storage == _compat.storage_key(tensor)
        }


def with_carried(result: Any, carried: dict[KeyPath, Tensor]) -> Any:
    """A rejected call's result, with each carried tensor as it went in."""
    if not carried:
        return result
    return tree.map_leaves(
        result, tree.is_tensor, lambda path, tensor: carried.get(path, tensor), plain_objects=False
    )


def _has_storage(value: object) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and not value.is_nested


def _is_number(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray | float)


def _blank(path: KeyPath, value: Any) -> object:
    if isinstance(value, float):
        return math.nan
    device = value.device if isinstance(value, Tensor) else None
    return _Blank(
        tuple(value.shape if device is None else raw.shape_of(value)), value.dtype, device
    )
