"""The gate on a Trainer's own saves: none is corrupt or half written, and none costs a good one."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import nn
from transformers import Trainer

from lastgood.runtime.distributed import Communicator
from lastgood.runtime.patching import Patches
from lastgood.runtime.run import Run
from lastgood.storage import layout
from lastgood.storage.twin import Twin
from lastgood.torch.protect import suspects_in
from lastgood.transformers import _compat, hub
from lastgood.transformers.checkpoint_io import TrainerCheckpointIO


class _CheckpointRefused(Exception):
    """Takes the Trainer's loop past `on_save`, whose callbacks would look for the folder."""


class TrainerGate:
    """Checks every save of a Trainer. It stays on after `train`, and pickles with the Trainer.

    Args:
        private: The guard's folder, if it is on a filesystem.
    """

    def __init__(
        self,
        trainer: Trainer,
        run: Run,
        checkpoint_io: TrainerCheckpointIO,
        comm: Communicator,
        private: Path | None,
    ) -> None:
        self._trainer = trainer
        self._run = run
        self._checkpoint_io = checkpoint_io
        self._comm = comm
        self._private = private
        self._all_ranks_save = False
        self._earlier_best: tuple[Any, Any] = (None, None)  # ahead of this step's evaluation
        self._best_noted_at: tuple[int, int] | None = None
        patches = Patches(lasting=True)
        patches.wrap(trainer, _compat.SAVE_CHECKPOINT, self._around_save_checkpoint)
        patches.wrap(trainer, _compat.SAVE_MODEL, self._around_save_model)
        patches.wrap(trainer, _compat.WRITE_MODEL, self._around_write_model)
        patches.wrap(trainer, _compat.PUSH, self._around_push)

    # Checkpoints.

    @contextmanager
    def loops_own_saves(self) -> Iterator[None]:
        """A block in which the Trainer's loop evaluates and saves, as every rank does."""
        state = self._trainer.state
        if self._best_noted_at != (id(state), state.global_step):
            self._best_noted_at = id(state), state.global_step
            self._earlier_best = state.best_metric, state.best_global_step
        self._all_ranks_save = True
        try:
            yield
        except _CheckpointRefused:
            self._trainer.control.should_save = False
        finally:
            self._all_ranks_save = False

    def _around_save_checkpoint(
        self, save: Callable[..., None], model: nn.Module, trial: Any = None
    ) -> None:
        trainer = self._trainer
        if self._checkpoint_io.is_writing:
            save(model, trial)
            return
        state = trainer.state
        parent = _compat.run_folder(trainer, trial)
        target = parent / layout.trainer_entry(state.global_step)
        if self._refuses(str(target), self._all_ranks_save, with_optimizer=True):
            # The Trainer ranks a step before it saves it.
            if self._all_ranks_save:
                state.best_metric, state.best_global_step = self._earlier_best
                if trainer.control.should_save:
                    raise _CheckpointRefused
            return
        if self._all_ranks_save and trial is None:
            trainer.store_flos()
        best = parent / layout.trainer_entry(state.best_global_step or 0)
        if state.best_global_step and (best == target or best.exists()):
            state.best_model_checkpoint = str(best)
        is_collective = self._all_ranks_save or _compat.is_sharded(trainer)
        self._commit(target, self._comm if is_collective else Communicator())
        # Elsewhere, the Trainer may be within a step, or its other ranks may not be saving.
        if self._all_ranks_save and not trainer.args.save_only_model:
            self._run.gate.note_passed(target)
        if trainer.args.push_to_hub:
            with hub.leaving_out(self._private):
                _compat.push_checkpoint(trainer, target)
        if trainer.args.should_save:
            _compat.rotate(trainer, parent)

    def _commit(self, target: Path, comm: Communicator) -> None:
        """Each rank writes to a hidden folder. The writer takes in the others' random states.

        Shards are too large for that, so with those all ranks write to rank 0's.
        """
        is_shared = self._trainer.is_fsdp_enabled
        is_writer = comm.is_rank_zero or (self._trainer.args.should_save and not is_shared)
        guard_state = self._run.state_dict() if self._run.state.is_training else None

        def write(folder: Path) -> dict[Path, bytes]:
            self._checkpoint_io.write(folder.parent, guard_state, comm, is_guards_own=False)
            own = [] if is_writer or is_shared else filter(Path.is_file, folder.rglob("*"))
            return {path.relative_to(folder): path.read_bytes() for path in own}

        def publish(twin: Twin, shares: list[dict[Path, bytes]]) -> None:
            for name, content in (file for share in shares for file in share.items()):
                (twin.path / name).parent.mkdir(parents=True, exist_ok=True)
                (twin.path / name).write_bytes(content)
            twin.supersede(p for p in twin.target.glob("*") if layout.TRAINER_OWN.match(p.name))
            twin.publish(alone=not self._trainer.args.save_on_each_node)

        with ExitStack() as stack:
            twin = comm.on_each_rank(lambda: stack.enter_context(Twin(target)))
            folder = comm.all_gather(twin.path)[0] if is_shared else twin.path
            shares = comm.on_all_ranks(lambda: write(folder))
            comm.on_all_ranks(lambda: publish(twin, shares) if is_writer else None)

    # The model alone.

    def _around_save_model(
        self, save: Callable[..., None], output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        target = output_dir or self._trainer.args.output_dir
        if self._checkpoint_io.is_writing or not self._refuses(f"the model in {target}"):
            save(output_dir, *args, **kwargs)

    def _around_write_model(
        self, write: Callable[..., None], output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if self._checkpoint_io.is_writing or not self._trainer.args.should_save:
            write(output_dir, *args, **kwargs)
            return
        with Twin(Path(output_dir or str(self._trainer.args.output_dir))) as twin:
            twin.seed(twin.target.glob(_compat.MODEL_CARD), math.inf)  # PEFT adds to it
            write(str(twin.path), *args, **kwargs)
            if _weights_files(twin.path):
                # `from_pretrained` might open an older model that was split into other files.
                twin.supersede(_weights_files(twin.target))
            twin.publish(alone=not self._trainer.args.save_on_each_node)

    def _around_push(self, push: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._refuses("the model for the Hub"):
            return None
        with hub.leaving_out(self._private):
            return push(*args, **kwargs)

    def _refuses(self, target: str, together: bool = False, with_optimizer: bool = False) -> bool:
        """In a run, an error would end what a rollback can still save, so it raises only after."""
        trainer = self._trainer
        state = self._run.state
        together |= _compat.is_sharded(trainer)
        suspects = suspects_in(trainer.model, state.checker)
        if with_optimizer and not trainer.args.save_only_model:
            suspects += suspects_in({"optimizer": trainer.optimizer}, state.checker)
        return not self._run.gate.allows(suspects, target, together, raises=not state.is_training)


def _weights_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if _compat.WEIGHTS_FILE.fullmatch(path.name)]
