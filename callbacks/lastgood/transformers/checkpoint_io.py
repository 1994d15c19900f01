"""Checkpoints as the Trainer's own folders, with the guard's state in one more file."""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedModel, Trainer, TrainerState

from lastgood.core.errors import CannotResume, check_format
from lastgood.report import text
from lastgood.report.resume import Framework
from lastgood.runtime.capture import Capture
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.patching import Patches
from lastgood.runtime.protocols import PreparedSave, TrialSave
from lastgood.runtime.run import Run
from lastgood.storage import layout
from lastgood.storage.schema import FORMAT, EarlyStop, StoredGuard, TrainerNotes
from lastgood.torch import _compat as torch_compat
from lastgood.torch import derived, rng
from lastgood.torch.capture import entries
from lastgood.torch.checkpoint import files, own_parts, plain_classes, trial
from lastgood.torch.hyperparameters import Hyperparameters
from lastgood.torch.inventory import StateSnapshot
from lastgood.torch.rng import RngState
from lastgood.transformers import _compat, shards, weights
from lastgood.transformers.deferred import DeferredFolder
from lastgood.transformers.loader_streams import LoaderStreams
from lastgood.transformers.side_modules import SideModules
from lastgood.transformers.visible_folder import VisibleFolder

Around = Callable[[], AbstractContextManager[object]]

_SAVE_PRETRAINED = PreTrainedModel.save_pretrained


