"""The checks of one attempt. They wait for the device before the update, and seldom after it.

An update that cannot fail leaves a finite state finite. So the weights are read together with the
gradients, and again only if something else writes to the state before the step ends.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import repeat
from operator import is_not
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
from lastgood.torch.checks.fused import FusedCheck, GetNames, GradientPeaks, Readings
from lastgood.torch.checks.optimizer_state import OptimizerStateCheck
from lastgood.torch.checks.seal import Seal
from lastgood.torch.optimizers import gradients_of, weights_of
from lastgood.torch.state import TensorIndex
from lastgood.torch.tree import NamedTensor


class _UnreadLoss(NamedTuple):
    """A loss that is still on the device. `counts` is False for a trial point of a line search."""

    tensor: Tensor
    mean: Tensor
    from_backward: bool
    counts: bool


class Launched(NamedTuple):
    """Numbers on the device. The last three groups are those of `losses`, `peaks` and `weights`."""

    groups: list[list[Tensor]]
    losses: list[_UnreadLoss]
    peaks: GradientPeaks | None
    weights: list[NamedTensor] | None


class UpdateCheck(NamedTuple):
    """The check ahead of one optimizer's update. The first group has its gradients' norms."""

    optimizer: Optimizer
    named_gradients: GetNames
    with_moments: bool
    launched: Launched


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
        self._state_was_read = False  # ahead of the last update
        self._finite_marks: object = None  # of a state that is known to be finite
        self._gradients_left_to_scaler = False
        self._scales_before = [(s, _compat.loss_scale(s)) for s in index.state.scalers]
        self._unread_losses: list[_UnreadLoss] = []
        self._loss_sums: dict[bool, float] = {}  # by `from_backward`
        self._gradient_norms: dict[int, float] = {}  # by optimizer
        self._unread_peaks: GradientPeaks | None = None
        self._gradients_are_new = False  # none was left from before this step
        self._seal: Seal | None = None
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

    def before_backward(self) -> None:
        if self.saw_backward:
            self.remove_seal()
        elif self._check.may_seal:
            gradients = gradients_of(self._index.optimized)
            self._gradients_are_new = not any(map(is_not, gradients, repeat(None)))

    def remove_seal(self) -> None:
        if self._seal:
            self._seal.remove()
            self._seal = None

    def record_gradients(self) -> None:
        """Call after a backward pass: clipping by value hides an Inf, and by norm spreads a NaN."""
        self.saw_backward = True
        gradients = gradients_of(self._index.optimized)
        self.remove_seal()
        peaks = self._check.launch_peaks(gradients, self._index.gradients, self._gradients_are_new)
        self._unread_peaks = peaks
        self._seal = peaks.seal

    def recorded_gradients_are_bad(self) -> bool:
        if self._unread_peaks:
            self._read([])
        return bool(self._bad_before_clipping)

    def add_recorded_gradients(self) -> None:
        """Takes the recorded gradients as the update's, for one that the guard did not see."""
        if self.recorded_gradients_are_bad():
            self.add_bad(self._bad_before_clipping)

    def read_so_far(self) -> None:
        """Reads the losses, the recorded gradients and what the forward pass writes."""
        (buffers,) = self._read([self._launch_forward_state()])
        if not buffers.finite:
            self.check_exactly(self._index.forward_state())

    def after_error(self) -> bool:
        """Reads what the step had made when it raised, and says whether any of it is bad."""
        self.read_so_far()
        gradients = self._bad_before_clipping
        if self._scales_before:
            self.only_overflowed = bool(gradients) and not self.bad
        else:
            self.add_bad(gradients)
        return bool(self.bad or gradients)

    def launch_update_check(self, optimizer: Optimizer, with_state: bool) -> UpdateCheck:
        """Measures the optimizer's gradients, and what the forward pass writes.

        `with_state` adds the rest of the state, so that a safe update needs no read after it.
        """
        index = self._index
        left_to_scaler = _compat.skips_overflow_itself(optimizer)
        self._gradients_left_to_scaler |= left_to_scaler
        self._state_was_read = with_state and not left_to_scaler
        self._finite_marks = None
        named = partial(index.gradients, [] if left_to_scaler else [optimizer])
        values = [] if left_to_scaler else gradients_of(weights_of(optimizer))
        gradients = self._take_sealed_norms(values)
        if gradients is None:
            gradients = self._check.launch(id(optimizer), values, named, prefer_norms=True)
        with_moments = False
        if self._state_was_read:
            with_moments = not self._state_check.may_skip_read(index.optimizer_state_values())
            state = self._launch_state(with_moments)
        else:
            state = [self._launch_forward_state()]
        return UpdateCheck(optimizer, named, with_moments, self._with_unread([gradients, *state]))

    def take_update_check(self, check: UpdateCheck, readings: list[Readings]) -> None:
        """Takes what `fused.read` has made of the check's groups."""
        gradients, *state = self._take(check.launched, readings)
        self.remove_seal()
        if self._bad_before_clipping or not gradients.finite:
            gradients = self._find_bad_gradients(dict(check.named_gradients()))
        if self._state_was_read and not self.bad:
            self._judge_state(state, check.with_moments)
            self.largest_norm = self._state_check.largest_norm
        elif not all(readings.finite for readings in state):
            read = self._index.all_tensors if self._state_was_read else self._index.forward_state
            self.check_exactly(read(), lasting=True)
        self.largest_norm = max(self.largest_norm, gradients.largest)
        self._gradient_norms.setdefault(id(check.optimizer), gradients.norm)

    def expect_update(self, safe: bool) -> None:
        """Call just before an update. It is `safe` if it cannot fail on finite values."""
        self._state_known_finite = (
            safe
            and not self._gradients_left_to_scaler
            and (
                self._state_was_read
                or self._state_check.may_skip_read(self._index.optimizer_state_values())
            )
        )

    def after_safe_update(self) -> None:
        self._state_check.note_safe_update(self._index.optimizer_state_values())
        if self._state_was_read:
            self._finite_marks = self._state_marks()

    def after_step(self) -> None:
        """Reads the state that the step has left, unless the step is bad already."""
        self._unread_peaks = None
        self.remove_seal()
        if self.bad:
            self._read([])
            return
        if self._finite_marks and self._finite_marks == self._state_marks():
            if self._unread_losses:
                self._read([])
            return
        scales = [
            [scale for scale in (before, _compat.loss_scale(scaler)) if scale is not None]
            for scaler, before in self._scales_before
            if before is not None
        ]
        with_moments = not self._state_known_finite
        launched = self._launch_state(with_moments)
        readings = self._read([*launched, *scales])
        self.loss_scales = [pair.values for pair in readings[len(launched) :]]
        self._judge_state(readings[: len(launched)], with_moments)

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

    def _take_sealed_norms(self, gradients: list[Tensor | None]) -> list[Tensor] | None:
        """The norms from after the backward pass, if they are still those of `gradients`."""
        seal = self._seal
        peaks = self._unread_peaks
        if seal is None or peaks is None:
            return None
        if not seal.covers(gradients):
            self._check.may_seal = False
            return None
        self.remove_seal()
        self._unread_peaks = None
        self._bad_before_clipping = ()
        return peaks.launched

    def _launch_state(self, with_moments: bool) -> list[list[Tensor]]:
        return launch_state_check(self._check, self._index, with_moments, self._reads_base)

    def _judge_state(self, readings: Sequence[Readings], with_moments: bool) -> None:
        trained, moments, frozen, buffers = readings
        if not (trained.finite and moments.finite and frozen.finite and buffers.finite):
            exact = self.check_exactly(self._index.all_tensors(), lasting=True)
            trained = trained if trained.finite else exact
            moments = moments if moments.finite else exact
        self._state_check.note_norms(trained.largest, moments.largest if with_moments else None)

    def _state_marks(self) -> object:
        index = self._index
        return _compat.write_marks([*index.optimized, *index.beside_base, *index.buffer_values()])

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

    def _read(self, groups: list[list[Tensor]]) -> list[Readings]:
        """Waits for the device once, for `groups` and for all else that is still unread."""
        launched = self._with_unread(groups)
        return self._take(launched, fused.read(launched.groups))

    def _with_unread(self, groups: list[list[Tensor]]) -> Launched:
        losses = self._unread_losses[:]
        peaks = self._unread_peaks
        weights: list[NamedTensor] | None = None
        norms: list[Tensor] = []
        if self._wants_weight_norms:
            weights, norms = self._check.launch_norms(self._index.trained_weights())
        unread = [[loss.mean for loss in losses], peaks.launched if peaks else [], norms]
        return Launched([*groups, *unread], losses, peaks, weights)

    def _take(self, launched: Launched, readings: list[Readings]) -> list[Readings]:
        """Keeps what `_with_unread` has added, and returns the readings of the other groups."""
        *asked_for, means, peaks, norms = readings
        del self._unread_losses[: len(launched.losses)]
        for loss, mean in zip(launched.losses, means.values, strict=True):
            if not math.isfinite(mean):
                self.add_bad(self._checker.find_bad([as_suspect("loss", loss.tensor)]))
            elif loss.counts:
                total = self._loss_sums.get(loss.from_backward, 0.0)
                self._loss_sums[loss.from_backward] = total + mean
        if launched.peaks:
            if self._unread_peaks is launched.peaks:
                self._unread_peaks = None
            self._bad_before_clipping = (
                () if peaks.finite else self._checker.find_bad(launched.peaks.suspects(peaks))
            )
        if launched.weights is not None:
            self._wants_weight_norms = False
            self.weight_norms = fused.as_weight_norms(launched.weights, norms)
        return asked_for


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
