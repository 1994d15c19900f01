"""Maps a hand-written loop to guarded steps: its wrapped calls, or as `watch` marks them out."""

import math
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from lastgood.core.loss_argument import Default
from lastgood.core.options import GuardOptions
from lastgood.report import resume
from lastgood.runtime.run_state import RunStatus
from lastgood.storage.folder import Folder
from lastgood.torch import _compat, distributed
from lastgood.torch.batch import TorchBatch
from lastgood.torch.hyperparameters import Hyperparameters
from lastgood.torch.loop.between_steps import BetweenSteps
from lastgood.torch.loop.checkpoint_io import LoopCheckpointIO
from lastgood.torch.loop.data_position import DataPosition
from lastgood.torch.loop.objects import LoopObjects
from lastgood.torch.loop.repeated_work import RepeatedWork
from lastgood.torch.loop.watch import NO_REPLAY, Watcher
from lastgood.torch.loop.wrapped import CallWindow, WrappedFunction
from lastgood.torch.replay import error_evidence
from lastgood.torch.replay.runner import ReplayScript
from lastgood.torch.results import UNKNOWN, with_carried
from lastgood.torch.samples import SampleTracker
from lastgood.torch.step.phase import StepPhase
from lastgood.torch.step.step_guard import StepGuard

T = TypeVar("T")

_MAX_WINDOW = 1024  # calls with no update, after which they count as a step


