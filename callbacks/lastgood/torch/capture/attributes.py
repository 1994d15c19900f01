"""The entry for tensors in plain attributes, such as a hidden state, a running mean or a queue."""

from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lastgood.runtime.capture import Bindings, Capture, Items
from lastgood.runtime.walk import ATOMS
from lastgood.torch import raw, tree
from lastgood.torch.capture import copies
from lastgood.torch.capture.copies import TensorCopy
from lastgood.torch.capture.entries import Ignores, StateEntry, is_spoilt
from lastgood.torch.tree import NamedTensor

_FIRST_SCANS = 4  # steps at the start that each look for new attributes
_SCAN_INTERVAL = 20
_MAX_ITEMS = 64  # of a longer container, only the list of items is copied
_SMALL = 2**20  # bytes of a tensor that is copied even if it has never been seen to change
_BUDGET = 2**26  # bytes of such tensors

_MODULES_OWN = frozenset(vars(nn.Module()))
_ABSENT = object()


class Namespace(NamedTuple):
    """The attributes of a module or of an object in `extra`, or the items of a dict there.

    A dict's items go back only if they are spoilt: it may hold the next batch.
    """

    prefix: str
    attributes: dict[str, Any]
    kind: Literal["module", "object", "dict"]


_Place = tuple[int, str]  # a namespace's position, and a key in it


class _Kept(NamedTuple):
    """The attributes as they were ahead of one step.

    Attributes:
        containers: For an attribute that is a container or an object, what that held.
        tensors: For an attribute, the tensors in it that were copied.
        copies: Theirs, by id.
    """

    bindings: list[dict[str, Any]]
    containers: dict[_Place, Capture]
    tensors: dict[_Place, list[Tensor]]
    copies: dict[int, TensorCopy]
    only_spoilt: bool


