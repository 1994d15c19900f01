"""What a module has gathered in plain attributes, such as a list of its steps' outputs.

It is saved within an epoch, so that `on_train_epoch_end` covers all of the batches after a resume.
"""

import copy
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lastgood.lightning import _compat
from lastgood.storage.schema import StoredGathered
from lastgood.torch import tree
from lastgood.torch.checkpoint import files, plain_classes

_MAX_BYTES = 2**22
_BYTES_PER_ARRAY = 1024  # besides its values. Many small ones are slow to save
_BYTES_PER_SCALAR = 32
_MAX_ITEMS = _MAX_BYTES // _BYTES_PER_ARRAY  # of a list whose every item is looked at
_MAX_KEYS = 256  # of a dict that is marked at every step
_ARRAYS = (Tensor, np.ndarray)
_LEAVES = (*_ARRAYS, np.generic, int, float, str)
_KINDS = (list, dict, *_ARRAYS, np.number, int, float)
_DICTS = (dict, defaultdict, Counter, OrderedDict)  # another kind may refuse to be changed
_ABSENT = object()


class GatheredAttributes:
    """Those that were blank when this was made, ahead of the first epoch, or were set since."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._lightnings = _compat.module_attributes(module)
        self._replaced: dict[str, object] = {}  # by shortened values
        self._settings = {
            name: value
            for name, value in vars(module).items()
            if name not in self._lightnings and not _is_blank(value)
        }

    def mark(self) -> Callable[[], dict[str, Any]]:
        """Returns a function that gives them without what is gathered from now on."""
        values = {
            name: value
            for name, value in vars(self._module).items()
            if name not in self._lightnings
            and isinstance(value, _KINDS)
            and value is not self._settings.get(name)
        }
        return _marked(values)

    def load(self, saved: StoredGathered, device: torch.device) -> None:
        attributes = vars(self._module)
        for name, content in saved["values"].items():
            value = files.read(content)
            tensors = tree.leaves(value, tree.is_tensor)
            for (_, tensor), moves in zip(tensors, saved["on_device"][name], strict=True):
                if moves:
                    tensor.data = tensor.to(device)
            live: Any = attributes.get(name, _ABSENT)
            if not saved["is_whole"]:
                self._replaced[name] = live
            elif type(value) is type(live) is list and not live:
                live += value  # a data set or a callback may have this list too
                continue
            if isinstance(value, dict) and type(live) in _DICTS:
                value = _with_items(live, value.items())
            attributes[name] = value

    def drop_shortened(self) -> None:
        """Call as an epoch starts. They were only to get the last one through its end."""
        attributes = vars(self._module)
        while self._replaced:
            name, attributes[name] = self._replaced.popitem()
            if attributes[name] is _ABSENT:
                del attributes[name]


def dump(
    marked: dict[str, Any], ends_epoch: bool, max_numbers: int | None
) -> StoredGathered | None:
    """All of them or none, since a sum is of no use without its count.

    Args:
        ends_epoch: No batch is left that would fill them, and a hook cannot take the mean of
            nothing. So any are saved, and if they are too large each list keeps its last item.
        max_numbers: For a checkpoint that may be passed on: how many single numbers a list may
            have. Anything more may be training data.
    """
    values = {
        name: dict(value) if isinstance(value, dict) else value
        for name, value in marked.items()
        if not _is_blank(value) and _can_be_saved(value)
    }
    is_whole = _nbytes(values) <= _MAX_BYTES
    saved: StoredGathered = {"values": {}, "on_device": {}, "is_whole": is_whole}
    if not ends_epoch and (not is_whole or _may_hold_data(values, max_numbers)):
        return {**saved, "is_whole": False}
    for name, value in values.items():
        with suppress(Exception):  # it may hold any object
            kept = tree.map_leaves(value if is_whole else _shortened(value), tree.is_tensor, _copy)
            content, classes = files.to_bytes(kept)
            if not plain_classes.refused(classes):
                tensors = tree.leaves(kept, tree.is_tensor)
                saved["on_device"][name] = [not tensor.is_cpu for _, tensor in tensors]
                saved["values"][name] = content
    return saved if saved["values"] else None


def _marked(value: Any) -> Callable[[], Any]:
    """It copies no list, since those only grow."""
    if isinstance(value, list):
        return partial(value.__getitem__, slice(len(value)))
    if type(value) in _DICTS and len(value) <= _MAX_KEYS:
        parts = {key: _marked(part) for key, part in value.items()}
        return lambda: _with_items(value, ((key, get()) for key, get in parts.items()))
    return lambda: value


def _with_items(like: dict[Any, Any], items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """`like` may be a `defaultdict`, or a `Counter` whose `update` adds."""
    result = copy.copy(like)
    result.clear()
    for key, item in items:
        result[key] = item
    return result


def _is_blank(value: object) -> bool:
    """Whether it is a container or an array, with nothing but zeros in it."""
    if isinstance(value, list | dict):
        parts = value.values() if isinstance(value, dict) else value
        return all(_is_blank(p) or (isinstance(p, int | float) and p == 0) for p in parts)
    with suppress(Exception):  # such as for a tensor with no values
        return isinstance(value, _ARRAYS) and not value.any()
    return False


def _can_be_saved(value: object) -> bool:
    """Anything that is trained would come back as a copy, which no optimizer has."""

    def is_trained(node: object) -> bool:
        is_leaf = isinstance(node, Tensor) and node.requires_grad and node.is_leaf
        return is_leaf or isinstance(node, nn.Parameter | nn.Module)

    with suppress(Exception):  # it may hold any object
        last = _shortened(value)
        return not tree.leaves(last, is_trained) and _nbytes(last) <= _MAX_BYTES
    return False


def _may_hold_data(values: dict[str, Any], max_numbers: int | None) -> bool:
    def is_data(node: object) -> bool:
        if isinstance(node, _ARRAYS):
            return math.prod(node.shape) > 1
        return isinstance(node, str) or (isinstance(node, list) and len(node) > (max_numbers or 0))

    return max_numbers is not None and bool(tree.leaves(values, is_data))


def _shortened(value: object) -> Any:
    return tree.map_leaves(value, lambda node: isinstance(node, list), lambda _, items: items[-1:])


def _copy(path: tree.KeyPath, tensor: Tensor) -> Tensor:
    """A view would be saved with all of its base."""
    return tensor.detach().clone()


def _nbytes(value: object) -> int:
    """A long list is judged by its last item."""

    def is_leaf(node: object) -> bool:
        return isinstance(node, _LEAVES) or (isinstance(node, list) and len(node) > _MAX_ITEMS)

    total = 0
    for _, leaf in tree.leaves(value, is_leaf):
        if isinstance(leaf, Tensor):
            total += _BYTES_PER_ARRAY + leaf.numel() * leaf.element_size()
        elif isinstance(leaf, np.ndarray):
            total += _BYTES_PER_ARRAY + leaf.nbytes
        elif isinstance(leaf, list):
            total += len(leaf) * _nbytes(leaf[-1])
        else:
            total += _BYTES_PER_SCALAR
    return total
