"""Settles by probes whether a run whose loss has risen has really lost what it had learnt."""

import math
from statistics import fmean
from typing import NamedTuple

from lastgood.core.stats import LOSS, StepStats
from lastgood.detection import setbacks
from lastgood.detection.setbacks import Baseline, Inquiry
from lastgood.detection.spikes import BLOCK
from lastgood.detection.starvation import StarvationWatch
from lastgood.recovery.escalation import Failure
from lastgood.recovery.snapshots import Snapshot
from lastgood.runtime.context import RunContext, RunPart
from lastgood.runtime.probes import ProbeRunner
from lastgood.runtime.protocols import StepProbe
from lastgood.runtime.rollback import SnapshotManager

_SWOLLEN = 2  # the growth of weights that are taken for dead with no snapshot to show it

# Counts of healthy steps.
_AFTERMATH = 80  # within which a setback is put down to an odd batch
_YOUNG = 200  # within which a run that dies is taken never to have learnt
_MAY_RISE = 300  # for which a loss that does not follow its gradient is left to rise
_PAUSE = 40  # after an inquiry that settles nothing


class _Collapse(NamedTuple):
    """One that probes have shown. `gap` is in the loss, and `growth` is a logarithm."""

    healthy_steps: int
    lr_scale: float
    gap: float
    growth: float

    def is_no_milder_than(self, earlier: "_Collapse") -> bool:
        return (
            self.healthy_steps <= earlier.healthy_steps + 2 * BLOCK
            and self.gap >= 0.75 * earlier.gap
            and self.growth >= 0.75 * earlier.growth - 0.01
        )


