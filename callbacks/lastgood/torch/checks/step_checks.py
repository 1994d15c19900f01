"""What one attempt's checks have seen, with one wait for the device at each of two points."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, float16
from torch.optim import Optimizer

from lastgood.core.incident import BadTensor, Phase
from lastgood.detection.finite import FiniteChecker
from lastgood.detection.monitor import WeightNorm
from lastgood.detection.spikes import GRADIENT_NORM, LOSS
from lastgood.torch import _compat, dtensor
from lastgood.torch.checks import fused
from lastgood.torch.checks.exact import NamedTensor, suspect
from lastgood.torch.checks.fused import FusedCheck, GradientPeaks, Readings
from lastgood.torch.checks.optimizer_state import OptimizerStateCheck
from lastgood.torch.state import TensorIndex, weights_of


class StepChecks:
    """`weigh` asks for the weights' norms too.

    Attributes:
        largest: The greatest norm among the trained weights, their moments and their gradients.
        scales: Each loss scaler's scale before and after the attempt, once that is over.
    """

    def __init__(
        self,
        inventory: TensorIndex,
        sweeper: FusedCheck,
        rules: FiniteChecker,
        foresight: OptimizerStateCheck,
        weigh: bool,
    ) -> None:
        self.bad: dict[str, BadTensor] = {}
        self.largest = foresight.largest
        self.norms: list[WeightNorm] | None = None
        self.scales: list[list[float]] = []
        self.saw_loss = self.searching = False
        self._inventory = inventory
        self._sweep = sweeper
        self._rules = rules
        self._foresight = foresight
        self._foreseen = self._gradients_unread = False
        self._weigh = weigh
        self._scales = [(s, _compat.scale_of(s)) for s in inventory.parts.scalers]
        self._losses: list[tuple[Tensor, Tensor, bool, bool]] = []
        self._sums: dict[bool, float] = {}
        self._gradient_norms: dict[int, float] = {}
        self._imprint: GradientPeaks | None = None
        self._unclipped: tuple[BadTensor, ...] = ()

    @property
    def phase(self) -> Phase:
        """The first part of the step that was seen to be bad."""
        if "loss" in self.bad:
            return "forward"
        return "backward" if any(name.endswith(".grad") for name in self.bad) else "update"

    @property
    def sizes(self) -> dict[str, float]:
        """A step shows one loss twice if it also returns it, or watches it."""
        sizes = {LOSS: self._sums[max(self._sums)]} if self._sums else {}
        if self._gradient_norms:
            sizes[GRADIENT_NORM] = math.hypot(*self._gradient_norms.values())
        return sizes

    def add_loss(self, loss: Tensor, backward: bool = False) -> None:
        """`backward` is set for a loss as a backward pass gets it, and so as a scaler scaled it."""
        self.saw_loss = True
        value = loss = dtensor.local(loss).detach()
        if self._scales and loss.dtype is float16:
            # Scaling it may overflow in a step whose gradients are sound.
            value = loss = loss.nan_to_num(math.nan)
        if loss.ndim or loss.is_complex():
            value = (loss.abs() if loss.is_complex() else loss).float().mean()
        if backward and self._scales:
            scaler, scale = self._scales[0]
            scale = _compat.scale_of(scaler) if scale is None else scale
            value = value if scale is None else value.float() / scale.to(value.device)
        self._losses.append((loss, value, backward, not self.searching))

    def read_gradients(self) -> None:
        """Call after a backward pass: clipping by value hides an Inf, and by norm spreads a NaN."""
        inventory = self._inventory
        named = partial(inventory.gradients, inventory.parts.optimizers)
        self._imprint = self._sweep.imprint([w.grad for w in inventory.optimized], named)

    def gradients_were_bad(self) -> bool:
        if self._imprint:
            self._read([])
        return bool(self._unclipped)

    def between_batches(self) -> None:
        if not self._read([self._buffers()])[0].finite:
            self.note(self._inventory.buffers())

    def before_update(self, optimizer: Optimizer) -> None:
        inventory = self._inventory
        # A fused optimizer gets scaled gradients from a GradScaler, and skips an overflow itself.
        left_to_scaler = getattr(optimizer, "found_inf", None) is not None
        self._gradients_unread |= left_to_scaler
        named = partial(inventory.gradients, [] if left_to_scaler else [optimizer])
        values = [] if left_to_scaler else [weight.grad for weight in weights_of(optimizer)]
        gradients, buffers = self._read(
            [self._sweep(id(optimizer), values, named, norms=True), self._buffers()]
        )
        if self._unclipped or not gradients.finite:
            own = dict(named())
            unclipped = [bad for bad in self._unclipped if bad.name in own]
            self._unclipped = tuple(bad for bad in self._unclipped if bad.name not in own)
            gradients = Readings([]) if unclipped else self.note(own.items())
            for bad in unclipped:
                self.bad.setdefault(bad.name, bad)
        if not buffers.finite:
            self.note(inventory.buffers(), lasting=True)
        self.largest = max(self.largest, gradients.largest)
        self._gradient_norms.setdefault(id(optimizer), gradients.norm)

    def foresee(self, safe: bool) -> None:
        """Call just before an update, and `updated` just after it."""
        known = safe and not self._gradients_unread
        self._foreseen = known and self._foresight.untouched(self._inventory.moments())

    @torch.compiler.disable
    def updated(self, safe: bool) -> None:
        if safe:
            self._foresight.updated(self._inventory.moments())

    def at_the_end(self) -> None:
        inventory = self._inventory
        self._imprint = None
        if self.bad:
            self._read([])
            return
        scales = [[old, _compat.scale_of(s)] for s, old in self._scales if old is not None]
        spared = self._foreseen and self._foresight.spare()
        trained, moments, frozen, buffers, *both = self._read(
            [*state_sizes(self._sweep, inventory, not spared), *scales]  # type: ignore[list-item]
        )
        self.scales = [result.sizes for result in both]
        if not (trained.finite and moments.finite and frozen.finite and buffers.finite):
            exact = self.note(inventory.state(), lasting=True)
            trained, moments = (own if own.finite else exact for own in (trained, moments))
        self._foresight.saw(trained.largest, None if spared else moments.largest)

    def note(self, tensors: Iterable[NamedTensor], lasting: bool = False) -> Readings:
        """The slow and exact check. `lasting` tensors are the same at the next step."""
        scan = self._sweep.scan(tensors)
        for bad in self._rules.judge(scan.suspects):
            self.bad.setdefault(bad.name, bad)
        if lasting:
            self._sweep.overflowed(scan.overflowing)
        return Readings(list(scan.norms.values()))

    def _buffers(self) -> list[Tensor]:
        return _buffer_sizes(self._sweep, self._inventory)

    def _read(self, groups: list[Sequence[Tensor]]) -> list[Readings]:
        """Also takes in all else that waits to be read."""
        losses, imprint, self._losses, self._imprint = self._losses, self._imprint, [], None
        weighed, norms = self._sweep.weigh(self._inventory.trained()) if self._weigh else ([], [])
        groups += [[loss[1] for loss in losses], imprint.peaks if imprint else [], norms]
        *results, values, peaks, weights = fused.read(groups)
        for (loss, _, backward, counts), value in zip(losses, values.sizes, strict=True):
            if not math.isfinite(value):
                for bad in self._rules.judge([suspect("loss", loss)]):
                    self.bad.setdefault("loss", bad)
            elif counts:
                self._sums[backward] = self._sums.get(backward, 0.0) + value
        if imprint:
            self._unclipped = () if peaks.finite else self._rules.judge(imprint.suspects(peaks))
        if self._weigh:
            self._weigh, self.norms = False, fused.as_norms(weighed, weights)
        return results


def state_sizes(
    sweeper: FusedCheck, inventory: TensorIndex, moments: bool = True
) -> list[list[Tensor]]:
    """For `sweep.read`: the trained weights, their moments, the frozen weights and the buffers."""
    return [
        sweeper("trained", inventory.optimized, inventory.weights),
        sweeper("moments", inventory.moments(), inventory.state) if moments else [],
        sweeper("frozen", inventory.unoptimized, inventory.weights),
        _buffer_sizes(sweeper, inventory),
    ]


def _buffer_sizes(sweeper: FusedCheck, inventory: TensorIndex) -> list[Tensor]:
    return sweeper("buffers", inventory.buffer_values(), inventory.buffers)