class PlainAttributes(StateEntry):
    """Any attribute that a step rebinds is seen at once.

    Those that are changed in place must be known beforehand, so they are looked for in the first
    steps and then now and then.

    Attributes:
        only_spoilt: Set after several bad steps in a row. The attributes that are put back may be
            what brings up the same bad batch, so only those with NaN or Inf are.
        large: The tensors in them that the last `read` has found too large to copy.
    """

    __slots__ = ("_dicts", "_reads", "_watched", "large", "only_spoilt")

    def __init__(self, namespaces: Sequence[Namespace]) -> None:
        super().__init__("attributes", namespaces)
        self.only_spoilt = False
        self.large: list[NamedTensor] = []
        self._dicts = [namespace.attributes for namespace in namespaces]
        self._reads = 0
        self._watched: list[_Place] = []

    def read(self) -> _Kept:
        if self._reads < _FIRST_SCANS or self._reads % _SCAN_INTERVAL == 0:
            self._scan()
        self._reads += 1
        kept = _Kept([*map(dict.copy, self._dicts)], {}, {}, {}, self.only_spoilt)
        if self._watched:
            self._keep_contents(kept)
        return kept

    def write(self, kept: _Kept) -> None:
        """Puts back the attributes that hold tensors, and any number that has become NaN.

        Counters go back only with the tensor that they describe: a queue's pointer, a cache's size.
        """
        for position, namespace in enumerate(self.owner):
            only_spoilt = kept.only_spoilt or namespace.kind == "dict"
            with_counters = False
            for place in self._changed(kept, position):
                old = kept.bindings[position][place[1]]
                now = namespace.attributes.get(place[1])
                holds_tensors = bool(_tensors_in(now) or _tensors_in(old))
                if (holds_tensors and not only_spoilt) or self._is_spoilt(kept, place):
                    described = now is old or _shapes(now) != _shapes(old)
                    with_counters |= holds_tensors and (described or namespace.kind == "object")
                    self._put_back(kept, place)
            if with_counters and not only_spoilt:
                bound = kept.bindings[position].items()
                namespace.attributes.update(
                    (k, v) for k, v in bound if type(v) in (int, float, bool)
                )

    def repair(self, kept: _Kept, ignores: Ignores) -> list[str]:
        names = []
        for position, namespace in enumerate(self.owner):
            for place in self._changed(kept, position):
                name = f"{namespace.prefix}{place[1]}"
                now = namespace.attributes.get(place[1])
                is_log = isinstance(now, list | deque | dict) and not _tensors_in(now)
                if not (ignores(name) or is_log) and self._is_spoilt(kept, place):
                    self._put_back(kept, place)
                    names.append(name)
        return names

    def restore_modes(self, kept: _Kept) -> None:
        """Puts each module back in training or evaluation mode, after a step that was cut short."""
        for namespace, bound in zip(self.owner, kept.bindings, strict=True):
            if namespace.kind == "module":
                namespace.attributes["training"] = bound["training"]

    def delete_new_spoilt(self, kept: _Kept) -> None:
        """Deletes the spoilt attributes that a rejected step made.

        Call it just ahead of the next step, since the loop may read them until then.
        """
        for namespace, bound in zip(self.owner, kept.bindings, strict=True):
            for key in namespace.attributes.keys() - bound.keys():
                tensors = _tensors_in(namespace.attributes[key])
                if namespace.kind != "dict" and is_spoilt(tensors, []):
                    del namespace.attributes[key]

    def _scan(self) -> None:
        self._watched = [
            (position, key)
            for position, attributes in enumerate(self._dicts)
            for key, value in attributes.items()
            if key not in _MODULES_OWN
            and type(value) not in ATOMS
            and ((isinstance(value, list | dict | deque) and not value) or _tensors_in(value))
        ]
        if not self._watched:
            self.large = []

    def _keep_contents(self, kept: _Kept) -> None:
        budget = _BUDGET
        self.large = []
        for place in self._watched:
            position, key = place
            value = kept.bindings[position].get(key)
            holder = vars(value) if _has_plain_attributes(value) else value
            if isinstance(holder, list | deque | dict):
                kind = Bindings if isinstance(holder, dict) else Items
                kept.containers[place] = Capture([kind("", holder)])
                if not holder:  # as several of Lightning's are
                    continue
            for tensor in filter(_can_be_copied, _tensors_in(value)):
                if tensor.nbytes <= min(_SMALL, budget):
                    budget -= tensor.nbytes
                    kept.tensors.setdefault(place, []).append(tensor)
                else:
                    self.large.append((f"{self.owner[position].prefix}{key}", tensor))
        small = [tensor for tensors in kept.tensors.values() for tensor in tensors]
        if small:
            kept.copies.update(zip(map(id, small), copies.of_all(small, "device"), strict=True))

    def _changed(self, kept: _Kept, position: int) -> list[_Place]:
        attributes = self._dicts[position]
        return [
            place
            for key, old in kept.bindings[position].items()
            for place in [(position, key)]
            if attributes.get(key, _ABSENT) is not old
            or (place in kept.containers and kept.containers[place].differences())
            or any(kept.copies[id(tensor)].is_stale() for tensor in kept.tensors.get(place, ()))
        ]

    def _is_spoilt(self, kept: _Kept, place: _Place) -> bool:
        position, key = place
        held = kept.containers.get(place)
        old = _numbers_in(held.saved[0][1] if held else kept.bindings[position][key])
        values = {raw.view_key(t): kept.copies[id(t)].load() for t in kept.tensors.get(place, ())}
        old = [values.get(raw.view_key(t), t) if raw.is_dense(t) else t for t in old]
        return is_spoilt(_numbers_in(self._dicts[position].get(key)), old)

    def _put_back(self, kept: _Kept, place: _Place) -> None:
        position, key = place
        if key in kept.bindings[position]:
            self._dicts[position][key] = kept.bindings[position][key]
        if place in kept.containers:
            kept.containers[place].restore()
        for tensor in kept.tensors.get(place, ()):
            if kept.copies[id(tensor)].is_stale():
                kept.copies[id(tensor)].restore()


def _has_plain_attributes(value: object) -> bool:
    return (
        tree.is_plain_object(value)
        and hasattr(value, "__dict__")
        and not isinstance(value, list | deque | dict)
    )


def _can_be_copied(tensor: Tensor) -> bool:
    return raw.is_dense(tensor) and tensor.grad_fn is None and not tensor.is_inference()


def _is_state(value: object) -> bool:
    """Parameters are undone with their optimizer or their module. A large array is data."""
    if type(value) is np.ndarray:
        fits = value.flags.writeable and value.flags.c_contiguous and value.nbytes <= _SMALL
        return fits and value.dtype in (np.float32, np.float64)
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)


def _newest(value: object) -> object:
    """A long container is judged by its last items."""
    if isinstance(value, list | deque | dict) and len(value) > _MAX_ITEMS:
        return list(islice(reversed(value.values() if isinstance(value, dict) else value), 4))
    return value


def _as_tensor(leaf: Any) -> Tensor:
    """An array's shares its memory."""
    if isinstance(leaf, np.ndarray):
        return torch.from_numpy(leaf)
    return leaf if isinstance(leaf, Tensor) else torch.tensor(leaf)


def _tensors_in(value: object) -> list[Tensor]:
    if type(value) is Tensor:
        return [value]
    return [_as_tensor(leaf) for _, leaf in tree.leaves(_newest(value), _is_state)]


def _numbers_in(value: object) -> list[Tensor]:
    """Its tensors and its floats."""
    found = tree.leaves(_newest(value), lambda leaf: _is_state(leaf) or isinstance(leaf, float))
    return [_as_tensor(leaf) for _, leaf in found]


def _shapes(value: object) -> list[torch.Size]:
    return [*map(raw.shape_of, _tensors_in(value))]
