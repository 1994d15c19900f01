"""What an attempt was given: one batch, or the micro-batches of an accumulation window."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lastgood.detection.finite import FiniteChecker
from lastgood.diagnosis.rows import Arrays
from lastgood.torch.checks.exact import ExactCheck, suspect


class TorchBatch:
    """Arrays are named `batch.x`, and in later micro-batches `batch1.x` and so on."""

    def __init__(self, units: Sequence[Any] = ()) -> None:
        self.units = units

    def leaves(self) -> dict[str, Any]:
        """Its tensors, NumPy arrays and Python floats."""
        found: dict[str, Any] = {}
        self.changed(found.setdefault)
        return found

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, leaf in self.leaves().items():
            yield name, leaf if isinstance(leaf, Tensor) else torch.tensor(np.asarray(leaf))

    def size(self) -> float:
        return sum(getattr(leaf, "nbytes", 0) for leaf in self.leaves().values())

    def nonfinite(self) -> frozenset[str]:
        suspects = ExactCheck(FiniteChecker(()))(self.tensors()).suspects
        return frozenset(found.name.partition(".")[2] for found in suspects)

    def arrays(self) -> Arrays:
        dense = ((n, t) for n, t in self.tensors() if t.layout is torch.strided and not t.is_nested)
        return {
            name: suspect(name, t).values if t.is_floating_point() else t.numpy(force=True)
            for name, t in dense
        }

    def copied(self, substitutes: Arrays) -> "TorchBatch":
        """A copy, which a step is free to change, with `substitutes` in place of some arrays."""

        def change(name: str, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                values = np.array(substitutes.get(name, leaf), np.asarray(leaf).dtype)
                return values.item() if type(leaf) is float else values
            source = torch.tensor(substitutes[name]) if name in substitutes else leaf.detach()
            return source.to(leaf, copy=True).requires_grad_(leaf.requires_grad)

        return TorchBatch(self.changed(change))

    def changed(self, change: Callable[[str, Any], Any]) -> list[Any]:
        return [_changed(unit, prefix(i), change) for i, unit in enumerate(self.units)]


def prefix(unit: int) -> str:
    return f"batch{unit or ''}"


def _changed(value: Any, name: str, change: Callable[[str, Any], Any]) -> Any:
    numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    if numeric or isinstance(value, Tensor) or type(value) is float:
        return change(name, value)
    if isinstance(value, list | tuple):
        items = [_changed(item, f"{name}.{i}", change) for i, item in enumerate(value)]
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, MutableMapping):
        result: Any = copy.copy(value)
        for key, item in value.items():
            result[key] = _changed(item, f"{name}.{key}", change)
        return result
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping):
        result = copy.copy(value)
        for field in dataclasses.fields(value):
            item = _changed(getattr(value, field.name), f"{name}.{field.name}", change)
            object.__setattr__(result, field.name, item)
        return result
    own = {} if callable(value) else getattr(value, "__dict__", {})
    if tensors := {key: item for key, item in own.items() if isinstance(item, Tensor)}:
        result = copy.copy(value)
        vars(result).update(_changed(tensors, name, change))
        return result
    return value
