"""Marks out the steps of a loop that has no step function."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

from lastgood.core.batch import Draw
from lastgood.runtime.capture import Capture
from lastgood.runtime.run_state import RunStatus
from lastgood.torch import raw
from lastgood.torch.capture.entries import StateEntry, Weights
from lastgood.torch.checks.fused import Launched
from lastgood.torch.loop.model_calls import NO_REPLAY, ModelCalls, ModelWindow
from lastgood.torch.loop.objects import LoopObjects
from lastgood.torch.replay.isolation import binds_ranks
from lastgood.torch.state import TensorIndex, TrainingState
from lastgood.torch.step.attempt import StepPhase
from lastgood.torch.step.step_guard import StepGuard

_MAX_ROUND = 32  # updates, after which the optimizers that have not stepped are taken to be idle


class _OtherModule(StateEntry):
    """A module in `extra`, as it was a step ahead.

    That is most often an average which the loop has updated since, so it goes back that far only if
    the forward pass has spoilt it.
    """

    __slots__ = ("_capture",)

    def __init__(self, module: nn.Module, capture: Callable[[], Capture]) -> None:
        super().__init__("", module)
        self._capture = capture

    def read(self) -> Capture:
        return self._capture()

    def write(self, value: Capture) -> None:
        tensors = map(raw.stored_values, [*self.owner.parameters(), *self.owner.buffers()])
        if any(tensor.isnan().any() for tensor in tensors):
            value.restore()


class Watcher:
    """Begins a step at the first `watch`, and ends it once every optimizer has stepped.

    With a loss scaler it ends at the scaler's update. `end_step` then judges it.

    Args:
        draw: Gives what the loop's present batch was made of.
        diagnose: Whether to record the model's calls, for a diagnosis of what happens inside it.
    """

    def __init__(
        self,
        guard: StepGuard,
        objects: LoopObjects,
        end_step: Callable[[], None],
        draw: Callable[[], Draw | None],
        diagnose: bool,
    ) -> None:
        self._guard = guard
        self._objects = objects
        self._state = objects.state
        self._end_step = end_step
        self._indices = {
            name: TensorIndex(TrainingState({"": module}, self._state.optimizers))
            for name, module in self._state.modules.items()
        }
        self._expected = set(range(len(self._state.optimizers)))
        # The ranks' replays of a sharded model would have to agree on every call.
        inventory = guard.inventory
        records = diagnose and not (inventory.several_ranks and binds_ranks(inventory.index()))
        models = self._state.wrappers if records else ()
        self.calls = ModelCalls(
            models, guard.patches, lambda: objects.device, draw, self._note_weights
        )
        self._care = ExitStack()
        self.capture_before_forward()

    def capture_before_forward(self) -> None:
        """Copies what a forward pass may change. `watch` comes after that, so this is earlier."""
        self.capture_anew()
        self._care.close()
        if self._guard.run.deaths.has_suspects:
            self._care = self._guard.taking_care()
            self._guard.patches.defer(self.end_care)

    def capture_anew(self) -> None:
        """Call where the loop may have edited the model since, so that no undo takes that back."""
        inventory = self._guard.inventory
        self._indices = {name: i.refreshed(i.state) for name, i in self._indices.items()}
        others = Capture(
            _OtherModule(self._state.modules[name], lambda i=index: inventory.capture_carried(i))  # type: ignore[misc]
            for name, index in self._indices.items()
            if name
        )
        self._weight_norms: Launched | None = None
        self._starts: list[Capture] = []
        watches = not self._awaits_first_step
        self._before_forward = inventory.capture_carried(self._indices[""], watches) + others

    def end_care(self) -> None:
        """With no step function, care lasts from the end of one step to the end of the next."""
        self._care.close()

    def stop(self) -> None:
        """Call when the loop turns out to have a step function."""
        self.end_care()
        self._guard.discard()
        self.calls.stop()

    def ensure_step(self) -> None:
        """Begins the step that a loss or an update belongs to, if that is not yet open."""
        guard = self._guard
        if not self._state.scalers and self._bad_gradients_were_dropped():
            guard.warn_once(
                "Bad gradients were dropped without a call to optimizer.step(). If a "
                "GradScaler did that, pass it in `extra=`."
            )
            self.end_step()
        if guard.phase is StepPhase.IDLE:
            self._begin()

    @torch.compiler.disable
    def after_update(self) -> None:
        calls = self._guard.attempt.called if self._guard.attempt else []
        if not self._expected.issuperset(calls):
            self._expected = set(range(len(self._state.optimizers)))
        if len(calls) >= _MAX_ROUND:
            self._expected = set(calls)
        if self._expected.issubset(calls) and not self._state.scalers:
            self.end_step()

    def undo_forward(self) -> None:
        """After an exception between steps, where a forward pass may have run."""
        if not (self._awaits_first_step or self._guard.attempt):
            self._before_forward.restore()

    @torch.compiler.disable
    def end_step(self) -> None:
        attempt = self._guard.attempt
        self.end_care()
        try:
            if attempt and isinstance(attempt.window, ModelWindow):
                self.calls.move_into(attempt.window)
            self._end_step()
        finally:
            self.capture_before_forward()

    @property
    def _awaits_first_step(self) -> bool:
        return self._guard.run.state.status in (RunStatus.NEW, RunStatus.STARTED)

    def _note_weights(self) -> None:
        """The loop's own edits are over by its first forward pass, which may write to them too."""
        inventory = self._guard.inventory
        if self._weight_norms is None and self._guard.phase is StepPhase.IDLE:
            if self._awaits_first_step:
                self.capture_anew()
            index = inventory.index()
            self._starts = [inventory.before_call(None, tuple)]
            self._weight_norms = inventory.launch_weight_norms(index)
            if inventory.copies_trained_early():
                place = inventory.room.place_for("watch", inventory.updates, index.trainable.copy)
                weights = partial(Weights, index.trainable)
                self._before_forward += inventory.copy_or_not(lambda to: [weights(to)], place)

    def _bad_gradients_were_dropped(self) -> bool:
        """Whether the recorded gradients were bad, and the live ones no longer are."""
        attempt = self._guard.attempt
        if not (attempt and attempt.checks.bad_recorded_gradients()):
            return False
        attempt.checks.record_gradients()
        return not attempt.checks.bad_recorded_gradients()

    def _begin(self) -> None:
        guard = self._guard
        if self._awaits_first_step:
            self._start_before_forward()
        guard.rewind_schedulers()
        window = ModelWindow(guard.inventory, self._objects.device)
        guard.inventory.after_call()
        window.obstacle = NO_REPLAY
        window.starts = self._starts
        window.before = self._before_forward
        window.weight_norms = self._weight_norms
        guard.begin(window)
        guard.observe_backward()
        self.calls.start()

    def _start_before_forward(self) -> None:
        """Starts the run from the state before the forward pass that has just been made."""
        guard = self._guard
        after_forward = guard.inventory.capture_carried(TensorIndex(self._state))
        copied = [
            w for e in self._before_forward.entries if isinstance(e, Weights) for w in e.owner
        ]
        after_forward += Capture([Weights(copied, "host")])
        self._before_forward.restore()
        if guard.run.state.status is RunStatus.NEW:
            guard.start()
        guard.run.plan()
        after_forward.restore()
