"""Undoes what a step does to tensors in plain attributes, such as a hidden state or a queue."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lastgood.torch import _compat, tree
from lastgood.torch.undo.copies import SavedTensor

_FIRST_SCANS = 4  # steps at the start that each look for new attributes
_SCAN_INTERVAL = 20
_MAX_ITEMS = 64  # of a longer container, only the list of items is copied
_BUDGET = 64 * 2**20  # bytes of tensors whose values are copied
_SMALL = 2**20  # bytes of a tensor that is copied the first time that it is seen

_MODULES_OWN = frozenset(vars(nn.Module()))
_SCALARS = frozenset([bool, int, float, str, type(None)])
_ABSENT = object()


class Namespace(NamedTuple):
    """The attributes of a module or of an object in `extra`, or the items of a dict there.

    A dict's items go back only if they are spoilt: it may hold the next batch.
    """

    prefix: str
    attributes: dict[str, Any]
    kind: Literal["module", "object", "dict"]


class _TensorCopy(NamedTuple):
    """A tensor's value at one count of its in-place changes."""

    tensor: Tensor
    version: int | None
    saved: SavedTensor

    def is_stale(self) -> bool:
        return _compat.versions([self.tensor]) != [self.version]


class _Content(NamedTuple):
    """What an attribute's value held: a container's items, and copies of the tensors in it."""

    items: Any
    tensors: list[_TensorCopy]


_NO_CONTENT = _Content(None, [])


class PlainAttributes:
    """Finds the attributes that hold tensors, and saves them ahead of each step.

    Any attribute that a step rebinds is seen at once. Those that are changed in place must be known
    beforehand, so they are looked for in the first steps and then now and then.

    Attributes:
        only_spoilt: Set after several bad steps in a row. The attributes that are put back may be
            what brings up the same bad batch, so only those with NaN or Inf are.
    """

    def __init__(self, namespaces: Sequence[Namespace]) -> None:
        self.only_spoilt = False
        self._namespaces = namespaces
        self._attribute_dicts = [namespace.attributes for namespace in namespaces]
        self._saves = 0
        self._watched: list[tuple[int, str]] = []
        self._copies: dict[int, _TensorCopy | None] = {}  # by tensor. None if it was only seen

    def save(self) -> "SavedPlainAttributes":
        if self._saves < _FIRST_SCANS or self._saves % _SCAN_INTERVAL == 0:
            self._scan()
        bindings = [*map(dict.copy, self._attribute_dicts)]
        contents = self._save_contents(bindings) if self._watched else {}
        self._saves += 1
        return SavedPlainAttributes(self._namespaces, bindings, contents, self.only_spoilt)

    def _scan(self) -> None:
        self._watched = [
            (position, key)
            for position, namespace in enumerate(self._namespaces)
            for key, value in namespace.attributes.items()
            if key not in _MODULES_OWN
            and type(value) not in _SCALARS
            and ((isinstance(value, list | dict | deque) and not value) or _tensors_in(value))
        ]

    def _save_contents(self, bindings: list[dict[str, Any]]) -> dict[tuple[int, str], _Content]:
        earlier = self._copies
        self._copies = {}
        budget = _BUDGET
        contents = {}
        for position, key in self._watched:
            value = bindings[position].get(key)
            if type(value) in (list, dict) and not value:  # as several of Lightning's are
                contents[position, key] = _Content((), [])
                continue
            tensors = []
            for tensor in filter(_can_be_copied, _tensors_in(value)):
                # A large tensor that is new at each step is not one that is changed in place.
                worth = tensor.nbytes <= _SMALL or id(tensor) in earlier or not self._saves
                known = earlier.get(id(tensor))
                if not worth or tensor.nbytes > budget:
                    known = None
                elif known is None or known.is_stale():
                    (version,) = _compat.versions([tensor])
                    known = _TensorCopy(tensor, version, SavedTensor(tensor, "device"))
                self._copies[id(tensor)] = known
                if known:
                    budget -= tensor.nbytes
                    tensors.append(known)
            items = _items_of(value)
            if tensors or items is not None:
                contents[position, key] = _Content(
                    None if items is None else copy.copy(items), tensors
                )
        return contents


