"""What an attempt was given: one batch, or the micro-batches of an accumulation window."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lastgood.core.batch import SMALL_BYTES, Arrays, Batch, Draw
from lastgood.detection.finite import FiniteChecker
from lastgood.diagnosis.layout import SampleOrder, Substitutes
from lastgood.torch import _compat, ragged, tree
from lastgood.torch.checks.exact import ExactCheck, as_suspect
from lastgood.torch.tree import KeyPath, NamedTensor

_PLAIN = (dict, list, tuple)

_Part = tuple[int, KeyPath, Any]  # a leaf, after its micro-batch and its path in that


class TorchBatch(Batch):
    """An attempt's micro-batches. Their arrays are named `batch.x`, `batch1.x` and so on."""

    source: "TorchBatch | None"

    def __init__(
        self, micro_batches: Sequence[Any] = (), draws: Sequence[Draw | None] = ()
    ) -> None:
        self.micro_batches = micro_batches
        self.draws = draws
        self.source = None

    def keep(self) -> "TorchBatch":
        kept = _KeptBatch(self._parts())
        kept.source = self.source and self.source.keep()
        return kept

    def leaves(self) -> dict[str, Any]:
        """Its tensors, packed sequences, NumPy arrays and Python floats."""
        return {tree.dotted(path, prefix(index)): leaf for index, path, leaf in self._parts()}

    def nbytes(self) -> float:
        return _nbytes(self._parts())

    def nonfinite(self) -> frozenset[str]:
        tensors = [(n, t) for n, leaf in self.leaves().items() for _, t in _tensors_in(n, leaf)]
        suspects = ExactCheck(FiniteChecker()).check(tensors).suspects
        return frozenset(suspect.name.partition(".")[2] for suspect in suspects)

    def arrays(self, own: bool = False) -> Arrays:
        return {
            name: as_suspect(name, t).values if t.is_floating_point() else t.numpy(force=True)
            for named_leaf in self.leaves().items()
            for name, t in _tensors_in(*named_leaf)
            if t.layout is torch.strided
        }

    def split(self, arrays: Arrays) -> list[Arrays]:
        return [
            {name: v for name, v in arrays.items() if name.partition(".")[0] == prefix(index)}
            for index in range(len(self.micro_batches))
        ]

    def copy(self, substitutes: Substitutes) -> "TorchBatch":
        """A copy, which a step is free to change, with `substitutes` in place of some parts."""
        orders = {n: order for n, order in substitutes.items() if isinstance(order, SampleOrder)}
        copies = []
        for index, micro_batch in enumerate(self.micro_batches):
            name = prefix(index)
            if any(other.partition(".")[0] == name for other in orders):
                micro_batch = _reordered(micro_batch, name, orders)
            change = partial(_copy_leaf, substitutes, name)
            copies.append(tree.map_leaves(micro_batch, _is_data, change, callables=True))
        return TorchBatch(copies)

    def alias(self) -> "TorchBatch":
        """New containers and objects, around the same memory."""

        def same(path: KeyPath, leaf: Any) -> Any:
            is_tensor = isinstance(leaf, Tensor)
            return leaf.detach().requires_grad_(leaf.requires_grad) if is_tensor else leaf

        return TorchBatch(tree.map_leaves(list(self.micro_batches), _is_data, same, callables=True))

    def other_objects(self) -> list[tuple[str, object]]:
        """The objects in it that hold no data, and that a `copy` therefore shares."""

        def is_other(value: object) -> bool:
            is_object = tree.is_plain_object(value, callables=True) and not isinstance(
                value, _PLAIN
            )
            return is_object and not tree.leaves(value, _is_array, callables=True)

        found = tree.leaves(list(self.micro_batches), is_other, callables=True)
        return [(type(value).__name__, value) for _, value in found]

    def _parts(self) -> list[_Part]:
        found = []
        for index, micro_batch in enumerate(self.micro_batches):
            outside: set[KeyPath] | None = None
            for path, leaf in tree.leaves(micro_batch, _is_data, callables=True):
                if type(leaf) is float:
                    # A float in a plain object is a setting or a running sum, and no data.
                    if outside is None:
                        outside = {p for p, _ in tree.leaves(micro_batch, _is_data, False)}
                    if path not in outside:
                        continue
                found.append((index, path, leaf))
        return found


