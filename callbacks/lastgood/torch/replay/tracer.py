"""Watches every ATen operation of a replay, and labels the bad values that it gives."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lastgood.diagnosis.budget import Budget
from lastgood.diagnosis.provenance import HARMLESS, Array, Cause, Labels, Operation, Provenance
from lastgood.torch import _compat, dtensor
from lastgood.torch._compat import OpOverload, TorchDispatchMode, TreeSpec
from lastgood.torch.checks.exact import as_suspect
from lastgood.torch.replay.locations import OpLocator


class Tracer(TorchDispatchMode):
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
        self._provenance = Provenance()
        self._labels: dict[Any, Tensor | int] = {}  # by storage
        self._peaks: dict[Any, list[float]] = defaultdict(list)
        self._keys: dict[int, tuple[Any, Any]] = {}
        self._inputs: list[tuple[str, bool]] = []
        self._paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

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
        for link in cause.chain() if cause else ():
            if link.location and not link.unwritten:
                link.location = self.locator.with_iteration(*self._keys[id(link.location)])
        return cause

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        results: list[Any] = []
        if any(map(_wraps_tensors, _compat.flatten_arguments((args, kwargs))[0])):
            return NotImplemented  # it comes back as operations on the tensors inside

        def run() -> Any:
            results.append(None)
            results[0] = (op(*args, **kwargs),)
            return results[0][0]

        try:
            return self._trace_op(op, args, kwargs, run)
        except Exception:
            if not self._collective or (results and results[0] is None):
                raise
            return results[0][0] if results else run()

    def _trace_op(self, op: OpOverload, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        primitive = _compat.op_name(op)
        if self._paused:
            return run()
        if "empty" in primitive:
            return self._fill(primitive, run())
        if _compat.is_collective(op):
            cause = self.find_cause(_floats(_compat.sent_by(op, args)))
            self.escaped = self.escaped or (cause if cause and not cause.constant else None)
            return run()
        self._budget.check()
        location, key = self.locator.locate(primitive)
        if self._inputs and primitive in ("lift_fresh", "scalar_tensor"):
            return self._label_new_input(run())
        if _compat.is_view(op):
            return run()

        if _tests_for_nan(primitive, args) and _is_float(args[0]) and _peak(args[0]) == math.inf:
            self._provenance.note_test(_host(args[0]), self._load(_dense(args[0])))
        flat, structure = _compat.flatten_arguments((args, kwargs))
        written = _floats(_compat.written_by(op, args, kwargs))
        before = [a.clone() if any(a is w for w in written) else a for a in flat]
        result = run()
        results = _results(result, written)
        self.narrow |= any(tensor.element_size() == 2 for tensor in results)
        self.elements += sum(tensor.numel() for tensor in results)
        peak = max(map(_peak, results), default=0.0)
        if peak < math.inf:
            self._peaks[key].append(peak)
            return result

        location = location._replace(history=tuple(self._peaks[key]))
        self._keys[id(location)] = location, key
        positions = [i for i, a in enumerate(flat) if _is_float(a)]
        operation = Operation(
            location,
            operands=[_host(before[i]) for i in positions],
            labels=[self._load(_dense(flat[i])) for i in positions],
            scalars=_scalars(primitive, flat),
            results=[_host(tensor) for tensor in results],
            dtypes=[str(tensor.dtype).removeprefix("torch.") for tensor in results],
            probe=partial(_probe, op, before, structure, positions),
        )
        for tensor, labels in zip(results, self._provenance.label_results(operation), strict=True):
            self._store(_dense(tensor), labels)
        self.last_bad_results = results
        return result

    def _fill(self, primitive: str, new: Tensor) -> Tensor:
        if _is_float(new) and new.layout is torch.strided:
            new.fill_(self._unwritten)
            if math.isnan(self._unwritten):
                location = self.locator.here(primitive)
                dtype = str(new.dtype).removeprefix("torch.")
                self._store(new, self._provenance.label_unwritten(location, dtype))
        return new

    def _label_new_input(self, tensor: Tensor) -> Tensor:
        if _is_float(tensor) and _peak(tensor) == math.inf:
            has_nan = bool(tensor.isnan().any())
            for name in [name for name, nan in self._inputs if nan == has_nan][:1]:
                self.label_input(name, tensor)
        return tensor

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


def _probe(
    op: OpOverload, flat: list[Any], structure: TreeSpec, positions: list[int], masks: list[Array]
) -> list[Array]:
    given = [a.clone() if isinstance(a, Tensor) and not _is_float(a) else a for a in flat]
    given = [HARMLESS if type(a) is float and not math.isfinite(a) else a for a in given]
    for position, mask in zip(positions, masks, strict=True):
        harmless = torch.full_like(flat[position], HARMLESS)
        given[position] = harmless.masked_fill_(torch.tensor(mask).to(harmless.device), math.nan)
    args, kwargs = _compat.unflatten_arguments(given, structure)
    devices = {a.device for a in given if isinstance(a, Tensor) and a.device.type != "cpu"}
    kind = next((device.type for device in devices), "cuda")
    with torch.random.fork_rng(list(devices), device_type=kind):
        results = _results(op(*args, **kwargs), _floats(_compat.written_by(op, args, kwargs)))
    return [result.isnan().numpy(force=True) for result in results]


def _wraps_tensors(value: object) -> bool:
    return isinstance(value, Tensor) and (dtensor.is_sharded(value) or value.layout is torch.jagged)


def _tests_for_nan(primitive: str, args: Any) -> bool:
    if primitive in ("ne", "eq"):
        return args[0] is args[1]
    return primitive == "isnan" or primitive.startswith("nan")


def _results(result: Any, written: list[Tensor]) -> list[Tensor]:
    return written + [t for t in _floats(result) if not any(t is w for w in written)]


def _floats(value: Any) -> list[Tensor]:
    return [leaf for leaf in _compat.flatten_arguments(value)[0] if _is_float(leaf)]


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
