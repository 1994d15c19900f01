"""What may be corrupt in a Lightning checkpoint, which holds more than the training state.

Hooks, callbacks and data modules add logs and scores to it, and those may rightly hold NaN.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.parameter import is_lazy

from lastgood.detection.finite import Suspect
from lastgood.lightning import hparams
from lastgood.runtime.run_state import RunState
from lastgood.storage.schema import LIGHTNING_STATE_KEY
from lastgood.torch import tree
from lastgood.torch._compat import EXTRA_STATE
from lastgood.torch.protect import nan_suspects, suspects_in

# Keys of a checkpoint.
_MODELS = ("state_dict", "current_model_state")
_NOT_ADDED = (*_MODELS, "optimizer_states", "loops", *hparams.KEYS)

_Shape = tuple[int, ...]


class CheckpointSuspects:
    """Judges one run's checkpoints.

    An array that was added to one counts as training state in two cases:

    - It is part of a copy of the weights, such as their average.
    - The last step has failed, and the array has gained NaN at an unchanged shape. So a running
      statistic looks once a bad batch has spoilt it. NaN that a healthy step follows is not read.
    """

    def __init__(self) -> None:
        self._last_saved: dict[str, tuple[_Shape, int]] = {}  # with each array's count of NaN

    def note(self, checkpoint: Mapping[str, Any]) -> None:
        """Takes one that is not judged, such as the one that is resumed, to compare others with."""
        self.in_additions(checkpoint, after_bad_step=False)

    def in_whole(self, checkpoint: Mapping[str, Any], run: RunState) -> list[Suspect]:
        model, trained = (_without_extra_state(checkpoint.get(key) or {}) for key in _MODELS)
        others = {_MODELS[1]: trained, "optimizer_states": checkpoint.get("optimizer_states")}
        return [
            *suspects_in(model, run.checker),
            *suspects_in(others, run.checker),
            *self.in_additions(checkpoint, after_bad_step=run.last_incident is not None),
        ]

    def in_additions(self, checkpoint: Mapping[str, Any], after_bad_step: bool) -> list[Suspect]:
        arrays = dict(tree.leaves(_additions(checkpoint), _has_shape))
        named = {tree.dotted(path): array for path, array in arrays.items()}
        shapes = {name: tuple(array.shape) for name, array in named.items()}
        with_nan = nan_suspects(named, scalars=False)
        counts = {suspect.name: int(np.isnan(suspect.values).sum()) for suspect in with_nan}
        corrupt = _copies_of_weights(arrays, checkpoint.get("state_dict")) if with_nan else set()
        for name, count in counts.items() if after_bad_step else ():
            shape, earlier = self._last_saved.get(name, (None, 0))
            if shape == shapes[name] and count > earlier:
                corrupt.add(name)
        sound = shapes.keys() - corrupt
        self._last_saved |= {name: (shapes[name], counts.get(name, 0)) for name in sound}
        return [suspect for suspect in with_nan if suspect.name in corrupt]


def _additions(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    added = {key: part for key, part in checkpoint.items() if key not in _NOT_ADDED}
    callbacks = checkpoint.get("callbacks", {})
    added["callbacks"] = {key: own for key, own in callbacks.items() if key != LIGHTNING_STATE_KEY}
    model = checkpoint.get("state_dict") or {}
    return added | {name: model[name] for name in model.keys() - _without_extra_state(model)}


def _without_extra_state(model: Mapping[str, Any]) -> dict[str, Any]:
    """That is whatever a module's `get_extra_state` has returned."""
    return {name: value for name, value in model.items() if not name.endswith(EXTRA_STATE)}


def _copies_of_weights(arrays: Mapping[tree.KeyPath, Any], model: Any) -> set[str]:
    """The names of those with a weight's shape, in a container that has one of the matrices.

    A vector alone says little, since a table of scores may be as long as a bias.
    """
    weights = _without_extra_state(model or {}).values()
    shapes = {tuple(weight.shape) for weight in weights if _has_shape(weight)}
    matrices = {shape for shape in shapes if len(shape) > 1} or shapes
    containers = {path[:-1] for path, array in arrays.items() if array.shape in matrices}
    return {
        tree.dotted(path)
        for path, array in arrays.items()
        if path[:-1] in containers and array.shape in shapes
    }


def _has_shape(value: object) -> bool:
    if isinstance(value, Tensor):
        return not (is_lazy(value) or value.is_nested)
    return isinstance(value, np.ndarray)
