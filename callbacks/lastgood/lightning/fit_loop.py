"""Maps the events of Lightning's fit loop to guarded steps: one for each accumulation window."""

import logging
import math
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lastgood.core.errors import SaveFailed, ending_with
from lastgood.core.options import GuardOptions
from lastgood.lightning import _compat, copied_weights, gradients, hparams, logged_metrics, setups
from lastgood.lightning._compat import FitLoopInternals
from lastgood.lightning.checkpoint_io import LightningCheckpointIO
from lastgood.lightning.resume import ResumeState
from lastgood.lightning.save_gate import SaveGate
from lastgood.lightning.window import BatchSources, LightningWindow
from lastgood.report import text
from lastgood.report.resume import line_with_rate
from lastgood.runtime import early_stop
from lastgood.runtime.capture import Capture
from lastgood.runtime.run_state import RunStatus
from lastgood.storage.folder import Folder
from lastgood.storage.schema import EarlyStop, LightningNotes
from lastgood.torch import digest, distributed
from lastgood.torch.capture import entries
from lastgood.torch.hyperparameters import Hyperparameters
from lastgood.torch.results import ResultTemplate
from lastgood.torch.step.attempt import Attempt, StepPhase
from lastgood.torch.step.step_guard import FrontEnd, StepGuard
from lastgood.torch.window import is_rerunning

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer

_BATCH_END = ("on_train_batch_end",)
_MAX_WINDOW = 1024  # batches that manual optimization may accumulate in one step

log = logging.getLogger("lastgood")


