"""Copies of tensors that can be written back into the tensors that they came from."""

import weakref
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lastgood.recovery.snapshot_file import SnapshotFile, SpilledArray
from lastgood.torch import _compat, dtensor, raw, tree
from lastgood.torch.capture.snapshot_memory import HostTensor, SnapshotMemory

# Where a copy goes: beside the tensor, into ordinary or a snapshot's host memory, or a file.
CopyTarget = Literal["device", "host"] | SnapshotMemory | SnapshotFile

_MIN_SPILLED = 2**12  # elements, below which a tensor is not worth a write


class _SpilledTensor(NamedTuple):
    """A tensor's bytes in a file."""

    layout: raw.Layout
    content: SpilledArray

    def load(self) -> Tensor:
        return self.layout.from_bytes(torch.from_numpy(self.content.get()))


class TensorCopy:
    """A tensor's value. The tensor is held weakly, so a host copy keeps no device memory alive."""

    __slots__ = ("_device", "_from_local", "_value", "shape", "tensor")

    def __init__(self, tensor: Tensor, to: CopyTarget, clone: Tensor | None = None) -> None:
        value = tensor if clone is not None else dtensor.local(tensor)
        self.shape = raw.shape_of(value)
        self.tensor = weakref.ref(tensor)
        self._from_local = None if value is tensor else dtensor.from_local_like(tensor)
        self._device = value.device
        self._value = _copy(value.detach(), to) if clone is None else clone

    def restore(self) -> Tensor:
        """Writes the value back into the tensor and returns it, or a new one if that is gone."""
        tensor = self.tensor()
        value = self.load()
        if tensor is not None and tensor.is_inference() and isinstance(tensor, nn.Parameter):
            with torch.inference_mode():  # nothing would put a new weight in its place
                return self._write(tensor, value)
        if tensor is None or tensor.grad_fn is not None or tensor.is_inference():
            value = value.to(self._device, copy=True)
            return self._from_local(value) if self._from_local else value
        return self._write(tensor, value)

    def _write(self, tensor: Tensor, value: Tensor) -> Tensor:
        if self._from_local:
            dtensor.local(tensor).data.copy_(value)
            return tensor
        # Through `data`, so that a graph which has saved this tensor still runs backward.
        if tensor.is_nested and raw.shape_of(tensor) == self.shape:
            tensor.values().data.copy_(value.values())
        elif (
            raw.shape_of(tensor) == self.shape
            and tensor.layout is torch.strided
            and not _overlaps(tensor)
        ):
            tensor.data.copy_(value)
        else:
            tensor.data = value.to(tensor.device, copy=True)
        return tensor

    def load(self) -> Tensor:
        """The saved value, which the caller must leave as it is."""
        return self._value if isinstance(self._value, Tensor) else self._value.load()

    def is_stale(self) -> bool:
        """Whether the tensor has another value now, however that was written. It waits."""
        tensor = self.tensor()
        return tensor is not None and not raw.equal(dtensor.local(tensor).detach(), self.load())


class _ObjectCopy(NamedTuple):
    """An object that holds tensors. It is restored in place, since others may refer to it."""

    owner: object
    attributes: dict[str, Any]

    def restore(self) -> object:
        tree.set_attributes(self.owner, restore(self.attributes))
        return self.owner


def of_nested(state: Any, to: CopyTarget) -> Any:
    """A copy of nested state, for `restore`."""
    return tree.map_leaves(
        state, tree.is_tensor, lambda _, tensor: TensorCopy(tensor, to), rebuild_object=_ObjectCopy
    )


def restore(saved: Any) -> Any:
    """What `of_nested` was given: new containers, around the old tensors where they live."""
    return tree.map_leaves(
        saved,
        lambda node: isinstance(node, TensorCopy | _ObjectCopy),
        lambda _, node: node.restore(),
        plain_objects=False,
    )


@torch.no_grad()
def of_all(tensors: Sequence[Tensor], to: CopyTarget) -> list[TensorCopy]:
    """On the device, that takes one kernel for each dtype."""
    alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors if to == "device" else ():
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        if is_dense and type(tensor) in (Tensor, nn.Parameter):
            alike.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    clones = {
        id(tensor): clone
        for group in alike.values()
        for tensor, clone in zip(group, _compat.foreach_clone(group), strict=True)
    }
    return [TensorCopy(tensor, to, clones.get(id(tensor))) for tensor in tensors]


def _copy(value: Tensor, to: CopyTarget) -> Tensor | HostTensor | _SpilledTensor:
    if to == "device" or value.is_meta:
        return value.clone()
    if isinstance(to, SnapshotFile) and raw.is_plain(value) and value.numel() >= _MIN_SPILLED:
        content = raw.as_bytes(value).to("cpu", copy=True).numpy()
        return _SpilledTensor(raw.Layout.of(value), to.put(content))
    if isinstance(to, SnapshotMemory) and raw.is_plain(value) and to.takes(value):
        return to.put(value)
    return value.to("cpu", copy=True)


def _overlaps(tensor: Tensor) -> bool:
    return any(
        step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True)
    )
