"""Marks out attempts in a loop that has no step function."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lastgood.torch import backward
from lastgood.torch.batch import TorchBatch
from lastgood.torch.state import TensorIndex, TrainingState
from lastgood.torch.step.attempt import Attempt
from lastgood.torch.undo import saved_state

if TYPE_CHECKING:
    from lastgood.torch.loop.events import LoopEngine

_NO_REPLAY = "a loop under `watch` has no step function to replay; use `wrap` to find the origin"


class BeforeForward:
    """`watch` comes after the forward pass, so this is copied at the end of the step before.

    A module in `extra` is most often an average that the loop has updated since then. It goes back
    that far only if the forward pass has spoilt it.
    """

    def __init__(self, inventories: dict[str, TensorIndex], lean: bool) -> None:
        self._modules = [
            (name, inventory.parts.modules[""], saved_state.before_forward(inventory, lean=lean))
            for name, inventory in inventories.items()
        ]

    def restore(self) -> None:
        for name, module, saved in self._modules:
            if not name or _holds_nan(module):
                saved.restore()


class Watcher:
    """An attempt runs from the first `watch` to the last optimizer's step, or the scaler's."""

    def __init__(self, engine: "LoopEngine") -> None:
        self._engine = engine
        parts = engine.parts()
        each = parts.modules.items()
        self._inventories = {
            name: TensorIndex(TrainingState({"": m}, parts.optimizers)) for name, m in each
        }
        self._used = False
        self.refresh()

    def refresh(self) -> None:
        self._inventories = {n: i.refreshed(i.parts) for n, i in self._inventories.items()}
        self._before = BeforeForward(self._inventories, self._engine.run.settings.low_memory)

    @torch.compiler.disable
    def attempt(self) -> Attempt:
        """The attempt that a loss or an update belongs to."""
        engine = self._engine
        findings = engine.attempt and not engine.parts().scalers and engine.attempt.findings
        if findings and findings.gradients_were_bad():
            findings.read_gradients()
            if not findings.gradients_were_bad():
                engine.warn_once(
                    "Bad gradients were dropped without a call to optimizer.step(). If a "
                    "GradScaler did that, pass it in `extra=`."
                )
                self._end()
        return engine.attempt or self._begin()

    def stepped(self, attempt: Attempt) -> None:
        parts = self._engine.parts()
        if not parts.scalers and len(attempt.offered) >= len(parts.optimizers):
            self._end()

    def interrupted(self) -> None:
        """Between attempts, a forward pass may have run."""
        if self._used and self._engine.attempt is None:
            self._before.restore()

    def _begin(self) -> Attempt:
        engine = self._engine
        if not self._used:
            self._used = True
            for scaler in engine.parts().scalers:
                # On an overflow it never calls the optimizer, so its update ends the attempt.
                engine.patches.wrap(scaler, "update", self._scaler_update)
        if engine.run.awaits_first_step:
            # The run starts from the state before the forward pass that has just been made.
            before, after = self._before, saved_state.before_forward(engine.inventory())
            before.restore()
            if not engine.run.started:
                engine.start()
            engine.run.before_step()
            after.restore()
            self._before = before
        attempt = engine.begin()
        attempt.also_undo(self._before)
        backward.listen(engine.on_backward)
        return attempt

    def _scaler_update(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        if self._engine.attempt and self._engine.watcher is self:
            self._end()

    @torch.compiler.disable
    def _end(self) -> None:
        try:
            self._engine.end(TorchBatch(), _NO_REPLAY)
        finally:
            self.refresh()


def _holds_nan(module: nn.Module) -> bool:
    tensors: list[Tensor] = [*module.parameters(), *module.buffers()]
    return any(tensor.isnan().any() for tensor in tensors)
