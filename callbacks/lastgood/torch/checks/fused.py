"""The check of a healthy step: a few fused kernels, and one wait for all of their results.

It tells only whether all is finite, and how large. If not, `exact.py` finds out what is wrong.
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

from lastgood.core.stats import WeightNorm
from lastgood.detection.finite import FiniteChecker, Suspect
from lastgood.torch import _compat
from lastgood.torch.checks import plans
from lastgood.torch.checks.exact import ExactCheck, as_suspect, peak
from lastgood.torch.checks.plans import ReadPlan
from lastgood.torch.tree import NamedTensor

T = TypeVar("T")
GetNames = Callable[[], Iterable[NamedTensor]]


class Readings(NamedTuple):
    """Numbers from the device: norms or extremes, of tensors or of pools of small ones."""

    values: list[float]

    @property
    def finite(self) -> bool:
        """False also where a norm has overflowed on finite values."""
        return math.isfinite(sum(self.values))

    @property
    def norm(self) -> float:
        return math.hypot(*self.values)

    @property
    def largest(self) -> float:
        return max(map(abs, self.values), default=0.0)


_NOTHING = Readings([])


class GradientPeaks(NamedTuple):
    """Enough of some tensors to say later, when they may have been changed, which were bad.

    `sources` has for each launched value its tensors, and any pool that still holds their values.
    """

    launched: list[Tensor]
    sources: list[tuple[list[int], Tensor | None]]
    names: list[str | None]
    values: Sequence[Any]

    def suspects(self, read: Readings) -> list[Suspect]:
        found: dict[int, Suspect] = {}
        for size, (positions, pool) in zip(read.values, self.sources, strict=True):
            if math.isfinite(size):
                continue
            tensors = [self.values[i] for i in positions]
            kept = tensors if pool is None else pool.flatten().split([t.numel() for t in tensors])
            for i, old, new in zip(positions, kept, tensors, strict=True):
                found[i] = as_suspect(
                    self.names[i] or "", old if pool is None else old.view_as(new)
                )
                if pool is None and np.isfinite(found[i].values).all():
                    found[i].values.flat[0] = size  # clipped since, so there was at least this one
        return [found[i] for i in sorted(found)]


class FusedCheck:
    """Launches the kernels that measure lists of tensors. `read` then waits for their results.

    In its methods, `named` names the tensors among `values`. It is called only to make a plan.
    """

    def __init__(self, checker: FiniteChecker) -> None:
        self.exact = ExactCheck(checker)
        self._checker = checker
        self._plans: dict[Hashable, ReadPlan] = {}
        self._overflowing: set[str] = set()

    def forget_plans(self) -> None:
        """Call when the tensors' names, or the infinities allowed in them, may have changed."""
        self._plans.clear()

    def note_overflowing(self, names: Sequence[str]) -> None:
        """These finite tensors, such as masks of `finfo.min`, are too large for a norm."""
        if not self._overflowing.issuperset(names):
            self._overflowing.update(names)
            self.forget_plans()

    def launch(
        self, key: Hashable, values: Sequence[Any], named: GetNames, prefer_norms: bool = False
    ) -> list[Tensor]:
        """Gives what `read` takes. Without `prefer_norms` it may take extremes."""
        if not values:
            return []
        return self._run_plan(partial(self._launch, prefer_norms), key, values, named)

    def launch_peaks(self, values: Sequence[Any], named: GetNames) -> GradientPeaks:
        return self._run_plan(self._peaks, "peaks", values, named)

    @torch.no_grad()
    def launch_norms(
        self, weights: Iterable[NamedTensor]
    ) -> tuple[list[NamedTensor], list[Tensor]]:
        """Those that can be read, and each one's norm, for `read` and then `as_weight_norms`."""
        named = dict(weights)
        dense = ((name, self.exact.values(name, weight)) for name, weight in named.items())
        groups = _by_device_and_dtype(
            (name, values) for name, values in dense if values is not None
        )
        kept = [(name, named[name]) for group in groups for name, _ in group]
        return kept, [torch.stack(self.exact.norms(group)) for group in groups]

    def _run_plan(
        self,
        run: Callable[[ReadPlan, Sequence[Any]], T],
        key: Hashable,
        values: Any,
        named: GetNames,
    ) -> T:
        plan = self._plans.get(key)
        grad_mode = torch.is_grad_enabled()
        _compat.set_grad_mode(False)
        try:
            if plan and plan.signature == plans.signature_of(values):
                # A tensor may have moved, changed its shape or become sparse.
                with suppress(IndexError, RuntimeError, TypeError):
                    return run(plan, values)
            plan = plans.make(values, named(), self._checker, self._overflowing)
            self._plans[key] = plan
            return run(plan, values)
        finally:
            _compat.set_grad_mode(grad_mode)

    def _launch(self, prefer_norms: bool, plan: ReadPlan, values: Sequence[Any]) -> list[Tensor]:
        found = [vector_norm(join(pick(values))) for join, pick in plan.joins]
        for positions in plan.fused:
            found.append(torch.stack(_compat.foreach_norm([values[i] for i in positions])))
        if plan.peaked:
            found.append(
                torch.stack(
                    [n for i in plan.peaked for n in _norm_or_extremes(values[i], prefer_norms)]
                )
            )
        if plan.special:
            special = [(plan.names[i] or "", dense) for i, dense in self._special(plan, values)]
            found += [peak(dense) for name, dense in special if name in self._overflowing]
            groups = _by_device_and_dtype(
                entry for entry in special if entry[0] not in self._overflowing
            )
            found += [torch.stack(self.exact.norms(group)) for group in groups]
        return found

    def _peaks(self, plan: ReadPlan, values: Sequence[Any]) -> GradientPeaks:
        """A norm leaves it open whether it saw Inf or overflowed. Only a pool can tell later."""
        pools = [join(pick(values)) for join, pick in plan.joins]
        sources: list[Any] = [*zip(plan.pools, pools, strict=True)]
        peaks = [*map(vector_norm, pools)]
        if plan.fused or plan.peaked or plan.special:
            apart = [(i, values[i]) for i in chain(*plan.fused, plan.peaked)]
            for group in _by_device_and_dtype(apart + self._special(plan, values)):
                if group[0][1].is_cpu:
                    peaks.append(torch.stack([b for _, t in group for b in torch.aminmax(t)]))
                    sources += [([i], None) for i, _ in group for _ in range(2)]
                else:
                    peaks.append(torch.stack(_compat.foreach_norm([t for _, t in group], math.inf)))
                    sources += [([i], None) for i, _ in group]
        return GradientPeaks(peaks, sources, plan.names, values)

    def _special(self, plan: ReadPlan, values: Sequence[Any]) -> list[tuple[int, Tensor]]:
        dense = ((i, self.exact.values(plan.names[i] or "", values[i])) for i in plan.special)
        return [(i, tensor) for i, tensor in dense if tensor is not None and tensor.numel()]


