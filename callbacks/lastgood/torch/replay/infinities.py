"""Tells an infinity that a step keeps on purpose from an overflow, by how it is made."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lastgood.detection.finite import Suspect
from lastgood.torch import _compat, dtensor, raw
from lastgood.torch.batch import TorchBatch
from lastgood.torch.replay.ops import OpCall, OpMode, tensors_in
from lastgood.torch.state import TensorIndex
from lastgood.torch.window import Observer, TorchWindow

# These put a number that they are given into a tensor, and compute nothing.
_FILLING = frozenset(
    ["full", "full_like", "new_full", "fill", "masked_fill", "index_fill", "scatter", "where"]
) | {"scalar_tensor", "constant_pad_nd", "threshold"}
# These read only the shape of their first argument.
_OVERWRITING = frozenset(["fill", "zero", "copy"])


def kept_on_purpose(window: TorchWindow, suspects: Sequence[Suspect]) -> list[Suspect]:
    """Those of some untrained tensors whose new infinities are deliberate.

    A rerun shows how they were made. Where there can be none, or the step did not make them, their
    values have to tell.
    """
    observer = _Sources(window)
    if window.calls and not window.is_collective:
        with suppress(Exception):
            window.rerun(observer)
    checker = window.inventory.checker
    return [s for s in suspects if observer.found.get(s.name, checker.looks_deliberate(s))]


class _InfinitySources(OpMode):
    """Notes for each result with an infinity whether that goes back to a literal, or to data.

    Attributes:
        deliberate: By storage.
    """

    def __init__(self) -> None:
        super().__init__()
        self.deliberate: dict[object, bool] = {}
        self._constant: set[object] = set()  # the storages that no floating-point data went into

    def handle(self, call: OpCall) -> Any:
        name = call.name
        shape_only = name in _OVERWRITING or name.endswith("_like") or name.startswith("new_")
        is_literal = name == "lift_fresh"
        if (call.is_view and not is_literal) or "empty" in name:
            return call.run()
        inputs = [] if is_literal else _floats((call.args[shape_only:], call.kwargs))
        handed_on = [self.deliberate.get(_key(t), True) for t in inputs if t.isinf().any()]
        is_constant = all(_key(tensor) in self._constant for tensor in inputs)
        result = call.run()
        for tensor in _floats((result, call.written())):
            key = _key(tensor)
            (self._constant.add if is_constant else self._constant.discard)(key)
            if tensor.isinf().any():
                is_meant = all(handed_on) if handed_on else is_constant or name in _FILLING
                self.deliberate[key] = is_meant and self.deliberate.get(key, True)
        return result


class _Sources(Observer):
    """A rerun with no updates.

    Attributes:
        found: By name, whether the infinities that it has put into an untrained tensor are meant.
    """

    def __init__(self, window: TorchWindow) -> None:
        self._window = window
        self.mode = self._sources = _InfinitySources()
        self.found: dict[str, bool] = {}

    def begin(self, index: TensorIndex, undo: ExitStack) -> TorchBatch:
        inventory = self._window.inventory
        self._index = index
        suspects = inventory.check.exact.check(index.untrained()).suspects
        self._older = {bad.name for bad in inventory.checker.find_bad(suspects)}
        batch = self._window.batch.copy({})
        given = _floats(list(batch.leaves().values()))
        self._sources.deliberate.update({_key(t): False for t in given if t.isinf().any()})
        return batch

    @torch.compiler.disable(recursive=False)
    def on_update(
        self, optimizer: Optimizer, step: Callable[..., Any], closure: Callable[[], Any] | None
    ) -> Any:
        _compat.mark_stepped(optimizer)
        with torch.enable_grad():
            return closure() if closure else None

    def end(self, error: Exception | None) -> None:
        deliberate = self._sources.deliberate
        for name, tensor in self._index.untrained():
            for values in _floats(dtensor.local(tensor)):
                if name not in self._older and _key(values) in deliberate:
                    self.found[name] = deliberate[_key(values)]


def _floats(values: object) -> list[Tensor]:
    plain = (t for t in tensors_in(values) if type(t) is torch.nn.Parameter or raw.is_dense(t))
    return [t for t in plain if t.is_floating_point() and t.layout is torch.strided]


_key = _compat.storage_key
