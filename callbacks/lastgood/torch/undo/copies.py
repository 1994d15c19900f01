"""Copies of nested state that can be written back into the tensors that they came from."""

import copy
import weakref
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lastgood.recovery.snapshot_file import SnapshotFile, SpilledArray
from lastgood.torch import _compat, dtensor
from lastgood.torch.undo.pinned import PinnedMemory

# Where a copy goes: beside the tensor, into host memory, or onto a shelf.
CopyTarget = Literal["device", "host"] | PinnedMemory | SnapshotFile

_PLAIN = (int, float, str, bytes, bool, type(None))
_SHELVED = 2**12  # elements, below which a tensor is not worth a write


class SavedTensor:
    """A tensor's value. The tensor is held weakly, so a host copy keeps no device memory alive."""

    __slots__ = ("_device", "_dtype", "_strides", "_tensor", "_value", "_wrap", "shape")

    def __init__(self, tensor: Tensor, where: CopyTarget, clone: Tensor | None = None) -> None:
        self._tensor = weakref.ref(tensor)
        value = dtensor.local(tensor)
        self._wrap = None if value is tensor else dtensor.wrapper(tensor)
        self._device, self._dtype, self.shape = value.device, value.dtype, value.shape
        self._value: Tensor | SpilledArray | list[Tensor]
        self._strides: tuple[int, ...] | None = None
        if clone is not None:
            self._value = clone
            return
        value = value.detach()
        if where == "device" or value.is_meta:
            self._value = value.clone()
        elif isinstance(where, SnapshotFile) and _is_plain(value) and value.numel() >= _SHELVED:
            self._value = where.put(self._bytes(value).to("cpu", copy=True).numpy())
        elif isinstance(where, PinnedMemory) and _is_plain(value) and where.takes(value):
            self._value = where.put(self._bytes(value))
        else:
            self._value = value.to("cpu", copy=True)

    def restore(self) -> Tensor:
        tensor, value = self._tensor(), self._value
        if not isinstance(value, Tensor):
            flat = (
                torch.from_numpy(value.get())
                if isinstance(value, SpilledArray)
                else torch.cat(value)
            )
            value = flat.view(self._dtype).view(self.shape)
            if self._strides:
                value = value.new_empty_strided(self.shape, self._strides).copy_(value)
        if tensor is None or tensor.grad_fn is not None or tensor.is_inference():
            value = value.to(self._device, copy=True)
            return self._wrap(value) if self._wrap else value
        if self._wrap:
            dtensor.local(tensor).data.copy_(value)
            return tensor
        # Through `data`, so that a graph which has saved this tensor still runs backward.
        if tensor.shape == value.shape and tensor.layout is torch.strided and not _overlaps(tensor):
            tensor.data.copy_(value)
        else:
            tensor.data = value.to(tensor.device, copy=True)
        return tensor

    def _bytes(self, value: Tensor) -> Tensor:
        if not value.is_contiguous():
            # A fused optimizer needs its moments laid out as their weights are.
            self._strides = torch.empty_like(value, device="meta").stride()
        return value.contiguous().as_strided((value.numel(),), (1,)).view(torch.uint8)


def save(state: Any, where: CopyTarget = "device") -> Any:
    return mapped(state, Tensor, lambda tensor: SavedTensor(tensor, where))


@torch.no_grad()
def save_all(tensors: list[Tensor], where: CopyTarget) -> list[SavedTensor]:
    """On the device, with one kernel for each dtype."""
    alike: dict[Any, list[Tensor]] = {}
    for tensor in tensors if where == "device" else ():
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided:
            alike.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    clones = {
        id(tensor): clone
        for group in alike.values()
        for tensor, clone in zip(group, _compat.clones(group), strict=True)
    }
    return [SavedTensor(tensor, where, clones.get(id(tensor))) for tensor in tensors]


def restore(saved: Any) -> Any:
    """The state that `save` was given: new containers, around the old tensors where they live."""
    return mapped(saved, SavedTensor, SavedTensor.restore)


def detached(checkpoint: Any) -> Any:
    """A copy on the host that nothing else refers to. Tied tensors stay tied."""
    seen: dict[Any, Tensor] = {}

    def duplicate(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        if not _is_plain(value):
            return value.detach().to("cpu", copy=True)
        key = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
        if key not in seen:
            seen[key] = value.detach().to("cpu", copy=True)
        return seen[key]

    def walk(value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, dict):
            result = copy.copy(value)
            for key, item in value.items():
                result[key] = walk(item)
            return result
        return type(value)(map(walk, value)) if type(value) in (list, tuple) else duplicate(value)

    return walk(checkpoint)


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
