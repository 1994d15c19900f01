"""What an attempt was given: one batch, or the micro-batches of an accumulation window."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lastgood.core.batch import SMALL_BYTES
from lastgood.detection.finite import FiniteChecker
from lastgood.diagnosis.rows import Arrays
from lastgood.torch import _compat, tree
from lastgood.torch.checks.exact import ExactCheck, as_suspect
from lastgood.torch.tree import KeyPath, NamedTensor


class TorchBatch:
    """An attempt's micro-batches. Their arrays are named `batch.x`, `batch1.x` and so on."""

    def __init__(self, micro_batches: Sequence[Any] = ()) -> None:
        self.micro_batches = micro_batches

    def keep(self) -> "TorchBatch":
        leaves = self.leaves()
        if _nbytes(leaves) > SMALL_BYTES:
            return _KeptBatch(leaves)
        return _KeptBatch({name: _copy_of(leaf) for name, leaf in leaves.items()})

    def leaves(self) -> dict[str, Any]:
        """Its tensors, NumPy arrays and Python floats."""
        found: dict[str, Any] = {}
        for index, micro_batch in enumerate(self.micro_batches):
            every = tree.leaves(micro_batch, _is_data)
            if any(type(leaf) is float for _, leaf in every):
                # A float in a plain object is a setting or a running sum, and no data.
                outside = {path for path, _ in tree.leaves(micro_batch, _is_data, False)}
                every = [(p, leaf) for p, leaf in every if type(leaf) is not float or p in outside]
            found |= {tree.dotted(path, prefix(index)): leaf for path, leaf in every}
        return found

    def nbytes(self) -> float:
        return _nbytes(self.leaves())

    def nonfinite(self) -> frozenset[str]:
        suspects = ExactCheck(FiniteChecker()).check(self._tensors()).suspects
        return frozenset(suspect.name.partition(".")[2] for suspect in suspects)

    def arrays(self, own: bool = False) -> Arrays:
        return {
            name: as_suspect(name, t).values if t.is_floating_point() else t.numpy(force=True)
            for name, t in self._tensors()
            if t.layout is torch.strided and not t.is_nested
        }

    def copy(self, substitutes: Arrays) -> "TorchBatch":
        """A copy, which a step is free to change, with `substitutes` in place of some arrays."""

        def copy_leaf(index: int, path: KeyPath, leaf: Any) -> Any:
            name = tree.dotted(path, prefix(index))
            if isinstance(leaf, Tensor):
                source = torch.tensor(substitutes[name]) if name in substitutes else leaf.detach()
                return source.to(leaf, copy=True).requires_grad_(leaf.requires_grad)
            values = np.array(substitutes.get(name, leaf), np.asarray(leaf).dtype)
            if type(leaf) is not float:
                return values
            # The same float, so that an object which only has floats need not be copied.
            return leaf if np.array_equal(values, leaf, equal_nan=True) else values.item()

        return TorchBatch(
            [
                tree.map_leaves(micro_batch, _is_data, partial(copy_leaf, index))
                for index, micro_batch in enumerate(self.micro_batches)
            ]
        )

    def _tensors(self) -> Iterator[NamedTensor]:
        for name, leaf in self.leaves().items():
            yield name, leaf if isinstance(leaf, Tensor) else torch.tensor(np.asarray(leaf))


class _KeptBatch(TorchBatch):
    """The arrays of a healthy batch. Reading it raises if they have since been written to."""

    def __init__(self, leaves: dict[str, Any]) -> None:
        super().__init__()
        self._leaves = leaves
        self._large = _nbytes(leaves) > SMALL_BYTES
        self._marks = self._current_marks()

    def leaves(self) -> dict[str, Any]:
        if self._current_marks() != self._marks:
            raise RuntimeError("The loop has reused this batch's memory.")
        return self._leaves

    def _current_marks(self) -> list[object]:
        return [_mark(leaf) for leaf in self._leaves.values()] if self._large else []


def _mark(leaf: Any) -> object:
    """Changes when a buffer is refilled. NumPy keeps no count of writes, so some bytes stand in."""
    if isinstance(leaf, np.ndarray):
        return leaf.flat[:: max(leaf.size // 16, 1)].tobytes()
    if not isinstance(leaf, Tensor) or leaf.is_inference():
        return None
    return _compat.versions([leaf])


def _copy_of(leaf: Any) -> object:
    if isinstance(leaf, Tensor):
        return leaf.detach().to(copy=True)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _nbytes(leaves: dict[str, Any]) -> int:
    dense = (v for v in leaves.values() if getattr(v, "layout", torch.strided) is torch.strided)
    return sum(getattr(leaf, "nbytes", 0) for leaf in dense)


def prefix(micro_batch: int) -> str:
    return f"batch{micro_batch or ''}"


def _is_data(value: object) -> bool:
    """A weight that is passed to the step is part of the state, and a replay needs the real one."""
    if isinstance(value, Tensor):
        return not isinstance(value, nn.Parameter)
    return type(value) is float or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")