def _norm_or_extremes(large: Tensor, prefer_norms: bool) -> Sequence[Tensor]:
    if prefer_norms and large.dtype is not torch.float16:
        # Row by row, which is shared among threads.
        return [vector_norm(vector_norm(large, dim=tuple(range(1, large.ndim)) or None))]
    return torch.aminmax(large)


def _by_device_and_dtype(entries: Iterable[tuple[T, Tensor]]) -> list[list[tuple[T, Tensor]]]:
    """By device and dtype. A kernel that is given a mixture falls back to one for each tensor."""
    groups: dict[Any, list[tuple[T, Tensor]]] = {}
    for entry in entries:
        groups.setdefault((entry[1].device, entry[1].dtype), []).append(entry)
    return list(groups.values())


def as_weight_norms(weights: Sequence[NamedTensor], read: Readings) -> list[WeightNorm]:
    pairs = zip(weights, read.values, strict=True)
    return [WeightNorm(name, weight.dim(), norm) for (name, weight), norm in pairs]


def read(pending: Sequence[Sequence[Tensor]]) -> list[Readings]:
    """Takes groups of scalars and vectors, and waits once for each device."""
    pieces = [*chain(*pending)]
    if len({piece.device for piece in pieces}) == 1:
        numbers = torch.hstack(pieces).tolist()
    else:
        numbers = _by_device(pieces)
    results = []
    start = 0
    for group in pending:
        if group:
            end = start + sum(map(Tensor.numel, group))
            results.append(Readings(numbers[start:end]))
            start = end
        else:
            results.append(_NOTHING)
    return results


def _by_device(pieces: Sequence[Tensor]) -> list[float]:
    numbers = {
        device: iter(torch.hstack([p for p in pieces if p.device == device]).tolist())
        for device in {piece.device for piece in pieces}
    }
    return [number for p in pieces for number in islice(numbers[p.device], p.numel())]
