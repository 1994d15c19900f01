"""Checkpoints as the Trainer's own folders, with the guard's state in one more file."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer

from lastgood.core.errors import check_format
from lastgood.report import text
from lastgood.report.resume import Framework
from lastgood.runtime.controller import Controller
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.patching import Patches
from lastgood.runtime.protocols import PreparedSave
from lastgood.storage import layout
from lastgood.storage.schema import FORMAT, StoredGuard, TrainerNotes
from lastgood.torch import rng
from lastgood.torch.rng import RngState
from lastgood.torch.undo.saved_state import SavedStateDict
from lastgood.transformers import _compat


class TrainerCheckpointIO:
    """Has the Trainer write and load its folders, wherever the guard wants them.

    Attributes:
        is_writing: A folder is being written, which has been checked already.
        rng_to_resume: Within a step, the random state from which a resume would make it again.
    """

    framework: Framework = "transformers"

    def __init__(self, trainer: Trainer, trial: Any, comm: Communicator) -> None:
        self.is_writing = False
        self.rng_to_resume: RngState | None = None
        self._trainer = trainer
        self._trial = trial
        self._comm = comm

    def prepare_save(
        self, guard_state: StoredGuard, background: bool, snapshot: object
    ) -> PreparedSave:
        trainer = self._trainer

        def write(parent: Path) -> None:
            state = trainer.state
            # The Trainer adds to the list of a callback that it has twice, at each save.
            trainer.state = copy.copy(state)
            trainer.state.stateful_callbacks = copy.deepcopy(state.stateful_callbacks)
            try:
                self.write(parent, guard_state, is_guards_own=True)
            finally:
                trainer.state = state

        entry = layout.trainer_entry(trainer.state.global_step)
        return PreparedSave(entry, write, owner=_compat.writer_rank)

    def write(self, parent: Path, guard_state: StoredGuard | None, is_guards_own: bool) -> None:
        """Puts this rank's files of the current step's folder in `parent`.

        Nothing is rotated or pushed, and no rank waits for another.
        """
        trainer = self._trainer
        args = trainer.args
        folder = parent / layout.trainer_entry(trainer.state.global_step)
        with Patches() as patches, self._writing():
            patches.wrap(trainer, _compat.RUN_FOLDER, lambda *args, **kwargs: str(parent))
            patches.replace(args, _compat.OUTPUT_DIR, str(parent))
            patches.wrap(trainer, _compat.PUSH_CHECKPOINT, _do_nothing)
            patches.wrap(trainer, _compat.STORE_FLOS, _do_nothing)
            patches.replace(trainer.state, _compat.BEST_STEP, None)
            if is_guards_own:
                patches.replace(args, _compat.ONLY_MODEL, False)
                patches.replace(args, _compat.ON_EACH_NODE, False)
            if self._comm.lone_rank:
                patches.replace(args.distributed_state, _compat.PROCESS_INDEX, 0)
                for module in trainer.model.modules() if trainer.model else ():
                    if isinstance(module, PreTrainedModel):
                        patches.wrap(module, _compat.SAVES_HERE, lambda *args: True)
            is_writer = args.should_save
            _compat.save_checkpoint(trainer, self._trial)
        if not is_writer:
            return
        # These two were written with the patches in them.
        trainer.state.save_to_json(str(folder / _compat.STATE_FILE))
        if (folder / _compat.ARGUMENTS_FILE).exists():
            torch.save(args, folder / _compat.ARGUMENTS_FILE)
        if guard_state:
            processes = args.world_size
            notes: TrainerNotes = {"format": FORMAT, "guard": guard_state, "processes": processes}
            (folder / layout.TRAINER_NOTES).write_text(json.dumps(notes))

    def load_for_rollback(self, entry: Path) -> StoredGuard:
        """The schedule stays where it is, as it does when a snapshot comes back."""
        trainer = self._trainer
        assert trainer.optimizer is not None
        assert trainer.lr_scheduler is not None
        notes = _read_notes(entry)
        assert notes is not None
        scheduler = SavedStateDict(trainer.lr_scheduler, "device")
        rates = [
            {key: value for key, value in group.items() if key.endswith("lr")}
            for group in trainer.optimizer.param_groups
        ]
        try:
            _compat.load_training_state(trainer, entry)
        finally:
            scheduler.restore()
            for group, own in zip(trainer.optimizer.param_groups, rates, strict=True):
                group.update(own)
        return notes["guard"]

    def load_for_resume(self, entry: Path, controller: Controller) -> StoredGuard | None:
        """Takes the guard's part of a checkpoint, if it has one. The Trainer loads the rest."""
        notes = _read_notes(entry)
        if notes is None:
            return None
        controller.load_state_dict(notes["guard"])
        if notes["processes"] != self._comm.world_size:
            self._comm.warn(text.OTHER_WORLD, notes["processes"], self._comm.world_size)
        return notes["guard"]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        device = self._trainer.args.device
        live = rng.capture(device)
        self.is_writing = True
        try:
            rng.restore(self.rng_to_resume or live, device)
            yield
        finally:
            self.is_writing = False
            rng.restore(live, device)


def _read_notes(entry: Path) -> TrainerNotes | None:
    path = entry / layout.TRAINER_NOTES
    if not path.exists():
        return None
    notes: TrainerNotes = json.loads(path.read_bytes())
    check_format(notes.get("format"), FORMAT, path)
    return notes


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass
