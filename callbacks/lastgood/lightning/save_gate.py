"""The gate on a Trainer's own saves: none is corrupt, and none costs a good file."""

import copy
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lastgood.core.errors import CorruptState
from lastgood.lightning import _compat, setups
from lastgood.lightning.suspects import CheckpointSuspects
from lastgood.runtime.patching import Patches, PatchPoint
from lastgood.runtime.run import Run
from lastgood.runtime.run_state import RunStatus
from lastgood.storage import atomic, owned
from lastgood.storage.schema import LIGHTNING_STATE_KEY, LightningNotes
from lastgood.torch.checkpoint.host_copy import HostCopy

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import Checkpoint

_TRANSACTIONS = (_compat.SAVE_TOP_K, _compat.SAVE_LAST, _compat.SAVE_ON_EXCEPTION)


class SaveGate:
    """Checks every save of a Trainer. It stays on after `fit`, and pickles with the Trainer.

    `on_all_ranks` gives a block to enter around the saves that every rank is known to make.
    """

    def __init__(
        self,
        trainer: "Trainer",
        run: Run,
        suspects: CheckpointSuspects,
        on_all_ranks: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._run = run
        self._suspects = suspects
        self._on_all_ranks = on_all_ranks
        self._trainer_state = trainer.state
        self._strategy = trainer.strategy
        self._transaction: PatchPoint | None = None  # the callback's method that is saving
        self._last_was_refused = False
        patches = Patches(lasting=True)
        patches.wrap(self._strategy, _compat.STRATEGY_SAVE, self._around_save)
        patches.wrap(self._strategy, _compat.STRATEGY_REMOVE, self._around_remove)
        plugin = _compat.default_checkpoint_io(self._strategy)
        if plugin:
            patches.wrap(plugin, _compat.IO_SAVE, _save_durably)
        for callback in trainer.checkpoint_callbacks:
            if all(hasattr(callback, point.attribute) for point in _TRANSACTIONS):
                for point in _TRANSACTIONS:
                    patches.wrap(callback, point, partial(self._around_method, callback, point))
                patches.wrap(callback, _compat.CALLBACK_SAVE, self._around_callback_save)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_all_ranks": nullcontext}

    @property
    def _all_ranks_saving(self) -> bool:
        return self._transaction in (_compat.SAVE_TOP_K, _compat.SAVE_LAST)

    def _around_callback_save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        gathers = self._all_ranks_saving and self._run.state.status is not RunStatus.NEW
        with self._on_all_ranks() if gathers else nullcontext():
            save(*args, **kwargs)

    def _around_save(
        self,
        save: Callable[..., None],
        checkpoint: dict[str, Any],
        filepath: str | Path,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # Otherwise the user's code may be saving on one rank alone, where a collective would hang.
        collective = self._all_ranks_saving or setups.sharded_model_key(self._strategy)
        self._last_was_refused = True
        # In a run, an error would end what a rollback can still save, or mask the halt.
        raises = bool(self._transaction or self._trainer_state.finished)
        gate = self._run.gate
        suspects = self._suspects.in_whole(checkpoint, self._run.state)
        if gate.allows(suspects, str(filepath), bool(collective), raises):
            self._last_was_refused = False
            if _compat.saves_live_tensors_later(self._strategy):
                checkpoint = HostCopy(checkpoint).get()
            save(checkpoint, filepath, *args, **kwargs)
            if self._is_resume_point(checkpoint, filepath):
                gate.note_passed(Path(filepath))

    def _is_resume_point(self, checkpoint: dict[str, Any], filepath: str | Path) -> bool:
        """Whether it is a local file, written by now, from which every rank resumes exactly."""
        notes = notes_in(checkpoint)
        if not notes or len(notes["ranks"]) != notes["processes"]:
            return False
        is_whole = os.path.isfile(filepath) and not _compat.saves_in_background(self._strategy)
        position = notes["ranks"][0]["position"]
        has_gradients = notes["processes"] == 1 and bool(position.get("gradients"))
        is_exact = position["stage"] is not None and (has_gradients or "pending" not in position)
        return is_whole and is_exact and self._trainer_state.status != "interrupted"

    def _around_remove(self, remove: Callable[..., None], filepath: str | Path) -> None:
        """After a refusal, the old file that a callback wants to delete has no successor."""
        if not self._last_was_refused:
            _compat.after_pending_saves(self._strategy, partial(remove, filepath))

    def _around_method(
        self,
        callback: "Checkpoint",
        point: PatchPoint,
        method: Callable[..., None],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """`ModelCheckpoint` updates its list of files before it saves, so a refusal undoes that."""
        fields = {k: copy.copy(v) if type(v) is dict else v for k, v in vars(callback).items()}
        outer, self._transaction = self._transaction, point
        try:
            method(*args, **kwargs)
        except CorruptState:
            vars(callback).update(fields)
        finally:
            self._transaction = outer


def notes_in(checkpoint: dict[str, Any]) -> LightningNotes | None:
    return checkpoint.get("callbacks", {}).get(LIGHTNING_STATE_KEY)


def _save_durably(
    save: Callable[..., None], checkpoint: object, path: str | Path, storage_options: object = None
) -> None:
    """Lightning's own write never syncs, and may stage the file on another filesystem."""
    if "://" in str(path) or storage_options is not None:
        save(checkpoint, path, storage_options=storage_options)
        return
    target = Path(os.fspath(path)).expanduser().absolute()
    atomic.make_folder(target.parent)
    with owned.replacing(target) as file:
        torch.save(checkpoint, file)
