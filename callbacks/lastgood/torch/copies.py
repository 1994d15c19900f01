"""Copies of nested state that can be written back into the tensors that they came from."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Saved:
    """A tensor's value. The tensor is held weakly, so a host copy keeps no device memory alive."""

    __slots__ = ("_device", "_tensor", "_value")

    def __init__(self, tensor: Tensor, host: bool) -> None:
        self._tensor = weakref.ref(tensor)
        self._device = tensor.device
        value = tensor.detach()
        self._value = value.to("cpu", copy=True) if host and not value.is_meta else value.clone()

    @property
    def shape(self) -> torch.Size:
        return self._value.shape

    def restore(self) -> Tensor:
        tensor, value = self._tensor(), self._value
        if tensor is None or tensor.grad_fn is not None or tensor.is_inference():
            return value.to(self._device, copy=True)
        # Through `data`, so that a graph which has saved this tensor still runs backward.
        if tensor.shape == value.shape and tensor.layout is torch.strided and not _overlaps(tensor):
            tensor.data.copy_(value)
        else:
            tensor.data = value.to(tensor.device, copy=True)
        return tensor


def save(state: Any, host: bool = False) -> Any:
    return mapped(state, Tensor, lambda tensor: Saved(tensor, host))


def restore(saved: Any) -> Any:
    """The state that `save` was given: new containers, around the old tensors where they live."""
    return mapped(saved, Saved, Saved.restore)


def mapped(state: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested dicts, lists and tuples, with `change` applied to each `kind` in them."""
    if isinstance(state, kind):
        return change(state)
    if isinstance(state, dict):
        result = copy.copy(state)
        for key, value in state.items():
            result[key] = mapped(value, kind, change)
        return result
    if type(state) in (list, tuple):
        return type(state)(mapped(value, kind, change) for value in state)
    return state


def _overlaps(tensor: Tensor) -> bool:
    return any(
        step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True)
    )
