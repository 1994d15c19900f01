"""Runs a PyTorch step again as far as its last loss, with other weights or on another batch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import compress

import torch
from torch import Tensor

from lastgood.core.errors import CannotRerun
from lastgood.core.stats import LOSS
from lastgood.runtime.capture import Capture
from lastgood.torch import _compat, dtensor
from lastgood.torch.batch import TorchBatch
from lastgood.torch.capture.entries import Weights
from lastgood.torch.inventory import StateSnapshot
from lastgood.torch.state import TensorIndex
from lastgood.torch.step.attempt import Attempt
from lastgood.torch.window import Observer, StopRerun


def probe_of(attempt: Attempt) -> "TorchProbe | None":
    """None unless the step can be run again, and has one objective that all its weights lower.

    The sum of the losses of a game, such as a GAN, is no measure of either player. Under `watch`,
    only the model can be run again.
    """
    checks = attempt.checks
    window = attempt.window
    all_stepped = len(set(attempt.called)) == len(attempt.index.state.optimizers)
    one_objective = all_stepped and 0 < attempt.losses_before_update == checks.backward_losses
    can_rerun = window.calls and window.makes_backward_pass and not window.obstacle
    return TorchProbe(attempt) if can_rerun and one_objective and LOSS in checks.stats else None


class _UpToLoss(Observer):
    """A rerun that ends at the step's last loss, or with a `measure` after its backward pass.

    Attributes:
        value: The sum of the losses, or what `measure` has made of the gradients.
    """

    def __init__(
        self, batch: TorchBatch, counted: list[bool], measure: Callable[[], float] | None
    ) -> None:
        self.value = 0.0
        self._batch = batch
        self._counted = counted
        self._measure = measure
        self._losses: list[float] = []

    def begin(self, index: TensorIndex, undo: ExitStack) -> TorchBatch:
        self._scalers = index.state.scalers
        return self._batch.copy({})

    def on_backward(self, losses: list[Tensor], run_backward: Callable[[], None]) -> None:
        self._losses += [float(dtensor.local(loss).detach().float().mean()) for loss in losses]
        is_last = len(self._losses) >= len(self._counted)
        if self._measure or not is_last:
            run_backward()
        if is_last:
            raise StopRerun

    def end(self, error: Exception | None) -> None:
        super().end(error)
        if not self._losses:
            raise CannotRerun("the step made no backward pass")
        scales = [_compat.loss_scale(scaler) for scaler in self._scalers[:1]]
        scale = next((float(scale) for scale in scales if scale is not None), 1.0)
        total = self._measure() if self._measure else sum(compress(self._losses, self._counted))
        self.value = total / scale


class TorchProbe:
    """The `StepProbe` of every PyTorch front end. No step may be open while it runs."""

    def __init__(self, attempt: Attempt) -> None:
        self.loss = attempt.checks.stats[LOSS]
        self.batch = attempt.window.batch
        self._window = attempt.window
        places = range(attempt.losses_before_update)
        self._counted = [place not in attempt.checks.chunks for place in places]

    def loss_of(self, snapshot: StateSnapshot, share: float = 0.0) -> float:
        with self._moved_to(snapshot, share):
            return self.loss_on(self.batch)

    def slope_at(self, snapshot: StateSnapshot, share: float) -> float | None:
        def slope() -> float:
            return sum(
                float((weight.grad.to_dense().conj() * rest).real.float().sum())
                for weight, value in live
                if weight.grad is not None
                for rest in [value.to(weight.device) - weight.detach()]
            )

        if self._window.is_collective:
            return None  # each rank's gradients would be those of all ranks' losses
        with self._moved_to(snapshot, share) as live:
            return self._rerun(self.batch, slope) / (1 - share)

    def blend(self, mean: list[Tensor] | None, share: float) -> list[Tensor]:
        """The mean is on the host, in at least float32."""
        weights = [dtensor.local(w).detach() for w in self._window.inventory.index().trainable]
        live = (
            w.to("cpu", torch.promote_types(w.dtype, torch.float32), copy=True) for w in weights
        )
        if mean is None:
            return list(live)
        return [own.lerp_(weight, share) for own, weight in zip(mean, live, strict=True)]

    def loss_with(self, mean: list[Tensor]) -> float:
        weights = self._window.inventory.index().trainable
        live = Capture([Weights(weights, "host")])
        try:
            for weight, value in zip(weights, mean, strict=True):
                dtensor.local(weight).data.copy_(value)
            return self.loss_on(self.batch)
        finally:
            live.restore()

    def keep(self) -> TorchBatch:
        return self.batch.copy({})

    def loss_on(self, batch: TorchBatch) -> float:
        return self._rerun(batch, None)

    def _rerun(self, batch: TorchBatch, measure: Callable[[], float] | None) -> float:
        observer = _UpToLoss(batch, self._counted, measure)
        self._window.rerun(observer)
        return observer.value

    @contextmanager
    def _moved_to(
        self, snapshot: StateSnapshot, share: float
    ) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """A block with other weights in place. It is given each weight, and its live value."""
        self._window.inventory.index()  # which shards a model that was left gathered
        weights = Weights(snapshot.trained.entries[0].owner, "host")
        live = Capture([weights])
        values = [(w, copy.load()) for w, copy in zip(weights.owner, live.saved[0][1], strict=True)]
        try:
            snapshot.trained.restore()
            for weight, value in values if share else ():
                dtensor.local(weight).data.lerp_(value.to(weight.device), share)
            yield values
        finally:
            live.restore()
