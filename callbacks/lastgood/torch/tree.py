"""Walks the nested containers and objects that hold a batch or a state.

PyTorch's pytree does not serve here: it takes a dict subclass, a dataclass or any other object for
a leaf, unless its class has been registered.
"""

import copy
import dataclasses
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

KeyPath = tuple[Any, ...]  # the keys, indices and attribute names that lead to a leaf
NamedTensor = tuple[str, Tensor]
IsLeaf = Callable[[Any], bool]
RebuildObject = Callable[[Any, dict[str, Any]], Any]

# An object such as a trainer leads to the whole program, so the walk into plain ones is bounded.
_OBJECT_DEPTH = 3
_MAX_ITEMS_IN_OBJECT = 1024  # a longer container there is taken for a data set

_ATOMS = frozenset([int, float, str, bytes, bool, type(None)])
_FRAMEWORKS = frozenset(["torch", "lightning", "pytorch_lightning", "lightning_fabric", "lastgood"])
_CONTAINERS = (dict, list, tuple, deque)
_CODE = (type, nn.Module, functools.partial)
_OPAQUE = (
    *(Tensor, np.ndarray, np.generic, Enum, ModuleType),
    *(Optimizer, Dataset, DataLoader, Iterator),
)


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def is_plain_object(value: object, callables: bool = False) -> bool:
    """Whether it is an object of the user's that holds data, and no part of a framework.

    One that can be called is taken for code, unless `callables` is set: a graph may be both.
    """
    if type(value) in _ATOMS or isinstance(value, _OPAQUE):
        return False
    if callable(value) and (not callables or isinstance(value, _CODE) or inspect.isroutine(value)):
        return False
    return type(value).__module__.partition(".")[0] not in _FRAMEWORKS


def leaves(
    tree: Any, is_leaf: IsLeaf, plain_objects: bool = True, callables: bool = False
) -> list[tuple[KeyPath, Any]]:
    """The leaves of `tree`, each with its path. A dataclass does not count as a plain object."""
    found: list[tuple[KeyPath, Any]] = []
    _Search(is_leaf, plain_objects, callables).collect(tree, (), 0, found)
    return found


def named_tensors(tree: Any, prefix: str = "", plain_objects: bool = True) -> list[NamedTensor]:
    """The tensors of `tree`, under dotted names."""
    found = leaves(tree, is_tensor, plain_objects)
    return [(dotted(path, prefix) or "tensor", tensor) for path, tensor in found]


def dotted(path: KeyPath, prefix: str = "") -> str:
    return ".".join(map(str, (prefix, *path) if prefix else path))


def copy_with_attributes(owner: Any, attributes: dict[str, Any]) -> Any:
    result = _shallow_copy(owner)
    set_attributes(result, attributes)
    return result


def set_attributes(owner: Any, attributes: dict[str, Any]) -> None:
    """Works on a frozen dataclass too."""
    for name, value in attributes.items():
        if name in getattr(owner, "__dict__", ()):
            vars(owner)[name] = value
        else:
            object.__setattr__(owner, name, value)


def map_leaves(
    tree: Any,
    is_leaf: IsLeaf,
    change: Callable[[KeyPath, Any], Any],
    plain_objects: bool = True,
    rebuild_object: RebuildObject = copy_with_attributes,
    callables: bool = False,
) -> Any:
    """`tree`, with `change(path, leaf)` in place of each leaf. `tree` itself stays as it is.

    Dicts, lists and deques are always copied. Anything else is copied only if a leaf in it has
    changed, and for an object `rebuild_object(original, new_attributes)` does that.
    """
    return _Rebuild(is_leaf, plain_objects, callables, change, rebuild_object).visit(tree, (), 0)


@dataclasses.dataclass
class _Search:
    """One pass over a tree. In its methods, `depth` counts the plain objects around `node`."""

    is_leaf: IsLeaf
    plain_objects: bool
    callables: bool
    _ancestors: set[int] = dataclasses.field(default_factory=set, init=False)

    def collect(
        self, node: Any, path: KeyPath, depth: int, found: list[tuple[KeyPath, Any]]
    ) -> None:
        if self.is_leaf(node):
            found.append((path, node))
        elif type(node) not in _ATOMS and id(node) not in self._ancestors:
            children, depth = self._children(node, depth)
            self._ancestors.add(id(node))
            for key, child in children.items():
                self.collect(child, (*path, key), depth, found)
            self._ancestors.remove(id(node))

    def _children(self, node: Any, depth: int) -> tuple[dict[Any, Any], int]:
        if isinstance(node, _CONTAINERS):
            if depth and len(node) > _MAX_ITEMS_IN_OBJECT:
                return {}, depth
            return node if isinstance(node, dict) else dict(enumerate(node)), depth
        if isinstance(node, Mapping):
            try:
                return self._children(dict(node.items()), depth)
            except Exception:
                return {}, depth  # such as a configuration with a value still missing
        if dataclasses.is_dataclass(node) and not isinstance(node, type):
            names = [field.name for field in dataclasses.fields(node)]
            return {name: getattr(node, name) for name in names if hasattr(node, name)}, depth
        may_enter = self.plain_objects and depth < _OBJECT_DEPTH
        if not (may_enter and is_plain_object(node, self.callables)):
            return {}, depth
        return _attributes(node), depth + 1


@dataclasses.dataclass
class _Rebuild(_Search):
    """The pass of `map_leaves`."""

    change: Callable[[KeyPath, Any], Any]
    rebuild_object: RebuildObject
    _changes: int = 0

    def visit(self, node: Any, path: KeyPath, depth: int) -> Any:
        if self.is_leaf(node):
            changed = self.change(path, node)
            self._changes += changed is not node
            return changed
        if type(node) in _ATOMS or id(node) in self._ancestors:
            return node
        children, depth = self._children(node, depth)
        changes_before = self._changes
        self._ancestors.add(id(node))
        children = {key: self.visit(child, (*path, key), depth) for key, child in children.items()}
        self._ancestors.remove(id(node))

        mutable = isinstance(node, dict) or type(node) in (list, tuple, deque)
        copied = self._changes > changes_before or (mutable and (children or not node))
        if not copied:
            return node
        if isinstance(node, list | tuple | deque):
            return sequence_like(node, list(children.values()))
        if isinstance(node, Mapping):
            return _mapping_like(node, children)
        return self.rebuild_object(node, children)


def _attributes(owner: object) -> dict[str, Any]:
    """Those in its `__dict__` and in its slots."""
    state: Any = object.__getstate__(owner)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: value for part in parts if part for name, value in part.items()}


def _shallow_copy(owner: Any) -> Any:
    try:
        return copy.copy(owner)
    except (RecursionError, KeyError):
        # `copy` asks the still empty object for `__setstate__`, which trips a simple `__getattr__`.
        kind: Any = type(owner)
        result = kind.__new__(kind)
        for name, value in _attributes(owner).items():
            object.__setattr__(result, name, value)
        return result


def sequence_like(sequence: Any, items: list[Any]) -> Any:
    if isinstance(sequence, deque):
        return deque(items, sequence.maxlen)
    return getattr(sequence, "_make", type(sequence))(items)


def _mapping_like(mapping: Any, items: dict[Any, Any]) -> Any:
    if not isinstance(mapping, MutableMapping):
        return type(mapping)(items)
    result = _shallow_copy(mapping)
    if not isinstance(mapping, dict):
        # A shallow copy may share the dict that holds the items.
        stores = {name: dict(v) for name, v in _attributes(result).items() if type(v) is dict}
        set_attributes(result, stores)
    for key, item in items.items():
        result[key] = item
    return result
