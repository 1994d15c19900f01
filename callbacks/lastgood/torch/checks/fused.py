"""The check of a healthy step: a few fused kernels, and one wait for all of their results.

It tells only whether all is finite, and how large. If not, `exact.py` finds out what is wrong.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lastgood.detection.finite import FiniteChecker
from lastgood.torch import _compat
from lastgood.torch.checks.exact import CHECKED_AS_IS, ExactCheck
from lastgood.torch.tree import NamedTensor

GetNames = Callable[[], Iterable[NamedTensor]]

_MANY = 16  # tensors
_SMALL = 1024  # elements, on average


class Launched(NamedTuple):
    """Numbers on a device, in vectors or alone. `names` has that of the tensor behind each."""

    pieces: Sequence[Tensor] = ()
    names: Sequence[str] = ()


class Readings(NamedTuple):
    """The same on the host: the norms or the extremes of some tensors."""

    values: list[float]
    names: Sequence[str] = ()

    @property
    def finite(self) -> bool:
        """False also where a norm has overflowed on finite values."""
        return math.isfinite(sum(self.values))

    def by_name(self) -> dict[str, float]:
        return dict(zip(self.names, self.values, strict=True))


class _TensorGroup(NamedTuple):
    """The positions of tensors that one kernel reads.

    Attributes:
        lengths: Given for many small tensors of a CPU, which are joined. It would take a call for
            each.
    """

    positions: list[int]
    lengths: Tensor | None


class _Plan(NamedTuple):
    """The positions of some tensors, by how they are read. A stale plan is slow or raises.

    Attributes:
        fused: A group for each device and dtype.
        names: Those of the `fused`, in order.
        special: Those that must first be made dense, real or local, or have elements left out.
    """

    dtypes: list[Any]
    fused: list[_TensorGroup]
    names: list[str]
    special: list[tuple[str, int]]


class FusedCheck:
    """Launches the kernels that measure lists of tensors. `read` then waits for their results."""

    def __init__(self, checker: FiniteChecker) -> None:
        self.exact = ExactCheck(checker)
        self._checker = checker
        self._plans: dict[Hashable, _Plan] = {}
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
        self, key: Hashable, values: Sequence[Any], named: GetNames, extremes: bool = False
    ) -> Launched:
        """Measures the tensors among `values`.

        Args:
            key: Stands for this list from step to step.
            named: Names its tensors. It is called only to make a plan.
            extremes: In place of norms, which leave it open whether they saw Inf or overflowed.
        """
        if not values:
            return _NOTHING
        plan = self._plans.get(key)
        dtypes = [*map(getattr, values, repeat("dtype"), repeat(None))]
        grad_mode = torch.is_grad_enabled()
        _compat.set_grad_mode(False)
        try:
            if plan and plan.dtypes == dtypes:
                # A tensor may have moved, changed its shape or become sparse.
                with suppress(IndexError, RuntimeError, TypeError):
                    return self._run(plan, values, extremes)
            plan = self._plans[key] = self._make_plan(values, dtypes, named())
            return self._run(plan, values, extremes)
        finally:
            _compat.set_grad_mode(grad_mode)

    def _make_plan(
        self, values: Sequence[Any], dtypes: list[Any], named: Iterable[NamedTensor]
    ) -> _Plan:
        checker = self._checker
        known = {id(tensor): name for name, tensor in named if not checker.ignores(name)}
        groups: dict[object, list[int]] = {}
        special = []
        for position, tensor in enumerate(values):
            name = known.get(id(tensor))
            if name is None or not (tensor.is_floating_point() or tensor.is_complex()):
                continue
            is_whole = name not in self._overflowing and _is_ordinary(tensor)
            if is_whole and checker.allowed_signs(name, tensor.shape) is None:
                groups.setdefault((tensor.device, tensor.dtype), []).append(position)
            else:
                special.append((name, position))
        names = [known[id(values[position])] for position in chain(*groups.values())]
        fused = [_TensorGroup(own, _lengths([values[at] for at in own])) for own in groups.values()]
        return _Plan(dtypes, fused, names, special)

    def _run(self, plan: _Plan, values: Sequence[Any], extremes: bool) -> Launched:
        measure = _extremes if extremes else _norms
        pieces = [measure([*map(values.__getitem__, own)], lengths) for own, lengths in plan.fused]
        if not plan.special:
            return Launched(pieces, plan.names)
        # A kernel that is given a mixture falls back to one for each tensor.
        alike: dict[object, list[NamedTensor]] = {}
        names = list(plan.names)
        for name, position in plan.special:
            dense = self.exact.values(name, values[position])
            if dense is not None and dense.numel():
                kind = dense.device, dense.dtype, extremes or name in self._overflowing
                alike.setdefault(kind, []).append((name, dense))
        for group in alike.values():
            if extremes or group[0][0] in self._overflowing:
                tensors = [tensor for _, tensor in group]
                pieces.append(_extremes(tensors, _lengths(tensors)))
            else:
                pieces.append(torch.stack(self.exact.norms(group)))
            names += [name for name, _ in group]
        return Launched(pieces, names)


_NOTHING = Launched()
_NO_READINGS = Readings([])


def _norms(tensors: list[Tensor], lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return torch.stack(_compat.foreach_norm(tensors))
    values = _compat.flattened(tensors)
    squares = torch.segment_reduce(values.double().square_(), "sum", lengths=lengths)
    return squares.sqrt_().to(torch.promote_types(values.dtype, torch.float32))


def _extremes(tensors: list[Tensor], lengths: Tensor | None) -> Tensor:
    """Each one's greatest magnitude. A CPU takes ten times as long over that norm as over this."""
    if not tensors[0].is_cpu:
        return torch.stack(_compat.foreach_norm(tensors, math.inf))
    if lengths is not None:
        return torch.segment_reduce(_compat.flattened(tensors).abs(), "max", lengths=lengths)
    bounds = torch.stack([*chain.from_iterable(map(torch.aminmax, tensors))])
    return bounds.abs_().view(-1, 2).amax(1)


