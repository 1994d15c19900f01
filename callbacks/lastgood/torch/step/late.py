"""`late=True`: the device vetoes an update that looks bad, and the host reads why a step later.

The device's flag is set for every update that the host might refuse. The host then offers that
update again, with the same gradients, and judges it in the usual way.

The verdict is read at once after an incident, where a step carries a state to the next, and ahead
of a snapshot, a save, a Trainer's validation or the end of a pass.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lastgood.core.stats import GRADIENT_NORM, LOSS
from lastgood.runtime.capture import Capture
from lastgood.torch import _compat, optimizers
from lastgood.torch.capture import entries
from lastgood.torch.checks import fused
from lastgood.torch.checks.fused import Launched, Readings
from lastgood.torch.checks.step_checks import Unread
from lastgood.torch.state import TrainingState

Closure = Callable[[], Any]

_FIRST_UPDATES = 3  # are judged at once, to see what the loop does around them
_MARGIN = 0.99  # of a spike limit, so that rounding hides no spike


class UsedGradients:
    """The gradients of an update, which the loop may drop before the next step."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.weights = optimizers.weights_of(optimizer)
        self.values = optimizers.gradients_of(self.weights)
        self._versions = _compat.versions(self.values)

    @property
    def intact(self) -> bool:
        return _compat.versions(self.values) == self._versions


class LateUpdate:
    """A fused update that carries its own veto.

    Args:
        step: The optimizer's own method.
        limits: The loss and the gradient norm above which a step may be a spike.

    Attributes:
        flag: On the device, 1 if the update is to be left out.
    """

    def __init__(
        self, optimizer: Optimizer, unread: Unread, step: Closure, limits: Mapping[str, float]
    ) -> None:
        self.optimizer = optimizer
        self.unread = unread
        self.step = step
        self.gradients = UsedGradients(optimizer)
        self._options = Capture([entries.group_options(optimizer, "device")])
        self.flag = _looks_bad(unread, limits)
        self._finish_read = fused.start_read([*unread.groups, Launched([self.flag])])

    @staticmethod
    def is_possible(optimizer: Optimizer, unread: Unread) -> bool:
        """Not with several devices, nor if a vetoed update would make state for a new weight."""
        devices = {piece.device for group in unread.groups for piece in group.pieces}
        versions = _compat.versions(optimizers.gradients_of(optimizers.weights_of(optimizer)))
        fits_state = len(optimizer.state) in (0, len(versions) - versions.count(None))
        return bool(unread.others[0].pieces) and len(devices) == 1 and fits_state

    def read(self) -> list[Readings] | None:
        """The check's readings, or None if the device has left the update out."""
        *readings, flag = self._finish_read()
        return None if flag.values[0] else readings

    @contextmanager
    def as_it_was(self) -> Iterator[None]:
        """A block in which the optimizer has this update's gradients and rates again."""
        used = self.gradients
        live = Capture([*self._options.entries, entries.Gradients("", used.weights)])
        try:
            self._options.restore()
            for weight, gradient in zip(used.weights, used.values, strict=True):
                weight.grad = gradient
            yield
        finally:
            live.restore()


class LateMode:
    """Decides which steps of a run may have a late verdict, and says why if none may."""

    def __init__(self, warn_once: Callable[[str], None], several_processes: bool) -> None:
        self._warn_once = warn_once
        self._obstacle = "there are several processes" if several_processes else None
        self._updates = 0
        self._last_gradients: UsedGradients | None = None

    @torch.compiler.disable
    def note_update(self, optimizer: Optimizer) -> None:
        self._updates += 1
        self._last_gradients = UsedGradients(optimizer)

    def note_rejection(self) -> None:
        """The guard itself zeroes a rejected step's gradients."""
        self._last_gradients = None

    def allows_step(self, state: TrainingState, copies_state: bool) -> bool:
        """Call as a step begins."""
        last, self._last_gradients = self._last_gradients, None
        if last and not last.intact:
            self._obstacle = "the loop changes the gradients in place after the update"
        if self._updates < _FIRST_UPDATES:
            return False
        obstacle = self._obstacle or _obstacle_in(state, copies_state)
        if obstacle:
            self._warn_once(f"`late=True` has no effect, since {obstacle}. All steps are guarded.")
        return obstacle is None


def _obstacle_in(state: TrainingState, copies_state: bool) -> str | None:
    if len(state.optimizers) != 1:
        return "there are several optimizers"
    (optimizer,) = state.optimizers
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    if not (is_fused and optimizers.is_predictable(optimizer)):
        return "the optimizer is not one of PyTorch's own with `fused=True`"
    if _compat.has_step_hooks(optimizer):
        return "the optimizer has step hooks"
    if state.scalers:
        return "there is a loss scaler"
    return "the state has to be copied for each update" if copies_state else None


def _looks_bad(unread: Unread, limits: Mapping[str, float]) -> Tensor:
    gradients, _, moments, *_ = unread.others
    norm = torch.linalg.vector_norm(torch.hstack([*gradients.pieces]))
    everything = torch.hstack([piece for group in unread.groups for piece in group.pieces])
    sizes = torch.hstack([norm, *unread.weights.pieces, *moments.pieces])
    good = everything.isfinite().all() & (sizes.max() < optimizers.HUGE_NORM)
    good &= norm < _MARGIN * limits.get(GRADIENT_NORM, math.inf)
    losses = unread.losses
    if LOSS in limits and losses:
        # As in the step's statistics, the losses that went into a backward pass go first.
        means = [x.mean for x in losses if x.place is not None] or [x.mean for x in losses]
        good &= torch.hstack(means).float().sum().abs() < _MARGIN * limits[LOSS]
    return (~good).float()
