"""Marks out the steps of a loop that has no step function."""

from collections.abc import Callable

import torch
from torch import nn

from lastgood.core.batch import Draw
from lastgood.runtime.run_state import RunStatus
from lastgood.torch import distributed
from lastgood.torch.batch import TorchBatch
from lastgood.torch.loop.model_calls import NO_REPLAY, ModelCalls
from lastgood.torch.replay.runner import ReplayScript, binds_ranks
from lastgood.torch.state import TensorIndex, TrainingState
from lastgood.torch.step.phase import StepPhase
from lastgood.torch.step.step_guard import StepGuard
from lastgood.torch.undo import saved_state
from lastgood.torch.undo.saved_state import SavedGroup

_MAX_ROUND = 32  # updates, after which the optimizers that have not stepped are taken to be idle

__all__ = ["NO_REPLAY", "Watcher"]


class _BeforeForward(SavedGroup):
    """What a forward pass may change. `watch` comes after it, so this is copied a step ahead.

    A module in `extra` is most often an average that the loop has updated since then. It goes back
    that far only if the forward pass has spoilt it.
    """

    def __init__(self, indices: dict[str, TensorIndex], low_memory: bool) -> None:
        self._modules = [
            (
                name,
                index.state.modules[""],
                saved_state.before_forward(index, low_memory=low_memory),
            )
            for name, index in indices.items()
        ]
        super().__init__(*(saved for name, _, saved in self._modules if not name))

    def restore(self) -> None:
        for name, module, saved in self._modules:
            is_the_model = not name
            if is_the_model or _holds_nan(module):
                saved.restore()


class Watcher:
    """Begins a step at the first `watch`, and ends it once every optimizer has stepped.

    With a loss scaler it ends at the scaler's update. `end_step(batch, script)` then judges it.
    """

    def __init__(
        self,
        guard: StepGuard,
        state: TrainingState,
        low_memory: bool,
        end_step: Callable[[TorchBatch, ReplayScript | str], None],
    ) -> None:
        self._guard = guard
        self._state = state
        self._low_memory = low_memory
        self._end_step = end_step
        self._indices = {
            name: TensorIndex(TrainingState({"": module}, state.optimizers))
            for name, module in state.modules.items()
        }
        self._expected = set(range(len(state.optimizers)))
        self._calls: ModelCalls | None = None
        guard.after_update = self._after_update
        self.save_before_forward()

    def record_model_calls(
        self, device: Callable[[], torch.device], draw: Callable[[], Draw | None]
    ) -> None:
        """Call once the guard is open, for a diagnosis of what happens inside the model."""
        # The ranks' replays of a sharded model would have to agree on every call.
        if distributed.current().world_size == 1 or not binds_ranks(TensorIndex(self._state)):
            self._calls = ModelCalls(self._state.wrappers, device, draw)
            self._hook_models()

    def save_before_forward(self) -> None:
        self._indices = {name: i.refreshed(i.state) for name, i in self._indices.items()}
        self._before_forward = _BeforeForward(self._indices, self._low_memory)

    def stop(self) -> None:
        """Call when the loop turns out to have a step function."""
        self._guard.after_update = None
        self._guard.discard()
        if self._calls:
            self._calls.stop()

    def ensure_step(self) -> None:
        """Begins the step that a loss or an update belongs to, if that is not yet open."""
        guard = self._guard
        if not self._state.scalers and guard.bad_gradients_were_dropped():
            guard.warn_once(
                "Bad gradients were dropped without a call to optimizer.step(). If a "
                "GradScaler did that, pass it in `extra=`."
            )
            self.end_step()
        if guard.phase is StepPhase.IDLE:
            self._begin()

    @torch.compiler.disable
    def _after_update(self) -> None:
        calls = self._guard.optimizer_calls
        if not self._expected.issuperset(calls):
            self._expected = set(range(len(self._state.optimizers)))
        if len(calls) >= _MAX_ROUND:
            self._expected = set(calls)
        if self._expected.issubset(calls) and not self._state.scalers:
            self.end_step()

    def undo_forward(self) -> None:
        """After an exception between steps, where a forward pass may have run."""
        if not (self._awaits_first_step or self._guard.in_step):
            self._before_forward.restore()

    @property
    def _awaits_first_step(self) -> bool:
        return self._guard.run.state.status in (RunStatus.NEW, RunStatus.STARTED)

    def _begin(self) -> None:
        guard = self._guard
        if self._awaits_first_step:
            self._start_before_forward()
        guard.rewind_schedulers()
        guard.begin(earlier_state=self._before_forward)
        guard.observe_backward()
        self._hook_models()

    def _hook_models(self) -> None:
        """A halt takes the hooks off."""
        if self._calls:
            self._calls.start()
            self._guard.patches.defer(self._calls.stop)

    def _start_before_forward(self) -> None:
        """Starts the run from the state before the forward pass that has just been made."""
        guard = self._guard
        after_forward = saved_state.before_forward(TensorIndex(self._state))
        self._before_forward.restore()
        if guard.run.state.status is RunStatus.NEW:
            guard.start()
        guard.run.plan()
        after_forward.restore()

    @torch.compiler.disable
    def end_step(self) -> None:
        try:
            self._end_step(*self._calls.take() if self._calls else (TorchBatch(), NO_REPLAY))
        finally:
            self.save_before_forward()


def _holds_nan(module: nn.Module) -> bool:
    return any(tensor.isnan().any() for tensor in [*module.parameters(), *module.buffers()])