class _KeptBatch(TorchBatch):
    """The arrays of a healthy batch: copies if they are small. Others raise once overwritten."""

    def __init__(self, parts: list[_Part]) -> None:
        super().__init__()
        self._is_copy = _nbytes(parts) <= SMALL_BYTES
        if self._is_copy:
            parts = [(index, path, _copy_of(leaf)) for index, path, leaf in parts]
        self._kept = parts
        self._marks = self._current_marks()

    def _parts(self) -> list[_Part]:
        if self._current_marks() != self._marks:
            raise RuntimeError("The loop has reused this batch's memory.")
        return self._kept

    def _current_marks(self) -> list[object]:
        return [] if self._is_copy else [_mark(leaf) for _, _, leaf in self._kept]


def _tensors_in(name: str, leaf: Any) -> Iterator[NamedTensor]:
    if ragged.is_ragged(leaf):
        yield from ((f"{name}.{row}", item) for row, item in enumerate(ragged.samples(leaf)))
    else:
        yield name, leaf if isinstance(leaf, Tensor) else torch.tensor(np.asarray(leaf))


def _copy_leaf(substitutes: Substitutes, root: str, path: KeyPath, leaf: Any) -> Any:
    name = tree.dotted(path, root)
    if ragged.is_ragged(leaf):
        items = ragged.samples(leaf)
        copies = [_copy_leaf(substitutes, name, (row,), item) for row, item in enumerate(items)]
        return ragged.like(leaf, copies)
    if isinstance(leaf, Tensor):
        source = torch.tensor(substitutes[name]) if name in substitutes else leaf.detach()
        return source.to(leaf, copy=True).requires_grad_(leaf.requires_grad)
    values = np.array(substitutes.get(name, leaf), np.asarray(leaf).dtype)
    if type(leaf) is not float:
        return values
    # The same float, so that an object which only has floats need not be copied.
    return leaf if np.array_equal(values, leaf, equal_nan=True) else values.item()


def _reordered(node: Any, root: str, orders: dict[str, SampleOrder]) -> Any:
    """With its lists of samples in a new order, and so those of lengths or names beside them."""
    positions = next(iter(orders.values())).positions

    def is_sequence(value: object) -> bool:
        return isinstance(value, list | tuple) or ragged.is_ragged(value)

    def reorder(path: KeyPath, items: Any) -> Any:
        name = tree.dotted(path, root)
        if ragged.is_ragged(items):
            rows = ragged.samples(items)
            return ragged.like(items, [rows[i] for i in positions]) if name in orders else items
        if name in orders or (len(items) == len(positions) and not tree.leaves(items, _is_data)):
            return tree.sequence_like(items, [items[i] for i in positions])
        inner = [_reordered(item, f"{name}.{i}", orders) for i, item in enumerate(items)]
        return tree.sequence_like(items, inner)

    return tree.map_leaves(node, is_sequence, reorder, callables=True)


def _mark(leaf: Any) -> object:
    """Changes when a buffer is refilled. NumPy keeps no count of writes, so some bytes stand in."""
    if isinstance(leaf, np.ndarray):
        return leaf.flat[:: max(leaf.size // 16, 1)].tobytes()
    return _compat.versions([leaf]) if isinstance(leaf, Tensor) else None


def _copy_of(leaf: Any) -> object:
    if isinstance(leaf, Tensor):
        return leaf.detach().to(copy=True)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _nbytes(parts: list[_Part]) -> int:
    total = 0
    for _, _, leaf in parts:
        values = ragged.values(leaf) if ragged.is_ragged(leaf) else leaf
        if getattr(values, "layout", torch.strided) is torch.strided:
            total += getattr(values, "nbytes", 0)
    return total


def prefix(micro_batch: int) -> str:
    return f"batch{micro_batch or ''}"


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def _is_data(value: object) -> bool:
    """A weight that is passed to the step is part of the state, and a replay needs the real one."""
    if isinstance(value, Tensor):
        return not isinstance(value, nn.Parameter)
    if type(value) is PackedSequence:
        return True
    return type(value) is float or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")
