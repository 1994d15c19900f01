"""The hyper-parameters that a module and a data module have saved, as plain values by name."""

import dataclasses
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from lastgood.core.settings import Settings
from lastgood.lightning import _compat

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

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
    """Objects that hold no plain values, such as modules and functions, are left out."""
    found: Settings = {}
    _collect(checkpoint.get("hyper_parameters", {}), "hparams", found, 0)
    _collect(checkpoint.get("datamodule_hyper_parameters", {}), "datamodule.hparams", found, 0)
    return found


def _collect(value: Any, name: str, found: Settings, depth: int) -> None:
    if isinstance(value, Namespace) or (
        dataclasses.is_dataclass(value) and not isinstance(value, type)
    ):
        value = getattr(value, "__dict__", {})
    elif isinstance(value, np.generic | np.ndarray | Tensor) and value.ndim == 0:
        value = value.item()  # as from a sweep over an array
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
