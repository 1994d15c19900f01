"""Loads a checkpoint that has objects among its hyper-parameters, and runs none of their code."""

import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fsspec
import torch

from lastgood.lightning import hparams
from lastgood.storage import layout
from lastgood.torch import tree
from lastgood.torch.checkpoint import plain_classes

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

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
    read: Callable[[], dict[str, Any]], path: str | Path, trainer: "Trainer"
) -> dict[str, Any]:
    """What `read` gives for the checkpoint `path`, with the live ones if it refuses its own.

    A resume has no use for the objects among them: the module has been built already. So under
    `weights_only=True`, each class that a resume would refuse is given a stand-in that does
    nothing, and no pickled code is run.
    """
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
        state = {key: value for key, value in checkpoint.items() if key not in hparams.KEYS}
        if tree.leaves(state, _is_stand_in, plain_objects=False):
            raise
        return state | hparams.live(trainer)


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
    """Or has one where a search of a tree does not look: in a set, or as a key."""
    if isinstance(value, type):
        return issubclass(value, _InertObject)
    if isinstance(value, _InertObject) or (type(value) is OrderedDict and hasattr(value, _MARK)):
        return True
    return isinstance(value, set | frozenset | dict) and any(map(_is_stand_in, value))
