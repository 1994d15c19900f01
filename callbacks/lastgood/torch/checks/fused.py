"""The check of a healthy step: a few fused kernels, and one wait for all of their results.

It tells only whether all is finite, and how large. If not, `scan.py` finds out what is wrong.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from lastgood.detection.finite import FiniteChecker, Suspect
from lastgood.detection.monitor import WeightNorm
from lastgood.torch import _compat
from lastgood.torch.checks import plans
from lastgood.torch.checks.exact import ExactCheck, NamedTensor, peak, suspect
from lastgood.torch.checks.plans import ReadPlan

T = TypeVar("T")
Names = Callable[[], Iterable[NamedTensor]]


class Readings(NamedTuple):
    """`sizes` are norms, or least and greatest values, of tensors or of pools of small ones."""

    sizes: list[float]

    @property
    def finite(self) -> bool:
        """False also where a norm has overflowed on finite values."""
        return math.isfinite(sum(self.sizes))

    @property
    def norm(self) -> float:
        return math.hypot(*self.sizes)

    @property
    def largest(self) -> float:
        return max(map(abs, self.sizes), default=0.0)


_NOTHING = Readings([])


class GradientPeaks(NamedTuple):
    """Enough of some tensors to say later, when they may have been changed, which were bad.

    `sources` has for each of `peaks` its tensors, and the pool that still holds their values.
    """

    peaks: list[Tensor]
    sources: list[tuple[list[int], Tensor | None]]
    names: list[str | None]
    values: Sequence[Any]

    def suspects(self, read: Readings) -> list[Suspect]:
        found: dict[int, Suspect] = {}
        for size, (positions, pool) in zip(read.sizes, self.sources, strict=True):
            if math.isfinite(size):
                continue
            tensors = [self.values[i] for i in positions]
            kept = tensors if pool is None else pool.flatten().split([t.numel() for t in tensors])
            for i, old, new in zip(positions, kept, tensors, strict=True):
                found[i] = suspect(self.names[i] or "", old if pool is None else old.view_as(new))
                if pool is None and np.isfinite(found[i].values).all():
                    found[i].values.flat[0] = size  # clipped since, so there was at least this one
        return [found[i] for i in sorted(found)]


class FusedCheck:
    """In its methods, `named` names the tensors among `values`, and is seldom called."""

    def __init__(self, rules: FiniteChecker) -> None:
        self.scan = ExactCheck(rules)
        self._rules = rules
        self._plans: dict[Hashable, ReadPlan] = {}
        self._overflowing: set[str] = set()

    def forget(self) -> None:
        """Call when the tensors' names, or what is exempt in them, may have changed."""
        self._plans.clear()

    def overflowed(self, names: Sequence[str]) -> None:
        """These finite tensors, such as masks of `finfo.min`, are too large for a norm."""
        if not self._overflowing.issuperset(names):
            self._overflowing.update(names)
            self.forget()

    def __call__(
        self, key: Hashable, values: Sequence[Any], named: Names, norms: bool = False
    ) -> list[Tensor]:
        """Starts the work, and gives what `read` takes. `norms` prefers those to extremes."""
        if not values:
            return []
        return self._by_plan(partial(self._sizes, norms), key, values, named)

    def imprint(self, values: Sequence[Any], named: Names) -> GradientPeaks:
        return self._by_plan(self._imprint, "imprint", values, named)

    @torch.no_grad()
    def weigh(self, weights: Iterable[NamedTensor]) -> tuple[list[NamedTensor], list[Tensor]]:
        """Those that can be read, and each one's norm, for `read` and then `as_norms`."""
        named = dict(weights)
        dense = ((name, self.scan.values(name, weight)) for name, weight in named.items())
        groups = _alike((name, values) for name, values in dense if values is not None)
        kept = [(name, named[name]) for group in groups for name, _ in group]
        return kept, [torch.stack(self.scan.norms(group)) for group in groups]

    def _by_plan(
        self, run: Callable[[ReadPlan, Sequence[Any]], T], key: Hashable, values: Any, named: Names
    ) -> T:
        plan, grad_mode = self._plans.get(key), torch.is_grad_enabled()
        _compat.set_grad_mode(False)
        try:
            if plan and plan.signature == plans.signature_of(values):
                # A tensor may have moved, changed its shape or become sparse.
                with suppress(IndexError, RuntimeError, TypeError):
                    return run(plan, values)
            plan = self._plans[key] = plans.make(values, named(), self._rules, self._overflowing)
            return run(plan, values)
        finally:
            _compat.set_grad_mode(grad_mode)

    def _sizes(self, norms: bool, plan: ReadPlan, values: Sequence[Any]) -> list[Tensor]:
        found = [vector_norm(join(pick(values))) for join, pick in plan.joins]
        for positions in plan.fused:
            found.append(torch.stack(_compat.norms([values[i] for i in positions])))
        if plan.peaked:
            found.append(torch.stack([n for i in plan.peaked for n in _gauged(values[i], norms)]))
        if plan.special:
            special = [(plan.names[i] or "", dense) for i, dense in self._special(plan, values)]
            found += [peak(dense) for name, dense in special if name in self._overflowing]
            groups = _alike(entry for entry in special if entry[0] not in self._overflowing)
            found += [torch.stack(self.scan.norms(group)) for group in groups]
        return found

    def _imprint(self, plan: ReadPlan, values: Sequence[Any]) -> GradientPeaks:
        """A norm leaves it open whether it saw Inf or overflowed. Only a pool can tell later."""
        pools = [join(pick(values)) for join, pick in plan.joins]
        sources: list[Any] = [*zip(plan.pools, pools, strict=True)]
        peaks = [*map(vector_norm, pools)]
        if plan.fused or plan.peaked or plan.special:
            apart = [(i, values[i]) for i in chain(*plan.fused, plan.peaked)]
            for group in _alike(apart + self._special(plan, values)):
                if group[0][1].is_cpu:
                    peaks.append(torch.stack([b for _, t in group for b in torch.aminmax(t)]))
                    sources += [([i], None) for i, _ in group for _ in range(2)]
                else:
                    peaks.append(torch.stack(_compat.norms([t for _, t in group], math.inf)))
                    sources += [([i], None) for i, _ in group]
        return GradientPeaks(peaks, sources, plan.names, values)

    def _special(self, plan: ReadPlan, values: Sequence[Any]) -> list[tuple[int, Tensor]]:
        dense = ((i, self.scan.values(plan.names[i] or "", values[i])) for i in plan.special)
        return [(i, tensor) for i, tensor in dense if tensor is not None and tensor.numel()]


