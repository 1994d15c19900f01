"""`StepGuard`: what a PyTorch front end tells about each step, and all that follows from it.

A front end has a `CheckpointIO` and owns one of these. It calls

    at set-up                            `open`, and then patches through `patches`
    for a resume                         `run.directory.resume_point`, `run.load_state_dict`
    as training starts                   `start`
    before a step's first forward pass   `begin`, with a `TorchWindow`
    for each micro-batch                 `observe_backward`, `call`, `end_micro_batch`
    after the update, before schedulers  `finish`
    where a resume would be exact        `end_step`
    after an exception                   `abort`
    for the framework's own save         `run.gate.allows`, `run.gate.note_passed`
    at the end                           `save_last`, `close`
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lastgood.core.errors import TrainingHalted
from lastgood.core.incident import BadTensor, Incident
from lastgood.core.options import GuardOptions
from lastgood.detection.finite import FiniteChecker
from lastgood.runtime.distributed import Communicator, WarnOnce
from lastgood.runtime.patching import Patches
from lastgood.runtime.protocols import CheckpointIO
from lastgood.runtime.run import Run
from lastgood.runtime.run_state import RunStatus
from lastgood.storage.folder import Folder
from lastgood.torch import _compat, backward, distributed, unsupported
from lastgood.torch.capture.schedulers import SchedulerHold
from lastgood.torch.checks.exact import as_suspect
from lastgood.torch.checks.step_checks import STOPPED
from lastgood.torch.inventory import TorchInventory
from lastgood.torch.optimizers import inner_optimizers
from lastgood.torch.replay import isolation
from lastgood.torch.replay.finite_ops import StopNaN
from lastgood.torch.results import UNKNOWN, ResultTemplate
from lastgood.torch.state import TensorIndex, TrainingState
from lastgood.torch.step import failures
from lastgood.torch.step.attempt import Attempt, StepPhase
from lastgood.torch.step.failures import Absorbed
from lastgood.torch.step.judge import StepJudge
from lastgood.torch.step.late import Closure, LateMode
from lastgood.torch.window import RecordedCall, TorchWindow

_ERROR_TIMEOUT_S = 10.0  # for the other ranks to raise too

_moments_of = operator.attrgetter("state")


class FrontEnd:
    """What a `StepGuard` may tell or ask the loop that drives it. Each of these is optional."""

    def on_update_outside_call(self, has_closure: bool) -> None:
        """`optimizer.step` has been called, and no backward pass is being observed."""

    def after_update(self) -> None:
        pass

    def on_late_rejection(self) -> None:
        """`settle` has rejected a step that `finish` had called healthy."""

    def after_rollback(self) -> None:
        """A snapshot or a checkpoint has come back, with the scores that helpers had kept."""

    def after_error(self) -> None:
        """A call has raised because of a bad value, and the loop will go on as if it had not."""

    def end_step_at_once(self) -> None:
        """Finishes and saves the open step, with no hook that may wait for other ranks."""


class StepGuard:
    """Checks, vetoes and undoes the steps of one PyTorch run, and reports them to its `Run`.

    For each step, a front end calls `begin` ahead of the forward pass, `call` for each micro-batch,
    `finish` after the update, and `end_step` where the run could be resumed. It calls `abort` if an
    exception comes between. The update itself is guarded through a patch on `optimizer.step`.

    Args:
        get_state: Gives the live modules, optimizers and schedulers.

    Attributes:
        run: For all that is not part of a step, such as a resume or the last save.
        patches: A front end adds its own here, after `open`.
        attempt: From `begin` to `finish`.
    """

    def __init__(
        self,
        root: Folder | None,
        options: GuardOptions,
        comm: Communicator,
        get_state: Callable[[], TrainingState],
        checkpoint_io: CheckpointIO,
        front_end: FrontEnd | None = None,
    ) -> None:
        checker = FiniteChecker(options.ignore)
        folder = root.path if root else None
        self.inventory = TorchInventory(get_state, checker, folder, options.low_memory, comm)
        self.patches = Patches()
        self.run = Run(root, options, checker, comm, self.inventory, checkpoint_io, self.patches)
        self.inventory.on_trace = self.run.journal.record_trace
        self.schedulers = SchedulerHold()
        self.warn_once = WarnOnce(comm)
        self.phase = StepPhase.IDLE
        self.attempt: Attempt | None = None
        self._front_end = front_end or FrontEnd()
        self._judge = StepJudge(self.run, self.inventory, self.schedulers, self.warn_once, options)
        self._comm = comm
        self._get_state = get_state
        self._late = LateMode(self.warn_once, comm.world_size > 1) if options.late else None
        self._index: TensorIndex | None = None  # whose optimizers are patched
        self._takes_losses: bool | None = None  # None while no backward pass is observed
        self._unsettled: Attempt | None = None
        self._late_incident: Incident | None = None
        self._stopped: tuple[BadTensor, ...] = ()  # ahead of the next step's `begin`
        self._unreported: dict[str, BadTensor] = {}  # the last attempt's
        self._writes: int | None = None  # to the trained weights, as the last step left them
        self._moments: list[object] = []  # each optimizer's `state` then, which a load replaces

    # The run.

    def open(self) -> None:
        """Locks the folder, and then patches the optimizers that there are so far."""
        self.run.directory.lock()
        self._patch_optimizers(self._get_state())

    def start(self) -> None:
        """Begins the run from the live state."""
        self.discard()
        self._judge.forget()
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
        met = self.run.save_last(reason, intact, force, self._judge.mend)
        if not met and reason == "end" and intact and not self.inventory.index().is_sharded:
            self._comm.warn("One process saves the state by itself.")
            self._leave_other_ranks(lambda: self.run.save_last(reason, force=force))

    def close(self, finished: bool = False) -> None:
        """Ends the run with no further save, and takes all patches off."""
        try:
            self.run.close(finished)
        finally:
            self._unsettled = self._index = None
            self._moments = []
            self._judge.forget()
            self.discard()

    @property
    def step(self) -> int:
        """The index of the next attempt."""
        return self.run.state.step + self.is_unsettled

    @property
    def last_incident(self) -> Incident | None:
        """That of the last attempt, or of the one before if its verdict was late."""
        return self.run.state.last_incident or self._late_incident

    @property
    def is_unsettled(self) -> bool:
        """Whether the last step's verdict has yet to be read."""
        return self._unsettled is not None

    @property
    def update_stands(self) -> bool:
        """Whether the step has made a whole update that `abort` could not take back."""
        if self.attempt:
            self.attempt.read_late_verdict()
        return bool(self.attempt and self.attempt.irreversible and self.phase is StepPhase.UPDATED)

    # One step.

    def begin(self, window: TorchWindow) -> Attempt:
        """Opens a step. If its forward pass is already made, the window says what came before."""
        if self.phase is not StepPhase.IDLE or self._unsettled:
            raise RuntimeError(f"A guarded step cannot begin while the last is {self.phase.name}.")
        run = self.run
        inventory = self.inventory
        index = inventory.index()
        incident = run.state.last_incident
        if incident is not self._late_incident:
            self._late_incident = None
        moments = map(_moments_of, index.state.optimizers)
        plan = run.plan(after_load=any(map(operator.is_not, moments, self._moments)))
        if plan.first or index is not self._index:
            self._take_on(index)
        late_limits = None
        if self._late and self._late.allows_step(index.state, inventory.doubts_updates):
            in_time = plan.collapsed or incident or run.deaths.has_suspects
            late_limits = None if in_time else plan.spike_limits
        self.schedulers.save(index.state, verdict_is_late=late_limits is not None)
        self._judge.before_step(index)
        watches = not window.before.saved  # or that has begun ahead of the forward pass
        window.before = inventory.capture_carried(index, watches) + window.before
        attempt = Attempt(run, index, window, self._enter, plan.lr_scale, late_limits)
        attempt.checks.bad.update(self._unreported)
        if run.deaths.has_suspects:
            window.care = run.deaths.care()
            attempt.checks.add_bad(self._stopped)
            self._stopped = ()
        if self._writes not in (None, attempt.writes_before):
            run.collapses.note_edit()
        self.phase = StepPhase.FORWARD_BACKWARD
        self.attempt = attempt
        return attempt

    def call(
        self, call: RecordedCall, make: Callable[[], Any], template: ResultTemplate | None = None
    ) -> tuple[Any, Absorbed | None]:
        """Records a micro-batch, and runs the user's code on it with `make`.

        Returns:
            Its result. If NaN has made it raise, that is one of the `template`'s form, and there is
            an `Absorbed` too.
        """
        assert self.attempt is not None
        self.attempt.window.record(call)
        try:
            result = self._make(self.attempt, make)
        except Exception as error:
            self.inventory.after_call()
            absorbed = self.absorb(error, wants_result=template is not None and not template.known)
            if absorbed is None:
                raise
            if template and absorbed.result is not UNKNOWN:
                template.note(absorbed.result)
            return template.placeholder() if template else UNKNOWN, absorbed
        self.inventory.after_call()
        if template:
            template.note(result)
        return result, None

    def taking_care(self) -> ExitStack:
        """Until it is closed NaN reaches no kernel, if a process has died on this step."""
        modes = ExitStack()
        if care := self.run.deaths.care():
            modes.enter_context(torch.compiler.set_stance("force_eager"))
            modes.enter_context(StopNaN(care, self._on_stopped_nan))
        return modes

    def observe_backward(self, losses: bool = True) -> None:
        """Takes the gradients from each backward pass until this micro-batch ends, and its loss."""
        self._takes_losses = losses
        backward.listen(self._on_backward)

    def end_micro_batch(self) -> None:
        """Call between the micro-batches of a step."""
        self._stop_observing()
        if self.attempt:
            self.attempt.micro_batches_done += 1
            self.attempt.checks.end_micro_batch()
            self.attempt.norms_at_backward = None

    def would_reach_update(self) -> bool | None:
        """For a bad step with no update: whether it makes one on finite values, if known."""
        with self._set_aside() as attempt:
            return failures.would_reach_update(attempt)

    def absorb(
        self, error: BaseException, wants_result: bool = False, caught: bool = True
    ) -> Absorbed | None:
        """Makes this a bad step, if NaN or Inf has caused `error`. Otherwise it must be raised.

        So it must if the other ranks have not raised. This one has then saved and closed.

        Args:
            caught: False if the error has already ended the user's loop.
        """
        update_stands = self.update_stands
        with self._set_aside() as attempt:
            absorbed = failures.test_error(
                attempt, error, wants_result, update_stands, self.run.deaths
            )
        if absorbed is None or attempt.error is None:
            return None
        self._front_end.after_error()
        if self.phase is StepPhase.UPDATING:
            self.phase = StepPhase.UPDATED
        alone = not attempt.all_ranks_know_it_is_bad and not self._comm.barrier(
            f"raised-{self.run.state.step}", _ERROR_TIMEOUT_S
        )
        if alone or not caught:
            summary = f"{attempt.error.summary}; that ends the run, and a resume goes on after it"
            attempt.error = attempt.error._replace(summary=summary)
        if alone:
            self._leave_other_ranks(self._front_end.end_step_at_once)
        return None if alone else absorbed

    def finish(self, may_wait: bool = False) -> bool:
        """Accepts the step, or undoes and rejects it. Says whether it was healthy.

        Args:
            may_wait: A late verdict may wait for `settle`. Until then the step counts as healthy.
        """
        attempt = self._take_attempt()
        assert attempt is not None
        self._enter(StepPhase.JUDGED)
        if may_wait and attempt.late and not attempt.written_outside_updates():
            self._unsettled = attempt
            return True
        return self._conclude(attempt)

    def settle(self, after_error: bool = False) -> None:
        """Reads a late verdict, if there is one. Call it ahead of `begin`, a validation or a save.

        A bad step that has already ended ends again, and may halt. `after_error` says that an
        exception is ending the run, whose place a halt must not take.
        """
        attempt, self._unsettled = self._unsettled, None
        if attempt is None:
            return
        has_ended = self.phase is StepPhase.IDLE
        edited = attempt.written_outside_updates()
        attempt.disown_later_writes()
        self._enter(StepPhase.JUDGED)
        try:
            if not self._conclude(attempt):
                self._late_incident = self.run.state.last_incident
                self._front_end.on_late_rejection()
                if has_ended:
                    self.run.end_step()
            if edited:
                self.run.collapses.note_edit()
        except TrainingHalted:
            if not after_error:
                raise
        finally:
            if has_ended:
                self._enter(StepPhase.IDLE)

    def end_step(self, reason: str | None = None) -> None:
        """Ends a step that has been judged: snapshots and saves if that is due, or halts."""
        try:
            if self._unsettled and (reason or self.run.due.is_anything_due(steps_ahead=1)):
                self.settle()
            if not self._unsettled:
                self.run.end_step(reason)
        finally:
            self._enter(StepPhase.IDLE)

    def abort(self) -> bool:
        """Takes back a step that an exception cut short, and says whether that could be done."""
        attempt = self._take_attempt()
        try:
            if attempt is None:
                return True
            attempt.read_late_verdict()
            self.schedulers.restore()
            return attempt.undo()
        finally:
            self._enter(StepPhase.IDLE)

    def discard(self) -> None:
        """Ends the step with no verdict and no undo, as when the data has run out."""
        self._take_attempt()
        self._enter(StepPhase.IDLE)

    def hold_side_state(self) -> Callable[[], None]:
        """Returns a function that undoes what hooks move after this: averages and schedulers."""
        carried = self.inventory.copy_or_not(
            partial(self.inventory.carried, self.inventory.index()), "host"
        )

        def undo() -> None:
            carried.restore()
            self.schedulers.restore()

        return undo

    def rewind_schedulers(self) -> None:
        """Takes back the scheduler steps that the loop has made since a rejected step."""
        if self.run.state.last_incident:
            self.schedulers.restore()

    def _make(self, attempt: Attempt, make: Callable[[], Any]) -> Any:
        """A step that runs out of memory beside the guard's copies is made again without them."""
        try:
            if attempt.window.care:
                with self.taking_care():
                    return make()
            return make()
        except (MemoryError, RuntimeError) as error:
            is_free = attempt.window.obstacle is None and not attempt.irreversible
            if not (is_free and attempt.may_give_way(error)):
                raise
            if self.phase is StepPhase.UPDATING:
                attempt.disown_later_writes()  # they are that update's
            if not attempt.undo():
                raise
        self.inventory.after_call()
        self.schedulers.restore()
        attempt.start_over()
        return attempt.window.make_again(make)

    def _conclude(self, attempt: Attempt) -> bool:
        if attempt.late:
            attempt.read_late_verdict()
            self._enter(StepPhase.JUDGED)
        healthy = self._judge.judge(attempt)
        self._unreported = attempt.unreported
        incident = self.run.state.last_incident
        if incident and incident.restored_step is not None:
            self._front_end.after_rollback()
        if self._late and not healthy:
            self._late.note_rejection()
        self._writes = _compat.total_version(attempt.index.trainable)
        self._moments = list(map(_moments_of, attempt.index.state.optimizers))
        attempt.window.calls.clear()  # a call may refer to its window, and so wait for a collection
        return healthy

    def _enter(self, phase: StepPhase) -> None:
        """Signals wait from the first update on. One that has waited may raise at IDLE."""
        unheld = (StepPhase.IDLE, StepPhase.FORWARD_BACKWARD)
        was_held = self.phase not in unheld
        self.phase = phase
        signals = self.run.signals
        if phase is StepPhase.IDLE:
            signals.end_step(was_held)
        elif not was_held:
            signals.__enter__()

    def _take_attempt(self) -> Attempt | None:
        attempt, self.attempt = self.attempt, None
        self._stop_observing()
        return attempt

    def _stop_observing(self) -> None:
        if self._takes_losses is not None:
            self._takes_losses = None
            backward.stop(self._on_backward)

    @contextmanager
    def _set_aside(self) -> Iterator[Attempt]:
        """A block in which the step is not open, so that a rerun is no part of it."""
        attempt = self._take_attempt()
        assert attempt is not None
        try:
            with self.run.signals:
                yield attempt
        finally:
            self.attempt = attempt

    def _take_on(self, index: TensorIndex) -> None:
        """For the first step, and for one that has gained or lost a module or an optimizer."""
        self._index = index
        self._patch_optimizers(index.state)
        self.inventory.check.forget_plans()
        if not self.inventory.fits_snapshots(index):
            self.inventory.moments.forget()
            self.run.snapshots.reset()

    def _leave_other_ranks(self, end_step: Callable[[], object]) -> None:
        """Ends the run on a rank that the others have left alone. `end_step` saves."""
        try:
            if self._comm.is_first_to(f"leave-{self.run.state.step}"):
                # Whatever still calls a collective fails, where it would wait for ever.
                with self._comm.alone(), isolation.without_collectives([]):
                    end_step()
        finally:
            self.close()

    # The patches.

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
        is_rerun = self.attempt is None and self.phase is not StepPhase.IDLE
        if self._takes_losses is None and not is_rerun:
            self._front_end.on_update_outside_call(closure is not None)
        if self.attempt is None or (is_inner and self.phase is StepPhase.UPDATING):
            self.inventory.before_write()
            return step(**kwargs) if closure is None else step(closure=closure, **kwargs)
        result = self.attempt.update(optimizer, partial(step, **kwargs), closure)
        if self._late:
            self._late.note_update(optimizer)
        self._front_end.after_update()
        return result

    def _on_stopped_nan(self, tensor: Tensor) -> None:
        found = FiniteChecker().find_bad([as_suspect(STOPPED, tensor)])
        if self.attempt:
            self.attempt.checks.add_bad(found)
        else:
            self._stopped = self._stopped or found

    def _on_backward(self, losses: list[Tensor], run_backward: Callable[[], None]) -> None:
        if self.attempt:
            self.attempt.before_backward()
            for loss in losses if self._takes_losses else ():
                self.attempt.checks.add_loss(loss, from_backward=True)
        run_backward()
        if self.attempt:
            self.attempt.checks.record_gradients()
