"""Maps a hand-written loop to guarded steps: its wrapped calls, or as `watch` marks them out."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lastgood.core.loss_argument import Default
from lastgood.core.options import GuardOptions
from lastgood.runtime.run_state import RunStatus
from lastgood.storage.folder import Folder
from lastgood.torch import _compat, distributed
from lastgood.torch.loop.between_steps import BetweenSteps
from lastgood.torch.loop.checkpoint_io import LoopCheckpointIO
from lastgood.torch.loop.data_position import DataPosition
from lastgood.torch.loop.objects import LoopObjects
from lastgood.torch.loop.watch import Watcher
from lastgood.torch.loop.wrapped import WrappedFunction
from lastgood.torch.replay import error_evidence
from lastgood.torch.results import with_carried
from lastgood.torch.samples import SampleTracker
from lastgood.torch.step.attempt import Attempt, StepPhase
from lastgood.torch.step.failures import Absorbed
from lastgood.torch.step.step_guard import FrontEnd, StepGuard
from lastgood.torch.window import TorchWindow

_MAX_WINDOW = 1024  # calls with no update


class LoopEvents(FrontEnd):
    """The front end for hand-written loops. Making one locks the folder.

    It expects `watch` until the first wrapped call shows that the loop has a step function. A
    wrapped call that only accumulates gradients is a micro-batch, and its step lasts to the update.
    """

    def __init__(self, root: Folder, options: GuardOptions, objects: LoopObjects) -> None:
        self.position = DataPosition(objects)
        self._objects = objects
        self._comm = distributed.current()
        self._checkpoint_io = LoopCheckpointIO(
            root, objects, self.position, self._comm, lambda: self.guard.schedulers.overdue()
        )
        self.guard: StepGuard = StepGuard(
            root, options, self._comm, lambda: objects.state, self._checkpoint_io, self
        )
        self.samples = SampleTracker(self.guard.patches, options.diagnose)
        self._run = self.guard.run
        self._run.state.settings = self._checkpoint_io.hyperparameters.in_force
        self._watcher: Watcher | None = Watcher(
            self.guard, objects, self._end_step, lambda: self.samples.current, options.diagnose
        )
        self.between = BetweenSteps(
            self.guard, objects, self.position, self._comm, self._end_if_given_up
        )
        self._late = options.late
        self._last_window_length: int | None = None
        self._in_call = False
        self._scaler_updated = False
        self._intact = True  # False once a step was cut short in mid-update
        self.guard.open()
        self._watcher.calls.start()

    def start(self, source: Path | str | None, lr: float | None) -> None:
        """Starts the run, or resumes it at the rate `lr` from a checkpoint or from notes."""
        if source:
            self._comm.on_all_ranks(lambda: self._resume(source, lr))
        self.guard.start()
        self.between.start()
        if self._watcher:
            self._watcher.capture_before_forward()

    def note_own_save(self) -> None:
        """Lets a loop that loads this state by itself resume from here, in a single process."""
        guard = self.guard
        run = self._run
        is_running = run.state.status is RunStatus.RUNNING and self._comm.world_size == 1
        if not is_running or guard.attempt or guard.is_unsettled or run.state.last_incident:
            return
        with suppress(Exception):  # the guard's own saves report a state that cannot be read
            if notes := self._checkpoint_io.notes_for_own_save(run.state_dict()):
                run.gate.note_passed({"digest": guard.inventory.digest(), "notes": notes})

    def begin_pass(self) -> None:
        self.between.begin_pass()
        if self._watcher and self.between.is_at_rest():
            self._watcher.capture_anew()

    def call(self, wrapped: WrappedFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs one wrapped call."""
        if self._in_call:
            raise RuntimeError("A guarded step called another. Wrap only the outer one.")
        if self._watcher:
            self._watcher.stop()
            self._watcher = None
        guard = self.guard
        self._in_call = True
        try:
            attempt = guard.attempt or self._begin_window()
            carried = wrapped.carried.carried_in((args, kwargs))
            self._run.signals.hold_handlers(True)
            result, ends_step = self._make_call(attempt, wrapped, args, kwargs)
            if ends_step:
                # What is carried to the next call must not be that of a bad step.
                may_wait = self._late and not (carried or self._run.due.is_anything_due(1))
                self._end_window(may_wait=may_wait)
                rejected = self._run.state.last_incident is not None
            else:
                guard.end_micro_batch()
                rejected = bool(carried) and attempt.check_so_far()
        except BaseException:
            self._cut_short()
            raise
        finally:
            self._in_call = False
            self._run.signals.hold_handlers(False)
        if rejected:
            result = with_carried(result, carried)
        wrapped.carried.note(result)
        return result

    @torch.compiler.disable
    def watch(self, loss: Tensor) -> None:
        if self._watcher:
            if self._late:
                self.guard.warn_once("`late=True` has no effect under `watch`. Use `wrap`.")
            self._watcher.ensure_step()
            self._patch_scalers()
        elif not self._in_call:
            raise RuntimeError("This guard has a wrapped step, so call `watch` only inside that.")
        if self.guard.attempt:
            self.guard.attempt.checks.add_loss(loss)

    def end_open_step(self, error: BaseException | None) -> bool:
        """Call ahead of the last save. Says whether the live state is whole."""
        guard = self.guard
        if self._watcher:
            self._watcher.end_care()
        guard.settle(after_error=error is not None)
        guard.rewind_schedulers()
        if error and self._watcher:
            self._step_over(error, self._watcher)
        elif guard.attempt and not error:
            # The data ended within a step, whose updates and writes to the buffers stand.
            if not self._watcher:
                self._end_window()
            elif guard.attempt.called or self.position.cursor.exhausted:
                self._watcher.end_step()
        self._cut_short()
        return self._intact

    @torch.compiler.disable
    def on_update_outside_call(self, has_closure: bool) -> None:
        guard = self.guard
        if self._in_call:
            return
        if self._watcher is None:
            guard.warn_once("optimizer.step() ran outside of the wrapped step, and is unguarded.")
            if guard.attempt:
                self._end_window()
        elif guard.phase is StepPhase.IDLE:
            if not has_closure:
                guard.warn_once(
                    "optimizer.step() ran with no guard.watch(loss) before it, and outside of any "
                    "wrapped step. It is guarded, but its loss goes unchecked."
                )
            self._watcher.ensure_step()
            self._patch_scalers()

    def after_update(self) -> None:
        if self._watcher:
            self._watcher.after_update()

    def end_step_at_once(self) -> None:
        (self._end_step if self._watcher else self._end_window)("interrupt")

    def _resume(self, source: Path | str, lr: float | None) -> None:
        position = self._checkpoint_io.load_for_resume(source, self._run, lr)
        self._objects.accumulation.restart_window()
        self.between.resume(position)

    def _end_if_given_up(self) -> None:
        """A watched loop may see a bad loss itself, and go on to its next batch with no update."""
        attempt = self.guard.attempt
        if not (self._watcher and attempt) or attempt.checks.saw_backward or attempt.called:
            return
        if self._comm.world_size == 1 and attempt.check_so_far():
            self._watcher.end_step()

    def _begin_window(self) -> Attempt:
        guard = self.guard
        if self._run.state.status is RunStatus.NEW:
            guard.start()
        if self._late:
            guard.settle()
        self.between.before_step(wrapped=True)
        guard.rewind_schedulers()
        attempt = guard.begin(TorchWindow(guard.inventory, self._objects.device))
        if self._objects.state.scalers:
            self._patch_scalers()
        self._scaler_updated = False
        return attempt

    def _make_call(
        self,
        attempt: Attempt,
        wrapped: WrappedFunction,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[Any, bool]:
        """Calls the user's function. Returns its result, and whether the call ends the step."""
        guard = self.guard
        window = attempt.window
        checks = attempt.checks
        losses_before = checks.losses_seen
        call = wrapped.describe_call(window, args, kwargs, self.samples.current)
        if self._objects.accumulation.optimizers:
            call = self._objects.accumulation.in_step_with(call, guard.inventory)
        if len(window.calls) + 1 == _MAX_WINDOW:
            checks.adds_to_older_gradients = None
        guard.observe_backward()
        result, absorbed = guard.call(call, partial(wrapped.fn, *args, **kwargs), wrapped.template)
        if absorbed:
            return result, self._ends_window_anyway(absorbed, len(window.calls))
        if checks is not attempt.checks:  # the calls were made again
            checks, losses_before = attempt.checks, 0
        saw_loss = checks.losses_seen > losses_before
        loss = wrapped.find_loss(result, saw_loss)
        if loss is not None:
            checks.add_loss(loss)
            find_loss = partial(wrapped.find_loss, saw_loss=False)
            window.calls[-1] = call._replace(find_loss=find_loss)
        elif not saw_loss and wrapped.loss is Default.FIND and attempt.called:
            guard.warn_once(
                "The wrapped step updated with no call to backward(), and none of its results "
                "is clearly the loss, so the loss goes unchecked. Say where it is with `loss=`."
            )
        if attempt.called or not self._is_micro_batch(attempt):
            return result, True
        if len(window.calls) == _MAX_WINDOW and checks.adds_to_older_gradients:
            raise RuntimeError(
                f"The wrapped step has accumulated gradients over {_MAX_WINDOW:,} calls with no "
                f"update, and lastgood can guard a window of at most {_MAX_WINDOW:,}. Wrap a "
                "function that makes several micro-batches in one call."
            )
        return result, len(window.calls) == _MAX_WINDOW

    def _ends_window_anyway(self, absorbed: Absorbed, length: int) -> bool:
        """For a call that has raised: whether it would have been the window's last."""
        signs = (self._objects.accumulation.ends_window, absorbed.reaches_update)
        usual = length >= min(self._last_window_length or 1, _MAX_WINDOW)
        return next((sign for sign in signs if sign is not None), usual)

    def _is_micro_batch(self, attempt: Attempt) -> bool:
        """For a call that has not come to `optimizer.step`."""
        ends_window = self._objects.accumulation.ends_window
        if ends_window is not None:
            return not ends_window
        if self._scaler_updated or not attempt.has_only_accumulated():
            return False
        is_known = len(attempt.window.calls) > 1 or (self._last_window_length or 0) > 1
        if is_known or not attempt.check_so_far():
            return True
        # A step may also leave out its own update when it sees NaN.
        return self._last_window_length is None and self.guard.would_reach_update() is False

    def _end_window(self, reason: str | None = None, may_wait: bool = False) -> None:
        assert self.guard.attempt is not None
        self._last_window_length = len(self.guard.attempt.window.calls)
        self._run.state.step += self._last_window_length - 1
        self._end_step(reason, may_wait)

    def _patch_scalers(self) -> None:
        """On an overflow a scaler never calls the optimizer, so its own update ends the step."""
        for scaler in self._objects.state.scalers:
            self.guard.patches.wrap(scaler, _compat.SCALER_UPDATE, self._on_scaler_update)
        self._objects.accumulation.attach(self.guard.patches)

    def _on_scaler_update(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        if attempt := self.guard.attempt:
            self._scaler_updated = True
            if self._watcher:
                self._watcher.end_step()
            elif not attempt.called:
                attempt.checks.read_so_far()
                if attempt.is_bad:
                    attempt.restore_buffers()

    def _step_over(self, error: BaseException, watcher: Watcher) -> None:
        """Under `watch`, an error ends the run. If NaN caused it, a resume skips its batch."""
        guard = self.guard
        status = self._run.state.status
        # The first step's checks take all ranks.
        can_begin = status is RunStatus.RUNNING or (
            self._comm.world_size == 1 and status is not RunStatus.HALTED
        )
        if not (can_begin and guard.phase is not StepPhase.JUDGED and _caused_by_nan(error)):
            watcher.undo_forward()
            return
        watcher.ensure_step()
        if guard.absorb(error, caught=False):
            self._end_step("interrupt")

    def _end_step(self, reason: str | None = None, may_wait: bool = False) -> None:
        try:
            self._finish(may_wait)
        except BaseException:
            self.guard.discard()
            raise
        if self._watcher:
            self.between.before_step(wrapped=False)
        self.guard.end_step(reason)
        self.between.after_step()

    def _finish(self, may_wait: bool = False) -> None:
        self.guard.finish(may_wait)
        self.position.end_attempt()
        self._intact = True

    def _cut_short(self) -> None:
        """After an exception: takes the open step back, or keeps it if its update stands."""
        guard = self.guard
        with self._run.signals:
            try:
                if guard.attempt and guard.update_stands:
                    window = guard.attempt.window
                    window.obstacle = "an exception cut the step short"
                    self._run.state.step += max(len(window.calls) - 1, 0)
                    self._finish()
                elif guard.attempt:
                    self._intact = guard.abort()
            finally:
                guard.discard()


def _caused_by_nan(error: BaseException) -> bool:
    try:
        return bool(error_evidence.bad_operands(error))
    except Exception:
        return False  # after an assert on a GPU, no tensor can be read