def _lengths(tensors: list[Tensor]) -> Tensor | None:
    if len(tensors) < _MANY or not tensors[0].is_cpu:
        return None
    lengths = [*map(Tensor.numel, tensors)]
    return torch.tensor(lengths, device="cpu") if sum(lengths) <= _SMALL * len(tensors) else None


def _is_ordinary(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    dense = plain and not (tensor.is_nested or tensor.is_meta)
    return dense and tensor.dtype in CHECKED_AS_IS and tensor.numel() > 0


def read(pending: Sequence[Launched]) -> list[Readings]:
    """Waits once for each device."""
    pieces = [piece for launched in pending for piece in launched.pieces]
    devices = {piece.device for piece in pieces}
    if len(devices) == 1:
        return _grouped(torch.hstack(pieces).tolist(), pending)
    each = {d: iter(torch.hstack([p for p in pieces if p.device == d]).tolist()) for d in devices}
    return _grouped([x for p in pieces for x in islice(each[p.device], p.numel())], pending)


def start_read(pending: Sequence[Launched]) -> Callable[[], list[Readings]]:
    """`read` in two parts, for one device. The second does not wait for kernels launched since."""
    values = torch.hstack([piece for launched in pending for piece in launched.pieces])
    on_host = values.to("cpu", non_blocking=values.is_cuda)
    copied = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None

    def finish() -> list[Readings]:
        if copied:
            copied.synchronize()
        return _grouped(on_host.tolist(), pending)

    return finish


def _grouped(numbers: list[float], pending: Sequence[Launched]) -> list[Readings]:
    rest = iter(numbers)
    return [
        Readings([*islice(rest, sum(map(Tensor.numel, pieces)))], names) if pieces else _NO_READINGS
        for pieces, names in pending
    ]
