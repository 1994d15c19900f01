"""Copies of nested state that can be written back into the tensors that they came from."""

import copy
import weakref
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lastgood.recovery.snapshot_file import SnapshotFile, SpilledArray
from lastgood.torch import _compat, dtensor, tree
from lastgood.torch.undo.pinned import PinnedMemory

# Where a copy goes: beside the tensor, into ordinary or page-locked host memory, or into a file.
CopyTarget = Literal["device", "host"] | PinnedMemory | SnapshotFile

_MIN_SPILLED = 2**12  # elements, below which a tensor is not worth a write


class SavedTensor:
    """A tensor's value. The tensor is held weakly, so a host copy keeps no device memory alive."""

    __slots__ = ("_device", "_dtype", "_from_local", "_strides", "_tensor", "_value", "shape")

    def __init__(self, tensor: Tensor, target: CopyTarget, clone: Tensor | None = None) -> None:
        value = dtensor.local(tensor)
        self.shape = value.shape
        self._tensor = weakref.ref(tensor)
        self._from_local = None if value is tensor else dtensor.from_local_like(tensor)
        self._device = value.device
        self._dtype = value.dtype
        self._strides: tuple[int, ...] | None = None
        self._value = self._copy(value.detach(), target) if clone is None else clone

    def restore(self) -> Tensor:
        """Writes the value back into the tensor and returns it, or a new one if that is gone."""
        tensor = self._tensor()
        value = self.load()
        if tensor is None or tensor.grad_fn is not None or tensor.is_inference():
            value = value.to(self._device, copy=True)
            return self._from_local(value) if self._from_local else value
        if self._from_local:
            dtensor.local(tensor).data.copy_(value)
            return tensor
        # Through `data`, so that a graph which has saved this tensor still runs backward.
        if tensor.shape == value.shape and tensor.layout is torch.strided and not _overlaps(tensor):
            tensor.data.copy_(value)
        else:
            tensor.data = value.to(tensor.device, copy=True)
        return tensor

    def _copy(self, value: Tensor, target: CopyTarget) -> Tensor | SpilledArray | list[Tensor]:
        if target == "device" or value.is_meta:
            return value.clone()
        if isinstance(target, SnapshotFile) and _is_plain(value) and value.numel() >= _MIN_SPILLED:
            return target.put(self._as_bytes(value).to("cpu", copy=True).numpy())
        if isinstance(target, PinnedMemory) and _is_plain(value) and target.takes(value):
            return target.put(self._as_bytes(value))
        return value.to("cpu", copy=True)

    def load(self) -> Tensor:
        """The saved value, which the caller must leave as it is."""
        kept = self._value
        if isinstance(kept, Tensor):
            return kept
        flat = torch.from_numpy(kept.get()) if isinstance(kept, SpilledArray) else torch.cat(kept)
        value = flat.view(self._dtype).view(self.shape)
        if self._strides:
            return value.new_empty_strided(self.shape, self._strides).copy_(value)
        return value

    def _as_bytes(self, value: Tensor) -> Tensor:
        if not value.is_contiguous():
            # A fused optimizer needs its moments laid out as their weights are.
            self._strides = torch.empty_like(value, device="meta").stride()
        return value.contiguous().as_strided((value.numel(),), (1,)).view(torch.uint8)


class SavedObject(NamedTuple):
    """An object that holds tensors. It is restored in place, since others may refer to it."""

    owner: object
    attributes: dict[str, Any]

    def restore(self) -> object:
        tree.set_attributes(self.owner, restore(self.attributes))
        return self.owner


def save(state: Any, target: CopyTarget = "device") -> Any:
    """A copy of nested state, for `restore`."""
    return tree.map_leaves(
        state,
        tree.is_tensor,
        lambda _, tensor: SavedTensor(tensor, target),
        rebuild_object=SavedObject,
    )


def restore(saved: Any) -> Any:
    """The state that `save` was given: new containers, around the old tensors where they live."""
    return tree.map_leaves(
        saved,
        lambda node: isinstance(node, SavedTensor | SavedObject),
        lambda _, node: node.restore(),
        plain_objects=False,
    )


@torch.no_grad()
def save_all(tensors: list[Tensor], target: CopyTarget) -> list[SavedTensor]:
    """Saves a list of tensors. On the device, that takes one kernel for each dtype."""
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors if target == "device" else ():
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided:
            alike.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    clones = {
        id(tensor): clone
        for group in alike.values()
        for tensor, clone in zip(group, _compat.foreach_clone(group), strict=True)
    }
    return [SavedTensor(tensor, target, clones.get(id(tensor))) for tensor in tensors]


def host_copy(checkpoint: object) -> object:
    """A deep copy with its tensors on the host. Tied tensors stay tied."""
    tensors = tree.leaves(checkpoint, tree.is_tensor)
    by_view: dict[object, Tensor] = {}
    by_id: dict[int, Tensor] = {}
    for _, tensor in tensors:
        view: object = id(tensor)
        if _is_plain(tensor):
            view = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if view not in by_view:
            by_view[view] = tensor.detach().to("cpu", copy=True)
        by_id[id(tensor)] = by_view[view]
    return copy.deepcopy(checkpoint, memo=by_id)


def _is_plain(tensor: Tensor) -> bool:
    dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return type(tensor) is Tensor and dense and not tensor.is_conj()


def _overlaps(tensor: Tensor) -> bool:
    return any(
        step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True)
    )
