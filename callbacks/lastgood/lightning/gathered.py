"""What a module has gathered in plain attributes, such as a list of its steps' outputs.

It is saved only between an epoch's last batch and `on_train_epoch_end`. A resume from there has no
batch left that would fill them, and that hook cannot take the mean of nothing.
"""

import copy
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lastgood.lightning import _compat
from lastgood.storage.schema import StoredGathered
from lastgood.torch import tree
from lastgood.torch.checkpoint import files, plain_classes

_MAX_BYTES = 2**22  # beyond which each list keeps only its last item
_BYTES_PER_ARRAY = 1024  # besides its values. Many small ones are slow to save
_BYTES_PER_SCALAR = 32
_LEAVES = (Tensor, np.ndarray, np.generic, int, float, str)
_ABSENT = object()


class GatheredAttributes:
    """Those that were empty, or something else, when this was made ahead of the first epoch."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._lightnings = _compat.module_attributes(module)
        self._replaced: dict[str, object] = {}  # by shortened values
        self._settings = {
            name: value for name, value in vars(module).items() if not _is_empty(value)
        }

    def dump(self) -> StoredGathered:
        values = {
            name: dict(value) if isinstance(value, dict) else value
            for name, value in vars(self._module).items()
            if isinstance(value, list | dict | Tensor | int | float)
            and value is not self._settings.get(name)
            and name not in self._lightnings
            and not _is_empty(value)
            and _can_be_saved(value)
        }
        is_whole = _nbytes(values) <= _MAX_BYTES
        saved: StoredGathered = {"values": {}, "on_device": {}, "is_whole": is_whole}
        for name, value in values.items():
            with suppress(Exception):  # it may hold any object
                kept = tree.map_leaves(
                    value if is_whole else _shortened(value), tree.is_tensor, _copy
                )
                content, classes = files.to_bytes(kept)
                if not plain_classes.refused(classes):
                    tensors = tree.leaves(kept, tree.is_tensor)
                    saved["on_device"][name] = [not tensor.is_cpu for _, tensor in tensors]
                    saved["values"][name] = content
        return saved

    def load(self, saved: StoredGathered, device: torch.device) -> None:
        attributes = vars(self._module)
        for name, content in saved["values"].items():
            value = files.read(content)
            tensors = tree.leaves(value, tree.is_tensor)
            for (_, tensor), moves in zip(tensors, saved["on_device"][name], strict=True):
                if moves:
                    tensor.data = tensor.to(device)
            if not saved["is_whole"]:
                self._replaced[name] = attributes.get(name, _ABSENT)
            if isinstance(value, dict) and isinstance(attributes.get(name), dict):
                attributes[name] = copy.copy(attributes[name])  # which may be a `defaultdict`
                attributes[name].update(value)
            else:
                attributes[name] = value

    def drop_shortened(self) -> None:
        """Call as an epoch starts. They were only to get the last one through its end."""
        attributes = vars(self._module)
        while self._replaced:
            name, attributes[name] = self._replaced.popitem()
            if attributes[name] is _ABSENT:
                del attributes[name]


def _is_empty(value: object) -> bool:
    return isinstance(value, list | dict) and not value


def _can_be_saved(value: object) -> bool:
    """A list of the weights themselves would come back as one of copies."""
    with suppress(Exception):  # it may hold any object
        has_weights = tree.leaves(value, lambda node: isinstance(node, nn.Parameter | nn.Module))
        return not has_weights and _nbytes(_shortened(value)) <= _MAX_BYTES
    return False


def _shortened(value: object) -> Any:
    return tree.map_leaves(value, lambda node: isinstance(node, list), lambda _, items: items[-1:])


def _copy(path: tree.KeyPath, tensor: Tensor) -> Tensor:
    """A view would be saved with all of its base."""
    return tensor.detach().clone()


def _nbytes(value: object) -> int:
    total = 0
    for _, leaf in tree.leaves(value, lambda node: isinstance(node, _LEAVES)):
        if isinstance(leaf, Tensor):
            total += _BYTES_PER_ARRAY + leaf.numel() * leaf.element_size()
        elif isinstance(leaf, np.ndarray):
            total += _BYTES_PER_ARRAY + leaf.nbytes
        else:
            total += _BYTES_PER_SCALAR
    return total
