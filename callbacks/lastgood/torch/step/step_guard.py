"""`StepGuard`: what a PyTorch front end tells about each step, and all that follows from it."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lastgood.core.incident import BadTensor
from lastgood.core.options import GuardOptions
from lastgood.detection.finite import FiniteChecker
from lastgood.runtime.controller import Controller
from lastgood.runtime.distributed import Communicator, WarnOnce
from lastgood.runtime.patching import Patches
from lastgood.runtime.protocols import CheckpointIO
from lastgood.storage.folder import Folder
from lastgood.torch import _compat, backward, distributed
from lastgood.torch.backend import TorchBackend
from lastgood.torch.batch import TorchBatch
from lastgood.torch.checks.fused import FusedCheck
from lastgood.torch.checks.optimizer_state import OptimizerStateCheck
from lastgood.torch.checks.step_checks import StepChecks
from lastgood.torch.replay.runner import FailedStep, ReplayScript, make_replay
from lastgood.torch.state import Stateful, TrainingState
from lastgood.torch.step.attempt import Attempt, Closure, CopyPolicy
from lastgood.torch.step.phase import PhaseTracker, StepPhase
from lastgood.torch.undo import saved_state
from lastgood.torch.undo.saved_state import SavedGroup, SavedState
from lastgood.torch.undo.schedulers import SchedulerHold

_MAX_IDLE = 100  # attempts with a loss but no update, after which something must be wrong
# After a step that could not be undone.
_STRICTER = {CopyPolicy.IF_RISKY: CopyPolicy.ALWAYS, CopyPolicy.ALWAYS: CopyPolicy.BEFORE_FORWARD}

log = logging.getLogger("lastgood")


class StepGuard:
    """Checks, vetoes and undoes the steps of one PyTorch run, and reports them to its controller.

    For each step, a front end calls `begin` ahead of the forward pass, `judge` after the update,
    and `checkpoint_boundary` where the run could be resumed. If an exception comes between, it
    calls `abort`. The update itself is guarded through a patch on `optimizer.step`.

    Args:
        get_state: Gives the live modules, optimizers and schedulers.

    Attributes:
        controller: For all that is not part of a step, such as a resume or the last save.
        patches: A front end adds its own here, after `open`.
        on_update_outside_step, after_update: Hooks for a front end whose steps begin or end with
            a call to `optimizer.step`. The first is told whether that call has a closure.
    """

    def __init__(
        self,
        root: Folder | None,
        options: GuardOptions,
        comm: Communicator,
        get_state: Callable[[], TrainingState],
        checkpoint_io: CheckpointIO,
    ) -> None:
        self.checker = FiniteChecker(options.ignore)
        self.patches = Patches()
        self.warn_once = WarnOnce(comm)
        self.on_update_outside_step: Callable[[bool], None] | None = None
        self.after_update: Callable[[], None] | None = None
        self._check = FusedCheck(self.checker)
        self._backend = TorchBackend(get_state, self._check)
        self.controller = Controller(
            root, options, self.checker, comm, self._backend, checkpoint_io, self.patches
        )
        self._options = options
        self._comm = comm
        self._get_state = get_state
        self._phase = PhaseTracker(self.controller)
        self._attempt: Attempt | None = None  # from `begin` to `judge`
        self._schedulers = SchedulerHold()
        self._state_check = OptimizerStateCheck()
        self._copy_policy = CopyPolicy.NEVER if options.low_memory else CopyPolicy.IF_RISKY
        self._idle_attempts = 0
        self._unreported: tuple[BadTensor, ...] = ()

    # The run.

    def open(self) -> None:
        """Locks the folder, and then patches the optimizers that there are so far."""
        self.controller.open()
        self._patch_optimizers(self._get_state())

    def start(self) -> None:
        """Begins the run from the live state."""
        self.discard()
        with self.controller.starting():
            if distributed.current().world_size != self._comm.world_size:
                raise RuntimeError(
                    "The guard was made before torch.distributed was initialized, so its processes "
                    "would not agree on which steps to reject. Make it after init_process_group."
                )
            self.controller.start()
            self._patch_optimizers(self._get_state())

    def close(self) -> None:
        """Ends the run with no further save, and takes all patches off."""
        try:
            self.controller.close()
        finally:
            self._backend.release()
            self.discard()

    # One step.

    @property
    def phase(self) -> StepPhase:
        return self._phase.current

    @property
    def in_step(self) -> bool:
        """Whether a step has begun, and has not been judged."""
        return self._attempt is not None

    @property
    def micro_batches_done(self) -> int:
        return self._attempt.micro_batches_done if self._attempt else 0

    @property
    def optimizer_calls(self) -> int:
        return self._attempt.optimizer_calls if self._attempt else 0

    @property
    def update_stands(self) -> bool:
        """Whether the step has made a whole update that `abort` could not take back."""
        irreversible = self._attempt is not None and self._attempt.irreversible
        return irreversible and self.phase is StepPhase.UPDATED

    def begin(self, earlier_state: SavedState | None = None) -> None:
        """Opens a step. `earlier_state` is for a step whose forward pass has already been made."""
        index = self._backend.index()
        plan = self.controller.begin_step()
        if plan.first or index is not self._backend.planned_index:
            self._patch_optimizers(index.state)
            self._backend.plan_for(index)
            if not self._backend.fits_snapshots(index):
                self._state_check.reset()
                self.controller.reset_snapshots()
        self._schedulers.save(index.state)
        checks = StepChecks(
            index, self._check, self.checker, self._state_check, plan.wants_weight_norms
        )
        checks.bad.update((bad.name, bad) for bad in self._unreported)
        attempt = Attempt(
            index,
            checks,
            self.controller,
            self._phase,
            self._copy_policy,
            plan.lr_scale,
            distributed=self._comm.world_size > 1,
        )
        if earlier_state:
            attempt.also_undo(earlier_state)
        self._phase.advance(StepPhase.FORWARD_BACKWARD)
        self._attempt = attempt

    def observe_backward(self) -> None:
        """Takes this step's losses and gradients from `backward`, for a front end with no hooks."""
        backward.listen(self._on_backward)

    def add_loss(self, loss: Tensor, from_backward: bool = False) -> None:
        """`from_backward` is set for a loss as the backward pass gets it, after any scaling."""
        if self._attempt:
            self._attempt.checks.add_loss(loss, from_backward)

    def record_gradients(self) -> None:
        """Call ahead of anything that changes the gradients, such as clipping."""
        if self._attempt:
            self._attempt.checks.record_gradients()

    def bad_gradients_were_dropped(self) -> bool:
        """Whether the recorded gradients were bad, and the live ones no longer are."""
        if not (self._attempt and self._attempt.checks.recorded_gradients_are_bad()):
            return False
        self._attempt.checks.record_gradients()
        return not self._attempt.checks.recorded_gradients_are_bad()

    def end_micro_batch(self) -> None:
        """Call between the micro-batches of a step."""
        if self._attempt:
            self._attempt.end_micro_batch()

    def judge(self, batch: TorchBatch, script: ReplayScript | str) -> bool:
        """Accepts the step, or undoes and rejects it. Says whether it was healthy.

        `script` is the way to run the step again for a diagnosis, or the reason why there is none.
        """
        self._phase.advance(StepPhase.JUDGED)
        attempt = self._take_attempt()
        assert attempt is not None
        rejection = attempt.judge()
        self._unreported = attempt.unreported
        if attempt.copy_error:
            self.warn_once(
                f"Could not copy the state ahead of an update ({attempt.copy_error}). If such an "
                "update fails, the run goes back to the newest snapshot."
            )
        # An optimizer that steps twice in an attempt can be vetoed after it has changed the state.
        if attempt.optimizer_calls > 1 and self._copy_policy is CopyPolicy.IF_RISKY:
            self._copy_policy = CopyPolicy.ALWAYS
        if rejection is None:
            self._accept(attempt, batch)
            return True

        self._state_check.reset()
        self._schedulers.restore()
        failed = FailedStep(
            attempt.index.state,
            batch,
            attempt.checks.failed_phase if attempt.checks.bad else None,
            attempt.optimizer_calls,
            attempt.loss_came_late,
        )
        replay = make_replay(failed, script, self.checker, self._comm, self._options.low_memory)
        if not self.controller.reject(rejection, batch, replay):
            self._copy_policy = _STRICTER.get(self._copy_policy, self._copy_policy)
        self._check.forget_plans()
        self._schedulers.save(attempt.index.state)
        return False

    def checkpoint_boundary(self, reason: str | None = None) -> None:
        """Ends a step that has been judged: snapshots and saves if that is due, or halts."""
        try:
            self.controller.checkpoint_boundary(reason)
        finally:
            self._phase.end_step()

    def abort(self) -> bool:
        """Takes back a step that an exception cut short, and says whether that could be done."""
        attempt = self._take_attempt()
        try:
            if attempt is None:
                return True
            self._schedulers.restore()
            return attempt.undo()
        finally:
            self._phase.end_step()

    def discard(self) -> None:
        """Ends the step with no verdict and no undo, as when the data has run out."""
        self._take_attempt()
        self._phase.end_step()

    # Between steps.

    def save_side_state(self) -> SavedState:
        """A copy of what hooks may move with no optimizer: buffers, averages and schedulers."""
        state = saved_state.before_forward(
            self._backend.index(), low_memory=self._options.low_memory
        )
        return SavedGroup(state, self._schedulers)

    def rewind_schedulers(self) -> None:
        """Takes back the scheduler steps that the loop has made since a rejected step."""
        if self.controller.last_incident:
            self._schedulers.restore()

    def overdue_schedulers(self) -> list[Stateful]:
        """Those that the loop has yet to step for the last update."""
        return self._schedulers.overdue()

    def _take_attempt(self) -> Attempt | None:
        attempt = self._attempt
        self._attempt = None
        backward.stop(self._on_backward)
        return attempt

    def _accept(self, attempt: Attempt, batch: TorchBatch) -> None:
        if attempt.updated:
            self._schedulers.note_update()
        idle = attempt.checks.saw_loss and not attempt.optimizer_calls
        self._idle_attempts = self._idle_attempts + 1 if idle else 0
        if self._idle_attempts == _MAX_IDLE:
            log.warning(
                "No guarded optimizer has stepped in %d attempts. If another optimizer or a "
                "GradScaler is at work, lastgood must be given it too.",
                _MAX_IDLE,
            )
        norms = attempt.checks.weight_norms
        self.controller.accept(batch, attempt.stats, None if norms is None else lambda: norms)

    def _patch_optimizers(self, state: TrainingState) -> None:
        for optimizer in state.optimizers:
            around = partial(self._on_optimizer_step, optimizer)
            self.patches.wrap(optimizer, _compat.OPTIMIZER_STEP, around)

    @torch.compiler.disable(recursive=False)
    def _on_optimizer_step(
        self,
        optimizer: Optimizer,
        step: Callable[..., Any],
        closure: Closure | None = None,
        **kwargs: Any,
    ) -> Any:
        if self._attempt is None and self.on_update_outside_step:
            self.on_update_outside_step(closure is not None)
        if self._attempt is None:
            return step(**kwargs) if closure is None else step(closure=closure, **kwargs)
        result = self._attempt.step_optimizer(optimizer, partial(step, **kwargs), closure)
        if self.after_update:
            self.after_update()
        return result

    def _on_backward(self, losses: list[Tensor], run_backward: Callable[[], None]) -> None:
        run_backward()
        for loss in losses:
            self.add_loss(loss, from_backward=True)
        self.record_gradients()