class SavedPlainAttributes:
    """The plain attributes as they were ahead of one step."""

    def __init__(
        self,
        namespaces: Sequence[Namespace],
        bindings: list[dict[str, Any]],
        contents: Mapping[tuple[int, str], _Content],
        only_spoilt: bool,
    ) -> None:
        self._namespaces = namespaces
        self._bindings = bindings
        self._contents = contents
        self._only_spoilt = only_spoilt

    def restore(self) -> None:
        """Puts back the attributes that hold tensors, and any number that has become NaN.

        Counters go back only with the tensor that they describe: a queue's pointer, a cache's size.
        """
        for position, namespace in enumerate(self._namespaces):
            only_spoilt = self._only_spoilt or namespace.kind == "dict"
            with_counters = False
            for key in self._changed(position):
                old = self._bindings[position][key]
                now = namespace.attributes.get(key)
                holds_tensors = bool(_tensors_in(now) or _tensors_in(old))
                if (holds_tensors and not only_spoilt) or self._is_spoilt(position, key):
                    described = now is old or _shapes(now) != _shapes(old)
                    with_counters |= holds_tensors and (described or namespace.kind == "object")
                    self._put_back(position, key)
            if with_counters and not only_spoilt:
                bound = self._bindings[position].items()
                namespace.attributes.update(
                    (k, v) for k, v in bound if type(v) in (int, float, bool)
                )

    def repair(self, ignores: Callable[[str], bool]) -> list[str]:
        """Puts back only the attributes that are spoilt now, and names them."""
        names = []
        for position, namespace in enumerate(self._namespaces):
            for key in self._changed(position):
                name = f"{namespace.prefix}{key}"
                if not ignores(name) and self._is_spoilt(position, key):
                    self._put_back(position, key)
                    names.append(name)
        return names

    def restore_modes(self) -> None:
        """Puts each module back in training or evaluation mode, after a step that was cut short."""
        for namespace, bound in zip(self._namespaces, self._bindings, strict=True):
            if namespace.kind == "module":
                namespace.attributes["training"] = bound["training"]

    def delete_new_spoilt(self) -> None:
        """Deletes the spoilt attributes that a rejected step made.

        Call it just ahead of the next step, since the loop may read them until then.
        """
        for namespace, bound in zip(self._namespaces, self._bindings, strict=True):
            for key in namespace.attributes.keys() - bound.keys():
                tensors = _tensors_in(namespace.attributes[key])
                if namespace.kind != "dict" and is_spoilt(tensors, []):
                    del namespace.attributes[key]

    def _changed(self, position: int) -> list[str]:
        attributes = self._namespaces[position].attributes
        changed = []
        for key, old in self._bindings[position].items():
            items, tensors = self._contents.get((position, key), _NO_CONTENT)
            if (
                attributes.get(key, _ABSENT) is not old
                or any(tensor.is_stale() for tensor in tensors)
                or (items is not None and _item_ids(items) != _item_ids(_items_of(old)))
            ):
                changed.append(key)
        return changed

    def _is_spoilt(self, position: int, key: str) -> bool:
        items, tensors = self._contents.get((position, key), _NO_CONTENT)
        copies = {id(tensor): saved.load() for tensor, _, saved in tensors}
        old = _numbers_in(self._bindings[position][key] if items is None else items)
        now = _numbers_in(self._namespaces[position].attributes.get(key))
        return is_spoilt(now, [copies.get(id(tensor), tensor) for tensor in old])

    def _put_back(self, position: int, key: str) -> None:
        old = self._bindings[position][key]
        items, tensors = self._contents.get((position, key), _NO_CONTENT)
        self._namespaces[position].attributes[key] = old
        if items is not None:
            container = _items_of(old)
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(items)
        for tensor in tensors:
            if tensor.is_stale():
                tensor.saved.restore()


def is_spoilt(now: Sequence[Tensor], before: Sequence[Tensor]) -> bool:
    """Whether tensors have gained NaN, or at the same shapes infinities. A mask may have grown."""
    if _count(now, torch.isnan) > _count(before, torch.isnan):
        return True
    alike = [tensor.shape for tensor in now] == [tensor.shape for tensor in before]
    return alike and _count(now, torch.isinf) > _count(before, torch.isinf)


def _count(tensors: Iterable[Tensor], test: Callable[[Tensor], Tensor]) -> int:
    return sum(int(test(tensor).sum()) for tensor in tensors if _is_dense(tensor))


def _is_dense(tensor: Tensor) -> bool:
    ordinary = not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
    return type(tensor) is Tensor and tensor.layout is torch.strided and ordinary


def _can_be_copied(tensor: Tensor) -> bool:
    return _is_dense(tensor) and tensor.grad_fn is None and not tensor.is_inference()


def _is_state(value: object) -> bool:
    """Parameters are undone with their optimizer or their module."""
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)


def _newest(value: object) -> object:
    """A long container is judged by its last items."""
    if isinstance(value, list | deque | dict) and len(value) > _MAX_ITEMS:
        return list(islice(reversed(value.values() if isinstance(value, dict) else value), 4))
    return value


def _tensors_in(value: object) -> list[Tensor]:
    return [tensor for _, tensor in tree.leaves(_newest(value), _is_state)]


def _numbers_in(value: object) -> list[Tensor]:
    """Its tensors and its floats."""
    found = tree.leaves(_newest(value), lambda leaf: _is_state(leaf) or isinstance(leaf, float))
    return [torch.as_tensor(leaf) for _, leaf in found]


def _shapes(value: object) -> list[torch.Size]:
    return [tensor.shape for tensor in _tensors_in(value)]


def _items_of(value: object) -> Any:
    """The container in which a value keeps its parts, if that can be changed in place."""
    if isinstance(value, list | dict | deque):
        return value
    return getattr(value, "__dict__", None) if tree.is_plain_object(value) else None


def _item_ids(items: Any) -> list[int]:
    return [*map(id, items.values() if isinstance(items, dict) else items)]
