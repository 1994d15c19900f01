"""Runs a PyTorch step again as far as its last loss, with other weights or on another batch."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from lastgood.core.stats import LOSS
from lastgood.runtime.patching import Patches
from lastgood.torch import _compat, backward, dtensor, rng
from lastgood.torch.batch import TorchBatch
from lastgood.torch.replay import isolation
from lastgood.torch.replay.runner import ReplayScript, binds_ranks
from lastgood.torch.step.attempt import Attempt
from lastgood.torch.undo.saved_state import SavedWeights, StateSnapshot


class _StopProbe(BaseException):
    """Leaves the step ahead of its update."""


def probe_of(
    attempt: Attempt, batch: TorchBatch, script: ReplayScript | str, distributed: bool
) -> "TorchProbe | None":
    """None unless the step can be run again, and has one objective that all its weights lower.

    The sum of the losses of a game, such as a GAN, is no measure of either player.
    """
    checks = attempt.checks
    all_stepped = len(set(attempt.called)) == len(attempt.index.state.optimizers)
    one_objective = all_stepped and 0 < attempt.losses_before_update == checks.backward_losses
    if isinstance(script, str) or script.differentiate:
        return None  # under `watch`, only the model can be run again
    if not (one_objective and LOSS in checks.stats):
        return None
    return TorchProbe(attempt, batch, script, distributed)


class TorchProbe:
    """The `StepProbe` of every PyTorch front end. No step may be open while it runs."""

    def __init__(
        self, attempt: Attempt, batch: TorchBatch, script: ReplayScript, distributed: bool
    ) -> None:
        self.loss = attempt.checks.stats[LOSS]
        self.batch = batch
        self._index = attempt.index
        self._expected = attempt.losses_before_update
        self._script = script
        self._distributed = distributed
        self._losses: list[float] = []

    def loss_of(self, snapshot: StateSnapshot, share: float = 0.0) -> float:
        with self._moved_to(snapshot, share):
            return self.loss_on(self.batch)

    def slope_at(self, snapshot: StateSnapshot, share: float) -> float | None:
        if binds_ranks(self._index) and self._distributed:
            return None  # each rank's gradients would be those of all ranks' losses
        with self._moved_to(snapshot, share) as live, self._run(self.batch, gradients=True):
            total = 0.0
            for weight, value in zip(snapshot.trained_weights, live.values(), strict=True):
                if weight.grad is not None:
                    rest = value.to(weight.device) - weight.detach()
                    total += float((weight.grad.to_dense().conj() * rest).real.float().sum())
        return total / (1 - share) / self._loss_scale()

    def keep(self) -> TorchBatch:
        return self.batch.copy({})

    def loss_on(self, batch: TorchBatch) -> float:
        with self._run(batch, gradients=False):
            return sum(self._losses) / self._loss_scale()

    @contextmanager
    def _moved_to(self, snapshot: StateSnapshot, share: float) -> Iterator[SavedWeights]:
        """A block with other weights in place. It is given the live ones."""
        self._index.refreshed(self._index.state)
        weights = snapshot.trained_weights
        live = SavedWeights(weights, "host")
        try:
            snapshot.restore_trained()
            if share:
                for weight, value in zip(weights, live.values(), strict=True):
                    dtensor.local(weight).data.lerp_(value.to(weight.device), share)
            yield live
        finally:
            live.restore()

    @contextmanager
    def _run(self, batch: TorchBatch, gradients: bool) -> Iterator[None]:
        """A block that begins after the step's last loss, or after that loss's backward pass."""
        index = self._index
        script = self._script
        micro_batches = list(islice(cycle(batch.copy({}).micro_batches), len(script.rng_states)))
        script.begin(micro_batches)
        listener = partial(self._on_backward, gradients)
        self._losses = []
        with ExitStack() as stack:
            stack.callback(index.refreshed, index.state)  # a sharded model may be left gathered
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(isolation.state_restored(index, script.device, script.generators))
            stack.enter_context(script.quiet())
            if self._distributed and not binds_ranks(index):
                stack.enter_context(isolation.without_collectives(index.state.wrappers))
            patches = stack.enter_context(Patches())
            for optimizer in index.state.optimizers:
                patches.wrap(optimizer, _compat.OPTIMIZER_STEP, _stop_at_update)
            backward.listen(listener)
            stack.callback(backward.stop, listener)
            with suppress(_StopProbe):
                for position, state in enumerate(script.rng_states):
                    rng.restore(state, script.device, script.generators)
                    script.run(position, micro_batches[position])
            if not self._losses:
                raise LookupError("the step made no backward pass")
            yield

    def _loss_scale(self) -> float:
        scales = [_compat.loss_scale(scaler) for scaler in self._index.state.scalers[:1]]
        return next((float(scale) for scale in scales if scale is not None), 1.0)

    def _on_backward(
        self, gradients: bool, losses: list[Tensor], run_backward: Callable[[], None]
    ) -> None:
        self._losses += [float(dtensor.local(loss).detach().float().mean()) for loss in losses]
        is_last = len(self._losses) >= self._expected
        if gradients or not is_last:
            run_backward()
        if is_last:
            raise _StopProbe


@torch.compiler.disable(recursive=False)
def _stop_at_update(step: object, closure: Callable[[], Any] | None = None, **kwargs: Any) -> None:
    if closure:
        with torch.enable_grad():
            closure()
    raise _StopProbe
