"""The guard's own checkpoints in Lightning's formats, and its part in the Trainer's."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fsspec
import torch

from lastgood.core import settings
from lastgood.core.errors import check_format
from lastgood.lightning import _compat, hparams, inert_objects, strategies
from lastgood.lightning._compat import FitLoopInternals
from lastgood.lightning.resume import ResumeState
from lastgood.lightning.save_gate import suspects_beside_state
from lastgood.report import text
from lastgood.report.resume import Framework
from lastgood.runtime.controller import Controller
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.protocols import PreparedSave
from lastgood.storage import layout
from lastgood.storage.schema import (
    FORMAT,
    LIGHTNING_STATE_KEY,
    LightningNotes,
    LightningRank,
    StoredGuard,
)
from lastgood.torch import averages
from lastgood.torch.checkpoint import sharded
from lastgood.torch.checkpoint.saves import SavePreparer
from lastgood.torch.hyperparameters import Hyperparameters
from lastgood.torch.undo.saved_state import StateSnapshot

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class LightningCheckpointIO:
    """Saves and loads ordinary Lightning checkpoints, with the guard's state as a callback's.

    Attributes:
        runs_pickles: Lightning itself loads any object, as after `fit(weights_only=False)`.
    """

    framework: Framework = "lightning"

    def __init__(
        self,
        trainer: "Trainer",
        internals: FitLoopInternals,
        resume: ResumeState,
        comm: Communicator,
        hyperparameters: Hyperparameters,
    ) -> None:
        self.runs_pickles = False
        self._hyperparameters = hyperparameters
        self._trainer = trainer
        self._internals = internals
        self._resume = resume
        self._comm = comm
        self._preparer = SavePreparer(comm, unused=inert_objects.HPARAMS)
        self._ranks: list[LightningRank] | None = None  # during a save that all ranks make
        # The optimizers that had not yet stepped, in the checkpoint being saved or loaded.
        self._stateless: list[int] = []

    def callback_state(self, guard_state: StoredGuard) -> LightningNotes:
        """It has the other ranks' positions only where all ranks are saving."""
        return {
            "format": FORMAT,
            "guard": guard_state,
            "processes": self._comm.world_size,
            "ranks": self._ranks or [{"position": self._resume.dump()}],
            "blank": self._stateless or self._stateless_optimizers(),
        }

    @contextmanager
    def saving(self, gather: bool = True) -> Iterator[None]:
        """A block in which every rank makes a checkpoint. `gather` adds each one's position."""
        if gather and self._comm.world_size > 1:
            self._ranks = self._comm.on_all_ranks(self._own_rank)
        self._stateless = self._stateless_optimizers()
        try:
            yield
        finally:
            self._ranks = None
            self._stateless = []

    def prepare_save(
        self, guard_state: StoredGuard, background: bool, snapshot: StateSnapshot | None
    ) -> PreparedSave:
        """Lightning asks the callback for `guard_state` by itself."""
        strategy = self._trainer.strategy
        model_key = strategies.sharded_model_key(strategy)
        if model_key is None:
            dumped: list[dict[str, Any]] = []
            with self.saving():
                self._comm.on_all_ranks(lambda: dumped.append(self._internals.dump_checkpoint()))
            suspects = suspects_beside_state(dumped[0])
            save = self._preparer.as_file(
                layout.LIGHTNING_ENTRY, dumped.pop(), background, snapshot
            )
            return save._replace(suspects=suspects)
        with self.saving(), strategies.dumping_shards(strategy):
            rest = self._internals.dump_checkpoint()
        shards = {model_key: rest.pop("state_dict")}
        for index, state in enumerate(rest.pop("optimizer_states")):
            shards[f"optimizer_{index}"] = state
        save = self._preparer.as_shards(layout.LIGHTNING_ENTRY, shards, rest)
        return save._replace(suspects=suspects_beside_state(rest))

    def read(
        self, load: Callable[..., dict[str, Any]], path: str | Path, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        """Calls `load`. The live hyper-parameters stand in for any that it refuses."""
        live = hparams.live(self._trainer)
        return inert_objects.load(partial(load, path, *args, **kwargs), path, live)

    def load_for_rollback(self, entry: Path) -> StoredGuard:
        trainer = self._trainer
        strategy = trainer.strategy
        weights_only = not self.runs_pickles
        if entry.is_dir():
            if weights_only:
                sharded.require_safe(entry)
            for weight in trainer.lightning_module.parameters():
                weight.grad = None
            options = _compat.load_options(strategy, weights_only)
            saved = self.read(strategy.load_checkpoint, entry, **options)
        else:
            saved = self.read(torch.load, entry, map_location="cpu", weights_only=weights_only)
            # Weight averaging saves the average as the model, and the trained weights beside it.
            trained = saved.get("current_model_state", saved["state_dict"])
            strategy.load_model_state_dict(saved | {"state_dict": trained})
            strategy.load_optimizer_state_dict(saved)
        for config, state in zip(trainer.lr_scheduler_configs, saved["lr_schedulers"], strict=True):
            config.scheduler.load_state_dict(state)
        precision_state = saved.get(type(trainer.precision_plugin).__qualname__)
        if precision_state:
            trainer.precision_plugin.load_state_dict(precision_state)
        callbacks = _compat.callbacks(trainer)
        for callback in averages.callbacks_with_average(trainer.lightning_module, callbacks):
            callback.on_load_checkpoint(trainer, trainer.lightning_module, saved)
            callback_state = saved["callbacks"].get(callback.state_key)
            if callback_state:
                callback.load_state_dict(callback_state)
        notes: LightningNotes = saved["callbacks"][LIGHTNING_STATE_KEY]
        self._stateless = notes["blank"]
        self.clear_made_up_optimizer_state()
        self._hyperparameters.after_rollback(notes["guard"].get("settings"))
        return notes["guard"]

    def load_for_resume(self, checkpoint: dict[str, Any], controller: Controller) -> None:
        """Takes the guard's part of a checkpoint. Lightning loads the rest."""
        comm = self._comm
        notes: LightningNotes | None = checkpoint["callbacks"].get(LIGHTNING_STATE_KEY)
        self._warn_of_other_hparams(checkpoint, notes)
        if not notes:
            self._resume.load(None, checkpoint)
            return
        check_format(notes.get("format"), FORMAT, "LastGood's state in this checkpoint")
        controller.load_state_dict(notes["guard"])
        self._stateless = notes["blank"]
        ranks = notes["ranks"]
        if notes["processes"] != comm.world_size:
            comm.warn(text.OTHER_WORLD, notes["processes"], comm.world_size)
        elif len(ranks) != comm.world_size:
            comm.warn("This resume may not be exact: the checkpoint has only rank 0's place.")
        own = len(ranks) == comm.world_size == notes["processes"]
        rank = ranks[comm.rank if own else 0]
        if own and rank.get("loaders"):
            _compat.set_loader_states(checkpoint, rank["loaders"])
        self._resume.load(rank["position"], checkpoint, own)

    def clear_made_up_optimizer_state(self) -> None:
        """A sharded checkpoint has a made-up state for an optimizer that had not yet stepped."""
        if strategies.sharded_model_key(self._trainer.strategy):
            for index in self._stateless:
                self._trainer.optimizers[index].state.clear()
        self._stateless = []

    def choose_resume_path(
        self, path: str | Path | None, controller: Controller
    ) -> str | Path | None:
        """The user's own path wins. Of the guard's and one that Lightning chose, the newer does."""
        automatic = [getattr(c, "ckpt_path", None) for c in self._trainer.checkpoint_callbacks]
        if path and not (os.path.basename(path).startswith("hpc_ckpt_") or path in automatic):
            return path
        found = controller.resume_point()
        if found is None:
            return path

        def lightnings_is_newer() -> bool:
            filesystem, key = fsspec.url_to_fs(str(path))
            return filesystem.modified(key).timestamp() > found.checkpoint.manifest()["time"]

        return path if path and self._comm.on_rank_zero(lightnings_is_newer) else found.path

    def _warn_of_other_hparams(
        self, checkpoint: dict[str, Any], notes: LightningNotes | None
    ) -> None:
        recorded = notes["guard"].get("settings") if notes else None
        stored = recorded or hparams.flatten(checkpoint)
        given = hparams.flatten(hparams.live(self._trainer))
        names = settings.changed(stored, given)
        if names:
            self._comm.warn(
                "The run that is being resumed had other hyper-parameters: its %s. For a new run, "
                "such as the next trial of a sweep, give LastGood another `dirpath`.",
                text.changes(stored, given, names),
            )

    def _stateless_optimizers(self) -> list[int]:
        return [index for index, o in enumerate(self._trainer.optimizers) if not o.state]

    def _own_rank(self) -> LightningRank:
        loaders = [] if self._comm.is_rank_zero else self._resume.loader_states()
        return {"position": self._resume.dump(), "loaders": loaders}