class LoopEvents:
    """The front end for hand-written loops. Making one locks the folder.

    It expects `watch` until the first wrapped call shows that the loop has a step function. A
    wrapped call that only accumulates gradients is a micro-batch, and its step lasts to the update.
    """

    def __init__(self, root: Folder, options: GuardOptions, objects: LoopObjects) -> None:
        self.position = DataPosition(objects)
        self._objects = objects
        self._comm = distributed.current()
        self._hyperparameters = Hyperparameters(
            lambda: objects.state, self._comm, partial(resume.line_with_rate, "torch", str(root))
        )
        self._hyperparameters.note_given()
        self._checkpoint_io = LoopCheckpointIO(
            objects,
            self.position,
            self._comm,
            lambda: self.guard.overdue_schedulers(),
            self._hyperparameters,
        )
        self.guard: StepGuard = StepGuard(
            root, options, self._comm, lambda: objects.state, self._checkpoint_io
        )
        self._watcher: Watcher | None = Watcher(
            self.guard, objects.state, options.low_memory, self._end_step
        )
        self._between = BetweenSteps(self.guard, objects, self.position, self._comm)
        self._repeated: RepeatedWork | None = None
        self._changed_since_step = False
        self.guard.run.state.settings = self._hyperparameters.in_force
        self._late = options.late
        self._window: CallWindow | None = None
        self._last_window_length: int | None = None
        self._in_call = False
        self._scaler_updated = False
        self._intact = True  # False once a step was cut short in mid-update
        self.guard.on_update_outside_step = self._on_update_outside_step
        self.samples = SampleTracker(self.guard.patches, options.diagnose)
        self.guard.open()
        if options.diagnose:
            self._watcher.record_model_calls(lambda: objects.device, lambda: self.samples.current)

    def start(self, source: Path | str | None, lr: float | None) -> None:
        """Starts the run, or resumes it at the rate `lr` from a checkpoint or from notes."""
        if source:
            self._comm.on_all_ranks(lambda: self._resume(source, lr))
        self.guard.start()
        self._between.start()
        if self._watcher:
            self._watcher.save_before_forward()

    def begin_pass(self) -> None:
        self._between.begin_pass()
        if self._repeated:
            self._repeated.begin_pass()

    def follow(self, data: Iterable[T], batches: Iterator[T], start: int) -> Iterator[T]:
        """`batches`, which are those of `data` from index `start` on."""
        previous = self.position.cursor.previous_pass
        length = previous.batches if previous else None
        if isinstance(data, Sized) and not (previous and previous.cut_short):
            # A loader over a stream has the method, but no length.
            with suppress(TypeError, NotImplementedError):
                length = len(data)
        if self._repeated:
            batches = self._after_repeated_work(self._repeated, batches)
        return self._between.follow(batches, start, length)

    def note_own_save(self) -> None:
        """Lets a loop that loads this state by itself resume from here, in a single process."""
        guard = self.guard
        run = guard.run
        is_running = run.state.status is RunStatus.RUNNING and self._comm.world_size == 1
        if not is_running or guard.in_step or guard.is_unsettled or run.state.last_incident:
            return
        with suppress(Exception):  # the guard's own saves report a state that cannot be read
            if notes := self._checkpoint_io.notes_for_own_save(run.state_dict()):
                run.gate.note_passed({"digest": guard.digest(), "notes": notes})

    def save_last(self, reason: str, intact: bool) -> None:
        self.guard.save_last(reason, intact, force=self._changed_since_step)

    def call(self, wrapped: WrappedFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs one wrapped call."""
        if self._in_call:
            raise RuntimeError("A guarded step called another. Wrap only the outer one.")
        if self._watcher:
            self._watcher.stop()
            self._watcher = None
        self._in_call = True
        run = self.guard.run
        handlers = ExitStack()
        try:
            window = self._open_window()
            self._objects.accumulation.before_call(len(window))
            window.add(wrapped, args, kwargs, self.samples.current)
            carried = wrapped.carried.carried_in((args, kwargs))
            handlers.enter_context(run.hold_handlers())
            result, ends_step = self._run(wrapped, window, args, kwargs)
            if ends_step or len(window) >= _MAX_WINDOW:
                # What is carried to the next call must not be that of a bad step.
                may_wait = self._late and not carried
                self._end_window(window, may_wait=may_wait and not run.expects_boundary_work())
                rejected = run.state.last_incident is not None
            else:
                self.guard.end_micro_batch()
                rejected = bool(carried) and self.guard.check_so_far()
        except BaseException:
            self._cut_short()
            raise
        finally:
            self._in_call = False
            handlers.close()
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
        self.guard.add_loss(loss)

    def end_open_step(self, error: BaseException | None) -> bool:
        """Call ahead of the last save. Says whether the live state is whole."""
        guard = self.guard
        if error:
            guard.settle_after_error()
        else:
            guard.settle()
        guard.rewind_schedulers()
        if error and self._watcher:
            self._step_over(error, self._watcher)
        elif self._window and guard.in_step and not error:
            # The data ended within a window, and what its calls did to the buffers stands.
            self._end_window(self._window)
        self._cut_short()
        self._changed_since_step = self._between.end(error)
        return self._intact

    def _resume(self, source: Path | str, lr: float | None) -> None:
        run = self.guard.run
        position = self._checkpoint_io.load_for_resume(source, run, lr)
        run.state.settings = self._hyperparameters.in_force
        self._objects.accumulation.restart_window()
        ended = position.get("loop") == "ended"
        used = position["used"]
        self._repeated = None
        if used and (used[0] or ended) and self._objects.loop_state:
            self._repeated = RepeatedWork(self._objects, ended)

    def _after_repeated_work(self, repeated: RepeatedWork, batches: Iterator[T]) -> Iterator[T]:
        first = list(islice(batches, 1))
        if repeated.arrive(has_batch=bool(first)):
            self._repeated = None
        if first:
            yield first.pop()
            yield from batches

    def _open_window(self) -> CallWindow:
        guard = self.guard
        if self._window is None or not guard.in_step:
            if guard.run.state.status is RunStatus.NEW:
                guard.start()
            guard.settle()
            self._between.before_step(wrapped=True)
            guard.rewind_schedulers()
            guard.begin()
            self._patch_scalers()
            self._window = CallWindow(self._objects.device, self._objects.generators)
            self._scaler_updated = False
        return self._window

    def _run(
        self,
        wrapped: WrappedFunction,
        window: CallWindow,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[Any, bool]:
        """Calls the user's function. Returns its result, and whether the call ends the step."""
        guard = self.guard
        losses_before = guard.losses_seen
        guard.observe_backward()
        try:
            result = wrapped.fn(*args, **kwargs)
        except Exception as error:
            absorbed = guard.absorb(error, *self._recording(window), wrapped.template.known)
            if absorbed is None:
                raise
            if absorbed.alone:
                guard.leave_other_ranks(lambda: self._end_window(window, "interrupt"))
                raise
            if absorbed.result is not UNKNOWN:
                wrapped.template.note(absorbed.result)
            ends_step = self._objects.accumulation.ends_window
            if ends_step is None:
                ends_step = absorbed.reaches_update
            if ends_step is None:
                ends_step = len(window) >= (self._last_window_length or 1)
            return wrapped.template.placeholder(torch.tensor(math.nan)), ends_step

        wrapped.template.note(result)
        saw_loss = guard.losses_seen > losses_before
        loss = wrapped.find_loss(result, saw_loss)
        if loss is not None:
            guard.add_loss(loss)
            window.returned_losses.add(len(window) - 1)
        elif not saw_loss and wrapped.loss is Default.FIND and guard.optimizer_calls:
            guard.warn_once(
                "The wrapped step updated with no call to backward(), and none of its results "
                "is clearly the loss, so the loss goes unchecked. Say where it is with `loss=`."
            )
        return result, not self._is_micro_batch(window)

    def _recording(self, window: CallWindow) -> tuple[TorchBatch, ReplayScript | str]:
        batch, script = window.recording()
        return batch, self._objects.accumulation.in_step_with(script)

    def _is_micro_batch(self, window: CallWindow) -> bool:
        guard = self.guard
        ends_window = self._objects.accumulation.ends_window
        if ends_window is not None and not guard.optimizer_calls:
            return not ends_window
        if self._scaler_updated or not guard.only_accumulated():
            return False
        if len(window) > 1 or (self._last_window_length or 0) > 1 or not guard.check_so_far():
            return True
        # A step may also leave out its own update when it sees NaN.
        if self._last_window_length is not None:
            return False
        return guard.would_reach_update(*self._recording(window)) is False

    def _end_window(
        self, window: CallWindow, reason: str | None = None, may_wait: bool = False
    ) -> None:
        self._window = None
        self._last_window_length = len(window)
        self.guard.run.state.step += len(window) - 1
        self._end_step(*self._recording(window), reason, may_wait)

    @torch.compiler.disable
    def _on_update_outside_step(self, has_closure: bool) -> None:
        guard = self.guard
        if self._in_call or guard.phase is StepPhase.JUDGED:
            return
        if self._watcher is None:
            guard.warn_once("optimizer.step() ran outside of the wrapped step, and is unguarded.")
            if self._window and guard.in_step:
                self._end_window(self._window)
        elif guard.phase is StepPhase.IDLE and not guard.replaying:
            if not has_closure:
                guard.warn_once(
                    "optimizer.step() ran with no guard.watch(loss) before it, and outside of any "
                    "wrapped step. It is guarded, but its loss goes unchecked."
                )
            self._watcher.ensure_step()
            self._patch_scalers()

    def _patch_scalers(self) -> None:
        """On an overflow a scaler never calls the optimizer, so its own update ends the step."""
        for scaler in self._objects.state.scalers:
            self.guard.patches.wrap(scaler, _compat.SCALER_UPDATE, self._on_scaler_update)
        self._objects.accumulation.attach(self.guard.patches)

    def _on_scaler_update(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        if self.guard.in_step:
            self._scaler_updated = True
            if self._watcher:
                self._watcher.end_step()

    def _step_over(self, error: BaseException, watcher: Watcher) -> None:
        """Under `watch`, an error ends the run. If NaN caused it, a resume skips its batch."""
        guard = self.guard
        # The first step's checks take all ranks.
        can_begin = guard.run.state.status is RunStatus.RUNNING or (
            self._comm.world_size == 1 and guard.run.state.status is not RunStatus.HALTED
        )
        if not (can_begin and guard.phase is not StepPhase.JUDGED and _caused_by_nan(error)):
            watcher.undo_forward()
            return
        watcher.ensure_step()
        absorbed = guard.absorb(error, TorchBatch(), NO_REPLAY, has_template=True, caught=False)
        if absorbed and absorbed.alone:
            guard.leave_other_ranks(lambda: self._end_step(TorchBatch(), NO_REPLAY, "interrupt"))
        elif absorbed:
            self._end_step(TorchBatch(), NO_REPLAY, "interrupt")

    def _end_step(
        self,
        batch: TorchBatch,
        script: ReplayScript | str,
        reason: str | None = None,
        may_wait: bool = False,
    ) -> None:
        try:
            self._judge(batch, script, may_wait)
        except BaseException:
            self.guard.discard()
            raise
        self._repeated = None
        if self._watcher:
            self._between.before_step(wrapped=False)
        self.guard.checkpoint_boundary(reason)
        self._between.after_step(self.position.batches_in_attempt)

    def _judge(self, batch: TorchBatch, script: ReplayScript | str, may_wait: bool = False) -> None:
        self.guard.judge(batch, script, may_wait)
        self.position.end_attempt()
        self._intact = True

    def _cut_short(self) -> None:
        """After an exception: takes the open step back, or keeps it if its update stands."""
        guard = self.guard
        window = self._window
        self._window = None
        with guard.run.signals:
            try:
                if guard.update_stands:
                    guard.run.state.step += len(window) - 1 if window else 0
                    self._judge(TorchBatch(), "an exception cut the step short")
                elif guard.in_step:
                    self._intact = guard.abort()
            finally:
                guard.discard()


def _caused_by_nan(error: BaseException) -> bool:
    try:
        return bool(error_evidence.bad_operands(error))
    except Exception:
        return False  # after an assert on a GPU, no tensor can be read