class CollapseReview(RunPart):
    """Turns the monitor's doubts into a collapse, or lays them to rest. All ranks do the same.

    Where the step cannot be probed, only the curve's own unmistakable signs count.
    """

    def __init__(
        self, context: RunContext, snapshots: SnapshotManager, probes: ProbeRunner
    ) -> None:
        super().__init__(context)
        self._snapshots = snapshots
        self._probes = probes
        self._last_collapse: _Collapse | None = None
        self._forgave_a_batch = False
        self._may_rise_until = 0  # an attempt
        self._warned_of_death = False
        self._warned_of_start = False
        self._last_edit = -2
        self._forget()

    def _forget(self) -> None:
        self._inquiry: Inquiry | None = None
        self._next_probe = 0  # a count of healthy steps
        self._mean_was_worse_than: Baseline | None = None  # a little, in the last inquiry
        self._block_has_ended = False
        self._odd_step: int | None = None  # the attempt just made, if its loss was odd
        self._odd_batch: tuple[int, int] | None = None  # the attempt, and the healthy steps
        self._is_shown = False
        self._back_off = True

    @property
    def steps_until_probe(self) -> int | None:
        return max(self._next_probe - self._run.healthy_steps, 1) if self._inquiry else None

    @property
    def is_due(self) -> bool:
        """Whether `review` may have anything to do after the last step."""
        return self._block_has_ended or self._inquiry is not None or self._odd_step is not None

    def add_step(self, stats: StepStats) -> None:
        """Takes a healthy step, ahead of the monitor."""
        run = self._run
        self._odd_step = None
        if LOSS in stats:
            run.setbacks.add_loss(stats[LOSS])
            if run.monitor.is_odd(stats):
                self._odd_step = run.step
                run.setbacks.distrust_next_steps()

    def end_block(self, is_starved: bool) -> None:
        """Call once the monitor has the weights' size."""
        run = self._run
        run.setbacks.end_block()
        run.starvation.end_block(is_starved and run.monitor.is_poor)
        if run.starvation.is_suspected:
            run.setbacks.distrust_next_steps()
        self._block_has_ended = True

    def review(self, probe: StepProbe | None) -> None:
        """Call after a healthy step. `probe` is that step's, if it can be run again."""
        run = self._run
        best = self._snapshots.best
        probe = probe if self._probes.works else None
        block_has_ended, self._block_has_ended = self._block_has_ended, False
        if block_has_ended and best and run.starvation.has_lasted:
            self._look_at_death(best, can_probe=probe is not None)
        if best is None or probe is None:
            self._go_by_the_curve()
            return
        if self._odd_step is not None:
            self._look_at_odd_step(probe, best)
        if self._inquiry and self._inquiry.baseline is not best.baseline:
            self._inquiry = None
        if block_has_ended:
            self._raise_doubt(best)
        if self._inquiry and run.healthy_steps >= self._next_probe:
            self._inquire(self._inquiry, probe, best)

    def start_afresh(self) -> None:
        """Stops comparing with the snapshots so far, as when the loop has edited the weights."""
        self._forget()
        self._run.starvation = StarvationWatch()
        self._run.setbacks.start_afresh()
        self._run.monitor.take_as_normal()

    def drop_inquiry(self) -> None:
        """It may hold a copy of the weights."""
        self._inquiry = None

    def note_edit(self) -> None:
        """Call ahead of a step if the loop has changed the trained weights since the last one.

        An edit after every step, such as clamping, is part of the training.
        """
        step = self._run.step
        if step - self._last_edit > 1 and self._run.healthy_steps:
            self.start_afresh()
        self._last_edit = step

    def qualify(self, failure: Failure) -> tuple[Failure, str]:
        """Adds what the probes have shown to a bad step. The text is for a rollback's reason."""
        odd_batch = self._recent_odd_batch
        if odd_batch is not None and not (self._forgave_a_batch and self._run.escalation.rollbacks):
            why = f"that began with the odd batch of step {odd_batch}, so the step size stays"
            return failure._replace(back_off=False, to_best=True), why
        if not (self._is_shown and failure.kind == "collapse"):
            return failure, ""
        why = "" if self._back_off else "the smaller step has not helped, so it shrinks no further"
        return failure._replace(back_off=self._back_off, to_best=True), why

    def after_rollback(self) -> None:
        self._forgave_a_batch = self._recent_odd_batch is not None
        self._probes.refill()
        self._run.starvation.end_block(False)
        self._forget()

    @property
    def _recent_odd_batch(self) -> int | None:
        step, at = self._odd_batch or (None, -math.inf)
        return step if self._run.healthy_steps - at <= _AFTERMATH else None

    def _go_by_the_curve(self) -> None:
        self._inquiry = None
        self._odd_step = None
        monitor = self._run.monitor
        watch = self._run.setbacks
        if monitor.suspicion:
            monitor.confirm_collapse(monitor.suspicion)
        elif not self._warned_of_start and watch.baseline and watch.is_hot_start(monitor.size):
            self._warned_of_start = True
            self._comm.warn(
                "After %d steps the weights have grown %.3g-fold, and the loss has only gone from "
                "%.3g to %.3g. The learning rate may be far too high.",
                self._run.healthy_steps,
                watch.baseline.growth(monitor.size),
                watch.baseline.level,
                watch.level,
            )

    def _look_at_death(self, best: Snapshot, can_probe: bool) -> None:
        """Layers may also idle rightly, so the run must be new, or worse than its best snapshot."""
        run = self._run
        baseline = best.baseline
        assert baseline is not None
        growth = baseline.growth(run.monitor.size)
        looks_dead = growth >= _SWOLLEN and run.setbacks.is_stuck
        is_stillborn = looks_dead and baseline.is_untrained and run.healthy_steps <= _YOUNG
        is_grave = growth >= setbacks.GROWN and run.setbacks.excess >= setbacks.GRAVE
        if is_stillborn or (is_grave and not can_probe):
            self._is_shown = True
            run.monitor.confirm_collapse(f"the loss is stuck at {run.setbacks.level:.3g}")
        elif can_probe and run.setbacks.excess >= setbacks.CLEAR:
            if not self._inquiry and run.healthy_steps >= self._next_probe:
                self._inquiry = Inquiry(baseline, setbacks.CLEAR, 8, interval=1)
        elif looks_dead and not self._warned_of_death:
            self._warned_of_death = True
            self._journal.record_warning(
                f"{run.starvation.finding}, and the loss is stuck. The network may be dead, but no "
                "snapshot is clearly better, so it is not rolled back"
            )

    def _look_at_odd_step(self, probe: StepProbe, best: Snapshot) -> None:
        """If sound weights are about as bad on its batch, the batch was odd and not the model."""
        step, self._odd_step = self._odd_step, None
        if self._recent_odd_batch is None and self._probes.can_afford(9):
            pair = self._probes.compare(probe, best)
            if pair and step is not None and pair[1] > pair[0] / 2:
                self._odd_batch = step, self._run.healthy_steps

    def _raise_doubt(self, best: Snapshot) -> None:
        run = self._run
        watch = run.setbacks
        assert best.baseline is not None
        if run.monitor.suspicion:
            if watch.excess < setbacks.CLEAR:
                self._go_by_the_curve()  # no snapshot is from before the trouble
            elif not self._inquiry or self._inquiry.interval > 1:
                self._inquiry = Inquiry(best.baseline, setbacks.CLEAR, 4, interval=1)
                self._next_probe = 0
            return
        if self._inquiry or run.healthy_steps < self._next_probe or run.step < self._may_rise_until:
            return
        share = self._share_in_doubt()
        if share is not None and self._probes.can_afford(8):
            self._inquiry = Inquiry(best.baseline, share, 8, interval=4)
            if share > 0:
                is_second = self._mean_was_worse_than is best.baseline
                is_blown_up = best.baseline.growth(run.monitor.size) >= setbacks.BLOWN_UP
                may_settle = not (is_second or is_blown_up)
                self._inquiry.mean_share = setbacks.SETTLING if may_settle else setbacks.SLIGHT

    def _share_in_doubt(self) -> float | None:
        run = self._run
        return run.setbacks.share_in_doubt(run.monitor.size, self._recent_odd_batch is not None)

    def _inquire(self, inquiry: Inquiry, probe: StepProbe, best: Snapshot) -> None:
        run = self._run
        pair = self._probes.compare(probe, best)
        # A number that the weights do not change tells nothing about them.
        if pair is None or pair[0] == pair[1]:
            self._next_probe = run.healthy_steps + _PAUSE
            self._go_by_the_curve()
            return
        inquiry.live.append(pair[0])
        inquiry.old.append(pair[1])
        if inquiry.averages:
            self._probes.add_to_mean(probe, inquiry)
        self._next_probe = run.healthy_steps + inquiry.interval
        outcome = inquiry.outcome
        if outcome is None:
            return
        self._inquiry = None
        is_worse = outcome == "only noisy" and inquiry.mean_excess > setbacks.SLIGHT
        self._mean_was_worse_than = inquiry.baseline if is_worse else None
        is_evident = run.monitor.suspicion or run.starvation.has_lasted
        rate = self._backend.rate() or 0.0  # in which the ranks may differ
        is_restart = inquiry.baseline.is_restarted_by(rate)
        lasts = not any(self._comm.all_gather(is_restart)) and self._share_in_doubt() is not None
        if outcome == "worse" and (is_evident or inquiry.is_ruinous or lasts):
            if is_evident or self._is_the_objective(probe, best):
                self._confirm(inquiry, best)
            return
        if outcome == "only noisy":
            self._probes.refill(inquiry.batches)
        self._next_probe = run.healthy_steps + _PAUSE
        if run.monitor.suspicion:
            run.monitor.take_as_normal()
        if outcome == "no worse":
            run.setbacks.start_afresh()  # the data has changed

    def _is_the_objective(self, probe: StepProbe, best: Snapshot) -> bool:
        if self._probes.follows_its_gradient(probe, best):
            return True
        is_first, self._may_rise_until = not self._may_rise_until, self._run.step + _MAY_RISE
        if is_first and self._probes.works:
            self._comm.warn(
                "The loss has risen since step %d. It does not change as its gradient says, as "
                "where a gradient is stopped, so that may be healthy. While it is so, only an "
                "unmistakable collapse is acted on.",
                best.step,
            )
        return False

    def _confirm(self, inquiry: Inquiry, best: Snapshot) -> None:
        run = self._run
        growth = math.log(inquiry.baseline.growth(run.monitor.size))
        now = _Collapse(run.healthy_steps, run.escalation.lr_scale, fmean(inquiry.gaps), growth)
        earlier = self._last_collapse
        useless = earlier and now.lr_scale < earlier.lr_scale and now.is_no_milder_than(earlier)
        self._back_off = not useless
        self._last_collapse = earlier if useless else now
        self._is_shown = True
        course = "rose" if run.setbacks.excess > 0 else "only went"
        run.monitor.confirm_collapse(
            f"the loss {course} from {inquiry.baseline.level:.3g} to {run.setbacks.level:.3g}, "
            f"and the weights' size changed {math.exp(growth):.3g}-fold; "
            f"{inquiry.evidence(best.step)}"
        )
