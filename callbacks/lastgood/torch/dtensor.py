"""This process's part of a `DTensor`. A plain tensor is its own."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from lastgood.detection.finite import ShardRegion
from lastgood.torch import _compat


def is_sharded(tensor: Any) -> bool:
    # The module is slow to import, and without it there can be no such tensor.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    return (
        _compat.local_tensor(tensor)
        if type(tensor) is not Tensor and is_sharded(tensor)
        else tensor
    )


def part(tensor: Any) -> ShardRegion | None:
    if not is_sharded(tensor):
        return None
    corner, shape = _compat.shard_offset(tensor), local(tensor).shape
    return ShardRegion(
        tuple(tensor.shape), tuple(slice(a, a + n) for a, n in zip(corner, shape, strict=True))
    )


def wrapper(tensor: Any) -> Callable[[Tensor], Tensor]:
    """For a sharded tensor: makes another like it from a local one."""
    return partial(
        type(tensor).from_local,
        device_mesh=tensor.device_mesh,
        placements=tensor.placements,
        shape=tensor.shape,
        stride=tensor.stride(),
    )