class GuardedFit(FrontEnd):
    """The front end for one Trainer and module. A second `fit` opens it again.

    A step is judged between the update and the schedulers, ahead of `on_train_batch_end`. Its
    end comes after that hook, where a checkpoint resumes exactly.
    """

    def __init__(
        self,
        root: Folder | None,
        options: GuardOptions,
        trainer: "Trainer",
        callback: "Callback",
        resume: bool,
        resume_lr: float | None,
    ) -> None:
        self.trainer = trainer
        self.module = trainer.lightning_module
        self._callback = callback
        self._comm = distributed.current()
        self._internals = FitLoopInternals(trainer)
        self._diagnoses = options.diagnose
        self._sources: BatchSources | None = None
        self._batch: tuple[object, int] = (None, 0)
        self._resume = ResumeState(
            self._internals, self._before_batch_end, self._keeping_loaded_state
        )
        get_state = partial(setups.training_state, trainer, self.module)
        self._hyperparameters = Hyperparameters(
            get_state, self._comm, partial(line_with_rate, "lightning", str(root))
        )
        self._checkpoint_io = LightningCheckpointIO(
            self._internals, self._resume, self._comm, self._hyperparameters
        )
        self.guard = StepGuard(root, options, self._comm, get_state, self._checkpoint_io, self)
        self.run = self.guard.run
        self._signal_handlers = ExitStack()
        self._resumes_by_itself = resume and root is not None
        self._resume_lr = resume_lr
        self._is_resumed = False
        self._loaded_notes: LightningNotes | None = None
        self._loaded_attributes: list[str] = []  # of the module
        self._first_global_step = 0  # of the open window
        self._accumulates_by_hand = False
        self._used_gradients: dict[int, object] = {}  # their versions, by optimizer
        self._ran_to_end = False
        self._saved_mid_epoch = False
        self._stopped_in_step = False
        self._failed_save: SaveFailed | None = None
        self._restore_logged: Callable[[], None] = lambda: None
        self._after_rejection: list[Callable[[], None]] = []
        self._before_validation: Capture | None = None
        self._weights_before_validation: int | None = None  # a digest
        self._saved_in_hooks: int | None = None  # a digest of the state
        self._outputs = ResultTemplate({"loss": torch.tensor(math.nan)})
        self._logged_counters: dict[str, float] = {}
        self._logged_step = 0

    @property
    def _active(self) -> bool:
        """The Tuner borrows the loop for its trials, with the callbacks taken off."""
        training = self.run.state.is_training
        return training and any(c is self._callback for c in _compat.callbacks(self.trainer))

    # The fit.

    def open(self) -> None:
        """Locks the folder, and then patches the Trainer."""
        trainer = self.trainer
        if self._comm.world_size != trainer.world_size:
            raise NotImplementedError(
                f"lastgood cannot guard {type(trainer.strategy).__name__}: its processes are "
                "not those of torch.distributed, so they could not agree on a step."
            )
        self._is_resumed = False
        self._loaded_notes = None
        self.run.directory.lock()
        patches = self.guard.patches
        self._resume.attach(patches)
        if self._diagnoses:
            self._sources = BatchSources(self._internals, patches)
        patches.wrap(trainer.precision_plugin, _compat.CONVERT_INPUT, self._around_input)
        self._internals.wrap(patches, _compat.RESTORE, self._around_restore)
        self._internals.wrap(patches, _compat.LOADERS_MADE, self._around_loaders_made)
        self._internals.wrap(patches, _compat.BATCH, self._around_batch)
        self._internals.wrap(patches, _compat.SCHEDULERS, self._around_schedulers)
        for point in (_compat.AUTOMATIC_STEP, _compat.MANUAL_STEP):
            self._internals.wrap(patches, point, self._around_optimization)
        # The gate keeps itself on the Trainer.
        SaveGate(trainer, self.run, self._checkpoint_io.suspects, self._callback_saving)

    def close(self, finished: bool = False) -> None:
        with self._signal_handlers:
            self._restore_logged = lambda: None
            self._after_rejection = []
            self._before_validation = None
            self.guard.close(finished)

    def on_fit_start(self) -> None:
        self._hyperparameters.note_given()

    def on_train_start(self) -> None:
        if notes := self._loaded_notes:
            self._checkpoint_io.finish_loading(notes)
        if self._is_resumed:
            stored = notes["guard"].get("settings") if notes else None
            given = self._hyperparameters.in_force  # with any group that fine-tuning has put back
            self._hyperparameters.after_resume(stored and given | stored, self._resume_lr)
        saved_hparams = hparams.flatten(hparams.live(self.trainer))
        self.run.state.settings = self._hyperparameters.in_force | saved_hparams
        self.guard.start()
        self._ran_to_end = False
        self._saved_mid_epoch = False
        self._stopped_in_step = False
        self._signal_handlers.enter_context(self._handling_signals())
        self._logged_counters = {}
        self._log_counters()

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == "fit":
            if self.guard.attempt:  # within a window, a micro-batch may have spoilt the buffers
                self.guard.attempt.check_so_far()
            inventory = self.guard.inventory
            buffers = partial(entries.Buffers, inventory.index().buffered)
            self._before_validation = inventory.copy_or_not(lambda to: [buffers(to)], "device")

    def on_validation_end(self) -> None:
        saved = self._before_validation
        self._before_validation = None
        spoilt = entries.repair(saved, self.run.state.checker.ignores) if saved else []
        if spoilt:
            log.warning(
                "Validation after %d steps put NaN or Inf into %s, now undone. A validation batch "
                "is probably bad, and the module that has them is in training mode.",
                self.run.state.step,
                ", ".join(spoilt),
            )
        if self._active and self._resume.stage == "batch":
            self._resume.stage = "validated"

    def on_train_epoch_end(self) -> None:
        self._resume.stage = "epoch"

    def on_train_end(self) -> None:
        """A failure is raised later, so that the other callbacks still make their own saves."""
        if self._active:
            self._ran_to_end = True
            self.run.saves.drop_reserve()
            try:
                self.guard.save_last("end", force=not self._saved_mid_epoch)
            except SaveFailed as failure:
                self._failed_save = failure

    def teardown(self) -> None:
        failure, self._failed_save = self._failed_save, None
        self.close(finished=True)
        if failure:
            raise failure

    def on_exception(self, exception: BaseException) -> None:
        """Saves the last finite state if it can be resumed, unless a halt has done so."""
        self._failed_save = None
        if self.run.state.in_forked_child:
            return
        with self._signal_handlers.pop_all(), self.run.signals, ending_with(exception):
            try:
                self.guard.settle(after_error=True)
                if self._active:
                    self._save_after_exception()
            finally:
                self.close()

    def _handling_signals(self) -> AbstractContextManager[None]:
        numbers: list[int] = [signal.SIGINT]
        requeue = _compat.requeue_signal(self.trainer)
        if requeue and callable(signal.getsignal(requeue)):
            numbers.append(requeue)
        if self._comm.world_size == 1:
            return self.run.signals.installed(numbers)
        # Lightning puts SIGTERM off by itself, but not to the same step on every rank.
        handler = _compat.local_sigterm_handler(self.trainer)
        return self.run.signals.installed([*numbers, signal.SIGTERM], {signal.SIGTERM: handler})

    def _save_after_exception(self) -> None:
        guard = self.guard
        resume = self._resume
        state = self.run.state
        if self._internals.in_epoch_end_hooks:
            resume.stage = "epoch"
        elif not self.trainer.validating and (resume.stage or state.saved_step == state.step):
            self.run.saves.drop_reserve()
        resumable = resume.stage is not None
        if guard.attempt:
            guard.attempt.reset_interrupted_step()
            resumable = guard.abort()
            resume.rewind()
            self._restore_logged()
        elif self._before_validation:
            self._before_validation.restore()
        if self.trainer.validating:
            # A callback may have put an average in the place of the weights.
            resumable &= self._weights_before_validation == self._digest_of_weights()
        self._undo_hooks_after_rejection()
        if resumable or self.run.saves.has_reserve:
            guard.save_last("interrupt")
        elif not self.run.saves.is_saved():
            self._resume.stage = None
            log.warning(
                "The run stopped where it cannot be saved. %s.",
                text.newest_checkpoint(self.run.directory.latest_checkpoint()),
            )

    def _digest_of_weights(self) -> int:
        return digest.of_tensors(self.module.parameters())

    # The Trainer's checkpoints.

    def callback_state(self) -> dict[str, Any]:
        if self.run.state.status is RunStatus.NEW:
            return dict(self._loaded_notes or {})
        self.guard.settle()
        state = self.run.state_dict()
        return dict(self._checkpoint_io.callback_state(state, self._early_stop()))

    @contextmanager
    def _callback_saving(self) -> Iterator[None]:
        """Among a rejected step's hooks, a save must not hold what is taken back behind them."""
        with ExitStack() as stack:
            if self._after_rejection:
                stack.callback(logged_metrics.hold(self._internals))  # for the loggers
            for undo in self._after_rejection:
                undo()
            stack.enter_context(self._checkpoint_io.saving())
            yield

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._resume.amend(checkpoint)
        # Lightning calls the module's hook behind those of all callbacks.
        if self._internals.in_batch_end_hooks and _compat.overrides(self.module, _BATCH_END):
            self._saved_in_hooks = self._digest_of_state()

    def _was_saved_too_early(self) -> bool:
        """Whether this batch's hooks have changed the state since the Trainer saved it."""
        saved = self._saved_in_hooks
        if saved is None or saved == self._digest_of_state():
            return False
        self.guard.warn_once(
            "The module's on_train_batch_end changes the state after a callback has saved it, so a "
            "resume from such a checkpoint lacks that change. One from LastGood's own does not."
        )
        return True

    def _digest_of_state(self) -> int:
        inventory = self.guard.inventory
        return digest.of_state([inventory.digest(), inventory.rate()])

    def _early_stop(self) -> EarlyStop | None:
        trainer = self.trainer
        if not trainer.should_stop or self.run.signals.has_delivered:
            return None
        in_step = self._stopped_in_step or self._resume.stage == "batch"
        stop: EarlyStop = {"limits": self._limits(), "after_evaluation": not in_step}
        return None if _compat.is_out_of_time(trainer) else stop

    def _limits(self) -> list[float | None]:
        return [self.trainer.max_epochs, self.trainer.max_steps]

    def _around_restore(
        self, restore: Callable[..., None], path: str | Path | None, *args: Any, **kwargs: Any
    ) -> None:
        # After a `fit` that ran to its end, the next goes on from the weights in memory.
        given = path
        if self._resumes_by_itself and not (self._ran_to_end or _compat.is_tuning(self.trainer)):
            path = self._checkpoint_io.choose_resume_path(path, self.run)
        before = dict(vars(self.module))
        self._checkpoint_io.restore(restore, path, *args, **kwargs)
        self._loaded_attributes = [
            k for k, v in vars(self.module).items() if before.get(k) is not v
        ]
        if checkpoint := self._internals.loaded_checkpoint:
            self._is_resumed = True
            notes = self._loaded_notes = self._checkpoint_io.load_for_resume(checkpoint, self.run)
            stop = notes.get("stopped") if notes else None
            if early_stop.still_holds(stop, self._limits(), path == given, self._comm):
                self.trainer.should_stop = True

    def _keeping_loaded_state(self) -> AbstractContextManager[None]:
        inventory = self.guard.inventory
        return setups.keeping_loaded_state(self.trainer, inventory, self._loaded_attributes)

    def _around_loaders_made(self, load_states: Callable[[], None]) -> None:
        load_states()
        self._resume.before_new_loaders_start()
        if self._sources:
            self._sources.follow_loader()

    # One step.

    def _around_batch(self, run_batch: Callable[[object], None], fetcher: object) -> None:
        if not self._active:
            run_batch(fetcher)
            return
        self._saved_in_hooks = None
        guard = self.guard
        if guard.attempt:
            self._resume.begin_batch(begins_window=False)
        elif guard.phase is StepPhase.IDLE:
            guard.settle()
            self.run.saves.drop_reserve()
            self._resume.begin_batch(begins_window=True)
            self._first_global_step = self.trainer.global_step
            self._restore_logged = logged_metrics.hold(self._internals)
            guard.begin(LightningWindow(guard.inventory, self._internals))
            self.run.signals.hold_handlers(True)
        try:
            run_batch(fetcher)
        except StopIteration:
            # The data ran out, or `on_train_batch_start` ended the epoch.
            if guard.attempt and guard.attempt.micro_batches_done:
                self._judge()
            self._after_hooks()
            raise
        self._after_hooks()
        self._before_batch_end()

    def _around_input(self, convert: Callable[[object], object], batch: object) -> object:
        """This is the first thing that happens to a batch."""
        if self.trainer.training and not is_rerunning():
            self._resume.note_batch(batch)
            if self._sources:
                self._sources.before_hooks(batch)
        return convert(batch)

    def on_train_batch_start(self, batch: object, batch_idx: int) -> None:
        self._batch = batch, batch_idx

    def on_before_backward(self, loss: Tensor) -> None:
        if self.guard.attempt:
            self.guard.attempt.checks.add_loss(loss, from_backward=True)

    def _around_optimization(self, optimize: Callable[..., object], *args: object) -> object:
        """Runs `training_step`, the backward pass and the update. NaN may make any raise."""
        guard = self.guard
        window = guard.attempt and guard.attempt.window
        if not isinstance(window, LightningWindow) or window.is_making_again:
            return optimize(*args)
        if not self.module.automatic_optimization:
            guard.observe_backward()
        elif not self._internals.accumulating:
            # `on_before_backward` gives the loss, and a bad gradient lasts to the window's end.
            guard.observe_backward(losses=False)
        (batch, index), self._batch = self._batch, (None, 0)
        call = window.describe_call(batch, index, self._sources)
        return guard.call(call, partial(optimize, *args), self._outputs)[0]

    def after_rollback(self) -> None:
        setups.forget_removed_checkpoints(self.trainer)

    def after_error(self) -> None:
        self._internals.finish_optimization()

    def end_step_at_once(self) -> None:
        self._internals.count_batch_as_processed()
        self._judge()
        self._undo_hooks_after_rejection()
        self.guard.end_step("interrupt")

    def _around_schedulers(
        self, step_schedulers: Callable[..., None], interval: str, update_plateau_schedulers: bool
    ) -> None:
        """Lightning steps most schedulers straight after a batch's optimization.

        Those that look for a plateau are the last thing of a batch, behind its validation.
        """
        per_step = interval == "step" and self._active
        if per_step and self.guard.attempt and not update_plateau_schedulers:
            if self._internals.accumulating or self._only_accumulated(self.guard.attempt):
                self.guard.end_micro_batch()
                self._resume.end_batch(rejected=False, waiting=range(len(self.trainer.optimizers)))
            else:
                self._judge(may_wait=not self.trainer.is_last_batch)
        if not (per_step and self._resume.rejected):
            step_schedulers(interval, update_plateau_schedulers=update_plateau_schedulers)
        if per_step and update_plateau_schedulers and self._resume.stage:
            self._resume.stage = "between"
        elif interval == "epoch" and update_plateau_schedulers:  # behind the epoch's last hooks
            self._resume.switches.note()

    def _only_accumulated(self, attempt: Attempt) -> bool:
        """Whether manual optimization has left this batch's gradients for a later one's update."""
        # `global_step` also counts an update that a loss scaler has left out.
        has_stepped = self.trainer.global_step != self._first_global_step
        if self.module.automatic_optimization or has_stepped or attempt.error:
            return False
        is_last = self._internals.ends_epoch or attempt.micro_batches_done >= _MAX_WINDOW
        if is_last or not attempt.has_only_accumulated():
            return False
        if not self._accumulates_by_hand:
            # A step may also leave out its own update when it sees NaN.
            self._accumulates_by_hand = not any(self._comm.all_gather(attempt.check_so_far()))
        return self._accumulates_by_hand

    def _judge(self, may_wait: bool = False) -> None:
        attempt = self.guard.attempt
        assert attempt is not None
        rejected = not self.guard.finish(may_wait)
        # Only manual optimization can leave gradients for the next window.
        is_clear = rejected or self.module.automatic_optimization or attempt.bypassed
        self._resume.end_batch(rejected, () if is_clear else self._waiting(attempt.called))
        if rejected:
            averages = copied_weights.hold_averages(self.trainer, self.guard.inventory)
            self._after_rejection = [averages, self.guard.hold_side_state(), self._restore_logged]
        self._log_counters()

    def _waiting(self, stepped: list[int]) -> list[int]:
        """The optimizers whose gradients have changed since their last update, by position."""
        now = [*map(gradients.versions, self.trainer.optimizers)]
        self._used_gradients |= {position: now[position] for position in stepped}
        return [p for p, versions in enumerate(now) if versions != self._used_gradients.get(p)]

    def on_late_rejection(self) -> None:
        self._resume.rejected = True
        self._restore_logged()
        self._log_counters()

    def _after_hooks(self) -> None:
        """Ends the step, if this batch was its last."""
        guard = self.guard
        self._stopped_in_step = self.trainer.should_stop
        # The guard then saves a newer checkpoint, but not where one rank may have saved alone.
        is_stale = self._was_saved_too_early() and self._comm.world_size == 1
        if guard.attempt and guard.attempt.called:  # from `on_train_batch_end`
            self._judge()
        if guard.phase is not StepPhase.JUDGED:
            if not (guard.attempt and guard.attempt.micro_batches_done):
                guard.discard()  # there was no batch after all
            return
        self._undo_hooks_after_rejection()
        # Lightning would count the epoch as done, and a longer run could not pick up from there.
        stopping = self._internals.stopping_mid_epoch
        terminated = self._comm.world_size == 1 and self.trainer.received_sigterm
        reason = "end" if stopping else "stop" if terminated else None
        guard.end_step(reason or ("periodic" if is_stale else None))
        self._saved_mid_epoch = stopping and self._comm.on_rank_zero(self.run.saves.is_saved)

    def _before_batch_end(self) -> None:
        """A crash in validation or in an epoch's last hooks must not cost the steps before them."""
        validates = self._internals.validation_is_due
        if self.guard.is_unsettled and (validates or self._internals.ends_epoch):
            self.guard.settle()
        if not (self._active and (validates or self.trainer.is_last_batch)):
            return
        if self.trainer.enable_validation:
            self._weights_before_validation = self._digest_of_weights()
        if self._resume.stage == "batch":
            self._resume.hold()
            if not self.guard.attempt:
                self.run.rest(last_of_pass=not self.run.saves.is_current)

    def _undo_hooks_after_rejection(self) -> None:
        """`on_train_batch_end` hooks run for a rejected step too, and move averages and metrics."""
        while self._after_rejection:
            self._after_rejection.pop(0)()

    def _log_counters(self) -> None:
        """They are logged at the start, whenever a count changes, and at the Trainer's interval."""
        state = self.run.state
        counters = state.counters
        interval = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_due = interval and self.trainer.loggers and state.step % interval == 0
        if counters == self._logged_counters and (not is_due or state.step == self._logged_step):
            return
        self._logged_counters = counters
        self._logged_step = state.step
        if skips := state.counts["skip"]:
            self.trainer.progress_bar_metrics["skips"] = skips
        for logger in self.trainer.loggers:
            logger.log_metrics(state.metrics, step=self._internals.logger_step)
