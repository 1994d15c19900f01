"""This rank's shard of a `DTensor`. A plain tensor is its own shard."""

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor

from lastgood.detection.finite import ShardRegion
from lastgood.torch import _compat

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_sharded(tensor: object) -> "TypeGuard[DTensor]":
    # The module is slow to import, and without it there can be no such tensor.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    if type(tensor) is not Tensor and is_sharded(tensor):
        return _compat.local_tensor(tensor)
    return tensor


def region(tensor: Tensor) -> ShardRegion | None:
    if not is_sharded(tensor):
        return None
    extents = zip(_compat.shard_offset(tensor), local(tensor).shape, strict=True)
    slices = tuple(slice(start, start + length) for start, length in extents)
    return ShardRegion(tuple(tensor.shape), slices)


def from_local_like(tensor: Tensor) -> Callable[[Tensor], Tensor] | None:
    """For a sharded tensor: a function that makes another like it from a local one."""
    if type(tensor) is Tensor or not is_sharded(tensor):
        return None
    return partial(
        type(tensor).from_local,
        device_mesh=tensor.device_mesh,
        placements=tensor.placements,
        shape=tensor.shape,
        stride=tensor.stride(),
    )


def part_of(whole: Tensor, live: Tensor) -> Tensor:
    """`whole`, sharded as `live` is. It takes no collective, since every rank has all of it."""
    if not is_sharded(live) or is_sharded(whole):
        return whole
    from torch.distributed.tensor import DTensor

    mesh = live.device_mesh
    replicated = DTensor.from_local(whole.to(live.device), mesh, run_check=False)
    return replicated.redistribute(mesh, live.placements)
