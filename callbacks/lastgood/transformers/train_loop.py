"""Maps the Trainer's loop to guarded steps: one for each accumulation window."""

import math
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from lastgood.core.batch import Draw
from lastgood.core.errors import SaveFailed, ending_with
from lastgood.core.options import GuardOptions
from lastgood.report.resume import line_with_rate
from lastgood.runtime import early_stop
from lastgood.runtime.run_state import RunStatus
from lastgood.storage import twin
from lastgood.storage.folder import Folder
from lastgood.storage.schema import EarlyStop
from lastgood.torch import _compat as torch_compat
from lastgood.torch import distributed, rng
from lastgood.torch.hyperparameters import Hyperparameters
from lastgood.torch.samples import SampleTracker
from lastgood.torch.state import TrainingState
from lastgood.torch.step.attempt import StepPhase
from lastgood.torch.step.step_guard import FrontEnd, StepGuard
from lastgood.transformers import _compat, hub, setups, shards
from lastgood.transformers.checkpoint_io import TrainerCheckpointIO
from lastgood.transformers.logged_lists import LoggedLists
from lastgood.transformers.logged_loss import LoggedLoss
from lastgood.transformers.save_gate import TrainerGate
from lastgood.transformers.side_modules import SideModules
from lastgood.transformers.window import TrainerWindow


class _LastListener(TrainerCallback):
    """Is added behind the user's callbacks, which may draw random numbers as an epoch begins."""

    def __init__(self, **hooks: Callable[..., None]) -> None:
        vars(self).update(hooks)

    def __getstate__(self) -> None:
        """A copy, in a pickled Trainer, does nothing."""