def _gauged(large: Tensor, norms: bool) -> Sequence[Tensor]:
    if norms and large.dtype is not torch.float16:
        # Row by row, which is shared among threads.
        return [vector_norm(vector_norm(large, dim=tuple(range(1, large.ndim)) or None))]
    return torch.aminmax(large)


def _alike(entries: Iterable[tuple[T, Tensor]]) -> list[list[tuple[T, Tensor]]]:
    """By device and dtype. A kernel that is given a mixture falls back to one for each tensor."""
    groups: dict[Any, list[tuple[T, Tensor]]] = {}
    for entry in entries:
        groups.setdefault((entry[1].device, entry[1].dtype), []).append(entry)
    return list(groups.values())


def as_norms(weights: Sequence[NamedTensor], read: Readings) -> list[WeightNorm]:
    pairs = zip(weights, read.sizes, strict=True)
    return [WeightNorm(name, weight.dim(), norm) for (name, weight), norm in pairs]


def read(pending: Sequence[Sequence[Tensor]]) -> list[Readings]:
    """Takes groups of scalars and vectors, and waits once for each device."""
    pieces = [*chain(*pending)]
    if len({piece.device for piece in pieces}) == 1:
        numbers = torch.hstack(pieces).tolist()
    else:
        numbers = _by_device(pieces)
    results, start = [], 0
    for group in pending:
        if group:
            results.append(
                Readings(numbers[start : (start := start + sum(map(Tensor.numel, group)))])
            )
        else:
            results.append(_NOTHING)
    return results


def _by_device(pieces: Sequence[Tensor]) -> list[float]:
    numbers = {
        device: iter(torch.hstack([p for p in pieces if p.device == device]).tolist())
        for device in {piece.device for piece in pieces}
    }
    return [number for p in pieces for number in islice(numbers[p.device], p.numel())]
