"""A tensor as raw bytes: the way there and back."""

from collections.abc import Hashable
from typing import NamedTuple, Self

import torch
from torch import Tensor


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


def is_dense(tensor: Tensor) -> bool:
    """Whether it is plain, and has values."""
    return is_plain(tensor) and not tensor.is_meta


def view_key(plain: Tensor) -> Hashable:
    """Equal for tensors that show the same memory in the same way."""
    return plain.device, plain.data_ptr(), plain.dtype, plain.shape, plain.stride()


def as_bytes(tensor: Tensor) -> Tensor:
    """A vector of them, which is a view if the tensor is contiguous."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def stored_values(tensor: Tensor) -> Tensor:
    """Those of a sparse or a nested tensor, and otherwise the tensor itself."""
    if tensor.layout is torch.strided and not tensor.is_nested:
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()


def shape_of(tensor: Tensor) -> torch.Size:
    """For a nested tensor, which has none, that of its values."""
    return (tensor.values() if tensor.is_nested else tensor).shape


def equal(left: Tensor, right: Tensor) -> bool:
    """Whether two plain tensors have the same bits, NaN included."""
    alike = left.shape == right.shape and left.dtype == right.dtype
    return alike and torch.equal(as_bytes(left), as_bytes(right).to(left.device))
