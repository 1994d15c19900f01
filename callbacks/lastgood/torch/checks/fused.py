"""The check of a healthy step: a few fused kernels, and one wait for all of their results.

It tells only whether all is finite, and how large. If not, `exact.py` finds out what is wrong.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from operator import attrgetter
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
from lastgood.torch.checks.seal import Seal
from lastgood.torch.tree import NamedTensor

T = TypeVar("T")
GetNames = Callable[[], Iterable[NamedTensor]]

_is_cpu = attrgetter("is_cpu")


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

    Attributes:
        launched: The norms of the `pools`, and then the extremes of the tensors that were `apart`.
        pools: The plan's, which still hold their tensors' values.
        apart: Groups of positions, each with the count of launched values for one tensor.
        seal: If there is one, `launched` has norms alone, which hold for as long as it is intact.
    """

    launched: list[Tensor]
    plan: ReadPlan
    pools: list[Tensor]
    apart: list[tuple[list[int], int]]
    values: Sequence[Any]
    seal: Seal | None = None

    def suspects(self, read: Readings) -> list[Suspect]:
        found: dict[int, Suspect] = {}
        sources: list[tuple[list[int], Tensor | None]] = [
            *zip(self.plan.pools, self.pools, strict=True),
            *(([i], None) for group, count in self.apart for i in group for _ in range(count)),
        ]
        may_be_clipped = not (self.seal and self.seal.is_intact)
        for size, (positions, pool) in zip(read.values, sources, strict=True):
            if math.isfinite(size):
                continue
            tensors = [self.values[i] for i in positions]
            kept = tensors if pool is None else pool.flatten().split([t.numel() for t in tensors])
            for i, old, new in zip(positions, kept, tensors, strict=True):
                found[i] = as_suspect(
                    self.plan.names[i] or "", old if pool is None else old.view_as(new)
                )
                if pool is None and may_be_clipped and np.isfinite(found[i].values).all():
                    found[i].values.flat[0] = size  # clipped since, so there was at least this one
        return [found[i] for i in sorted(found)]


class FusedCheck:
    """Launches the kernels that measure lists of tensors. `read` then waits for their results.

    In its methods, `named` names the tensors among `values`. It is called only to make a plan.

    Attributes:
        may_seal: Nothing has been seen to write to the gradients between backward and the update.
    """

    def __init__(self, checker: FiniteChecker, may_seal: bool = False) -> None:
        self.may_seal = may_seal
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

    def launch_peaks(self, values: Sequence[Any], named: GetNames, are_new: bool) -> GradientPeaks:
        """Seals the gradients if it may, and if they `are_new` in this step."""
        run = self._sealed_norms if are_new and self.may_seal else self._peaks
        return self._run_plan(run, "peaks", values, named)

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
        found = [_norm(join(pick(values))) for join, pick in plan.joins]
        if plan.fused or plan.peaked:
            found += _norms_apart(plan, values, extremes_will_do=not prefer_norms)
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
        peaks = [*map(_norm, pools)]
        groups = [(at, [values[i] for i in at]) for at in (*plan.fused, plan.peaked) if at]
        if plan.special:
            for group in _by_device_and_dtype(self._special(plan, values)):
                groups.append(([i for i, _ in group], [tensor for _, tensor in group]))
        apart = []
        for positions, tensors in groups:
            if tensors[0].is_cpu:
                peaks.append(torch.stack([*chain.from_iterable(map(torch.aminmax, tensors))]))
            else:
                peaks.append(torch.stack(_compat.foreach_norm(tensors, math.inf)))
            apart.append((positions, 2 if tensors[0].is_cpu else 1))
        return GradientPeaks(peaks, plan, pools, apart, values)

    def _sealed_norms(self, plan: ReadPlan, values: Sequence[Any]) -> GradientPeaks:
        apart = [(positions, 1) for positions in (*plan.fused, plan.peaked)]
        sealed = [*map(values.__getitem__, chain(*plan.pools, *plan.fused, plan.peaked))]
        if sealed and not plan.special and all(map(_is_cpu, sealed)):
            pools = [join(pick(values)) for join, pick in plan.joins]
            norms = [*map(_norm, pools), *_norms_apart(plan, values)]
            with suppress(RuntimeError):
                return GradientPeaks(norms, plan, pools, apart, values, Seal(values, sealed))
        self.may_seal = False
        return self._peaks(plan, values)

    def _special(self, plan: ReadPlan, values: Sequence[Any]) -> list[tuple[int, Tensor]]:
        dense = ((i, self.exact.values(plan.names[i] or "", values[i])) for i in plan.special)
        return [(i, tensor) for i, tensor in dense if tensor is not None and tensor.numel()]


def _norm(tensor: Tensor, dim: tuple[int, ...] | None = None) -> Tensor:
    """In at least float32."""
    return vector_norm(tensor, dim=dim, dtype=_compat.NORM_DTYPES.get(tensor.dtype))


def _norms_apart(
    plan: ReadPlan, values: Sequence[Any], extremes_will_do: bool = False
) -> list[Tensor]:
    """Of the ordinary tensors that are in no pool."""
    found = [torch.stack(_compat.foreach_norm([values[i] for i in at])) for at in plan.fused]
    peaked = map(values.__getitem__, plan.peaked)
    if extremes_will_do:
        return [*found, *chain.from_iterable(map(torch.aminmax, peaked))]
    return [*found, *map(_norm_by_rows, peaked)]


def _norm_by_rows(large: Tensor) -> Tensor:
    """A CPU's threads share out the rows, but not one norm."""
    return vector_norm(_norm(large, tuple(range(1, large.ndim)) or None))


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
    return _grouped(numbers, pending)


def start_read(pending: Sequence[Sequence[Tensor]]) -> Callable[[], list[Readings]]:
    """`read` in two parts, for one device. The second does not wait for kernels launched since."""
    values = torch.hstack([*chain(*pending)])
    on_host = values.to("cpu", non_blocking=values.is_cuda)
    copied = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None

    def finish() -> list[Readings]:
        if copied:
            copied.synchronize()
        return _grouped(on_host.tolist(), pending)

    return finish


def _grouped(numbers: list[float], pending: Sequence[Sequence[Tensor]]) -> list[Readings]:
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
