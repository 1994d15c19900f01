"""How to read a list of tensors with the fewest calls, worked out once for many steps."""

from collections.abc import Callable, Container, Iterable, Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lastgood.detection.finite import FiniteChecker
from lastgood.torch import _compat
from lastgood.torch.tree import NamedTensor

_MAX_POOLED = 2**12  # elements, up to which a CPU spends more on a call than on a copy
_POOL_SIZE = 2**17  # elements in one pool, so that it stays in the cache
_ALIKE = 8  # tensors of one shape that get pools of their own, which are quicker to fill
_PARALLEL = 2**15  # elements, above which a CPU's threads share out any reduction but a norm
_FUSED = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


class ReadPlan(NamedTuple):
    """The positions of some tensors, by how they are read. A stale plan is slow or raises.

    Attributes:
        pools: Small tensors on a CPU, which `joins` copies into one.
        fused: For each device and dtype, those that one kernel reads.
        peaked: Those that are quicker to read for their extremes than for their norm.
        special: Those that must first be made dense, real or local, or have elements left out.
    """

    signature: list[Any]
    names: list[str | None]
    pools: list[list[int]]
    joins: list[tuple[Callable[[Any], Tensor], Callable[[Sequence[Tensor]], Any]]]
    fused: list[list[int]]
    peaked: list[int]
    special: list[int]


def signature_of(values: Sequence[Any]) -> list[Any]:
    return [*map(getattr, values, repeat("dtype"), repeat(None))]


def make(
    values: Sequence[Any],
    named: Iterable[NamedTensor],
    checker: FiniteChecker,
    overflowing: Container[str],
) -> ReadPlan:
    known = {id(tensor): name for name, tensor in named if not checker.ignores(name)}
    plan = ReadPlan(
        signature_of(values), [known.get(id(value)) for value in values], [], [], [], [], []
    )
    groups: dict[Any, list[int]] = {}
    for position, (name, tensor) in enumerate(zip(plan.names, values, strict=True)):
        if name is None or not (tensor.is_floating_point() or tensor.is_complex()):
            continue
        if (
            not _is_ordinary(tensor)
            or name in overflowing
            or checker.allowed_signs(name, tensor.shape) is not None
        ):
            plan.special.append(position)
        elif tensor.is_cpu and (tensor.dtype is torch.float16 or tensor.numel() > _PARALLEL):
            plan.peaked.append(position)
        else:
            small = tensor.is_cpu and tensor.numel() <= _MAX_POOLED
            shape = (tensor.ndim, tensor.shape[1:]) if small else None
            groups.setdefault((tensor.device, tensor.dtype, shape), []).append(position)
    single: dict[Any, list[int]] = {}
    mixed: dict[Any, list[int]] = {}
    for (device, dtype, shape), positions in groups.items():
        if shape and len(positions) >= _ALIKE:
            positions = _pool(plan, torch.cat if shape[0] else torch.stack, positions, values)
        (mixed if shape else single).setdefault((device, dtype), []).extend(positions)
    for kind, positions in mixed.items():
        single.setdefault(kind, []).extend(_pool(plan, _compat.flatten_tensors, positions, values))
    plan.fused.extend(filter(None, single.values()))
    return plan


def _is_ordinary(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return (
        plain
        and not (tensor.is_nested or tensor.is_meta)
        and tensor.dtype in _FUSED
        and tensor.numel() > 0
    )


def _pool(
    plan: ReadPlan, join: Callable[[Any], Tensor], positions: list[int], values: Sequence[Any]
) -> list[int]:
    """Adds pools of the tensors at `positions` to `plan`, and returns any that is left alone."""
    pools: list[list[int]] = [[]]
    size = 0
    for position in positions:
        size += values[position].numel()
        if size > _POOL_SIZE:
            pools.append([])
            size = values[position].numel()
        pools[-1].append(position)
    alone = pools.pop() if len(pools[-1]) < 2 else []
    plan.pools.extend(pools)
    plan.joins.extend((join, itemgetter(*pool)) for pool in pools)
    return alone
