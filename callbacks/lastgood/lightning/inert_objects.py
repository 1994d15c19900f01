"""Loads a checkpoint whose hyper-parameters hold objects, and still runs no pickled code.

A resume has no use for them: the module has been built already. So under `weights_only=True`, each
class that a resume would refuse is given a stand-in that does nothing.
"""

import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fsspec
import torch

from lastgood.storage import layout
from lastgood.torch import tree
from lastgood.torch.checkpoint import plain_classes

# The keys of a checkpoint that hold hyper-parameters.
HPARAMS = (
    *("hyper_parameters", "hparams_type"),
    *("datamodule_hyper_parameters", "datamodule_hparams_type"),
)
_MARK = "lastgood_stand_in"


class _InertObject:
    """Takes any arguments and any state."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _InertList(_InertObject, list[object]):
    """The restricted unpickler appends only to lists."""


class _InertDict(_InertObject):
    """The restricted unpickler sets items only in the standard dicts."""

    def __new__(cls, *args: object) -> Any:
        items: OrderedDict[object, object] = OrderedDict()
        setattr(items, _MARK, True)
        return items


def load(
    read: Callable[[], dict[str, Any]], path: str | Path, live_hparams: dict[str, Any]
) -> dict[str, Any]:
    """What `read` gives for the checkpoint `path`, with `live_hparams` if it refuses its own."""
    try:
        return read()
    except pickle.UnpicklingError as refusal:
        names = _refused_in(path)
        stand_ins: list[Any] = [(_stand_in(name), name) for name in plain_classes.refused(names)]
        with plain_classes.admitting(names), torch.serialization.safe_globals(stand_ins):
            try:
                checkpoint = read()
            except pickle.UnpicklingError:
                raise refusal from None
        state = {key: value for key, value in checkpoint.items() if key not in HPARAMS}
        if tree.leaves(state, _is_stand_in, plain_objects=False) or _has_inert_key(state):
            raise
        return state | live_hparams


def _refused_in(path: str | Path) -> list[str]:
    filesystem, key = fsspec.url_to_fs(str(path))
    if filesystem.isdir(key):
        key = f"{key}/{layout.SHARDED_REST}"
    with filesystem.open(key, "rb") as file:
        try:
            return torch.serialization.get_unsafe_globals_in_checkpoint(file)
        except ValueError:
            return []  # it is not a zip file


def _stand_in(full_name: str) -> type:
    """The real class is looked at only if the program has imported it by itself."""
    module, _, name = full_name.rpartition(".")
    real = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    base: type = _InertObject
    if isinstance(real, type) and issubclass(real, dict | list):
        base = _InertDict if issubclass(real, dict) else _InertList
    return type(name, (base,), {})


def _is_stand_in(value: object) -> bool:
    if isinstance(value, type):
        return issubclass(value, _InertObject)
    if isinstance(value, set | frozenset):
        return any(map(_is_stand_in, value))
    return isinstance(value, _InertObject) or (type(value) is OrderedDict and hasattr(value, _MARK))


def _has_inert_key(state: object) -> bool:
    def has_one(value: object) -> bool:
        return isinstance(value, dict) and any(map(_is_stand_in, value))

    return bool(tree.leaves(state, has_one, plain_objects=False))
