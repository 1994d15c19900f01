"""Marks out the steps of a loop that has no step function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lastgood.runtime.controller import RunStatus
from lastgood.torch import _compat
from lastgood.torch.batch import TorchBatch
from lastgood.torch.state import TensorIndex, TrainingState
from lastgood.torch.step.phase import StepPhase
from lastgood.torch.step.step_guard import StepGuard
from lastgood.torch.undo import saved_state

_NO_REPLAY = "a loop under `watch` has no step function to replay; use `wrap` to find the origin"


class _BeforeForward:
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

    def restore(self) -> None:
        for name, module, saved in self._modules:
            is_the_model = not name
            if is_the_model or _holds_nan(module):
                saved.restore()


class Watcher:
    """Begins a step at the first `watch`, and ends it at the last optimizer's step or the scaler's.

    `end_step(batch, script)` judges the step, and passes the checkpoint boundary.
    """

    def __init__(
        self,
        guard: StepGuard,
        state: TrainingState,
        low_memory: bool,
        end_step: Callable[[TorchBatch, str], None],
    ) -> None:
        self._guard = guard
        self._state = state
        self._low_memory = low_memory
        self._end_step = end_step
        self._indices = {
            name: TensorIndex(TrainingState({"": module}, state.optimizers))
            for name, module in state.modules.items()
        }
        guard.after_update = self._after_update
        self.save_before_forward()

    def save_before_forward(self) -> None:
        self._indices = {name: i.refreshed(i.state) for name, i in self._indices.items()}
        self._before_forward = _BeforeForward(self._indices, self._low_memory)

    def stop(self) -> None:
        """Call when the loop turns out to have a step function."""
        self._guard.after_update = None
        self._guard.discard()

    def ensure_step(self) -> None:
        """Begins the step that a loss or an update belongs to, if that is not yet open."""
        guard = self._guard
        if not self._state.scalers and guard.bad_gradients_were_dropped():
            guard.warn_once(
                "Bad gradients were dropped without a call to optimizer.step(). If a "
                "GradScaler did that, pass it in `extra=`."
            )
            self._end()
        if guard.phase is StepPhase.IDLE:
            self._begin()

    @torch.compiler.disable
    def _after_update(self) -> None:
        all_stepped = self._guard.optimizer_calls >= len(self._state.optimizers)
        if all_stepped and not self._state.scalers:
            self._end()

    def undo_forward(self) -> None:
        """After an exception between steps, where a forward pass may have run."""
        if not (self._awaits_first_step or self._guard.in_step):
            self._before_forward.restore()

    @property
    def _awaits_first_step(self) -> bool:
        return self._guard.controller.status in (RunStatus.NEW, RunStatus.STARTED)

    def _begin(self) -> None:
        guard = self._guard
        if self._awaits_first_step:
            self._start_before_forward()
        guard.rewind_schedulers()
        guard.begin(earlier_state=self._before_forward)
        guard.observe_backward()
        for scaler in self._state.scalers:
            # On an overflow it never calls the optimizer, so its update ends the step.
            guard.patches.wrap(scaler, _compat.SCALER_UPDATE, self._on_scaler_update)

    def _start_before_forward(self) -> None:
        """Starts the run from the state before the forward pass that has just been made."""
        guard = self._guard
        after_forward = saved_state.before_forward(TensorIndex(self._state))
        self._before_forward.restore()
        if guard.controller.status is RunStatus.NEW:
            guard.start()
        guard.controller.begin_step()
        after_forward.restore()

    def _on_scaler_update(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        if self._guard.in_step and self._guard.after_update:
            self._end()

    @torch.compiler.disable
    def _end(self) -> None:
        try:
            self._end_step(TorchBatch(), _NO_REPLAY)
        finally:
            self.save_before_forward()


def _holds_nan(module: nn.Module) -> bool:
    return any(tensor.isnan().any() for tensor in [*module.parameters(), *module.buffers()])
