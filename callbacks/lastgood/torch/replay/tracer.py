"""Watches every ATen operation of a replay, and labels the bad values that it gives."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lastgood.diagnosis import provenance
from lastgood.diagnosis.budget import Budget
from lastgood.diagnosis.provenance import HARMLESS, Array, Cause, Labels, OpLocation
from lastgood.torch import _compat, dtensor
from lastgood.torch.checks.exact import as_suspect
from lastgood.torch.replay.locations import OpLocator
from lastgood.torch.replay.ops import OpCall, OpMode, among, dtype_name, tensors_in


class Tracer(OpMode):
    """A dispatch mode that labels each bad value with its cause.

    Labels belong to storages, so views need no handling, and they go when the storage does.
    If `collective`, other ranks are replaying too, so no failure of its own may end the step.
    `escaped` is then the cause of the first bad value that this rank sent them. `narrow` says
    whether any result has had 16 bits, and `elements` counts those of all results. New memory is
    filled with `unwritten`.
    """

    def __init__(
        self, locator: OpLocator, budget: Budget, collective: bool, unwritten: float
    ) -> None:
        super().__init__()
        self.elements = 0
        self._unwritten = unwritten
        self.narrow = False
        self.escaped: Cause | None = None
        self.last_bad_results: list[Tensor] = []
        self._collective = collective
        self.locator = locator
        self._budget = budget
        self._provenance = provenance.Provenance()
        self._labels: dict[Any, Tensor | int] = {}  # by storage
        self._peaks: dict[Any, list[float]] = defaultdict(list)
        self._unsettled: dict[Cause, OpLocation] = {}  # since a cause may be found again
        self._inputs: list[tuple[str, bool]] = []
        self._paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def keeping_in_step(self) -> AbstractContextManager[None]:
        """A block for the trace's own work. A rank that raised would leave the others waiting."""
        return suppress(Exception) if self._collective else nullcontext()

    def label_input(self, name: str, tensor: Tensor) -> None:
        if _is_float(tensor):
            self._store(_dense(tensor), self._provenance.label_input(name, _host(tensor)))

    def expect_input(self, name: str, values: Array) -> None:
        """For NumPy's or Python's values, which become a tensor only inside the step."""
        if not np.isfinite(values).all():
            self._inputs.append((name, bool(np.isnan(values).any())))

    def find_cause(self, sinks: Sequence[Tensor]) -> Cause | None:
        dense = map(_dense, sinks)
        cause = self._provenance.find_cause([(_host(sink), self._load(sink)) for sink in dense])
        for found in (cause, *cause.earlier) if cause else ():
            for link in found.chain():
                if link.location:
                    location = self._unsettled.setdefault(link, link.location)
                    link.location = self.locator.with_iteration(location)
        return cause

    def handle(self, call: OpCall) -> Any:
        if any(map(_wraps_tensors, call.arguments())):
            return NotImplemented  # it comes back as operations on the tensors inside
        label = None
        with self.keeping_in_step():
            label = None if self._paused else self._prepare(call)
        result = call.run()
        if label:
            with self.keeping_in_step():
                label(result)
        return result

    def _prepare(self, call: OpCall) -> Callable[[Any], None] | None:
        """Does what must come ahead of an operation, and gives what labels its result."""
        primitive, args = call.name, call.args
        if "empty" in primitive:
            return partial(self._fill, primitive)
        if _compat.is_collective(call.op):
            cause = self.find_cause(_floats(_compat.sent_by(call.op, args)))
            self.escaped = self.escaped or (cause if cause and not cause.constant else None)
            return None
        self._budget.check()
        location = self.locator.locate(primitive)
        if self._inputs and primitive in ("lift_fresh", "scalar_tensor"):
            return self._label_new_input
        if call.is_view:
            return None
        if _tests_for_nan(primitive, args) and _is_float(args[0]) and _peak(args[0]) == math.inf:
            self._provenance.note_test(_host(args[0]), self._load(_dense(args[0])))
        return partial(self._label_results, call, call.spare(), location)

    def _label_results(self, call: OpCall, before: OpCall, at: OpLocation, result: Any) -> None:
        results = _results(call, result)
        self.narrow |= any(tensor.element_size() == 2 for tensor in results)
        self.elements += sum(tensor.numel() for tensor in results)
        peak = max(map(_peak, results), default=0.0)
        history = self._peaks[at.key, at.primitive, at.forward is None]
        if peak < math.inf:
            history.append(peak)
            return
        operation = provenance.Operation(
            at._replace(history=tuple(history)),
            operands=[_host(tensor) for tensor in _floats(before.arguments())],
            labels=[self._load(_dense(tensor)) for tensor in _floats(call.arguments())],
            scalars=_scalars(call.name, call.arguments()),
            results=[_host(tensor) for tensor in results],
            dtypes=[dtype_name(tensor) for tensor in results],
            probe=partial(_probe, before),
        )
        for tensor, labels in zip(results, self._provenance.label_results(operation), strict=True):
            self._store(_dense(tensor), labels)
        self.last_bad_results = results

    def _fill(self, primitive: str, new: Tensor) -> None:
        if _is_float(new) and new.layout is torch.strided:
            new.fill_(self._unwritten)
            if math.isnan(self._unwritten):
                location = self.locator.here(primitive)
                self._store(new, self._provenance.label_unwritten(location, dtype_name(new)))

    def _label_new_input(self, tensor: Tensor) -> None:
        if _is_float(tensor) and _peak(tensor) == math.inf:
            has_nan = bool(tensor.isnan().any())
            for name in [name for name, nan in self._inputs if nan == has_nan][:1]:
                self.label_input(name, tensor)

    def _load(self, tensor: Tensor) -> Labels | None:
        known = self._labels.get(_compat.storage_key(tensor))
        if not isinstance(known, Tensor):
            return known
        labels = _aligned(known, tensor)
        return (labels.amax(-1) if tensor.is_complex() else labels).numpy()

    def _store(self, tensor: Tensor, labels: Labels | None) -> None:
        if labels is None:
            return
        storage = _compat.storage_key(tensor)
        size = tensor.untyped_storage().nbytes() // _real(tensor).element_size()
        known = self._labels.get(storage)
        if isinstance(labels, int) and (known is None or size == _real(tensor).numel()):
            self._labels[storage] = labels
            return
        if not isinstance(known, Tensor):
            self._labels = {key: kept for key, kept in self._labels.items() if not key.expired()}
            known = torch.full((size,), -1 if known is None else known, dtype=torch.int32)
        values = torch.as_tensor(labels, dtype=torch.int32)
        _aligned(known, tensor).copy_(values[..., None] if tensor.is_complex() else values)
        self._labels[storage] = known


