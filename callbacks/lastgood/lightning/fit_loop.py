"""Attempts in Lightning's fit loop: one for each accumulation window."""

import logging
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from lastgood.core.options import GuardOptions
from lastgood.lightning import ema, strategies
from lastgood.lightning._compat import FitLoopInternals
from lastgood.lightning.batch_recorder import BatchRecorder
from lastgood.lightning.checkpoint_io import LightningCheckpointIO
from lastgood.lightning.logged_metrics import SavedLoggedValues
from lastgood.lightning.resume import ResumeState
from lastgood.runtime.patching import Patches
from lastgood.runtime.protocols import PreparedSave
from lastgood.storage.folder import Folder
from lastgood.torch import backward
from lastgood.torch.state import TrainingState
from lastgood.torch.step.step_guard import Engine
from lastgood.torch.undo import saved_state

log = logging.getLogger("lastgood")


class FitEngine(Engine):
    """The verdict comes between the update and the schedulers, ahead of `on_train_batch_end`.

    Snapshots, saves and halts come after that hook, where a checkpoint resumes exactly.
    """

    framework = "lightning"
    position: ResumeState

    def __init__(
        self, root: Folder | None, settings: GuardOptions, trainer: Any, callback: Any
    ) -> None:
        super().__init__(root, settings)
        self.trainer = trainer
        self.module = trainer.lightning_module
        self.internals = FitLoopInternals(trainer)
        self.hooks = Patches()
        self.restoring = self.ended = False
        self.training = False
        self.tape = BatchRecorder(trainer, self.internals, settings.diagnose)
        self.checkpoints = LightningCheckpointIO(self, callback)
        self._callback = callback
        self._mid_window = self._concluded = self._saved_mid_epoch = False
        self._results: SavedLoggedValues | None = None
        self._after_verdict: saved_state.SavedState | None = None

    @property
    def active(self) -> bool:
        """The Tuner borrows the loop for its trials, with the callbacks taken off."""
        return self.training and any(c is self._callback for c in self.trainer.callbacks)

    def attach(self) -> None:
        self.position = ResumeState(self.trainer, self.internals, self.hooks)
        self.hooks.wrap(self.trainer.strategy, "on_train_batch_start", self.tape.step_begins)
        self.internals.wrap(
            self.hooks,
            batch=self._batch,
            schedulers=self._schedulers,
            after_batch=self._after_batch,
        )

    def start(self) -> None:
        self.checkpoints.blank_again()
        super().start()
        self.training = True
        self._mid_window = self._saved_mid_epoch = self.ended = False
        # Lightning puts SIGTERM off by itself, but not to the same step on every rank.
        several = self.run.team.size > 1
        self.signals.install((signal.SIGINT, signal.SIGTERM) if several else (signal.SIGINT,))
        self._publish()

    def detach(self) -> None:
        self.training = False
        self.stop()
        self.hooks.remove()
        self.run.release()
        self.tape.clear()
        self._results = self._after_verdict = None
        self.signals.uninstall()

    def end(self) -> None:
        self.ended = True
        if not self._saved_mid_epoch:
            self.run.endings.finish("end", force=True)

    def interrupt(self) -> None:
        """Saves the last finite state after an exception, if it is one that can be resumed."""
        resumable = self.position.stage is not None and not self.trainer.validating
        if self.attempt:
            resumable = self.abandon() and not self.trainer.validating
            self.position.rewind()
            if self._results:
                self._results.restore()
        elif self.position.stage == "epoch":
            resumable = self.internals.epoch_complete
        self._undo_late_changes()
        if resumable:
            self.run.endings.finish("interrupt")
        elif self._unsaved():
            self.position.stage = None
            log.warning(
                "The run stopped where it cannot be saved. Its newest checkpoint is %s.",
                self.run.record.latest() or "none at all",
            )

    def parts(self) -> TrainingState:
        trainer, module = self.trainer, self.module
        configured = [config.scheduler for config in trainer.lr_scheduler_configs]
        own = [
            v for v in vars(module).values() if isinstance(v, LRScheduler) and v not in configured
        ]
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        return TrainingState(
            {"": module},
            trainer.optimizers,
            schedulers=configured + own,
            hand_stepped=own if module.automatic_optimization else configured + own,
            scalers=[scaler] if scaler is not None and scaler.is_enabled() else [],
            shadows=ema.find(trainer),
            wrappers=[trainer.strategy.model],
        )

    def recall(self, entry: Path) -> dict[str, Any]:
        return self.checkpoints.recall(entry)

    def draft(self, detach: bool) -> PreparedSave:
        return self.checkpoints.draft(detach)

    def _unsaved(self) -> bool:
        self.run.saves.wait()
        return self.run.saves.saved_at != self.run.step

    def _batch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        if not self.active:
            original(fetcher)
            return
        if not self._mid_window:
            self.position.window_begins()
            self._results = SavedLoggedValues(self.trainer, self.internals)
            self.tape.clear()
            self.begin()
        if not self.module.automatic_optimization:
            backward.listen(self.on_backward)
        try:
            original(fetcher)
        except StopIteration:
            # The data ran out, or `on_train_batch_start` ended the epoch.
            if self._mid_window:
                self._conclude()
            self.attempt = None
            self._settle()
            raise
        finally:
            backward.stop(self.on_backward)
        self._settle()

    def _schedulers(
        self, original: Callable[..., None], interval: str, update_plateau_schedulers: bool
    ) -> None:
        """Lightning calls this first thing after a batch's optimization."""
        if self.active and interval == "step":
            if self.attempt and not update_plateau_schedulers:
                self._mid_window = self.internals.accumulating
                if self._mid_window:
                    self.attempt.mend()
                else:
                    self._conclude()
            if self.position.rejected:
                return
        original(interval, update_plateau_schedulers=update_plateau_schedulers)

    def _after_batch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        try:
            original(fetcher)
        except SystemExit:
            # Lightning raises its SIGTERM exception as the last thing there.
            if self.position.stage and self.trainer.received_sigterm:
                self.position.stage = "between"
            raise
        if self.position.stage:
            self.position.stage = "between"

    def _conclude(self) -> None:
        self.signals.hold()
        self._mid_window, self._concluded = False, True
        window, script = self.tape.recording()
        if strategies.flattens_weights(self.trainer.strategy):
            script = "steps are not replayed under FSDPStrategy"
        self.position.rejected = not self.conclude(window, script)
        self.position.stage = "batch"
        if self.position.rejected:
            self._after_verdict = saved_state.before_forward(
                self.inventory(), lean=self.run.settings.low_memory
            )
            self._publish()

    def _settle(self) -> None:
        if not self._concluded:
            return
        self._concluded = False
        self._undo_late_changes()
        # Lightning would count the epoch as done, and a longer run could not pick up from there.
        stopping = self.internals.stopping_mid_epoch
        terminated = self.run.team.size == 1 and self.trainer.received_sigterm
        self.run.settle("end" if stopping else "stop" if terminated else None)
        self._saved_mid_epoch = stopping and self.run.team.lead(lambda: not self._unsaved())
        self.signals.release()

    def _undo_late_changes(self) -> None:
        """`on_train_batch_end` hooks run for a rejected step too, and move averages and metrics."""
        if self._after_verdict and self._results:
            saved_state.SavedGroup(self._after_verdict, self.schedules, self._results).restore()
        self._after_verdict = None

    def _publish(self) -> None:
        counts = self.run.record.counts
        if not any(counts.values()):
            return
        self.trainer.progress_bar_metrics["skips"] = counts["skip"]
        metrics = {
            "lastgood/skips": counts["skip"],
            "lastgood/rollbacks": counts["rollback"],
            "lastgood/refused_saves": counts["refuse_save"],
            "lastgood/lr_scale": self.run.ladder.lr_scale,
        }
        for logger in self.trainer.loggers:
            logger.log_metrics(metrics, step=self.internals.logger_step)
