"""The checks of one attempt, with one wait for the device before the update and one after it."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lastgood.core.incident import BadTensor, Phase
from lastgood.core.stats import GRADIENT_NORM, LOSS, WeightNorm
from lastgood.detection.finite import FiniteChecker
from lastgood.torch import _compat, dtensor
from lastgood.torch.checks import fused
from lastgood.torch.checks.exact import as_suspect
from lastgood.torch.checks.fused import FusedCheck, GradientPeaks, Readings
from lastgood.torch.checks.optimizer_state import OptimizerStateCheck
from lastgood.torch.optimizers import weights_of
from lastgood.torch.state import TensorIndex
from lastgood.torch.tree import NamedTensor


class _UnreadLoss(NamedTuple):
    """A loss that is still on the device. `counts` is False for a trial point of a line search."""

    tensor: Tensor
    mean: Tensor
    from_backward: bool
    counts: bool


class StepChecks:
    """Gathers what is bad in one attempt, and its statistics.

    Attributes:
        bad: The bad tensors so far, by name.
        largest_norm: The greatest among the trained weights, their state and their gradients.
        weight_norms: If they were asked for, once they are read.
        loss_scales: Each loss scaler's scale before and after the attempt, once that is over.
        only_overflowed: The step raised with nothing bad but gradients under a loss scaler.
        in_line_search: Set while LBFGS tries points, whose losses are not the step's.
    """

    def __init__(
        self,
        index: TensorIndex,
        check: FusedCheck,
        checker: FiniteChecker,
        state_check: OptimizerStateCheck,
        wants_weight_norms: bool,
        reads_base: bool,
    ) -> None:
        self.bad: dict[str, BadTensor] = {}
        self.largest_norm = state_check.largest_norm
        self.weight_norms: list[WeightNorm] | None = None
        self.loss_scales: list[list[float]] = []
        self.losses_seen = 0
        self.backward_losses = 0
        self.saw_backward = False
        self.only_overflowed = False
        self.in_line_search = False
        self._index = index
        self._check = check
        self._checker = checker
        self._state_check = state_check
        self._wants_weight_norms = wants_weight_norms
        self._reads_base = reads_base
        self._state_known_finite = False
        self._gradients_left_to_scaler = False
        self._scales_before = [(s, _compat.loss_scale(s)) for s in index.state.scalers]
        self._unread_losses: list[_UnreadLoss] = []
        self._loss_sums: dict[bool, float] = {}  # by `from_backward`
        self._gradient_norms: dict[int, float] = {}  # by optimizer
        self._unread_peaks: GradientPeaks | None = None
        self._bad_before_clipping: tuple[BadTensor, ...] = ()

    @property
    def failed_phase(self) -> Phase:
        """The first part of the step that was seen to be bad."""
        if "loss" in self.bad:
            return "forward"
        return "backward" if any(name.endswith(".grad") for name in self.bad) else "update"

    @property
    def stats(self) -> dict[str, float]:
        stats = {}
        if self._loss_sums:
            # A step may also return or watch its loss. The one from backward goes first.
            stats[LOSS] = self._loss_sums[max(self._loss_sums)]
        if self._gradient_norms:
            stats[GRADIENT_NORM] = math.hypot(*self._gradient_norms.values())
        return stats

    def add_loss(self, loss: Tensor, from_backward: bool = False) -> None:
        """`from_backward` is set for a loss as a backward pass gets it, and so as it was scaled."""
        self.losses_seen += 1
        self.backward_losses += from_backward
        loss = dtensor.local(loss).detach()
        if self._scales_before and loss.dtype is torch.float16:
            # Scaling it may overflow in a step whose gradients are sound.
            loss = loss.nan_to_num(math.nan)
        mean = loss
        if loss.ndim or loss.is_complex():
            mean = (loss.abs() if loss.is_complex() else loss).float().mean()
        if from_backward and self._scales_before:
            scaler, scale = self._scales_before[0]
            scale = _compat.loss_scale(scaler) if scale is None else scale
            mean = mean if scale is None else mean.float() / scale.to(mean.device)
        self._unread_losses.append(_UnreadLoss(loss, mean, from_backward, not self.in_line_search))

    def record_gradients(self) -> None:
        """Call after a backward pass: clipping by value hides an Inf, and by norm spreads a NaN."""
        self.saw_backward = True
        gradients = [weight.grad for weight in self._index.optimized]
        self._unread_peaks = self._check.launch_peaks(gradients, self._index.gradients)

    def recorded_gradients_are_bad(self) -> bool:
        if self._unread_peaks:
            self._read([])
        return bool(self._bad_before_clipping)

    def add_recorded_gradients(self) -> None:
        """Takes the recorded gradients as the update's, for one that the guard did not see."""
        if self.recorded_gradients_are_bad():
            self.add_bad(self._bad_before_clipping)

    def after_micro_batch(self) -> None:
        (buffers,) = self._read([self._launch_forward_state()])
        if not buffers.finite:
            self.check_exactly(self._index.forward_state())

    def after_error(self) -> bool:
        """Reads what the step had made when it raised, and says whether any of it is bad."""
        self.after_micro_batch()
        gradients = self._bad_before_clipping
        if self._scales_before:
            self.only_overflowed = bool(gradients) and not self.bad
        else:
            self.add_bad(gradients)
        return bool(self.bad or gradients)

    def before_update(self, optimizer: Optimizer) -> None:
        """Reads the losses so far, the optimizer's gradients, and what the forward pass writes."""
        index = self._index
        left_to_scaler = _compat.skips_overflow_itself(optimizer)
        self._gradients_left_to_scaler |= left_to_scaler
        named = partial(index.gradients, [] if left_to_scaler else [optimizer])
        values = [] if left_to_scaler else [weight.grad for weight in weights_of(optimizer)]
        gradients, buffers = self._read(
            [
                self._check.launch(id(optimizer), values, named, prefer_norms=True),
                self._launch_forward_state(),
            ]
        )
        if self._bad_before_clipping or not gradients.finite:
            gradients = self._find_bad_gradients(dict(named()))
        if not buffers.finite:
            self.check_exactly(index.forward_state(), lasting=True)
        self.largest_norm = max(self.largest_norm, gradients.largest)
        self._gradient_norms.setdefault(id(optimizer), gradients.norm)

    def expect_update(self, safe: bool) -> None:
        """Call just before an update. It is `safe` if it cannot fail on finite values."""
        self._state_known_finite = (
            safe
            and not self._gradients_left_to_scaler
            and self._state_check.is_untouched(self._index.optimizer_state_values())
        )

    def after_safe_update(self) -> None:
        self._state_check.note_safe_update(self._index.optimizer_state_values())

    def after_step(self) -> None:
        """Reads the state that the step has left, unless the step is bad already."""
        self._unread_peaks = None
        if self.bad:
            self._read([])
            return
        scales = [
            [scale for scale in (before, _compat.loss_scale(scaler)) if scale is not None]
            for scaler, before in self._scales_before
            if before is not None
        ]
        read_state = not (self._state_known_finite and self._state_check.may_skip_read)
        launched = launch_state_check(self._check, self._index, read_state, self._reads_base)
        trained, state, frozen, buffers, *scale_pairs = self._read([*launched, *scales])
        self.loss_scales = [pair.values for pair in scale_pairs]
        if not (trained.finite and state.finite and frozen.finite and buffers.finite):
            exact = self.check_exactly(self._index.all_tensors(), lasting=True)
            trained = trained if trained.finite else exact
            state = state if state.finite else exact
        self._state_check.note_norms(trained.largest, state.largest if read_state else None)

    def check_exactly(self, tensors: Iterable[NamedTensor], lasting: bool = False) -> Readings:
        """Adds the bad ones among `tensors`. `lasting` tensors are the same at the next step."""
        result = self._check.exact.check(tensors)
        self.add_bad(self._checker.find_bad(result.suspects))
        if lasting:
            self._check.note_overflowing(result.overflowing)
        return Readings(list(result.norms.values()))

    def add_bad(self, tensors: Iterable[BadTensor]) -> None:
        for tensor in tensors:
            self.bad.setdefault(tensor.name, tensor)

    def _launch_forward_state(self) -> list[Tensor]:
        index = self._index
        values = [*index.buffer_values(), *index.small_frozen]
        return self._check.launch("forward state", values, index.forward_state)

    def _find_bad_gradients(self, gradients: dict[str, Tensor]) -> Readings:
        """Names those that were bad before any clipping, or else those that are bad now."""
        recorded = self._bad_before_clipping
        own = [bad for bad in recorded if bad.name in gradients]
        self._bad_before_clipping = tuple(bad for bad in recorded if bad.name not in gradients)
        self.add_bad(own)
        return Readings([]) if own else self.check_exactly(gradients.items())

    def _read(self, launched: list[Sequence[Tensor]]) -> list[Readings]:
        """Waits for the device once, for `launched` and for all else that is still unread."""
        losses = self._unread_losses
        peaks = self._unread_peaks
        self._unread_losses = []
        self._unread_peaks = None
        weights: list[NamedTensor] = []
        norms: list[Tensor] = []
        if self._wants_weight_norms:
            weights, norms = self._check.launch_norms(self._index.trained_weights())
        unread = [[loss.mean for loss in losses], peaks.launched if peaks else [], norms]
        *readings, means, read_peaks, read_norms = fused.read([*launched, *unread])

        for loss, mean in zip(losses, means.values, strict=True):
            if not math.isfinite(mean):
                self.add_bad(self._checker.find_bad([as_suspect("loss", loss.tensor)]))
            elif loss.counts:
                total = self._loss_sums.get(loss.from_backward, 0.0)
                self._loss_sums[loss.from_backward] = total + mean
        if peaks:
            self._bad_before_clipping = (
                () if read_peaks.finite else self._checker.find_bad(peaks.suspects(read_peaks))
            )
        if self._wants_weight_norms:
            self._wants_weight_norms = False
            self.weight_norms = fused.as_weight_norms(weights, read_norms)
        return readings


def launch_state_check(
    check: FusedCheck, index: TensorIndex, optimizer_state: bool = True, base: bool = True
) -> list[list[Tensor]]:
    """For `fused.read`: the optimized weights, their state, the other weights and the buffers."""
    state_values = index.optimizer_state_values() if optimizer_state else []
    return [
        check.launch("optimized", index.optimized, index.weights),
        check.launch("optimizer state", state_values, index.all_tensors),
        check.launch("unoptimized", index.beside_base, index.weights)
        + check.launch("base", index.base if base else [], index.weights),
        check.launch("buffers", index.buffer_values(), index.buffers),
    ]
