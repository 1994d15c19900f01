"""Copies of nested state that can be written back into the tensors that they came from."""

import copy
import weakref
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from lastgood.run.shelf import Shelf, Shelved

# Where a copy goes: beside the tensor, into host memory, or onto a shelf.
Where = Literal["device", "host"] | Shelf

_SHELVED = 2**12  # elements, below which a tensor is not worth a write


class Saved:
    """A tensor's value. The tensor is held weakly, so a host copy keeps no device memory alive."""

    __slots__ = ("_device", "_dtype", "_tensor", "_value", "shape")

    def __init__(self, tensor: Tensor, where: Where) -> None:
        self._tensor = weakref.ref(tensor)
        self._device, self._dtype, self.shape = tensor.device, tensor.dtype, tensor.shape
        value = tensor.detach()
        self._value: Tensor | Shelved
        if where == "device" or value.is_meta:
            self._value = value.clone()
        elif isinstance(where, Shelf) and _is_plain(value) and value.numel() >= _SHELVED:
            self._value = where.put(value.contiguous().view(-1).view(torch.uint8).numpy(force=True))
        else:
            self._value = value.to("cpu", copy=True)

    def restore(self) -> Tensor:
        tensor, value = self._tensor(), self._value
        if isinstance(value, Shelved):
            value = torch.from_numpy(value.get()).view(self._dtype).view(self.shape)
        if tensor is None or tensor.grad_fn is not None or tensor.is_inference():
            return value.to(self._device, copy=True)
        # Through `data`, so that a graph which has saved this tensor still runs backward.
        if tensor.shape == value.shape and tensor.layout is torch.strided and not _overlaps(tensor):
            tensor.data.copy_(value)
        else:
            tensor.data = value.to(tensor.device, copy=True)
        return tensor


def save(state: Any, where: Where = "device") -> Any:
    return mapped(state, Tensor, lambda tensor: Saved(tensor, where))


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


def _is_plain(tensor: Tensor) -> bool:
    dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return type(tensor) is Tensor and dense and not tensor.is_conj()


def _overlaps(tensor: Tensor) -> bool:
    return any(
        step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True)
    )
