"""The checks of one attempt. They wait for the device before the update, and seldom after it.

An update that cannot fail leaves a finite state finite. So the weights are measured as the step
begins and read with the gradients, and again only if something else writes to them.

PyTorch counts no write through `data`, so a NaN that comes that way is found within two steps, and
an infinity within ten. No checkpoint or snapshot takes either.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lastgood.core.incident import BadTensor, Phase
from lastgood.core.stats import GRADIENT_NORM, LOSS
from lastgood.detection.finite import Suspect, is_partly_masked
from lastgood.torch import _compat, dtensor
from lastgood.torch.backward import is_cached
from lastgood.torch.checks import fused
from lastgood.torch.checks.clipping import Clipping
from lastgood.torch.checks.exact import as_suspect
from lastgood.torch.checks.fused import Launched, Readings
from lastgood.torch.inventory import TorchInventory
from lastgood.torch.optimizers import gradients_of, weights_of
from lastgood.torch.state import TensorIndex
from lastgood.torch.tree import NamedTensor

STOPPED = "activation"  # the name of a bad value that was kept from going on to the loss

_BASE_READ_INTERVAL = 10  # attempts between checks of a large frozen base


class _UnreadLoss(NamedTuple):
    """A loss that is still on the device.

    Attributes:
        place: Its index among the losses that went into backward, if it is one.
        counts: False for a trial point of a line search.
    """

    tensor: Tensor
    mean: Tensor
    place: int | None
    counts: bool


class Unread(NamedTuple):
    """What one wait for the device brings. `fused.read` takes `groups`."""

    losses: list[_UnreadLoss]
    peaks: Launched
    weights: Launched
    others: list[Launched]

    @property
    def groups(self) -> list[Launched]:
        means = Launched([loss.mean for loss in self.losses])
        return [means, self.peaks, self.weights, *self.others]


class StepChecks:
    """Gathers what is bad in one attempt, and its statistics.

    Attributes:
        bad: The bad tensors so far, by name.
        new_infinities: Untrained tensors that have gained infinities, perhaps on purpose.
        weights: The norms of the optimized weights as the step began, once they are read.
        gradients: The norms of each optimizer's, if they are finite.
        largest_norm: The greatest among the trained weights, their state and their gradients.
        chunks: The places, among the losses that went into backward, of those that a later
            cached loss sums up.
        loss_scales: Each loss scaler's scale before and after the attempt, once that is over.
        only_overflowed: The step raised with nothing bad but gradients under a loss scaler.
        in_line_search: Set while LBFGS tries points, whose losses are not the step's.
        adds_to_older_gradients: Set it to None to have that told of the next backward pass.
    """

    def __init__(
        self,
        inventory: TorchInventory,
        index: TensorIndex,
        step: int,
        weight_norms: Launched | None,
    ) -> None:
        self.bad: dict[str, BadTensor] = {}
        self.new_infinities: dict[str, Suspect] = {}
        self.weights: Readings | None = None
        self.gradients: list[Readings] = []
        self.largest_norm = math.inf
        self.loss_scales: list[list[float]] = []
        self.losses_seen = 0
        self.backward_losses = 0
        self.chunks: set[int] = set()
        self.saw_backward = False
        self.only_overflowed = False
        self.in_line_search = False
        self.adds_to_older_gradients: bool | None = False
        self._inventory = inventory
        self._index = index
        self._check = inventory.check
        self._moments = inventory.moments
        self._reads_base = step % _BASE_READ_INTERVAL == 0
        self._state_was_read = False  # ahead of the last update
        self._moments_are_known = False  # to be finite, ahead of that
        self._finite_marks: object = None  # of a state that is known to be finite
        self._has_overflowed = False  # under a loss scaler, whose scale then falls
        self._scales_before = [(s, _compat.loss_scale(s)) for s in index.state.scalers]
        self._loss_sums: dict[int | None, float] = {}  # by place
        self._first_chunk = 0  # the place of the first loss that a cached one could sum up
        self._gradient_norms: dict[int, float] = {}  # by optimizer
        self._bad_before_clipping: tuple[BadTensor, ...] = ()
        self._losses: list[_UnreadLoss] = []
        self._peaks = Launched()
        self._peaked: list[Tensor | None] = []
        self.clipping = Clipping(inventory, index, step)
        self._weights = weight_norms or inventory.launch_weight_norms(index)

    @property
    def failed_phase(self) -> Phase:
        """The first part of the step that was seen to be bad."""
        if "loss" in self.bad or STOPPED in self.bad:
            return "forward"
        return "backward" if any(name.endswith(".grad") for name in self.bad) else "update"

    @property
    def stats(self) -> dict[str, float]:
        stats = {}
        if sums := self._loss_sums:
            # A step may also return or watch its loss. Those from backward go first.
            places = [place for place in sums if place is not None and place not in self.chunks]
            stats[LOSS] = sum(sums[place] for place in places) if places else sums.get(None, 0.0)
        if self._gradient_norms:
            stats[GRADIENT_NORM] = math.hypot(*self._gradient_norms.values())
        return stats

    def add_loss(self, loss: Tensor, from_backward: bool = False) -> None:
        """`from_backward` is set for a loss as a backward pass gets it, and so as it was scaled."""
        self.losses_seen += 1
        place = self._place_of(loss) if from_backward else None
        loss = (loss if type(loss) is Tensor else dtensor.local(loss)).detach()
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
        self._losses.append(_UnreadLoss(loss, mean, place, not self.in_line_search))

    def end_micro_batch(self) -> None:
        self._first_chunk = self.backward_losses

    def note_older_gradients(self) -> None:
        gradients = gradients_of(self._index.optimized)
        self.adds_to_older_gradients = any(g is not None and bool(g.any()) for g in gradients)

    def record_gradients(self) -> None:
        """Call after a backward pass: clipping by value hides an Inf, and by norm spreads a NaN."""
        self.saw_backward = True
        self._peaked = gradients_of(self._index.optimized)
        self._peaks = self._check.launch("peaks", self._peaked, self._index.gradients, True)
        self.clipping.after_backward(self._peaked)
        if not self._peaks.pieces:
            self._bad_before_clipping = ()

    def bad_recorded_gradients(self) -> tuple[BadTensor, ...]:
        if self._peaks.pieces:
            self._read([])
        return self._bad_before_clipping

    def read_so_far(self) -> None:
        """Reads the losses, the recorded gradients and what the forward pass writes."""
        readings = self._read(self._inventory.launch_untrained(self._index, with_base=False))
        if not all(reading.finite for reading in readings):
            self._check_state(self._index.untrained())

    def after_error(self) -> bool:
        """Reads what the step had made when it raised, and says whether any of it is bad."""
        self.read_so_far()
        gradients = self._bad_before_clipping
        if self._scales_before:
            self.only_overflowed = bool(gradients) and not self.bad
        else:
            self.add_bad(gradients)
        return bool(self.bad or gradients or self.new_infinities)

    def launch_update_check(self, optimizer: Optimizer, with_state: bool) -> Unread:
        """Measures the optimizer's gradients, and what the forward pass writes.

        `with_state` adds the rest of the state, so that a safe update needs no read after it.
        The result's `others` are the gradients' norms, their scale, the moments, the gradients'
        norms ahead of clipping, and then what is untrained.
        """
        index = self._index
        inventory = self._inventory
        named = partial(index.gradients, [optimizer])
        gradients = self._check.launch(id(optimizer), gradients_of(weights_of(optimizer)), named)
        scale = _compat.scale_of_gradients(optimizer)
        moments = Launched()
        needs_read = self._moments.needs_read(index.optimizer_state_values())
        self._state_was_read = with_state
        self._moments_are_known = with_state or not needs_read
        if with_state and needs_read:
            moments = inventory.launch_moments(index)
            self._moments.largest = self._moments.unread_steps = 0
        untrained = inventory.launch_untrained(index, with_state and self._reads_base)
        scales = Launched(() if scale is None else [scale])
        others = [gradients, scales, moments, self.clipping.before_update(), *untrained]
        self._finite_marks = None
        return self._unread(others)

    def take_update_check(
        self, optimizer: Optimizer, unread: Unread, readings: list[Readings]
    ) -> None:
        """Takes what `fused.read` has made of the check's groups."""
        gradients, scale, moments, unclipped, *untrained = self._take(unread, readings)
        sizes = gradients.values
        overflowed = False
        if self._bad_before_clipping or not gradients.finite:
            sizes, bad = self._find_bad_gradients(dict(self._index.gradients([optimizer])))
            # What has overflowed under a scaler is that scaler's to leave out, and is no incident.
            overflowed = bool(bad) and _compat.skips_overflow_itself(optimizer)
            self.add_bad(() if overflowed else bad)
            self._has_overflowed |= overflowed
        if not overflowed:
            self.gradients.append(gradients)
            sizes = [size / scale.values[0] for size in sizes] if scale.values else sizes
            if id(optimizer) not in self._gradient_norms:
                norm = self._gradient_norms[id(optimizer)] = math.hypot(*sizes)
                if unclipped.values:
                    self.clipping.add(unclipped, gradients.names, norm)
        assert self.weights is not None
        largest = self._judge_state(self.weights, moments, untrained, bool(moments.values))
        self.largest_norm = max(largest, 0 if overflowed else max(sizes, default=0))

    def after_safe_update(self) -> None:
        """Call after an update that cannot fail on finite values."""
        self._moments.marks = _compat.write_marks(self._index.optimizer_state_values())
        self._moments.unread_steps += 1
        self._finite_marks = self._state_marks()

    def after_step(self, weights_were_written: bool) -> None:
        """Reads the state that the step has left, unless that is known to be finite or bad."""
        self._peaks = Launched()
        was_safe = self._finite_marks is not None
        is_known = was_safe and self._state_was_read and not weights_were_written
        is_known = is_known and self._finite_marks == self._state_marks()
        if self.bad or (is_known and not self._has_overflowed):
            if self._losses or self.weights is None:
                self._read([])
            return
        inventory = self._inventory
        index = self._index
        scales = [
            Launched([scale for scale in (before, _compat.loss_scale(s)) if scale is not None])
            for s, before in self._scales_before
            if before is not None
        ]
        with_moments = not (was_safe and self._moments_are_known)
        state = [
            inventory.launch_weight_norms(index),
            inventory.launch_moments(index) if with_moments else Launched(),
            *inventory.launch_untrained(index, self._reads_base),
        ]
        readings = self._read([*state, *scales])
        self.loss_scales = [pair.values for pair in readings[len(state) :]]
        self.new_infinities = {}
        weights, moments, *untrained = readings[: len(state)]
        self._judge_state(weights, moments, untrained, with_moments)

    def weights_that_moved(self, since: Readings | None = None) -> set[str]:
        """Those whose norms differ from when the step began, however written. It waits."""
        (now,) = self._read([self._inventory.launch_weight_norms(self._index)])
        assert self.weights is not None
        return moved(since or self.weights, now)

    def add_bad(self, tensors: Iterable[BadTensor]) -> None:
        for tensor in tensors:
            self.bad.setdefault(tensor.name, tensor)

    def _place_of(self, loss: Tensor) -> int:
        """Counts a loss that goes into backward."""
        place = self.backward_losses
        self.backward_losses += 1
        if place > self._first_chunk and is_cached(loss):
            self.chunks.update(range(self._first_chunk, place))
            self._first_chunk = self.backward_losses
        return place

    def _judge_state(
        self, weights: Readings, moments: Readings, untrained: list[Readings], with_moments: bool
    ) -> float:
        """Returns the greatest norm among the trained weights and their state."""
        sizes = weights.values, moments.values
        if not math.isfinite(sum(sum(group.values) for group in (weights, moments, *untrained))):
            exact = self._check_state(self._index.all_tensors())
            sizes = sizes[0] if weights.finite else exact, sizes[1] if moments.finite else exact
        if with_moments:
            self._moments.largest = max(sizes[1], default=0.0)
            self._moments.unread_steps = 0
        return max(max(sizes[0], default=0.0), self._moments.largest)

    def _check_state(self, tensors: Iterable[NamedTensor]) -> list[float]:
        """Adds the bad ones among some of the state's tensors, and returns the sizes of all."""
        inventory = self._inventory
        checker = inventory.checker
        result = self._check.exact.check(tensors)
        self._check.note_overflowing(result.overflowing)
        untrained = dict(self._index.untrained())
        for suspect in result.suspects:
            if suspect.name not in untrained and self._is_masked_weight(suspect):
                inventory.allow_infinities([suspect])
            elif suspect.name not in untrained or suspect.has_nan:
                self.add_bad(checker.find_bad([suspect]))
            elif checker.is_resized_mask(suspect):
                inventory.allow_infinities([suspect])
            elif checker.find_bad([suspect]):
                self.new_infinities[suspect.name] = suspect
        return list(result.norms.values())

    def _is_masked_weight(self, suspect: Suspect) -> bool:
        """Whether the loop has put -Inf into a part of a trained weight, as to ban some logits.

        No update can have made it if the last could not fail, or if it was there when this step
        made a finite loss.
        """
        at_begin = self.weights.by_name().get(suspect.name) if self.weights else None
        if at_begin is None or self.bad or not self.losses_seen:
            return False
        is_written = self._finite_marks is not None or not math.isfinite(at_begin)
        return is_written and is_partly_masked(suspect.values)

    def _state_marks(self) -> object:
        index = self._index
        buffers = index.buffer_values()
        return [*map(id, buffers)], _compat.versions(
            [*index.optimized, *index.beside_base, *buffers]
        )

    def _find_bad_gradients(
        self, gradients: dict[str, Tensor]
    ) -> tuple[list[float], Sequence[BadTensor]]:
        """Their sizes, and those that were bad before any clipping or else are bad now."""
        recorded = self._bad_before_clipping
        own = [bad for bad in recorded if bad.name in gradients]
        self._bad_before_clipping = tuple(bad for bad in recorded if bad.name not in gradients)
        if own:
            return [], own
        result = self._check.exact.check(gradients.items())
        return list(result.norms.values()), self._inventory.checker.find_bad(result.suspects)

    def _unread(self, others: list[Launched]) -> Unread:
        weights = self._weights if self.weights is None else Launched()
        return Unread(self._losses[:], self._peaks, weights, others)

    def _read(self, others: list[Launched]) -> list[Readings]:
        """Waits for the device once, for `others` and for all else that is still unread."""
        unread = self._unread(others)
        return self._take(unread, fused.read(unread.groups))

    def _take(self, unread: Unread, readings: list[Readings]) -> list[Readings]:
        """Keeps the losses, the peaks and the weights' norms, and returns the other readings."""
        means, peaks, weights, *others = readings
        checker = self._inventory.checker
        del self._losses[: len(unread.losses)]
        for loss, mean in zip(unread.losses, means.values, strict=True):
            if not math.isfinite(mean):
                self.add_bad(checker.find_bad([as_suspect("loss", loss.tensor)]))
            elif loss.counts:
                self._loss_sums[loss.place] = self._loss_sums.get(loss.place, 0.0) + mean
        if unread.peaks.pieces:
            self._bad_before_clipping = () if peaks.finite else self._find_bad_peaks(peaks)
            if self._peaks is unread.peaks:
                self._peaks = Launched()
                self._peaked = []
        if self.weights is None:
            self.weights = weights
        return others

    def _find_bad_peaks(self, peaks: Readings) -> tuple[BadTensor, ...]:
        """The gradients that were bad then, though they may have been clipped since."""
        bad = {name: peak for name, peak in peaks.by_name().items() if not math.isfinite(peak)}
        pairs = zip(self._index.optimized, self._peaked, strict=False)
        named = ((f"{self._index.name_of(w)}.grad", grad) for w, grad in pairs)
        found = [as_suspect(name, grad) for name, grad in named if name in bad and grad is not None]
        for suspect in found:
            if np.isfinite(suspect.values).all():
                suspect.values.flat[0] = bad[suspect.name]  # there was at least this one
        return self._inventory.checker.find_bad(found)


def moved(before: Readings, now: Readings) -> set[str]:
    """The names of the weights whose norms differ. One that was not finite tells nothing."""
    norms = now.by_name()
    finite = ((name, norm) for name, norm in before.by_name().items() if math.isfinite(norm))
    return {name for name, norm in finite if norms.get(name, norm) != norm}
