"""What a guard recorded about the infinities that its run began with."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lastgood.detection.finite import FiniteChecker
from lastgood.runtime.state_dict import load_infinities
from lastgood.scan.readers.contents import StoredTensor

_WRAPPERS = ("state_dict", "current_model_state", "model", "extra")


class StartingInfinities(NamedTuple):
    """Signs that a tensor may have begun with. `certain`: they are recorded under its own name."""

    signs: list[NDArray[np.int8]]
    certain: bool


def names_of(tensor: StoredTensor) -> list[str]:
    """Its name in the checkpoint, and then the one that a guard's incidents give it."""
    keys = tensor.keys
    if len(keys) > 1 and keys[-1] == "value":  # NNX's
        keys = keys[:-1]
    inner = [".".join(keys[1:])] if len(keys) > 1 and keys[0] in _WRAPPERS else []
    loose = [f"optimizer.{tensor.name}"] if keys[:1] == ("params",) else []
    return [tensor.name, ".".join(keys), *inner, *loose]


def start_of(tensor: StoredTensor, recorded: dict[str, Any]) -> StartingInfinities:
    names = names_of(tensor)
    if own := _signs([name for name in names if name in recorded], tensor, recorded):
        return StartingInfinities(own, certain=True)
    # A shared module is recorded under one of its names, and an average under its original's.
    leaf = names[1].rpartition(".")[2]
    alike = [name for name in recorded if name.rpartition(".")[2] == leaf]
    return StartingInfinities(_signs(alike, tensor, recorded), certain=False)


def _signs(
    names: list[str], tensor: StoredTensor, recorded: dict[str, Any]
) -> list[NDArray[np.int8]]:
    checker = FiniteChecker()
    checker.allowed_infinities = load_infinities({name: recorded[name] for name in names})
    found = (checker.allowed_signs(name, tensor.shape) for name in dict.fromkeys(names))
    return [signs for signs in found if signs is not None]
