"""Tells the candidates for a failure's cause apart, each by an experiment that changes it alone."""

from contextlib import suppress
from dataclasses import dataclass

from lastgood.core.incident import Blame, Origin
from lastgood.diagnosis import experiments, faults, hints, searches
from lastgood.diagnosis.budget import OverBudget
from lastgood.diagnosis.experiments import (
    Cures,
    FromSnapshot,
    HalveWeights,
    LiftRate,
    LineSearch,
    Nudge,
    Outcomes,
    Overshoot,
    RunPast,
    ScaleInputs,
    ShortenStep,
    Widen,
    ZeroMoments,
)
from lastgood.diagnosis.faults import Evidence
from lastgood.diagnosis.provenance import CallSite
from lastgood.diagnosis.replay import Replay
from lastgood.diagnosis.searches import FillZeroRows, Redraw


@dataclass
class Candidates:
    """Makes the experiments for one traced failure, and notes what comes of them in `outcomes`."""

    replay: Replay
    cures: Cures
    past: RunPast
    outcomes: Outcomes

    def try_optimizer(self) -> None:
        """For a step that has moved its weights before it failed."""
        optimizer = self.replay.moved_by
        if optimizer and self.cures(ShortenStep(0.0)):
            cured = self.cures(LineSearch()), self.cures(ShortenStep(0.1))
            self.outcomes.overshoot = Overshoot(optimizer, *cured)

    def try_snapshot(self) -> None:
        if self.past.snapshot is not None:
            self.outcomes.snapshot_step = self.past.snapshot_step
            self.outcomes.from_snapshot = self.cures(FromSnapshot(self.past.snapshot))

    def try_all(self, origin: Origin, seen: Evidence, call: CallSite) -> None:
        """It stops at the first that explains the failure by itself."""
        outcomes = self.outcomes
        kind = faults.explain(seen).kind
        zeros = kind == "singular" and not self.past.updates and not origin.rows
        outcomes.weight = experiments.suspect_weight(self.replay.weight_peaks(), zeros, self.cures)
        if outcomes.weight:
            return
        if kind == "overflow" and seen.phase != "forward":
            self._try_zero_rows()
        if seen.phase == "update" and not (origin.rows or outcomes.zero_row):
            outcomes.lifted_rate = self.cures(LiftRate())
            outcomes.zero_moments = self.cures(ZeroMoments())
            outcomes.idle_weight = self.replay.idle_weight
        if outcomes.zero_row or outcomes.blames_optimizer:
            return
        self._try_precision(seen, kind == "singular")
        if kind == "singular":
            outcomes.nudged = self.cures(Nudge(call))
        self.try_snapshot()
        if kind == "overflow" and not outcomes.wider:
            outcomes.scaled_inputs = self.cures(ScaleInputs())
            if seen.growth and not outcomes.scaled_inputs:
                outcomes.halved_weights = self.cures(HalveWeights())
        # Where values are near a limit, any change of the dropout may tip them over it.
        if not (outcomes.from_snapshot or (kind == "overflow" and outcomes.wider)):
            self._try_draws(has_rows=bool(origin.rows))

    def _try_zero_rows(self) -> None:
        change = FillZeroRows()
        if self.cures(change):
            self.outcomes.zero_row = searches.least_change(change, self.cures).last

    def _try_precision(self, seen: Evidence, singular: bool) -> None:
        outcomes = self.outcomes
        if self.replay.narrow:
            outcomes.wider = self.cures(Widen("float32"))
        elif singular and seen.dtype == "float32" and hints.has_margin(seen.source):
            outcomes.wide_dtype = "float64"
            outcomes.wider = self.cures(Widen("float64"))

    def _try_draws(self, has_rows: bool) -> None:
        passing = searches.passing_draw(self.cures, quick=has_rows)
        self.outcomes.redrawn = None if passing is None else bool(passing)
        if isinstance(passing, Redraw):
            with suppress(OverBudget):
                self.outcomes.draw = searches.draw_at_fault(passing, self.cures)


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
