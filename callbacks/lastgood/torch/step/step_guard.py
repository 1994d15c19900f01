"""`StepGuard`: what a PyTorch front end tells about each step, and all that follows from it."""

import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from operator import itemgetter
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from lastgood.core.errors import TrainingHalted
from lastgood.core.incident import BadTensor, Incident
from lastgood.core.options import GuardOptions
from lastgood.detection.finite import FiniteChecker, Suspect
from lastgood.diagnosis.diagnoser import NoReplay
from lastgood.runtime.distributed import Communicator, WarnOnce
from lastgood.runtime.patching import Patches
from lastgood.runtime.protocols import CheckpointIO, GetProbe, Rejection, StepPlan
from lastgood.runtime.run import Run
from lastgood.runtime.run_state import RunStatus
from lastgood.storage.folder import Folder
from lastgood.torch import _compat, backward, distributed, fingerprint, unsupported
from lastgood.torch.backend import TorchBackend
from lastgood.torch.batch import TorchBatch
from lastgood.torch.checks.fused import FusedCheck
from lastgood.torch.checks.optimizer_state import OptimizerStateCheck
from lastgood.torch.checks.step_checks import StepChecks
from lastgood.torch.optimizers import inner_optimizers
from lastgood.torch.replay import isolation
from lastgood.torch.replay.runner import ReplayScript, TorchReplay
from lastgood.torch.state import Stateful, TrainingState
from lastgood.torch.step.attempt import Attempt, Closure
from lastgood.torch.step.copy_needs import CopyNeeds
from lastgood.torch.step.failures import Absorbed, FailureAnalysis
from lastgood.torch.step.late import LateMode
from lastgood.torch.step.phase import PhaseTracker, StepPhase
from lastgood.torch.step.probe import probe_of
from lastgood.torch.step.step_backup import CopyPolicy, StepBackup
from lastgood.torch.undo import repair, saved_state
from lastgood.torch.undo.attributes import SavedPlainAttributes
from lastgood.torch.undo.repair import CarriedStateHistory
from lastgood.torch.undo.saved_state import SavedBuffers, SavedGroup, SavedState, StateSnapshot
from lastgood.torch.undo.schedulers import SchedulerHold

_MAX_IDLE = 100  # attempts with a loss but no update, after which something must be wrong
_BASE_READ_INTERVAL = 10  # attempts between checks of a large frozen base
_MIN_COLLECTED = 2**20  # bytes of a state whose replays are worth a garbage collection
_ERROR_TIMEOUT_S = 10.0  # for the other ranks to raise too

log = logging.getLogger("lastgood")


