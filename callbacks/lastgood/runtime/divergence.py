"""Judges the steps that are finite: by cheap statistics first, and by probes where those doubt."""

from collections.abc import Callable

from lastgood.core.policy import Policy
from lastgood.core.stats import StepStats, WeightNorm
from lastgood.detection.monitor import Alarm
from lastgood.recovery import escalation
from lastgood.recovery.escalation import Failure
from lastgood.runtime.collapse_review import CollapseReview
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.probes import ProbeRunner
from lastgood.runtime.protocols import GetProbe, Rejection
from lastgood.runtime.rollback import SnapshotManager
from lastgood.runtime.run_state import RunState
from lastgood.runtime.spike_review import SpikeReview


class DivergenceJudge:
    """The controller's part for spikes and collapses. All ranks make the same calls.

    Attributes:
        warning: What the step under way should be reported for, though it is accepted.
    """

    def __init__(
        self,
        run: RunState,
        snapshots: SnapshotManager,
        comm: Communicator,
        policy: Policy,
        weight_norms: Callable[[], list[WeightNorm]],
    ) -> None:
        probes = ProbeRunner(run, comm)
        self.warning: str | None = None
        self._run = run
        self._comm = comm
        self._policy = policy
        self._weight_norms = weight_norms
        self._collapses = CollapseReview(run, snapshots, probes, comm)
        self._spikes = SpikeReview(run, snapshots, probes, comm)
        self._ended_block: StepStats | None = None  # the last step's, if it ended a block
        self._last_edit = -2

    @property
    def steps_until_probe(self) -> int | None:
        return self._collapses.steps_until_probe

    def would_try(self, stats: StepStats) -> bool:
        alarm = self._run.monitor.find_alarm(stats)
        spike = alarm.spike if alarm else None
        return spike is not None and self._spikes.would_try(spike, stats)

    def judge(self, stats: StepStats, get_probe: GetProbe | None) -> Rejection | None:
        run = self._run
        alarm = run.monitor.find_alarm(stats)
        if alarm is None:
            return None
        if alarm.spike and self._is_the_datas_own(alarm, stats, get_probe):
            run.monitor.take_as_usual(stats)
            return None
        if self._policy.spikes != "warn":
            return Rejection(kind="spike" if alarm.spike else "collapse", remark=alarm.evidence)
        instead = "have been skipped" if alarm.spike else "have been rolled back"
        self.warning = f"{alarm.evidence}. With spikes=True it would {instead}"
        if not alarm.spike:
            self._collapses.start_afresh()
        return None

    def add_step(
        self, stats: StepStats, weight_norms: Callable[[], list[WeightNorm]], size: float | None
    ) -> None:
        """Takes a healthy step. `size` is the weights', if the ranks have agreed on one."""
        run = self._run
        policy = self._policy
        ends_block = run.monitor.wants_weight_norms
        self._ended_block = stats if ends_block else None
        if policy.spikes:
            self._collapses.add_step(stats)
        run.monitor.add_step(stats)
        if ends_block:
            # Lesser evidence may start another rollback, but never a halt.
            wary = run.escalation.lr_scale < 1 and run.escalation.rollbacks < policy.max_rollbacks
            run.monitor.end_block(run.step, weight_norms(), size, wary)
            if policy.spikes:
                self._collapses.end_block()

    def review(self, get_probe: GetProbe) -> None:
        ended_block, self._ended_block = self._ended_block, None
        if self._collapses.is_due:
            probe = get_probe()
            if ended_block is not None:
                self._spikes.keep_batch(probe, ended_block)
            self._collapses.review(probe)

    def note_edit(self) -> None:
        """An edit after every step, such as clamping, is part of the training."""
        step = self._run.step
        if step - self._last_edit > 1 and self._run.healthy_steps:
            self._collapses.start_afresh()
        self._last_edit = step

    def explain(self, rejection: Rejection, get_probe: GetProbe | None) -> Rejection:
        """Adds a probe's figures to a spike that has been undone."""
        if rejection.kind != "spike":
            return rejection
        found = self._spikes.explain(get_probe() if get_probe and rejection.undone else None)
        return rejection._replace(remark="; ".join(filter(None, (rejection.remark, found))))

    def qualify(self, failure: Failure) -> tuple[Failure, str]:
        return self._collapses.qualify(failure)

    def dismiss_collapse(self) -> None:
        self._collapses.start_afresh()

    def after_rollback(self) -> None:
        self._collapses.after_rollback()

    def _is_the_datas_own(self, alarm: Alarm, stats: StepStats, get_probe: GetProbe | None) -> bool:
        """Whether a spike is a rare task, or the first of new data on another scale."""
        run = self._run
        spike = alarm.spike
        assert spike is not None
        if get_probe and self._spikes.would_try(spike, stats):
            if not self._spikes.is_harmless(get_probe()):
                return False
            why = "Its update does an ordinary batch no harm, so it is taken for a rare task"
        elif escalation.spikes_have_lasted(run.escalation, run.step, self._policy):
            plausible = run.monitor.could_be_new_data(spike, self._weight_norms())
            if not all(self._comm.all_gather(plausible)) or self._spikes.was_the_datas is False:
                return False
            why = "That has lasted while the weights are as they were, so it is taken for new data"
        else:
            return False
        self._comm.warn(
            "At step %d %s. %s, and such steps are no longer skipped.", run.step, spike, why
        )
        return True