class GuardedTraining(FrontEnd):
    """The front end for one call to `Trainer.train`.

    A step is judged as `optimizer.step` returns, ahead of the scheduler. Its saves and its halt
    wait until the Trainer has logged and evaluated, and comes back for data: only from there does
    it resume exactly.

    Attributes:
        resumed_from: The checkpoint that the Trainer has loaded.
        path_was_given: The user has named that one.
        ignore_keys: The outputs that `train` was told to leave out of an evaluation.
        failed_save: The last one's error, which is raised once the Trainer's own work is done.
    """

    def __init__(
        self,
        root: Folder,
        options: GuardOptions,
        trainer: Trainer,
        trial: Any,
        resume_lr: float | None,
    ) -> None:
        self.is_open = False
        self.resumed_from: Path | None = None
        self.path_was_given = True
        self.ignore_keys: list[str] | None = None
        self.failed_save: SaveFailed | None = None
        self._root = root
        self._trainer = trainer
        self._trial = trial
        self._resume_lr = resume_lr
        self._comm = distributed.current()
        self._has_optimizer = False
        self._side_modules = SideModules(trainer, root.path)
        self._hyperparameters = Hyperparameters(
            self._get_state, self._comm, partial(line_with_rate, "transformers", str(root))
        )
        self._checkpoint_io = TrainerCheckpointIO(
            trainer, trial, self._comm, self._hyperparameters, self._side_modules, self._early_stop
        )
        self.guard = StepGuard(
            root, options, self._comm, self._get_state, self._checkpoint_io, self
        )
        self.run = self.guard.run
        self._gate = TrainerGate(trainer, self.run, self._checkpoint_io, self._comm, root.path)
        self._samples = SampleTracker(self.guard.patches, options.diagnose)
        self._fetched: tuple[list[tuple[object, Draw | None]], int] = [], 0  # for the next window
        self._signal_handlers = ExitStack()
        self._after_rejection: Callable[[], None] | None = None
        self._logged_loss = LoggedLoss(self._comm)
        self._logged_lists = LoggedLists(trainer)
        self._has_ended_epoch = False
        self._first_step = 0
        self._is_finished = False  # when it was resumed
        self._owes_evaluation = False
        self._stopped_in_step = False

    def _get_state(self) -> TrainingState:
        return setups.training_state(self._trainer, self._has_optimizer, self._side_modules)

    # The run.

    def open(self) -> None:
        """Locks the folder, and then patches the Trainer."""
        self.run.directory.lock()
        self.is_open = True
        patches = self.guard.patches
        trainer = self._trainer
        self._comm.on_rank_zero(self._tidy_output_dir)
        patches.wrap(trainer, _compat.LOAD_MODEL, self._checkpoint_io.around_load_model)
        patches.wrap(trainer, _compat.LOAD_OPTIMIZER, self._around_load_optimizer)
        patches.wrap(trainer, _compat.FETCH_WINDOW, self._around_fetch)
        patches.wrap(trainer, _compat.TRAINING_STEP, self._around_training_step)
        patches.wrap(trainer, _compat.AFTER_STEP, self._around_log_save_evaluate)
        if _compat.is_sharded_on_load(trainer):
            assert trainer.model is not None
            patches.defer(shards.taking_whole_weights(trainer.model).remove)

    def start(self) -> None:
        """Call once the optimizer is prepared, and any checkpoint loaded."""
        trainer = self._trainer
        run = self.run
        setups.require_supported(trainer)
        if not self._has_optimizer:
            self._has_optimizer = True
            self._hyperparameters.note_given()
        if self.resumed_from:
            notes = self._checkpoint_io.load_for_resume(self.resumed_from, run)
            stored = notes["guard"].get("settings") if notes else None
            self._hyperparameters.after_resume(stored, self._resume_lr)
            stop = notes.get("stopped") if notes else None
            self._owes_evaluation = notes is not None and _compat.owes_evaluation(trainer)
            limit = trainer.state.max_steps
            self._is_finished = trainer.state.global_step >= limit or early_stop.still_holds(
                stop, [None, limit], self.path_was_given, self._comm
            )
        run.state.settings = self._hyperparameters.in_force
        self.guard.start()
        # A checkpoint from without the guard has steps that it never saw.
        self._first_step = trainer.state.global_step
        run.state.step = self._first_step
        run.await_rest(True)
        self.guard.patches.wrap(trainer.optimizer, torch_compat.ACCELERATED_STEP, self._on_update)
        listener = _LastListener(
            on_train_begin=self._on_train_begin,
            on_epoch_begin=self._on_epoch_begin,
            on_epoch_end=self._on_epoch_end,
        )
        trainer.add_callback(listener)
        self.guard.patches.defer(partial(trainer.remove_callback, _LastListener))
        numbers = (signal.SIGTERM, signal.SIGINT)
        self._signal_handlers.enter_context(run.signals.installed(numbers))

    def on_exception(self, error: BaseException) -> None:
        """Saves the last finite state, unless a halt has done so."""
        run = self.run
        if run.state.in_forked_child or run.state.status is not RunStatus.RUNNING:
            return
        guard = self.guard
        run.await_rest(False)
        with self._signal_handlers.pop_all(), run.signals, ending_with(error):
            try:
                guard.settle(after_error=True)
                if guard.update_stands or guard.phase is StepPhase.JUDGED:
                    self.end_step_at_once()
                intact = guard.abort()
                if run.state.step > self._first_step:
                    guard.save_last("interrupt", intact)
            finally:
                self.close()

    def close(self, finished: bool = False) -> None:
        if not self.is_open or self.run.state.in_forked_child:
            return
        self.is_open = False
        with self._signal_handlers:
            self._fetched = [], 0
            self._after_rejection = None
            self._checkpoint_io.rng_to_resume = None
            self._checkpoint_io.streams.close()
            self._side_modules.close()
            torch_compat.mark_skipped(self._trainer.optimizer, False)
            self.guard.close(finished)

    def _around_load_optimizer(self, load: Callable[[Any], None], checkpoint: Any) -> None:
        if checkpoint is not None and not self._has_optimizer:
            self.resumed_from = Path(checkpoint)
            self._has_optimizer = True
            self._hyperparameters.note_given()
        with nullcontext() if checkpoint is None else self._checkpoint_io.loading(Path(checkpoint)):
            load(checkpoint)

    def _tidy_output_dir(self) -> None:
        """Comes ahead of the Trainer's own search for a checkpoint to resume."""
        twin.clear_debris(_compat.run_folder(self._trainer, self._trial))
        hub.ignore_for_good(Path(str(self._trainer.args.output_dir)), self._root.path)

    def _on_train_begin(self, *args: Any, train_dataloader: object, **kwargs: Any) -> None:
        self._side_modules.start()
        if self.resumed_from:
            self._checkpoint_io.finish_resume(self.resumed_from, train_dataloader)
            if self._owes_evaluation:
                self._evaluate_and_save(self.resumed_from)

    def _evaluate_and_save(self, checkpoint: Path) -> None:
        """Makes up for an evaluation that an error has cut short, and for the save behind it."""
        trainer = self._trainer
        _compat.load_random_state(trainer, checkpoint)
        self._checkpoint_io.rng_to_resume = rng.capture(trainer.args.device)
        _compat.evaluate_and_save(trainer, self._trial, self.ignore_keys)
        self._is_finished |= trainer.control.should_training_stop

    def _on_epoch_begin(self, *args: Any, train_dataloader: object, **kwargs: Any) -> None:
        self._has_ended_epoch = False
        self._rest()
        # A resume at the start of an epoch loads the random state before the loader is started.
        self._checkpoint_io.rng_to_resume = rng.capture(self._trainer.args.device)
        self._checkpoint_io.streams.begin_epoch()
        self._samples.follow(train_dataloader)

    def _on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self._has_ended_epoch = True

    def finish(self) -> None:
        """Makes the last save, ahead of the Trainer's own ending, which may load its best model."""
        if not self.is_open:
            return
        self._rest()
        with self.run.signals:
            try:
                self.guard.save_last("end", force=self._early_stop() is not None)
            except SaveFailed as error:
                self.failed_save = error
        self.close(finished=True)

    def _early_stop(self) -> EarlyStop | None:
        """At the end of each step, the Trainer asks for a stop too if that was the last."""
        state = self._trainer.state
        is_early = self._first_step < state.global_step < state.max_steps
        stops = self._trainer.control.should_training_stop and is_early
        if not stops or self.run.signals.has_delivered:
            return None
        return {"limits": [None, state.max_steps], "after_evaluation": not self._stopped_in_step}

    # One step.

    def _around_fetch(
        self, fetch: Callable[..., Any], batches: Iterator[Any], *args: Any, **kwargs: Any
    ) -> Any:
        trainer = self._trainer
        checkpoint_io = self._checkpoint_io
        self._rest()
        if (loader := _compat.loader_behind(batches)) is not None:
            self._samples.follow(loader)
        if self._is_finished:
            # The Trainer would train on each time that a finished run is resumed.
            trainer.control.should_training_stop = True
            batches = iter(())
        if checkpoint_io.streams.catch_up(batches) or checkpoint_io.rng_to_resume is None:
            checkpoint_io.rng_to_resume = rng.capture(trainer.args.device)
        draws: list[tuple[object, Draw | None]] = []

        def note(batch: object) -> object:
            draws.append((batch, self._samples.latest()))
            return batch

        window, items = fetch(map(note, checkpoint_io.streams.noting(batches)), *args, **kwargs)
        self._fetched = draws, len(window)
        if not window:
            checkpoint_io.rng_to_resume = None
        return window, items

    def _around_training_step(
        self,
        training_step: Callable[..., Tensor],
        model: nn.Module,
        inputs: Any,
        num_items_in_batch: Any = None,
    ) -> Tensor:
        guard = self.guard
        if guard.attempt:
            guard.end_micro_batch()
        else:
            self._logged_loss.begin_step()
            self._logged_lists.begin_step()
            self._side_modules.begin_step()
            guard.begin(TrainerWindow(guard.inventory, self._trainer, *self._fetched))
            self._fetched = [], 0
            self.run.signals.hold_handlers(True)
        assert guard.attempt and isinstance(guard.attempt.window, TrainerWindow)
        arguments = model, inputs, num_items_in_batch
        call = guard.attempt.window.describe_call(training_step, *arguments)
        guard.observe_backward()
        loss, absorbed = guard.call(call, partial(training_step, *arguments))
        if absorbed:
            loss = torch.tensor(math.nan, device=self._trainer.args.device)
            if self._trainer.accelerator.scaler:
                self._trainer.accelerator.scaler.scale(loss)  # or clipping would find it unused
        self._logged_loss.add(loss)
        return cast(Tensor, loss)

    def after_rollback(self) -> None:
        """A best checkpoint from the abandoned steps may have let rotation take the older one."""
        state = self._trainer.state
        best = state.best_model_checkpoint
        if best and not self._comm.on_rank_zero(Path(best).exists):
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None

    def on_late_rejection(self) -> None:
        self._logged_loss.reject_step()
        self._logged_lists.reject_step()

    def _on_update(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """The Trainer holds its scheduler for a step that Accelerate says was skipped."""
        optimizer = self._trainer.optimizer
        scaler = self._trainer.accelerator.scaler
        torch_compat.mark_skipped(optimizer, False)
        if self.guard.attempt and self.guard.attempt.error and scaler:
            torch_compat.forget_unscaling(scaler)  # it refuses to step with no gradients
        else:
            torch_compat.step_through_patches(optimizer, step, *args, **kwargs)
        if self.guard.attempt:
            overflowed = self._trainer.accelerator.optimizer_step_was_skipped
            healthy = self._judge(may_wait=True)
            torch_compat.mark_skipped(optimizer, overflowed or not healthy)

    def _judge(self, may_wait: bool = False) -> bool:
        self._checkpoint_io.rng_to_resume = None
        healthy = self.guard.finish(may_wait)
        if not healthy:
            self._logged_loss.reject_step()
            self._logged_lists.reject_step()
            self._after_rejection = self.guard.hold_side_state()
        return healthy

    def _around_log_save_evaluate(
        self,
        run: Callable[..., None],
        loss: Tensor,
        grad_norm: Any,
        model: nn.Module,
        trial: Any,
        epoch: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """The Trainer calls this after each step, and once more after each epoch."""
        trainer = self._trainer
        control = trainer.control
        if self.guard.phase is StepPhase.JUDGED:
            self._stopped_in_step = control.should_training_stop
        if control.should_log or control.should_evaluate or control.should_save:
            self.guard.settle()
        incident = self.run.state.last_incident
        self._undo_hooks_after_rejection()
        if self.guard.phase is StepPhase.JUDGED and not (incident and incident.action == "halt"):
            self.guard.end_step()
        self._checkpoint_io.is_evaluating = True
        with self._gate.loops_own_saves():
            run(loss, None if incident else grad_norm, model, trial, epoch, *args, **kwargs)
        self._checkpoint_io.is_evaluating = False
        is_last_epoch = epoch + 1 >= trainer.state.num_train_epochs
        if self._has_ended_epoch and (is_last_epoch or trainer.control.should_training_stop):
            self.finish()

    def around_log(
        self, log: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any
    ) -> None:
        """`on_log` would come too late for the reporters, and for `log_history`.

        The user's own logs may name a loss alike, but lack the Trainer's other keys.
        """
        is_of_steps = logs.keys() >= {"loss", "learning_rate"} and not self.guard.attempt
        if is_of_steps or logs.keys() >= {"train_loss", "total_flos"}:
            self._logged_loss.correct(logs)
            self._logged_lists.leave_out_rejected()
        if is_of_steps:
            logs.update(self.run.state.metrics)
        log(logs, *args, **kwargs)

    def _undo_hooks_after_rejection(self) -> None:
        """`on_step_end` hooks run for a rejected step too, and move averages of the weights."""
        if self._after_rejection:
            self._after_rejection()
        self._after_rejection = None

    def _rest(self) -> None:
        """Raises a halt, makes the save that is due, and lets a signal act."""
        if self.guard.attempt:
            # A callback has ended the epoch within a window.
            self.guard.discard()
        if self.guard.phase is StepPhase.JUDGED:
            self.guard.end_step()
        self.guard.settle()
        self.run.rest()

    def end_step_at_once(self) -> None:
        """Does what the Trainer has left undone of a step, without its callbacks."""
        trainer = self._trainer
        if self.guard.attempt:
            self._judge()
        if trainer.state.global_step < self.run.state.step:
            skipped = trainer.accelerator.optimizer_step_was_skipped
            if trainer.lr_scheduler and not (skipped or self.run.state.last_incident):
                with suppress(TypeError):  # a scheduler that takes a metric is not due
                    trainer.lr_scheduler.step()
            trainer.state.global_step += 1
        self._undo_hooks_after_rejection()
        self.guard.end_step("interrupt")
