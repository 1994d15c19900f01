"""Runs a step with every NaN and Inf replaced, to see whether an error goes away without them."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lastgood.diagnosis import raised
from lastgood.diagnosis.experiments import FromSnapshot
from lastgood.torch import _compat
from lastgood.torch.batch import TorchBatch
from lastgood.torch.checks import fused, step_checks
from lastgood.torch.replay import changes
from lastgood.torch.replay.finite_ops import FILLS, Fill, FiniteValues
from lastgood.torch.replay.runner import FailedStep, UndoneUpdates
from lastgood.torch.results import UNKNOWN
from lastgood.torch.state import TensorIndex
from lastgood.torch.window import StopRerun


class ErrorTrial(UndoneUpdates):
    """A rerun of a step that has raised, with the updates that it had come to.

    Args:
        fill: Stands in for each NaN, if they are to be replaced.
        to_the_end: It leaves further updates out and goes on, where it would stop at the next.
        weights: Other ones to run it with.

    Attributes:
        raised_again: It has come to the same error.
        reaches_update: It makes an update, or would.
        result: That of its last call, if that has returned.
    """

    def __init__(
        self,
        failed: FailedStep,
        fill: Fill | None,
        to_the_end: bool = False,
        weights: FromSnapshot | None = None,
    ) -> None:
        super().__init__(failed)
        self.mode = self.finite_values = FiniteValues(fill) if fill else None
        self.raised_again = False
        self.reaches_update = False
        self.result: object = UNKNOWN
        self._to_the_end = to_the_end
        self._weights = weights

    def begin(self, index: TensorIndex, undo: ExitStack) -> TorchBatch | None:
        super().begin(index, undo)
        if self._weights:
            changes.change_state(self._weights, index, undo)
        self._norms = self._weight_norms()
        if self.finite_values is None:
            return None
        batch = self.failed.window.batch
        bad = {name: a for name, a in batch.arrays().items() if not np.isfinite(a).all()}
        finite = self.finite_values.finite
        return batch.copy({name: finite(torch.from_numpy(a)).numpy() for name, a in bad.items()})

    def on_backward(self, losses: list[Tensor], run_backward: Callable[[], None]) -> None:
        with _compat.without_modes():
            self._norms = self._weight_norms()  # what a forward pass writes is no update
        run_backward()

    @torch.compiler.disable(recursive=False)
    def on_update(
        self, optimizer: Optimizer, step: Callable[..., Any], closure: Callable[[], Any] | None
    ) -> Any:
        self.optimizer_calls += 1
        if self.optimizer_calls <= self.failed.optimizer_calls:
            return self.update(optimizer, step, closure)
        with torch.enable_grad():
            loss = closure() if closure else None
        if not self._to_the_end:
            raise StopRerun
        _compat.mark_stepped(optimizer)
        return loss

    def on_result(self, position: int, result: object) -> None:
        if position == len(self.failed.window.calls) - 1:
            self.result = result

    def end(self, error: Exception | None) -> None:
        """Another error further on comes from the made-up values."""
        self.raised_again = error is not None and raised.site_of(error) == self.failed.error
        scaled = any(map(_compat.has_unscaled, self.index.state.scalers))
        moved = step_checks.moved(self._norms, self._weight_norms())
        self.reaches_update = bool(error or self.optimizer_calls or scaled or moved)

    def _weight_norms(self) -> fused.Readings:
        return self.failed.window.inventory.read_weight_norms(self.index)


def run_finite(failed: FailedStep, to_the_end: bool) -> ErrorTrial | None:
    """Runs the step with every NaN and Inf replaced. None if it has none, or still raises."""
    for fill in FILLS:
        trial = ErrorTrial(failed, fill, to_the_end)
        failed.window.rerun(trial)
        if not (trial.finite_values and trial.finite_values.replaced):
            return None
        if not trial.raised_again:
            return trial
    return None


def raises_again(failed: FailedStep) -> bool:
    """Whether the step, as it was, comes to the same error."""
    trial = ErrorTrial(failed, None)
    failed.window.rerun(trial)
    return trial.raised_again
