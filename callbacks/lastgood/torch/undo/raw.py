"""A tensor as raw bytes: the way there and back, and their checksum."""

from collections.abc import Hashable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

_CHUNK = 2**23  # words that are summed at once, since that makes a copy of them in 64 bits


class Layout(NamedTuple):
    """What a tensor's bytes do not tell. `strides` is None if it is contiguous."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...] | None

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        if tensor.is_contiguous():
            return cls(tensor.dtype, tensor.shape, None)
        return cls(tensor.dtype, tensor.shape, torch.empty_like(tensor, device="meta").stride())

    def from_bytes(self, content: Tensor) -> Tensor:
        value = content.view(self.dtype).view(self.shape)
        if self.strides is None:
            return value
        # A fused optimizer needs its moments laid out as their weights are.
        return value.new_empty_strided(self.shape, self.strides).copy_(value)


def is_plain(tensor: Tensor) -> bool:
    """Whether its bytes and its `Layout` are all that there is to it."""
    dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return type(tensor) is Tensor and dense and not tensor.is_conj()


def view_key(plain: Tensor) -> Hashable:
    """Equal for tensors that show the same memory in the same way."""
    return plain.device, plain.data_ptr(), plain.dtype, plain.shape, plain.stride()


def as_bytes(tensor: Tensor) -> Tensor:
    """A vector of them, which is a view if the tensor is contiguous."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def checksum(content: Tensor) -> Tensor:
    """The sum of a vector of bytes, as words. It is exact, and so alike on every device.

    In 32 bits it would wrap, and miss that a weight was doubled, or that its ones became NaN.
    """
    whole = len(content) - len(content) % 4
    if content.is_cpu and is_plain(content):
        # NumPy sums with no copy. PyTorch's copies leave holes in the heap between the snapshots.
        # Unlike `Tensor.numpy`, DLPack leaves the storage resizable.
        array = np.from_dlpack(content)
        total = int(array[:whole].view(np.int32).sum(dtype=np.int64)) + int(array[whole:].sum())
        return torch.tensor(total, device="cpu")
    if content.storage_offset() % 4:
        content = content.clone()
    chunks = content[:whole].view(torch.int32).split(_CHUNK)
    sums = [chunk.sum() for chunk in (*chunks, content[whole:]) if len(chunk)]
    return sum(sums[1:], sums[0]) if sums else content.sum()
