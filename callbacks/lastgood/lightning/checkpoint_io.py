"""The guard's own checkpoints in Lightning's formats, and its part in the Trainer's."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import torch

from lastgood.core import display, settings
from lastgood.core.errors import check_format
from lastgood.lightning import _compat, hparams, setups, stand_ins
from lastgood.lightning._compat import FitLoopInternals
from lastgood.lightning.resume import ResumeState
from lastgood.lightning.save_gate import notes_in
from lastgood.lightning.suspects import CheckpointSuspects
from lastgood.report import text
from lastgood.report.resume import Framework
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.patching import Patches
from lastgood.runtime.protocols import PreparedSave, TrialSave
from lastgood.runtime.run import Run
from lastgood.storage import layout, runs
from lastgood.storage.schema import (
    FORMAT,
    LIGHTNING_STATE_KEY,
    EarlyStop,
    LightningNotes,
    LightningRank,
    StoredGuard,
)
from lastgood.torch import averages, derived, rng
from lastgood.torch.checkpoint import own_parts, sharded, trial
from lastgood.torch.checkpoint.saves import SavePreparer
from lastgood.torch.hyperparameters import Hyperparameters
from lastgood.torch.inventory import StateSnapshot


class LightningCheckpointIO:
    """Saves and loads ordinary Lightning checkpoints, with the guard's state as a callback's."""

    framework: Framework = "lightning"

    def __init__(
        self,
        internals: FitLoopInternals,
        resume: ResumeState,
        comm: Communicator,
        hyperparameters: Hyperparameters,
    ) -> None:
        self._runs_pickles = False  # as Lightning itself does after `fit(weights_only=False)`
        self.suspects = CheckpointSuspects()
        self._hyperparameters = hyperparameters
        self._trainer = internals.trainer
        self._internals = internals
        self._resume = resume
        self._comm = comm
        self._preparer = SavePreparer(comm, unused=hparams.KEYS)
        self._shards_key = setups.sharded_model_key(self._trainer.strategy)
        # During a save that all ranks make.
        self._ranks: list[LightningRank] | None = None
        self._stateless: list[int] = []  # the optimizers that had not stepped before it

    def callback_state(self, guard_state: StoredGuard, stop: EarlyStop | None) -> LightningNotes:
        """It has the other ranks' positions only where all ranks are saving."""
        notes: LightningNotes = {
            "format": FORMAT,
            "guard": guard_state,
            "processes": self._comm.world_size,
            "ranks": self._ranks or [{"position": self._resume.dump(is_private=False)}],
            "blank": self._stateless or self._stateless_optimizers(),
        }
        if stop:
            notes["stopped"] = stop
        return notes

    @contextmanager
    def saving(self, is_private: bool = False) -> Iterator[None]:
        """A block in which every rank makes a checkpoint, which gets each one's position."""
        if self._comm.world_size > 1:
            self._ranks = self._gather_ranks(is_private)
        elif is_private:
            self._ranks = [{"position": self._resume.dump(is_private)}]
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
        return save._replace(suspects=self.suspects.in_additions(checkpoint, self._resume.rejected))

    def prepare_trial(self, guard_state: StoredGuard, abridged: bool) -> TrialSave:
        whole = self._dump()
        self.suspects.note(whole)
        checkpoint = trial.abridged(whole) if abridged else whole
        unused = [checkpoint.get(key) for key in hparams.KEYS]
        state = {k: v for k, v in checkpoint.items() if k not in hparams.KEYS}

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
                self._require_safe(entry)
                saved = self._read(self._load_file, path)
            if self._comm.is_rank_zero:
                trial.require_same(rest, saved)
            sharded.require_same(shards, entry)

        read_back = read_shards if self._shards_key else read_file
        return TrialSave(self._prepare(checkpoint, background=abridged, snapshot=None), read_back)

    def restore(
        self, restore: Callable[..., None], path: str | Path | None, *args: Any, **kwargs: Any
    ) -> None:
        """Calls Lightning's own `restore`, which then reads the checkpoint as the guard does."""
        weights_only = args[0] if args else kwargs.get("weights_only")
        self._runs_pickles = _compat.runs_pickles(self._trainer, weights_only)
        if path:
            self._require_safe(path)
        with Patches() as patches, _without_credentials(path) as path:
            patches.wrap(self._trainer.strategy, _compat.STRATEGY_LOAD, self._read)
            restore(path, *args, **kwargs)

    def load_for_rollback(self, entry: Path) -> StoredGuard:
        trainer = self._trainer
        strategy = trainer.strategy
        if entry.is_dir():
            self._require_safe(entry)
            for weight in trainer.lightning_module.parameters():
                weight.grad = None
            saved = self._read_by_strategy(entry)
        else:
            saved = self._read(self._load_file, entry)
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
        self.finish_loading(notes)
        self._hyperparameters.after_rollback(notes["guard"].get("settings"))
        return notes["guard"]

    def load_for_resume(self, checkpoint: dict[str, Any], run: Run) -> LightningNotes | None:
        """Takes the guard's part of a checkpoint, if it has one. Lightning loads the rest."""
        comm = self._comm
        notes = notes_in(checkpoint)
        self._warn_of_other_hparams(checkpoint, notes)
        self.suspects.note(checkpoint)
        if not notes:
            self._resume.load(None, checkpoint, own=True)
            return None
        check_format(notes.get("format"), FORMAT, "LastGood's state in this checkpoint")
        run.load_state_dict(notes["guard"])
        own = self._part_of_this_rank(notes)
        if notes["processes"] != comm.world_size:
            comm.warn(text.OTHER_WORLD, notes["processes"], comm.world_size)
        elif not own:
            comm.warn("This resume may not be exact: the checkpoint has only rank 0's place.")
        elif own.get("loaders"):
            _compat.set_loader_states(checkpoint, own["loaders"])
        first = notes["ranks"][0]["position"]
        position = own["position"].copy() if own else first
        position["gradients"] = first.get("gradients", {})
        self._resume.load(position, checkpoint, own is not None)
        return notes

    def finish_loading(self, notes: LightningNotes) -> None:
        """Call once DDP has given every rank the buffers of rank 0.

        A sharded checkpoint has a made-up state for an optimizer that had not yet stepped.
        """
        if own := self._part_of_this_rank(notes):
            own_parts.put_into_module(self._trainer.lightning_module, own.get("own", []))
        if self._shards_key:
            for index in notes["blank"]:
                self._trainer.optimizers[index].state.clear()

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

    def _read(
        self, load: Callable[..., dict[str, Any]], path: str | Path, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        """Calls `load`. The live hyper-parameters stand in for any that it refuses."""
        read = partial(load, path, *args, **kwargs)
        is_guards = Path(path).is_file() and Path(path).with_name(layout.MANIFEST).exists()
        if is_guards and _compat.default_checkpoint_io(self._trainer.strategy) is None:
            # The user's plugin has a format of its own, and has not written this file.
            read = partial(self._load_file, path)
        return stand_ins.load(read, path, self._trainer)

    def _require_safe(self, path: str | Path) -> None:
        """Raises if `path` is a folder of shards whose loading would run pickled code unasked."""
        if not self._runs_pickles:
            sharded.require_safe(Path(path))

    def _load_file(self, path: str | Path) -> Any:
        return torch.load(path, map_location="cpu", weights_only=not self._runs_pickles)

    def _read_by_strategy(self, entry: Path) -> dict[str, Any]:
        strategy = self._trainer.strategy
        options = _compat.load_options(strategy, weights_only=not self._runs_pickles)
        return self._read(strategy.load_checkpoint, entry, **options)

    def _dump(self) -> dict[str, Any]:
        """It calls the user's hooks, whose random draws an unguarded run would not make."""
        device = self._trainer.strategy.root_device
        streams = rng.capture(device)
        try:
            with self.saving(is_private=True):
                if not self._shards_key:
                    return self._comm.on_each_rank(self._internals.dump_checkpoint)
                with setups.dumping_shards(self._trainer.strategy):
                    return self._internals.dump_checkpoint()
        finally:
            rng.restore(streams, device)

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

    def _part_of_this_rank(self, notes: LightningNotes) -> LightningRank | None:
        has_all = len(notes["ranks"]) == self._comm.world_size == notes["processes"]
        return notes["ranks"][self._comm.rank] if has_all else None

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

    def _gather_ranks(self, is_private: bool) -> list[LightningRank]:
        """Gradients are too large to gather. Rank 0's are everyone's, unless DDP has not synced."""
        comm = self._comm
        resume = self._resume
        position, loaders = comm.on_each_rank(
            lambda: (resume.dump(is_private), [] if comm.is_rank_zero else resume.loader_states())
        )
        gradients = position.pop("gradients", {})
        buffers = own_parts.differing_buffers(self._trainer.lightning_module, comm)
        own: LightningRank = {"position": position, "loaders": loaders, "own": buffers}
        ranks = comm.gather(own)
        if gradients and comm.is_rank_zero and not self._shards_key:
            ranks[0]["position"]["gradients"] = gradients
        return ranks


@contextmanager
def _without_credentials(path: str | Path | None) -> Iterator[str | Path | None]:
    """Lightning logs the path that it resumes from, so a URL with a password in it is fetched."""
    if not isinstance(path, str) or display.url_without_credentials(path) == path:
        yield path
        return
    folder, _, name = path.rpartition("/")
    with tempfile.TemporaryDirectory(prefix="lastgood-") as temp:
        local = Path(temp, name)
        with runs.locate(folder).open(name) as source, open(local, "wb") as copy:
            shutil.copyfileobj(source, copy)
        yield local
