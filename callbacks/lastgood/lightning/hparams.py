"""The hyper-parameters that a module and a data module have saved: comparing and loading them."""

import dataclasses
import pickle
import sys
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

import fsspec
import numpy as np
import torch

from lastgood.core.settings import Settings
from lastgood.lightning import _compat
from lastgood.storage import layout
from lastgood.torch import tree
from lastgood.torch.checkpoint import plain_classes

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# Those of a checkpoint that hold hyper-parameters.
KEYS = (
    *("hyper_parameters", "hparams_type"),
    *("datamodule_hyper_parameters", "datamodule_hparams_type"),
)
_MARK = "lastgood_stand_in"
_MAX_DEPTH = 6
_MAX_ITEMS = 64  # of one sequence


def live(trainer: "Trainer") -> dict[str, Any]:
    """Under the keys that they have in a checkpoint."""
    owners = {
        "hyper_parameters": trainer.lightning_module,
        "datamodule_hyper_parameters": _compat.datamodule(trainer),
    }
    found = {key: getattr(owner, "hparams", None) for key, owner in owners.items()}
    return {key: hparams for key, hparams in found.items() if hparams}


def flatten(checkpoint: Mapping[str, Any]) -> Settings:
    """As plain values by name. Objects that hold none, such as modules, are left out."""
    found: Settings = {}
    _collect(checkpoint.get("hyper_parameters", {}), "hparams", found, 0)
    _collect(checkpoint.get("datamodule_hyper_parameters", {}), "datamodule.hparams", found, 0)
    return found


def _collect(value: Any, name: str, found: Settings, depth: int) -> None:
    if isinstance(value, Namespace) or (
        dataclasses.is_dataclass(value) and not isinstance(value, type)
    ):
        value = getattr(value, "__dict__", {})
    elif isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim == 0:
        value = value.item()  # as from a sweep over an array
    elif isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if value is None or type(value) in (bool, int, float, str):
        found[name] = value
    elif isinstance(value, PurePath | Enum):
        found[name] = str(value)
    elif isinstance(value, float):
        found[name] = float(value)
    elif isinstance(value, Mapping | Sequence) and depth < _MAX_DEPTH:
        for key in value if isinstance(value, Mapping) else range(min(len(value), _MAX_ITEMS)):
            # OmegaConf raises for a value that is missing, or cannot be resolved.
            with suppress(Exception):
                _collect(value[key], f"{name}.{key}", found, depth + 1)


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
        state = {key: value for key, value in checkpoint.items() if key not in KEYS}
        if tree.leaves(state, _is_stand_in, plain_objects=False):
            raise
        return state | live(trainer)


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