def _probe(call: OpCall, masks: list[Array]) -> list[Array]:
    remaining = iter(masks)

    def harmless(value: Any) -> Any:
        if _is_float(value):
            mask = torch.tensor(next(remaining)).to(value.device)
            return torch.full_like(value, HARMLESS).masked_fill_(mask, math.nan)
        if isinstance(value, Tensor):
            return value.clone()
        return HARMLESS if type(value) is float and not math.isfinite(value) else value

    given = list(map(harmless, call.arguments()))
    call = call.with_arguments(given)
    devices = {a.device for a in given if isinstance(a, Tensor) and a.device.type != "cpu"}
    kind = next((device.type for device in devices), "cuda")
    with torch.random.fork_rng(list(devices), device_type=kind):
        results = _results(call, call.run())
    return [result.isnan().numpy(force=True) for result in results]


def _wraps_tensors(value: object) -> bool:
    return isinstance(value, Tensor) and (dtensor.is_sharded(value) or value.layout is torch.jagged)


def _tests_for_nan(primitive: str, args: Any) -> bool:
    if primitive in ("ne", "eq"):
        return args[0] is args[1]
    return primitive == "isnan" or primitive.startswith("nan")


def _results(call: OpCall, result: Any) -> list[Tensor]:
    written = _floats(call.written())
    return written + [tensor for tensor in _floats(result) if not among(tensor, written)]


def _floats(values: object) -> list[Tensor]:
    return list(filter(_is_float, tensors_in(values)))


def _scalars(primitive: str, arguments: list[Any]) -> list[float]:
    """The Python floats among them. In a division also integers, and a count that holds a 0."""
    if primitive != "div":
        return [value for value in arguments if type(value) is float]
    numbers = [value for value in arguments if type(value) in (float, int)]
    divisor = arguments[1]
    if isinstance(divisor, Tensor) and not _is_float(divisor) and not divisor.all():
        numbers.append(0)
    return numbers


def _is_float(value: object) -> bool:
    if not isinstance(value, Tensor) or value.is_meta or value.is_nested:
        return False
    return value.is_floating_point() or value.is_complex()


def _dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.layout is torch.strided else _compat.sparse_values(tensor)


def _real(tensor: Tensor) -> Tensor:
    if not tensor.is_complex():
        return tensor
    return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)


def _aligned(labels: Tensor, tensor: Tensor) -> Tensor:
    real = _real(tensor)
    return labels.as_strided(real.shape, real.stride(), real.storage_offset())


def _host(tensor: Tensor) -> Array:
    return as_suspect("", _dense(tensor)).values


def _peak(tensor: Tensor) -> float:
    """The greatest magnitude, and Inf for NaN."""
    values = _real(_dense(tensor).detach())
    if values.numel() == 0:
        return 0.0
    low, high = (
        bound.item()
        for bound in torch.aminmax(values if values.element_size() > 1 else values.float())
    )
    return max(-low, high) if low == low else math.inf
