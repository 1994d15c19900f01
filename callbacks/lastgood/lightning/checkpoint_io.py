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
from lastgood.lightning import _compat, hparams, inert_objects, setups
from lastgood.lightning._compat import FitLoopInternals
from lastgood.lightning.resume import ResumeState
from lastgood.lightning.save_gate import suspects_beside_state
from lastgood.report import text
from lastgood.report.resume import Framework
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.protocols import PreparedSave, TrialSave
from lastgood.runtime.run import Run
from lastgood.storage import layout
from lastgood.storage.schema import (
    FORMAT,
    LIGHTNING_STATE_KEY,
    EarlyStop,
    LightningNotes,
    LightningRank,
    OwnParts,
    StoredGuard,
)
from lastgood.torch import averages, derived
from lastgood.torch.checkpoint import own_parts, sharded, trial
from lastgood.torch.checkpoint.saves import SavePreparer
from lastgood.torch.hyperparameters import Hyperparameters
from lastgood.torch.inventory import StateSnapshot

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
        self._shards_key = setups.sharded_model_key(trainer.strategy)  # of the model among them
        self._ranks: list[LightningRank] | None = None  # during a save that all ranks make
        # The optimizers that had not yet stepped, in the checkpoint being saved or loaded.
        self._stateless: list[int] = []
        self._own_buffers: OwnParts = []  # of the checkpoint being loaded

    def callback_state(self, guard_state: StoredGuard, stop: EarlyStop | None) -> LightningNotes:
        """It has the other ranks' positions only where all ranks are saving."""
        notes: LightningNotes = {
            "format": FORMAT,
            "guard": guard_state,
            "processes": self._comm.world_size,
            "ranks": self._ranks or [{"position": self._resume.dump()}],
            "blank": self._stateless or self._stateless_optimizers(),
        }
        if stop:
            notes["stopped"] = stop
        return notes

    @contextmanager
    def saving(self, gather: bool = True) -> Iterator[None]:
        """A block in which every rank makes a checkpoint. `gather` adds each one's position."""
        if gather and self._comm.world_size > 1:
            own = self._comm.on_each_rank(self._own_rank)
            own["own"] = own_parts.differing_buffers(self._trainer.lightning_module, self._comm)
            self._ranks = self._comm.gather(own)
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
        checkpoint = self._dump()
        save = self._prepare(checkpoint, background, snapshot)
        return save._replace(suspects=suspects_beside_state(checkpoint))

    def prepare_trial(self, guard_state: StoredGuard, abridged: bool) -> TrialSave:
        checkpoint = trial.abridged(self._dump()) if abridged else self._dump()
        unused = [checkpoint.get(key) for key in inert_objects.HPARAMS]
        state = {k: v for k, v in checkpoint.items() if k not in inert_objects.HPARAMS}

        def read_file(entry: Path) -> None:
            with trial.loading(entry, unused=unused):
                saved = self._read_by_strategy(entry)
            if self._comm.is_rank_zero:
                trial.require_same(state, saved)

        def read_shards(entry: Path) -> None:
            """The strategy itself would load them into the live state."""
            shards, rest = self._split(state)
            path = entry / layout.SHARDED_REST
            with trial.loading(path, unused=unused):
                self.require_safe(entry)
                saved = self.read(self._load_file, path)
            if self._comm.is_rank_zero:
                trial.require_same(rest, saved)
            sharded.require_same(shards, entry)

        read_back = read_shards if self._shards_key else read_file
        return TrialSave(self._prepare(checkpoint, background=abridged, snapshot=None), read_back)

    def read(
        self, load: Callable[..., dict[str, Any]], path: str | Path, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        """Calls `load`. The live hyper-parameters stand in for any that it refuses."""
        read = partial(load, path, *args, **kwargs)
        is_guards = Path(path).is_file() and Path(path).with_name(layout.MANIFEST).exists()
        if is_guards and _compat.default_checkpoint_io(self._trainer.strategy) is None:
            # The user's plugin has a format of its own, and has not written this file.
            read = partial(self._load_file, path)
        return inert_objects.load(read, path, hparams.live(self._trainer))

    def require_safe(self, path: str | Path) -> None:
        """Raises if `path` is a folder of shards whose loading would run pickled code unasked."""
        if not self.runs_pickles:
            sharded.require_safe(Path(path))

    def load_for_rollback(self, entry: Path) -> StoredGuard:
        trainer = self._trainer
        strategy = trainer.strategy
        if entry.is_dir():
            self.require_safe(entry)
            for weight in trainer.lightning_module.parameters():
                weight.grad = None
            saved = self._read_by_strategy(entry)
        else:
            saved = self.read(self._load_file, entry)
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
        module = trainer.lightning_module
        with_average = averages.callbacks_with_average(module, callbacks)
        for callback in callbacks:
            state = saved["callbacks"].get(callback.state_key)
            load = partial(callback.load_state_dict, state) if state else lambda: None
            if callback in with_average:
                callback.on_load_checkpoint(trainer, module, saved)
                load()
            else:
                derived.take_back(callback, load, list(module.parameters()))
        notes: LightningNotes = saved["callbacks"][LIGHTNING_STATE_KEY]
        self._note_unfinished_loading(notes)
        self.finish_loading()
        self._hyperparameters.after_rollback(notes["guard"].get("settings"))
        return notes["guard"]

    def load_for_resume(self, checkpoint: dict[str, Any], run: Run) -> None:
        """Takes the guard's part of a checkpoint. Lightning loads the rest."""
        comm = self._comm
        notes: LightningNotes | None = checkpoint.get("callbacks", {}).get(LIGHTNING_STATE_KEY)
        self._warn_of_other_hparams(checkpoint, notes)
        if not notes:
            self._resume.load(None, checkpoint)
            return
        check_format(notes.get("format"), FORMAT, "LastGood's state in this checkpoint")
        run.load_state_dict(notes["guard"])
        self._note_unfinished_loading(notes)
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

    def finish_loading(self) -> None:
        """Call once DDP has given every rank the buffers of rank 0.

        A sharded checkpoint has a made-up state for an optimizer that had not yet stepped.
        """
        own_parts.put_into_module(self._trainer.lightning_module, self._own_buffers)
        self._own_buffers = []
        if self._shards_key:
            for index in self._stateless:
                self._trainer.optimizers[index].state.clear()
        self._stateless = []

    def choose_resume_path(self, path: str | Path | None, run: Run) -> str | Path | None:
        """The user's own path wins. Of the guard's and one that Lightning chose, the newer does."""
        automatic = [getattr(c, "ckpt_path", None) for c in self._trainer.checkpoint_callbacks]
        if path and not (os.path.basename(path).startswith("hpc_ckpt_") or path in automatic):
            return path
        found = run.directory.resume_point()
        if found is None:
            return path

        def lightnings_is_newer() -> bool:
            filesystem, key = fsspec.url_to_fs(str(path))
            return filesystem.modified(key).timestamp() > found.checkpoint.manifest()["time"]

        return path if path and self._comm.on_rank_zero(lightnings_is_newer) else found.path

    def _load_file(self, path: str | Path) -> Any:
        return torch.load(path, map_location="cpu", weights_only=not self.runs_pickles)

    def _read_by_strategy(self, entry: Path) -> dict[str, Any]:
        strategy = self._trainer.strategy
        options = _compat.load_options(strategy, weights_only=not self.runs_pickles)
        return self.read(strategy.load_checkpoint, entry, **options)

    def _dump(self) -> dict[str, Any]:
        if self._shards_key:
            with self.saving(), setups.dumping_shards(self._trainer.strategy):
                return self._internals.dump_checkpoint()
        with self.saving():
            return self._comm.on_each_rank(self._internals.dump_checkpoint)

    def _prepare(
        self, checkpoint: dict[str, Any], background: bool, snapshot: StateSnapshot | None
    ) -> PreparedSave:
        if self._shards_key:
            return self._preparer.as_shards(layout.LIGHTNING_ENTRY, *self._split(checkpoint))
        return self._preparer.as_file(layout.LIGHTNING_ENTRY, checkpoint, background, snapshot)

    def _split(self, checkpoint: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The shards, under the keys that the strategy looks for, and the rest."""
        rest = dict(checkpoint)
        shards = {self._shards_key: rest.pop("state_dict")}
        for index, state in enumerate(rest.pop("optimizer_states")):
            shards[f"optimizer_{index}"] = state
        return trial.without_meta_tensors(shards), rest

    def _note_unfinished_loading(self, notes: LightningNotes) -> None:
        self._stateless = notes["blank"]
        has_own = len(notes["ranks"]) == self._comm.world_size == notes["processes"]
        self._own_buffers = notes["ranks"][self._comm.rank].get("own", []) if has_own else []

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