class TrainerCheckpointIO:
    """Has the Trainer write and load its folders, wherever the guard wants them.

    Attributes:
        is_writing: A folder is being written, which has been checked already.
        rng_to_resume: Within a step, the random state from which a resume would make it again.
        is_evaluating: The loop may be within an evaluation, which a resume would then owe.
    """

    framework: Framework = "transformers"

    def __init__(
        self,
        trainer: Trainer,
        search_trial: Any,
        comm: Communicator,
        hyperparameters: Hyperparameters,
        side_modules: SideModules,
        early_stop: Callable[[], EarlyStop | None],
    ) -> None:
        self.is_writing = False
        self.is_evaluating = False
        self.rng_to_resume: RngState | None = None
        self.streams = LoaderStreams(trainer, comm)
        self._has_failed_to_defer = False
        self._hyperparameters = hyperparameters
        self._side_modules = side_modules
        self._early_stop = early_stop
        self._trainer = trainer
        self._search_trial = search_trial
        self._comm = comm

    def __getstate__(self) -> dict[str, Any]:
        """A copy, in a pickled Trainer, is in no run."""
        of_run = dict.fromkeys(("streams", "_hyperparameters", "_side_modules"))
        return vars(self) | of_run | {"_early_stop": type(None)}

    def prepare_save(
        self, guard_state: StoredGuard, background: bool, snapshot: StateSnapshot | None
    ) -> PreparedSave:
        entry = layout.trainer_entry(self._trainer.state.global_step)
        if background and self._may_defer():
            try:
                deferred = self._deferred_folder(entry, guard_state, snapshot)
                return PreparedSave(entry, lambda parent: deferred.write(parent / entry), True)
            except Exception as error:
                self._has_failed_to_defer = True
                self._comm.warn("Saves block training, since the state cannot be copied: %r", error)
        return PreparedSave(entry, partial(self._write_own, guard_state), owner=_compat.writer_rank)

    def prepare_trial(self, guard_state: StoredGuard, abridged: bool) -> TrialSave:
        save = self.prepare_save(guard_state, background=False, snapshot=None)
        if not abridged or _compat.is_sharded(self._trainer):
            return TrialSave(save, self._compare_with)
        abridging = weights.abridged(self._model, self._optimizer)  # as a decorator, reusable
        return TrialSave(save._replace(write=abridging(save.write)), abridging(self._compare_with))

    def write(
        self,
        parent: Path,
        guard_state: StoredGuard | None,
        comm: Communicator,
        is_guards_own: bool,
        around: Around = nullcontext,
    ) -> None:
        """Puts this rank's files of the current step's folder in `parent`.

        Nothing is rotated or pushed. All ranks of `comm` make this call. `around` gives a block
        for the Trainer's own part.
        """
        trainer = self._trainer
        folder = parent / layout.trainer_entry(trainer.state.global_step)
        is_resumable = guard_state and (is_guards_own or not trainer.args.save_only_model)
        own = own_parts.differing_buffers(self._model, comm)
        beside = self._side_modules.parts(comm) if is_resumable else []
        with Patches() as patches, self._writing(is_guards_own), ExitStack() as links:
            self._patch_for_writing(patches, is_guards_own)
            is_writer = trainer.args.should_save

            def link() -> bool:
                if not (is_writer and _compat.has_own_saving(trainer)):
                    return False
                visible = _compat.run_folder(trainer, self._search_trial) / folder.name
                shown = VisibleFolder(visible, folder)
                links.callback(shown.close)
                return shown.is_link

            if not comm.on_each_rank(link):
                patches.wrap(trainer, _compat.RUN_FOLDER, lambda *args, **kwargs: str(parent))
            with around(), self._saving_shards(comm):
                comm.on_all_ranks(lambda: _compat.save_checkpoint(trainer, self._search_trial))
        weights.write_own(folder, comm.rank, own)
        weights.write_own(folder, comm.rank, beside, "beside")
        if is_resumable:
            self.streams.write(folder, comm.rank, self.rng_to_resume)
        if not is_writer:
            return
        # These two were written with the patches in them.
        trainer.state.save_to_json(str(folder / _compat.STATE_FILE))
        if (folder / _compat.ARGUMENTS_FILE).exists():
            torch.save(trainer.args, folder / _compat.ARGUMENTS_FILE)
        if guard_state:
            if not _compat.is_sharded(trainer):
                unsaved = [] if self._has_other_files else weights.left_out(self._model, folder)
                unsaved += weights.outside(self._model, self._optimizer)
                weights.write_own(folder, 0, unsaved)
            processes = trainer.args.world_size
            notes: TrainerNotes = {"format": FORMAT, "guard": guard_state, "processes": processes}
            if stop := self._early_stop():
                notes["stopped"] = stop
            (folder / layout.TRAINER_NOTES).write_text(json.dumps(notes))

    def load_for_rollback(self, entry: Path) -> StoredGuard:
        """A schedule stays where it is, as for a snapshot, unless it looks for a plateau."""
        trainer = self._trainer
        assert trainer.optimizer is not None
        assert trainer.lr_scheduler is not None
        notes = _read_notes(entry)
        assert notes is not None
        moves_on = not derived.has_scores(trainer.lr_scheduler)
        scheduler = Capture([entries.state_dict(trainer.lr_scheduler, "device")] * moves_on)
        rates = [
            {key: value for key, value in group.items() if moves_on and key.endswith("lr")}
            for group in trainer.optimizer.param_groups
        ]
        try:
            _compat.load_training_state(trainer, entry)
            self._side_modules.load(entry, self._rank_in(notes))
            self._load_scores(TrainerState.load_from_json(str(entry / _compat.STATE_FILE)))
        finally:
            scheduler.restore()
            for group, own in zip(trainer.optimizer.param_groups, rates, strict=True):
                group.update(own)
        if not moves_on:
            self._hyperparameters.after_rollback(notes["guard"].get("settings"))
        return notes["guard"]

    def load_for_resume(self, entry: Path, run: Run) -> TrainerNotes | None:
        """Takes the guard's part of a checkpoint, if it has one. The Trainer loads the rest."""
        if notes := _read_notes(entry):
            run.load_state_dict(notes["guard"])
            if not self._has_own_parts(notes):
                self._comm.warn(text.OTHER_WORLD, notes["processes"], self._comm.world_size)
        return notes

    def finish_resume(self, entry: Path, loader: object) -> None:
        """Call once the callbacks have begun, since they may make their modules only then."""
        notes = _read_notes(entry)
        self._side_modules.load(entry, self._rank_in(notes))
        if notes and "stopped" not in notes:  # or a run that is to go on would have no patience
            self._load_scores(self._trainer.state)
        self.streams.resume(entry, loader, self._has_own_parts(notes))

    def around_load_model(
        self, load: Callable[..., None], checkpoint: Any, *args: Any, **kwargs: Any
    ) -> None:
        """For a resume or a rollback."""
        if self._has_other_files or not weights.load_added_adapter(self._model, Path(checkpoint)):
            load(checkpoint, *args, **kwargs)

    @contextmanager
    def loading(self, checkpoint: Path) -> Iterator[None]:
        """A block in which the Trainer can load the optimizer and the scheduler from there.

        It has loaded the model by then, so the block's end adds the weights that it leaves out.
        """
        notes = _read_notes(checkpoint)
        names = []
        for name in (_compat.OPTIMIZER_FILE, _compat.SCHEDULER_FILE):
            with suppress(OSError, RuntimeError, ValueError):  # the Trainer reports such a file
                names += files.unsafe_classes(checkpoint / name)
        with plain_classes.admitting(names), ExitStack() as hooks:
            if _compat.is_sharded_on_load(self._trainer):
                hooks.enter_context(shards.taking_whole_moments(self._optimizer))
            elif self._trainer.is_fsdp_enabled:
                hooks.enter_context(
                    shards.loading_moments(self._model, self._optimizer, checkpoint)
                )
            yield
        self._load_rest(checkpoint, notes)

    @property
    def _model(self) -> nn.Module:
        assert self._trainer.model is not None
        return torch_compat.unwrap_model(self._trainer.model)

    @property
    def _optimizer(self) -> Optimizer:
        assert self._trainer.optimizer is not None
        return torch_compat.unwrap_optimizer(self._trainer.optimizer)

    @property
    def _has_other_files(self) -> bool:
        """Whether the model is in files that only a subclass or Accelerate can load."""
        return _compat.has_own_model_loader(self._trainer) or self._trainer.is_fsdp_enabled

    def _saving_shards(self, comm: Communicator) -> AbstractContextManager[object]:
        trainer = self._trainer
        if trainer.args.save_only_model or not _compat.is_sharded(trainer):
            return nullcontext()
        if trainer.is_fsdp_enabled:
            return shards.left_without_state(self._optimizer)
        return shards.gathered(self._optimizer, comm)

    def _may_defer(self) -> bool:
        """Only if no code of the user's would meet the numbers that stand for the weights."""
        saver = getattr(type(self._model), "save_pretrained", _SAVE_PRETRAINED)
        is_stock = saver is _SAVE_PRETRAINED or weights.has_adapters(self._model)
        is_stock &= type(self._optimizer).state_dict is Optimizer.state_dict
        is_stock &= not _compat.is_sharded(self._trainer)
        return is_stock and not (self._has_failed_to_defer or _compat.has_own_saving(self._trainer))

    def _deferred_folder(
        self, entry: str, guard_state: StoredGuard, snapshot: StateSnapshot | None
    ) -> DeferredFolder:
        """Rank 0's has the other ranks' files too."""
        comm = self._comm
        model = None if weights.has_adapters(self._model) else self._model
        deferred = DeferredFolder(model, self._optimizer)
        with TemporaryDirectory(prefix="lastgood-") as temp:
            self._write_own(guard_state, Path(temp), deferred.holding_back)
            comm.on_all_ranks(
                lambda: deferred.take(Path(temp, entry), snapshot and snapshot.memory)
            )
        for files_of_rank in comm.gather({} if comm.is_rank_zero else deferred.files):
            deferred.files |= files_of_rank
        return deferred

    def _write_own(
        self, guard_state: StoredGuard, parent: Path, around: Around = nullcontext
    ) -> None:
        fields = vars(self._trainer.state)
        # The Trainer adds to the list of a callback that it has twice, at each save.
        before = fields | {"stateful_callbacks": copy.deepcopy(fields["stateful_callbacks"])}
        try:
            self.write(parent, guard_state, self._comm, is_guards_own=True, around=around)
        finally:
            fields.update(before)

    def _load_scores(self, saved: TrainerState) -> None:
        state = self._trainer.state
        derived.take_back(state, partial(vars(state).update, vars(saved)), ())
        for callback in _compat.callbacks(self._trainer):
            stored = vars(saved)["stateful_callbacks"].get(type(callback).__name__)
            if isinstance(stored, dict):
                derived.take_back(
                    callback, partial(vars(callback).update, stored["attributes"]), ()
                )

    def _has_own_parts(self, notes: TrainerNotes | None) -> bool:
        """Whether their checkpoint is from as many ranks as there are now."""
        return notes is not None and notes["processes"] == self._comm.world_size

    def _rank_in(self, notes: TrainerNotes | None) -> int:
        return self._comm.rank if self._has_own_parts(notes) else 0

    def _load_rest(self, entry: Path, notes: TrainerNotes | None) -> None:
        if not self._has_other_files:
            weights.load_renamed(self._model, entry)
        for owner in sorted({0, self._rank_in(notes)}):
            weights.load_own(self._model, self._optimizer, entry, owner)

    def _patch_for_writing(self, patches: Patches, is_guards_own: bool) -> None:
        trainer = self._trainer
        whole = {"save_only_model": False, "save_on_each_node": False} if is_guards_own else {}
        _compat.override_arguments(
            trainer, patches, save_total_limit=None, push_to_hub=False, **whole
        )
        # Both of these lead to a collective.
        patches.wrap(trainer, _compat.STORE_FLOS, lambda store: None)
        patches.replace(trainer.state, _compat.BEST_STEP, None)
        if is_guards_own:
            # TRL writes one with each checkpoint, over any README.md in `output_dir`.
            patches.wrap(trainer, _compat.WRITE_CARD, lambda *args, **kwargs: None)
        is_stock = getattr(type(self._model), "save_pretrained", None) is _SAVE_PRETRAINED
        if is_guards_own and is_stock:
            patches.wrap(self._model, _compat.SAVE_PRETRAINED, _compat.under_live_names)
        if self._comm.lone_rank:
            patches.replace(trainer.args.distributed_state, _compat.PROCESS_INDEX, 0)
            for module in self._model.modules():
                if hasattr(module, _compat.SAVES_HERE.attribute):
                    patches.wrap(module, _compat.SAVES_HERE, lambda *args: True)

    def _compare_with(self, entry: Path) -> None:
        """Reads each file as the Trainer would. One that a subclass loads is left to that."""
        trainer = self._trainer
        TrainerState.load_from_json(str(entry / _compat.STATE_FILE))
        _read_notes(entry)
        owners: dict[str, Any] = {
            _compat.OPTIMIZER_FILE: trainer.optimizer,
            _compat.SCHEDULER_FILE: trainer.lr_scheduler,
        }
        if trainer.is_fsdp_enabled:
            shards.require_loadable(self._model, entry)
            del owners[_compat.OPTIMIZER_FILE]
        for name, owner in {} if _compat.has_own_optimizer_loader(trainer) else owners.items():
            if not (entry / name).exists():
                raise CannotResume(
                    f"{type(trainer).__name__} writes no {name}. Have its `_save_checkpoint` call "
                    "the Trainer's."
                )
            with trial.loading(entry / name):
                saved = files.read(entry / name)
            if self._comm.is_rank_zero:
                live = owner.state_dict()
                trial.require_same(live, shards.split_like(live, saved), (name,))
        if self._comm.is_rank_zero and not self._has_other_files:
            if weights.has_adapters(self._model) and trainer.model is not self._model:
                raise CannotResume(
                    "The Trainer cannot load the adapter of a model that it was given compiled. "
                    "Give it the model itself, and set `torch_compile=True`."
                )
            weights.require_same(self._model, entry)

    @contextmanager
    def _writing(self, is_guards_own: bool) -> Iterator[None]:
        control = self._trainer.control
        is_due = control.should_evaluate  # a subclass's `evaluate` may leave this set
        device = self._trainer.args.device
        live = rng.capture(device)
        self.is_writing = True
        try:
            rng.restore(self.rng_to_resume or live, device)
            control.should_evaluate = is_due and is_guards_own and self.is_evaluating
            yield
        finally:
            control.should_evaluate = is_due
            self.is_writing = False
            rng.restore(live, device)


def _read_notes(entry: Path) -> TrainerNotes | None:
    path = entry / layout.TRAINER_NOTES
    if not path.exists():
        return None
    notes: TrainerNotes = json.loads(path.read_bytes())
    check_format(notes.get("format"), FORMAT, path)
    return notes
