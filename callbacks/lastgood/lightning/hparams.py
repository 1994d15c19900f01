"""The hyper-parameters that a module and a data module have saved, which tell trials apart."""

import dataclasses
import inspect
import math
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lastgood.core.settings import Settings
from lastgood.lightning import _compat
from lastgood.torch import digest

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# Those of a checkpoint that hold hyper-parameters.
KEYS = (
    *("hyper_parameters", "hparams_type"),
    *("datamodule_hyper_parameters", "datamodule_hparams_type"),
)
_ARRAYS = (np.generic, np.ndarray, torch.Tensor)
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
    """As plain values by name. A large array gives a digest, and any other object its class."""
    found: Settings = {}
    _collect(checkpoint.get("hyper_parameters", {}), "hparams", found, 0)
    _collect(checkpoint.get("datamodule_hyper_parameters", {}), "datamodule.hparams", found, 0)
    return found


def _collect(value: Any, name: str, found: Settings, depth: int) -> None:
    if isinstance(value, Namespace) or (
        dataclasses.is_dataclass(value) and not isinstance(value, type)
    ):
        value = getattr(value, "__dict__", {})
    elif isinstance(value, _ARRAYS) and math.prod(value.shape) <= _MAX_ITEMS:
        with suppress(RuntimeError):  # such as a sparse tensor
            value = value.tolist()
    elif isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    elif isinstance(value, partial):
        value = {"function": value.func, **value.keywords}
    if depth:
        with suppress(Exception):  # it may be any object
            found[name] = _plain(value)
    if isinstance(value, Mapping | Sequence) and not isinstance(value, str) and depth < _MAX_DEPTH:
        for key in value if isinstance(value, Mapping) else range(min(len(value), _MAX_ITEMS)):
            # OmegaConf raises for a value that is missing, or cannot be resolved.
            with suppress(Exception):
                _collect(value[key], f"{name}.{key}", found, depth + 1)


def _plain(value: Any) -> object:
    """Only the names that two trials share are compared, so a container has a value too."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, str | PurePath | Enum | torch.dtype):
        return str(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, Sequence) and len(value) <= _MAX_ITEMS:
        return f"{len(value)} items"
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.tolist()  # its bytes are addresses
    if isinstance(value, Sequence | np.ndarray | torch.Tensor):
        return f"{len(value)} items with digest {digest.of_state(value):08x}"
    is_code = isinstance(value, type) or inspect.isroutine(value)
    return (value if is_code else type(value)).__name__
