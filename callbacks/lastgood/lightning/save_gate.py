"""The gate on a Trainer's own saves: none is corrupt, and none costs a good file.

The wrappers are plain classes, since they stay on after `fit` and must pickle with the Trainer.
"""

import copy
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lastgood.core.errors import CorruptState
from lastgood.core.incident import BadTensor
from lastgood.lightning import _compat, strategies
from lastgood.report import text
from lastgood.runtime.controller import Controller
from lastgood.runtime.incidents import merged_tensors
from lastgood.storage import atomic
from lastgood.torch.protect import suspects_in

_STATE = ("state_dict", "current_model_state", "optimizer_states")
_NOT_STATE = ("loops", "hyper_parameters", "datamodule_hyper_parameters")


class _Wrapper:
    """Takes the place of one object's method."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self.owner, self.name, self.around = owner, name, around
        self.previous = vars(owner).get(name)
        if isinstance(self.previous, _Wrapper):
            self.previous = self.previous.previous
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        original = self.previous or partial(getattr(type(self.owner), self.name), self.owner)
        return self.around(original, *args, **kwargs)


class SaveGate:
    """`on_all_ranks` is entered around the saves that every rank is known to make."""

    def __init__(self, trainer: Any, run: Controller, on_all_ranks: Callable[[], Any]) -> None:
        self._on_all_ranks = on_all_ranks
        self._together = False
        self._run = run
        self._status = trainer.state
        self._strategy = trainer.strategy
        self._transactions = 0
        self._refused = False
        _Wrapper(trainer.strategy, "save_checkpoint", self.save)
        _Wrapper(trainer.strategy, "remove_checkpoint", self.remove)
        io = trainer.strategy.checkpoint_io
        while hasattr(io, "checkpoint_io"):
            io = io.checkpoint_io
        if type(io).save_checkpoint.__qualname__ == "TorchCheckpointIO.save_checkpoint":
            _Wrapper(io, "save_checkpoint", _save_durably)
        for callback in trainer.checkpoint_callbacks:
            if all(hasattr(callback, name) for name in _compat.SAVE_METHODS):
                for name in _compat.SAVE_METHODS:
                    _Wrapper(callback, name, partial(self.transaction, callback, name))
                _Wrapper(callback, _compat.SAVE_ONE, self.dump)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_all_ranks": nullcontext}

    def dump(self, original: Any, *args: Any, **kwargs: Any) -> None:
        with self._on_all_ranks() if self._together else nullcontext():
            original(*args, **kwargs)

    def save(
        self, original: Any, checkpoint: dict[str, Any], filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        bad = self._corruption(checkpoint)
        # Otherwise the user's code may be saving on one rank alone, where a collective would hang.
        if self._together or strategies.model_key(self._strategy):
            bad = merged_tensors(self._run.team.gather(bad))
        self._refused = bool(bad)
        if not bad:
            original(checkpoint, filepath, *args, **kwargs)
            return
        self._run.refuse(bad, str(filepath))
        # In a run, an error would end what a rollback can still save, or mask the halt.
        if self._transactions or self._status.finished:
            raise CorruptState(f"Refused to save {filepath}. Not finite: {text.tensors(bad)}.")

    def remove(self, original: Any, filepath: Any) -> None:
        """A callback that deletes its old file now does not know that it has no new one."""
        if not self._refused:
            _compat.after_pending_saves(self._strategy.checkpoint_io, partial(original, filepath))

    def transaction(
        self, callback: Any, name: str, original: Any, *args: Any, **kwargs: Any
    ) -> None:
        """`ModelCheckpoint` updates its list of files first, and saves afterwards."""
        fields = {k: copy.copy(v) if type(v) is dict else v for k, v in vars(callback).items()}
        self._transactions += 1
        self._together = name != "on_exception"
        try:
            original(*args, **kwargs)
        except CorruptState:
            vars(callback).update(fields)
        finally:
            self._transactions -= 1
            self._together = False

    def _corruption(self, checkpoint: dict[str, Any]) -> tuple[BadTensor, ...]:
        rules = self._run.rules
        state = {key: checkpoint[key] for key in _STATE[1:] if key in checkpoint}
        rest = {key: v for key, v in checkpoint.items() if key not in _STATE + _NOT_STATE}
        suspects = suspects_in(checkpoint.get("state_dict"), rules) + suspects_in(state, rules)
        # Callbacks keep best scores, which are infinite at first, and the NaN that they saw.
        suspects += [
            s for s in suspects_in(rest, rules) if s.values.ndim and np.isnan(s.values).any()
        ]
        return rules.judge_saved(suspects)


def _save_durably(original: Any, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
    """Lightning's own write never syncs, and may stage the file on another filesystem."""
    if "://" in str(path) or storage_options is not None:
        original(checkpoint, path, storage_options=storage_options)
        return
    target = Path(os.fspath(path)).expanduser().absolute()
    atomic.make_folder(target.parent)
    with atomic.writing(target) as file:
        torch.save(checkpoint, file)