class StepGuard:
    """Checks, vetoes and undoes the steps of one PyTorch run, and reports them to its run.

    For each step, a front end calls `begin` ahead of the forward pass, `judge` after the update,
    and `checkpoint_boundary` where the run could be resumed. If an exception comes between, it
    offers it to `absorb`, or calls `abort`. The update itself is guarded through a patch on
    `optimizer.step`.

    Args:
        get_state: Gives the live modules, optimizers and schedulers.

    Attributes:
        run: For all that is not part of a step, such as a resume or the last save.
        patches: A front end adds its own here, after `open`.
        on_update_outside_step, after_update: Hooks for a front end whose steps begin or end with
            a call to `optimizer.step`. The first is told whether that call has a closure.
        on_late_rejection: Called when `settle` rejects a step that `judge` had called healthy.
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
        self.replaying = False
        self.on_update_outside_step: Callable[[bool], None] | None = None
        self.after_update: Callable[[], None] | None = None
        self.on_late_rejection: Callable[[], None] | None = None
        # An all-reduce may still be writing to the gradients, and a late verdict outlasts a seal.
        self._check = FusedCheck(self.checker, may_seal=comm.world_size == 1 and not options.late)
        self._backend = TorchBackend(
            get_state, self._check, root.path if root else None, self._moments_stand_still
        )
        self.run = Run(
            root, options, self.checker, comm, self._backend, checkpoint_io, self.patches
        )
        self._options = options
        self._comm = comm
        self._get_state = get_state
        self._phase = PhaseTracker(self.run)
        self._attempt: Attempt | None = None  # from `begin` to `judge`
        self._schedulers = SchedulerHold()
        self._state_check = OptimizerStateCheck()
        self._copy_needs = CopyNeeds(options.low_memory, self.warn_once)
        self._late = LateMode(self.warn_once, comm.world_size > 1) if options.late else None
        self._unsettled: tuple[Attempt, TorchBatch, ReplayScript | str] | None = None
        self._late_incident: Incident | None = None
        self._carried = CarriedStateHistory()
        self._failures = FailureAnalysis(options, self.checker, self._backend, comm)
        self._observed: Literal["losses", "gradients"] | None = None
        self._rejected_in_a_row = 0
        self._rejected_attributes: list[SavedPlainAttributes] = []
        self._idle_attempts = 0
        self._writes: int | None = None  # to the trained weights, as the last step left them
        self._unreported: tuple[BadTensor, ...] = ()

    # The run.

    def open(self) -> None:
        """Locks the folder, and then patches the optimizers that there are so far."""
        self.run.directory.lock()
        self._patch_optimizers(self._get_state())

    def start(self) -> None:
        """Begins the run from the live state."""
        self.discard()
        self._carried = CarriedStateHistory()
        with self.run.starting():
            if distributed.current().world_size != self._comm.world_size:
                raise RuntimeError(
                    "The guard was made before torch.distributed was initialized, so its processes "
                    "would not agree on which steps to reject. Make it after init_process_group."
                )
            self.run.start()
            self._patch_optimizers(self._get_state())

    def save_last(self, reason: str, intact: bool = True, force: bool = False) -> None:
        """`Run.save_last`. If a rank is missing at the end, another saves alone."""
        met = self.run.save_last(reason, intact, force, self._mend)
        if not met and reason == "end" and intact and not self._backend.index().is_sharded:
            self._comm.warn("One process saves the state by itself.")
            self.leave_other_ranks(lambda: self.run.save_last(reason, force=force))

    def close(self) -> None:
        """Ends the run with no further save, and takes all patches off."""
        try:
            self.run.close()
        finally:
            self._unsettled = None
            self._carried = CarriedStateHistory()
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
    def is_unsettled(self) -> bool:
        """Whether the last step's verdict has yet to be read."""
        return self._unsettled is not None

    @property
    def step(self) -> int:
        """The index of the next attempt."""
        return self.run.state.step + self.is_unsettled

    @property
    def last_incident(self) -> Incident | None:
        """That of the last attempt, or of the one before if its verdict was late."""
        return self.run.state.last_incident or self._late_incident

    @property
    def micro_batches_done(self) -> int:
        return self._attempt.micro_batches_done if self._attempt else 0

    @property
    def optimizer_calls(self) -> list[int]:
        """For each of this step's calls to `optimizer.step`, that optimizer's position."""
        return self._attempt.called if self._attempt else []

    @property
    def losses_seen(self) -> int:
        return self._attempt.checks.losses_seen if self._attempt else 0

    @property
    def update_stands(self) -> bool:
        """Whether the step has made a whole update that `abort` could not take back."""
        if self._attempt:
            self._attempt.read_late_verdict()
        irreversible = self._attempt is not None and self._attempt.backup.irreversible
        return irreversible and self.phase is StepPhase.UPDATED

    def begin(self, earlier_state: SavedState | None = None) -> None:
        """Opens a step. `earlier_state` is for a step whose forward pass has already been made."""
        assert self._unsettled is None
        index = self._backend.index()
        incident = self.run.state.last_incident
        if incident is not self._late_incident:
            self._late_incident = None
        if incident and incident.origin and self._backend.total_nbytes() > _MIN_COLLECTED:
            gc.collect()  # or a replay's frames would keep its activations through this step
        plan = self.run.plan()
        if plan.first or index is not self._backend.planned_index:
            self._patch_optimizers(index.state)
            self._backend.plan_for(index)
            if not self._backend.fits_snapshots(index):
                self._state_check.reset()
                self.run.snapshots.reset()
        policy = self._copy_needs.policy_for_step(self._backend.total_nbytes)
        late_limits = self._late_limits(index.state, plan, policy)
        self._schedulers.save(index.state, verdict_is_late=late_limits is not None)
        while self._rejected_attributes:
            self._rejected_attributes.pop().delete_new_spoilt()
        index.plain_attributes.only_spoilt = self._rejected_in_a_row >= 2
        reads_base = self.run.state.step % _BASE_READ_INTERVAL == 0
        checks = StepChecks(
            index,
            self._check,
            self.checker,
            self._state_check,
            plan.wants_weight_norms,
            reads_base,
        )
        checks.add_bad(self._unreported)
        backup = StepBackup(index, policy, self._backend.before_write)
        if self._writes not in (None, backup.weights.writes_before):
            self.run.collapses.note_edit()
        if earlier_state:
            backup.also_undo(earlier_state)
        attempt = Attempt(
            index,
            checks,
            backup,
            self.run,
            self._phase,
            plan.lr_scale,
            distributed=self._comm.world_size > 1,
            late_limits=late_limits,
        )
        self._phase.advance(StepPhase.FORWARD_BACKWARD)
        self._attempt = attempt

    def observe_backward(self, losses: bool = True) -> None:
        """Takes the gradients from each backward pass until this micro-batch ends, and its loss."""
        self._observed = "losses" if losses else "gradients"
        backward.listen(self._on_backward)

    def add_loss(self, loss: Tensor, from_backward: bool = False) -> None:
        """`from_backward` is set for a loss as the backward pass gets it, after any scaling."""
        if self._attempt:
            self._attempt.checks.add_loss(loss, from_backward)

    def bad_gradients_were_dropped(self) -> bool:
        """Whether the recorded gradients were bad, and the live ones no longer are."""
        if not (self._attempt and self._attempt.checks.recorded_gradients_are_bad()):
            return False
        self._attempt.checks.record_gradients()
        return not self._attempt.checks.recorded_gradients_are_bad()

    def only_accumulated(self) -> bool:
        """Whether the step has so far made gradients, and no update by any means."""
        attempt = self._attempt
        if attempt is None or attempt.called or not attempt.checks.saw_backward:
            return False
        has_gradients = any(weight.grad is not None for weight in attempt.index.optimized)
        # To compare weights is to wait. It is needless where updates are known to pass the patch.
        may_bypass = self._copy_needs.updates_may_bypass
        return has_gradients and not (may_bypass and attempt.backup.weights.moved())

    def check_so_far(self) -> bool:
        """Whether the step is bad. If so, its buffers are put back. This waits for the device."""
        return self._attempt is not None and self._attempt.check_so_far()

    def would_reach_update(self, batch: TorchBatch, script: ReplayScript | str) -> bool | None:
        """For a bad step with no update: whether it makes one on finite values, if known."""
        with self._replaying() as attempt, suppress(Exception):
            attempt.backup.undo()
            replay = self._failures.replay(attempt, batch, script)
            if isinstance(replay, TorchReplay) and self._comm.world_size == 1:
                trial = replay.run_finite(to_the_end=False)
                return trial.reaches_update if trial else None
        return None

    def end_micro_batch(self) -> None:
        """Call between the micro-batches of a step."""
        self._stop_observing()
        if self._attempt:
            self._attempt.micro_batches_done += 1

    def absorb(
        self,
        error: BaseException,
        batch: TorchBatch,
        script: ReplayScript | str,
        has_template: bool,
        caught: bool = True,
    ) -> Absorbed | None:
        """Makes this a bad step, if NaN or Inf has caused `error`. Otherwise it must be raised.

        Args:
            has_template: The front end knows what the step's result looks like.
            caught: False if the error has already ended the user's loop.
        """
        if self._attempt is None:
            return None
        update_stands = self.update_stands
        with self._replaying() as attempt:
            absorbed = self._failures.test_error(
                attempt, error, batch, script, not has_template, update_stands
            )
        if absorbed is None or attempt.error is None:
            return None
        attempt.end_update(completed=False)
        alone = not attempt.all_ranks_know_it_is_bad and not self._comm.barrier(
            f"raised-{self.run.state.step}", _ERROR_TIMEOUT_S
        )
        if alone or not caught:
            summary = f"{attempt.error.summary}; that ends the run, and a resume goes on after it"
            attempt.error = attempt.error._replace(summary=summary)
        return absorbed._replace(alone=alone)

    def leave_other_ranks(self, end_step: Callable[[], object]) -> None:
        """Ends the run on a rank that has raised alone. `end_step` judges the step, and saves."""
        try:
            if self._comm.is_first_to(f"leave-{self.run.state.step}"):
                # Whatever still calls a collective fails, where it would wait for ever.
                with self._comm.alone(), isolation.without_collectives([]):
                    end_step()
        finally:
            self.close()

    def judge(self, batch: TorchBatch, script: ReplayScript | str, may_wait: bool = False) -> bool:
        """Accepts the step, or undoes and rejects it. Says whether it was healthy.

        Args:
            script: The way to run the step again for a diagnosis, or the reason why there is none.
            may_wait: A late verdict may wait for `settle`. Until then the step counts as healthy.
        """
        attempt = self._take_attempt()
        assert attempt is not None
        late = may_wait and attempt.has_unread_verdict
        if not late or attempt.backup.weights.written_outside_updates():
            return self._judge(attempt, batch, script)
        self._phase.advance(StepPhase.JUDGED)
        self._unsettled = attempt, batch, script
        return True

    def settle(self) -> None:
        """Reads a late verdict, if there is one. Call it ahead of `begin`, a validation or a save.

        A bad step that has already passed its checkpoint boundary passes it again, and may halt.
        """
        if self._unsettled is None:
            return
        (attempt, batch, script), self._unsettled = self._unsettled, None
        past_boundary = self.phase is StepPhase.IDLE
        weights = attempt.backup.weights
        edited = weights.written_outside_updates()
        weights.after_update()  # what the loop has written since is no part of the step
        self._phase.reopen()
        try:
            if not self._judge(attempt, batch, script):
                self._late_incident = self.run.state.last_incident
                if self.on_late_rejection:
                    self.on_late_rejection()
            if past_boundary and self.run.state.last_incident:
                self.run.end_step()
            if edited:
                self.run.collapses.note_edit()
        finally:
            if past_boundary:
                self._phase.end_step()

    def settle_after_error(self) -> None:
        """`settle` while an exception ends the run. A halt must not take that one's place."""
        with suppress(TrainingHalted):
            self.settle()

    def checkpoint_boundary(self, reason: str | None = None) -> None:
        """Ends a step that has been judged: snapshots and saves if that is due, or halts."""
        try:
            if self._unsettled and (reason or self.run.expects_boundary_work()):
                self.settle()
            if not self._unsettled:
                self.run.end_step(reason)
        finally:
            self._phase.end_step()

    def abort(self) -> bool:
        """Takes back a step that an exception cut short, and says whether that could be done."""
        attempt = self._take_attempt()
        try:
            if attempt is None:
                return True
            attempt.read_late_verdict()
            self._schedulers.restore()
            return attempt.backup.undo()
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
            self._backend.index(), low_memory=self._options.low_memory, plain_attributes=False
        )
        return SavedGroup(state, self._schedulers)

    def save_buffers(self) -> SavedBuffers:
        return SavedBuffers(self._backend.index().buffered, "device")

    def live_suspects(self) -> list[Suspect]:
        return self._backend.suspects()

    def live_tensors(self) -> list[Tensor]:
        return [tensor for _, tensor in self._backend.index().all_tensors()]

    def live_nbytes(self) -> int:
        return self._backend.total_nbytes()

    def digest(self) -> int:
        """A checksum of the weights, the buffers and the optimizers' state."""
        named = sorted(self._backend.index().all_tensors(), key=itemgetter(0))
        return fingerprint.of_tensors(tensor for _, tensor in named)

    def per_step_schedulers(self) -> list[Stateful]:
        return self._schedulers.per_step()

    def rewind_schedulers(self) -> None:
        """Takes back the scheduler steps that the loop has made since a rejected step."""
        if self.run.state.last_incident:
            self._schedulers.restore()

    def overdue_schedulers(self) -> list[Stateful]:
        """Those that the loop has yet to step for the last update."""
        return self._schedulers.overdue()

    @contextmanager
    def _replaying(self) -> Iterator[Attempt]:
        """A block in which the open step is set aside, so that a replay is no part of it."""
        attempt = self._take_attempt()
        assert attempt is not None
        self.replaying = True
        try:
            yield attempt
        finally:
            self.replaying = False
            self._attempt = attempt

    def _take_attempt(self) -> Attempt | None:
        attempt = self._attempt
        self._attempt = None
        self._stop_observing()
        return attempt

    def _stop_observing(self) -> None:
        if self._observed:
            self._observed = None
            backward.stop(self._on_backward)

    def _moments_stand_still(self) -> bool:
        return self._state_check.stands_still and not self._copy_needs.updates_may_bypass

    def _late_limits(
        self, state: TrainingState, plan: StepPlan, policy: CopyPolicy
    ) -> Mapping[str, float] | None:
        """The spike limits, if this step's verdict may be late. Not so right after an incident."""
        allowed = self._late and self._late.allows_step(state, policy > CopyPolicy.IF_RISKY)
        troubled = plan.collapsed or self.run.state.last_incident
        return plan.spike_limits if allowed and not troubled else None

    def _judge(self, attempt: Attempt, batch: TorchBatch, script: ReplayScript | str) -> bool:
        attempt.read_late_verdict()
        self._phase.advance(StepPhase.JUDGED)
        get_probe = partial(probe_of, attempt, batch, script, self._comm.world_size > 1)
        rejection = attempt.judge(not self._copy_needs.has_updated, get_probe)
        self._unreported = attempt.unreported
        self._copy_needs.learn_from(attempt)
        if rejection is None:
            self._accept(attempt, batch)
            self.run.review(get_probe)
        else:
            self._reject(attempt, rejection, batch, script, get_probe)
        self._writes = _compat.total_version(attempt.index.trainable)
        return rejection is None

    def _accept(self, attempt: Attempt, batch: TorchBatch) -> None:
        self._rejected_in_a_row = 0
        if attempt.updated:
            self._copy_needs.has_updated = True
            self._schedulers.note_update()
        if not self._options.low_memory:
            self._carried.add_healthy(self.run.state.step, attempt.backup.before_forward)
        idle = attempt.checks.losses_seen > 0 and not (attempt.called or attempt.bypassed)
        self._idle_attempts = self._idle_attempts + 1 if idle else 0
        if self._idle_attempts == _MAX_IDLE:
            log.warning(
                "No guarded optimizer has stepped in %d attempts. If another optimizer or a "
                "GradScaler is at work, lastgood must be given it too.",
                _MAX_IDLE,
            )
        norms = attempt.checks.weight_norms
        weight_norms = None if norms is None else lambda: norms
        self.run.accept(batch, attempt.stats, weight_norms, _names(attempt, attempt.called))

    def _reject(
        self,
        attempt: Attempt,
        rejection: Rejection,
        batch: TorchBatch,
        script: ReplayScript | str,
        get_probe: GetProbe,
    ) -> None:
        self._rejected_in_a_row += 1
        if self._late:
            self._late.note_rejection()
        self._rejected_attributes = attempt.backup.plain_attributes()
        self._state_check.reset()
        self._schedulers.restore()
        replay = self._failures.replay(attempt, batch, script)
        repaired = self._carried.repair(self.checker.ignores) if rejection.undone else ""
        if any(self._comm.all_gather(bool(repaired))) and not self._still_fails(replay):
            replay = NoReplay("the state was spoilt before the step began")
        rejection = rejection._replace(
            remark="; ".join(filter(None, (rejection.remark, repaired))),
            updaters=_names(attempt, attempt.failed_optimizers),
        )
        if not self.run.reject(rejection, batch, replay, get_probe):
            self._copy_needs.note_failed_undo()
        incident = self.run.state.last_incident
        if incident and incident.restored_step is not None:
            self._carried = CarriedStateHistory()
        elif attempt.error and attempt.checks.only_overflowed:
            # The error kept the scaler from doing so, and the next step would overflow too.
            for scaler in attempt.index.state.scalers:
                _compat.lower_loss_scale(scaler)
        self._check.forget_plans()
        self._schedulers.save(attempt.index.state)

    def _mend(self, snapshot: object) -> str:
        ignores = self.checker.ignores
        remarks = [self._carried.repair(ignores)]
        if isinstance(snapshot, StateSnapshot):
            remarks.append(repair.from_snapshot(snapshot, self._backend.index(), ignores))
        return "; ".join(filter(None, remarks))

    def _still_fails(self, replay: TorchReplay | NoReplay) -> bool:
        if isinstance(replay, NoReplay) or self._comm.world_size > 1 or not self._options.diagnose:
            return isinstance(replay, NoReplay)
        with suppress(Exception):
            return replay.fails({})
        return False

    def _before_join(self) -> None:
        """The start takes all ranks, and one may have no batch at all."""
        if self.run.state.status is RunStatus.NEW:
            self.start()
        if self.run.state.status is RunStatus.STARTED:
            self.run.plan()

    def _patch_optimizers(self, state: TrainingState) -> None:
        if self._comm.world_size > 1:
            unsupported.refuse_uneven_inputs(state.wrappers, self.patches, self._before_join)
        for optimizer in state.optimizers:
            inner = [o for o in inner_optimizers(optimizer) if o not in state.optimizers]
            for own in (optimizer, *inner):
                around = partial(self._on_optimizer_step, own, own is not optimizer)
                self.patches.wrap(own, _compat.OPTIMIZER_STEP, around)
            saves_only_its_own = type(optimizer).state_dict is Optimizer.state_dict
            if saves_only_its_own and any(o.state is not optimizer.state for o in inner):
                self.warn_once(
                    f"{type(optimizer).__name__} drives another optimizer, whose state its own "
                    "state_dict leaves out. That state is guarded, but is in no checkpoint unless "
                    "the guard is given the inner optimizer too."
                )

    @torch.compiler.disable(recursive=False)
    def _on_optimizer_step(
        self,
        optimizer: Optimizer,
        is_inner: bool,
        step: Callable[..., Any],
        closure: Closure | None = None,
        **kwargs: Any,
    ) -> Any:
        if self._observed is None and self.on_update_outside_step:
            self.on_update_outside_step(closure is not None)
        nested = is_inner and self._phase.current is StepPhase.UPDATING
        if self._attempt is None or nested:
            self._backend.before_write()
            return step(**kwargs) if closure is None else step(closure=closure, **kwargs)
        result = self._attempt.step_optimizer(optimizer, partial(step, **kwargs), closure)
        if self._late:
            self._late.note_update(optimizer)
        if self.after_update:
            self.after_update()
        return result

    def _on_backward(self, losses: list[Tensor], run_backward: Callable[[], None]) -> None:
        if self._observed == "losses":
            for loss in losses:
                self.add_loss(loss, from_backward=True)
        if self._attempt:
            self._attempt.checks.before_backward()
        run_backward()
        if self._attempt:
            self._attempt.checks.record_gradients()


def _names(attempt: Attempt, optimizers: Iterable[int]) -> tuple[str, ...]:
    """Failures are counted for each optimizer only where there are several."""
    if len(attempt.index.state.optimizers) == 1:
        return ()
    return tuple(f"optimizer {position}" for position in sorted(set(optimizers)))
