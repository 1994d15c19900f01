"""Tells the candidates for a failure's cause apart, each by an experiment that changes it alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from lastgood.core.batch import Arrays, Batch
from lastgood.core.incident import Blame, Origin
from lastgood.diagnosis import experiments, faults, hints
from lastgood.diagnosis.budget import Budget, OverBudget
from lastgood.diagnosis.experiments import Change, Outcomes, RunPast, WeightPeak
from lastgood.diagnosis.layout import Substitutes
from lastgood.diagnosis.provenance import HARMLESS, Cause, OpLocation
from lastgood.diagnosis.replay import Replay
from lastgood.diagnosis.trail import Trail

MOST_REPLAYS = 2000

# A diagnosis may make as many replays as give this many elements, between these and the most.
_ELEMENTS = 2**32
_FEWEST_REPLAYS = 64
# A changed step may loop for ever. It gets so many operations, and this multiple of the trace's.
_OPERATIONS = 5000
_LONGER = 10

# What stands in for a NaN. A comparison may need a value on either side of its threshold.
_FILLS = (HARMLESS, 0.0, 1e3)
_MAX_LOST = 3  # NaNs that are tested for having acted through a comparison
_LARGE_INPUT = 10
_PASSES = 2  # other draws with which a step must pass, so that chance is to blame
_DRAWS = 5

C = TypeVar("C", experiments.Redraw, experiments.FillZeroRows)


class Candidates:
    """Makes the experiments for one failure, and notes what comes of them in `outcomes`.

    Args:
        budget: That of the diagnosis, which has paid for nothing but the trace so far.
    """

    def __init__(self, replay: Replay, batch: Batch, past: RunPast, budget: Budget) -> None:
        self.outcomes = Outcomes()
        self._replay = replay
        self._batch = batch
        self._past = past
        self._budget = budget
        self._operations = _OPERATIONS + _LONGER * budget.checks
        self._replays = 0

    def fails(self, substitutes: Substitutes) -> bool | None:
        """None if the step does not take a batch that is made up in this way."""
        self._count_replay()
        try:
            return self._replay.fails(substitutes)
        except Exception:
            if self._replay.collective:
                raise
            return None

    def lost_nan(self, cause: Cause) -> Cause | None:
        """An earlier NaN without which `cause` does not arise, although no bad value links them.

        A comparison with NaN is false, so a NaN can empty a mask or end a loop, and be gone.
        """
        for earlier in cause.earlier[-_MAX_LOST:]:
            if any(self._is_cured_by_filling(earlier, value) for value in _FILLS):
                return earlier
        return None

    def try_optimizer(self) -> None:
        """For a step that has moved its weights before it failed."""
        optimizer = self._replay.moved_by
        if optimizer and self._cures(experiments.ShortenStep(0.0)):
            self.outcomes.overshot = optimizer
            self.outcomes.line_search = self._cures(experiments.LineSearch())
            self.outcomes.shorter_step = self._cures(experiments.ShortenStep(0.1))

    def try_snapshot(self) -> None:
        if self._past.snapshot is not None:
            self.outcomes.snapshot_step = self._past.snapshot_step
            self.outcomes.from_snapshot = self._cures(experiments.FromSnapshot(self._past.snapshot))

    def try_all(self, trail: Trail, at: OpLocation, has_rows: bool) -> None:
        """It stops at the first that explains the failure by itself."""
        outcomes = self.outcomes
        kind = faults.explain(trail).kind
        is_singular = kind == "singular"
        outcomes.weight = self._suspect_weight(is_singular and not (self._past.updates or has_rows))
        if outcomes.weight:
            return
        filled = experiments.FillZeroRows()
        if kind == "overflow" and trail.phase != "forward" and self._cures(filled):
            outcomes.zero_row = self._least(filled, fails_at=0).last
        if trail.phase == "update" and not (has_rows or outcomes.zero_row):
            outcomes.lifted_rate = self._cures(experiments.LiftRate())
            outcomes.zero_moments = self._cures(experiments.ZeroMoments())
            outcomes.idle_weight = self._replay.idle_weight
        if outcomes.zero_row or outcomes.blames_optimizer:
            return
        if self._replay.narrow:
            outcomes.wider = self._cures(experiments.Widen("float32"))
        elif is_singular and trail.culprit.dtype == "float32" and hints.has_margin(at.source):
            outcomes.wide_dtype = "float64"
            outcomes.wider = self._cures(experiments.Widen("float64"))
        if is_singular:
            outcomes.nudged = self._cures(experiments.Nudge(at.call))
        self.try_snapshot()
        if kind == "overflow" and not outcomes.wider:
            outcomes.scaled_inputs = self._passes(_scaled(self._batch.arrays()))
            if trail.growth and not outcomes.scaled_inputs:
                outcomes.halved_weights = self._cures(experiments.HalveWeights())
        # Where values are near a limit, any change of the dropout may tip them over it.
        if not (outcomes.from_snapshot or (kind == "overflow" and outcomes.wider)):
            self._try_draws(has_rows)

    def _suspect_weight(self, zeros: bool) -> WeightPeak | None:
        """The one weight whose huge values, or with `zeros` whose being all zero, fail the step."""
        weights = self._replay.weight_peaks()
        huge = [own for own in weights if abs(own.value) >= experiments.huge_value(own.dtype)]
        suspects = huge or [weight for weight in weights if zeros and weight.value == 0]

        def cured_by(chosen: Sequence[WeightPeak]) -> bool:
            names = tuple(weight.name for weight in chosen)
            return bool(names and self._cures(experiments.ResetWeights(names)))

        if not cured_by(suspects):
            return None
        while len(suspects) > 1:
            halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            # If it takes several, the greatest stands for them.
            greatest = [max(suspects, key=lambda weight: abs(weight.value))]
            suspects = next(filter(cured_by, halves), greatest)
        return suspects[0]

    def _try_draws(self, has_rows: bool) -> None:
        """With rows to blame, one failure settles that the draw is not."""
        passed = 0
        for seed in range(_DRAWS):
            change = experiments.Redraw(seed=seed)
            cured = self._cures(change)
            if cured is None or (has_rows and not cured):
                self.outcomes.redrawn = cured
                return
            passed += cured
            if passed == _PASSES:
                self.outcomes.redrawn = True
                least = self.outcomes.draw = self._least(change, fails_at=-1)
                if least.last:
                    all_others = experiments.Redraw(seed=seed, kept=int(least.limit) - 1)
                    self.outcomes.draw_is_alone = self._cures(all_others) is False
                return
        self.outcomes.redrawn = False

    def _least(self, whole: C, fails_at: int) -> C:
        """Of a change that cures the step, the one with the lowest limit that still does."""
        least, low, high = whole, fails_at, whole.met + 1
        while high - low > 1:
            limit = (low + high) // 2
            change = replace(whole, limit=limit, met=0, last=None)
            if self._cures(change):
                least, high = change, limit
            else:
                low = limit
        return least

    def _is_cured_by_filling(self, nan: Cause, value: float) -> bool | None:
        if nan.location:
            return self._cures(experiments.FillNaN(nan.location.call, value))
        held = {name: v for name, v in self._batch.arrays().items() if name == nan.input}
        return self._passes({name: np.where(np.isnan(v), value, v) for name, v in held.items()})

    def _passes(self, substitutes: Substitutes) -> bool | None:
        """Whether the step is finite with these. None if there are none, or it refuses them."""
        failed = self.fails(substitutes) if substitutes else None
        return None if failed is None else not failed

    def _cures(self, change: Change) -> bool | None:
        """Whether the step is finite after a change. None if that could not be tried."""
        self._count_replay()
        try:
            return self._replay.passes_with(change, self._budget.part(self._operations))
        except (Exception, OverBudget):
            return None

    def _count_replay(self) -> None:
        self._budget.check()
        self._replays += 1
        affordable = _ELEMENTS // max(self._replay.elements, 1)
        if self._budget.agree(self._replays > min(max(affordable, _FEWEST_REPLAYS), MOST_REPLAYS)):
            raise OverBudget


def _scaled(arrays: Arrays) -> Arrays:
    """Each of a batch's large arrays, scaled to a greatest magnitude of 1."""
    floats = {name: values for name, values in arrays.items() if values.dtype.kind in "fc"}
    peaks = {name: np.abs(v[np.isfinite(v)]).max(initial=0) for name, v in floats.items()}
    return {name: floats[name] / peak for name, peak in peaks.items() if peak > _LARGE_INPUT}


def blame(origin: Origin, outcomes: Outcomes) -> Blame | None:
    """The candidate that the experiments point to. `origin` has what other batches have shown."""
    if outcomes.blames_optimizer:
        return "optimizer"
    if origin.rows:
        return "batch"
    if outcomes.redrawn:
        return "draw"
    if origin.blame:
        return origin.blame
    if outcomes.weight or outcomes.from_snapshot:
        return "state"
    return "precision" if outcomes.wider else None
