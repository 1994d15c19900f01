"""Runs probes on all ranks alike, within what a healthy run can afford."""

import math
from collections.abc import Callable
from functools import partial
from statistics import fmean, median
from typing import TypeVar

from lastgood.core.batch import Batch
from lastgood.core.errors import CannotRerun
from lastgood.core.stats import ROUNDING
from lastgood.detection.setbacks import Inquiry
from lastgood.recovery.snapshots import Snapshot
from lastgood.runtime.context import RunContext, RunPart
from lastgood.runtime.protocols import StepProbe

T = TypeVar("T")

_FIRST_PROBES = 24  # the allowance at a start, and the most that can be saved up
_STEPS_PER_PROBE = 150

# Shares of the way from a snapshot's weights to the live ones.
_WAYPOINTS = (0.05, 0.2, 0.5)
_STEPS = (0.02, 0.001)  # of a finite difference: one for half precision, one for a rough loss

_MISMATCH = 0.25  # the relative error that rounding and curvature do not explain


class ProbeRunner(RunPart):
    """Each method is a collective, and gives None if some rank has no answer.

    A step that has failed a probe is not probed again.
    """

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self.works = True
        self._allowance = float(_FIRST_PROBES)
        self._counted_until = 0
        self._comparisons = 0

    def can_afford(self, probes: int) -> bool:
        earned = (self._run.step - self._counted_until) / _STEPS_PER_PROBE
        self._counted_until = self._run.step
        self._allowance = min(self._allowance + earned, _FIRST_PROBES)
        return self._allowance >= probes

    def refill(self, probes: int = _FIRST_PROBES) -> None:
        """For a run that has been shown not to be healthy, or that must stay under watch."""
        self._allowance = min(self._allowance + probes, _FIRST_PROBES)

    def compare(self, probe: StepProbe | None, snapshot: Snapshot) -> tuple[float, float] | None:
        """The loss on the step's batch, and that of the snapshot's weights on it."""
        if not self._is_ready(probe is not None and snapshot.state is not None):
            return None
        assert probe is not None
        self._allowance = max(self._allowance - 1, 0)
        pairs = self._on_all_ranks(lambda: (probe.loss, self._old_loss(probe, snapshot)))
        if pairs is None:
            return None
        live, old = map(fmean, zip(*pairs, strict=True))
        return live, old if math.isfinite(old) else math.inf

    def add_to_mean(self, probe: StepProbe, inquiry: Inquiry) -> None:
        """Call after each of its comparisons. This takes nothing of the allowance."""

        def blend() -> float:
            inquiry.mean = probe.blend(inquiry.mean, 1 / len(inquiry.live))
            return probe.loss_with(inquiry.mean) if inquiry.tries_mean else 0.0

        losses = self._on_all_ranks(blend)
        if losses and inquiry.tries_mean:
            loss = fmean(losses)
            inquiry.averaged.append((loss if math.isfinite(loss) else math.inf) - inquiry.old[-1])

    def follows_its_gradient(self, probe: StepProbe, snapshot: Snapshot) -> bool:
        """Whether the loss changes as its gradient says, between the snapshot's weights and now.

        With a stopped gradient it does not, as in a VQ-VAE, in self-distillation or in TD learning.
        Such a loss can rise though each update is as it should be.
        """
        errors = []
        for share in _WAYPOINTS:
            # A rank's slope may be only its part of a loss that the ranks have averaged.
            slopes = self._on_all_ranks(partial(probe.slope_at, snapshot.state, share)) or [None]
            slope = sum(math.nan if own is None else own for own in slopes) / len(slopes)
            if not (self.works and slope and math.isfinite(slope)):
                continue
            found = self._on_all_ranks(partial(_finite_differences, probe, snapshot, share))
            if found is None:
                return False
            differences = [sum(own) / len(own) for own in zip(*found, strict=True)]
            errors.append(min(abs(d - slope) / max(abs(d), abs(slope)) for d in differences))
        return self.works and (not errors or median(errors) < _MISMATCH)

    def loss_on(self, probe: StepProbe | None, batch: Batch | None) -> float | None:
        """The loss on a batch from `StepProbe.keep`, with the step's own update made."""
        if not self._is_ready(probe is not None and batch is not None):
            return None
        assert probe is not None and batch is not None
        losses = self._on_all_ranks(lambda: probe.loss_on(batch))
        return None if losses is None else sum(losses) / len(losses)

    def _old_loss(self, probe: StepProbe, snapshot: Snapshot) -> float:
        """A run's first probe is made twice, to show any state that the guard cannot reach."""
        loss = probe.loss_of(snapshot.state)
        self._comparisons += 1
        again = probe.loss_of(snapshot.state) if self._comparisons == 1 else loss
        if math.isfinite(loss) and not math.isclose(loss, again, rel_tol=ROUNDING):
            raise CannotRerun(
                f"two runs of it from one state gave the losses {loss:.6g} and {again:.6g}, so it "
                "has state that the guard cannot reach"
            )
        return loss

    def _is_ready(self, ready_here: bool) -> bool:
        return self.works and all(self._comm.all_gather(ready_here))

    def _on_all_ranks(self, measure: Callable[[], T]) -> list[T] | None:
        try:
            return self._comm.on_all_ranks(measure)
        except Exception as error:
            self.works = False
            self._comm.warn(
                "The step could not be run again for a probe: %s. From now on, spikes and "
                "collapses are judged by the loss curve alone.",
                error if isinstance(error, CannotRerun) else repr(error),
            )
            return None


def _finite_differences(probe: StepProbe, snapshot: Snapshot, share: float) -> list[float]:
    loss = partial(probe.loss_of, snapshot.state)
    return [(loss(share + step) - loss(share - step)) / (2 * step) for step in _STEPS]
