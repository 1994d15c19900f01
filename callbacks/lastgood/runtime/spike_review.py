"""Settles by probes whether a huge step is a fault, new data, or a rare task to be learnt."""

from collections import deque

import numpy as np

from lastgood.core.batch import Batch
from lastgood.core.stats import LOSS, StepStats
from lastgood.detection.spikes import Spike
from lastgood.recovery import escalation
from lastgood.runtime.context import RunContext, RunPart
from lastgood.runtime.probes import ProbeRunner
from lastgood.runtime.protocols import GetProbe, StepProbe
from lastgood.runtime.rollback import SnapshotManager

_YOUNG = 100  # attempts within which no kind of batch is known to be rare
_RECURRING = 2  # earlier spikes of the data's, apart from each other, that make one a task
_REMEMBERED = 2000  # attempts
_HARM = 0.25  # the share of its usual level by which an update may raise an ordinary loss
_CORRUPT = 300  # times the largest value of an ordinary batch
_MAX_KEPT_BYTES = 2**26


class SpikeReview(RunPart):
    """Keeps an ordinary batch, on which the update of a huge step can be tried."""

    def __init__(
        self, context: RunContext, snapshots: SnapshotManager, probes: ProbeRunner
    ) -> None:
        super().__init__(context)
        self._snapshots = snapshots
        self._probes = probes
        # Whether sound weights were as bad on the last spike's batch, if that is known.
        self._was_the_datas: bool | None = None
        self._episodes: deque[int] = deque(maxlen=_RECURRING)
        self._ordinary: Batch | None = None
        self._ordinary_loss: float | None = None

    @property
    def _recent_episodes(self) -> int:
        return sum(self._run.step - episode < _REMEMBERED for episode in self._episodes)

    def keep_batch(self, probe: StepProbe | None, stats: StepStats) -> None:
        """Call now and then, after a healthy step."""
        is_wanted = self._run.step < _YOUNG or self._recent_episodes
        if probe is None or not is_wanted or LOSS not in stats:
            self.drop_batch()
        elif not self._run.monitor.is_odd(stats):
            self._ordinary_loss = stats[LOSS]
            try:
                self._ordinary = probe.keep() if probe.batch.nbytes() <= _MAX_KEPT_BYTES else None
            except Exception:
                self._ordinary = None  # a spike is then skipped with no trial

    def drop_batch(self) -> None:
        self._ordinary = self._ordinary_loss = None

    def would_try(self, spike: Spike, stats: StepStats) -> bool:
        """Whether this spike may be a task, so that its update is judged by what it does."""
        run = self._run
        return (
            (run.step < _YOUNG or self._recent_episodes >= _RECURRING)
            and self._ordinary_loss is not None
            and not (spike.absurd or run.escalation.consecutive_failures)
            and run.monitor.is_odd(stats)
        )

    def forgives(self, spike: Spike, stats: StepStats, get_probe: GetProbe | None) -> bool:
        """Takes a spike as usual if it is a rare task, or new data on another scale."""
        run = self._run
        if get_probe and self.would_try(spike, stats):
            if not self._is_harmless(get_probe()):
                return False
            why = "Its update does an ordinary batch no harm, so it is taken for a rare task"
            if run.step >= _YOUNG:
                run.setbacks.start_afresh()  # the other tasks may now have to give way
        elif escalation.spikes_have_lasted(run.escalation, run.step, self._options.policy):
            plausible = run.monitor.could_be_new_data(spike, self._backend.weight_norms())
            if not all(self._comm.all_gather(plausible)) or self._was_the_datas is False:
                return False
            why = "That has lasted while the weights are as they were, so it is taken for new data"
        else:
            return False
        self._comm.warn(
            "At step %d %s. %s, and such steps are no longer skipped.", run.step, spike, why
        )
        run.monitor.spikes.take_as_usual(stats)
        return True

    def _is_harmless(self, probe: StepProbe | None) -> bool:
        """Whether an ordinary batch is still fine after the step's update, which must be made."""
        loss = self._probes.loss_on(probe, self._ordinary)
        if loss is None or probe is None or self._ordinary is None or self._ordinary_loss is None:
            return False
        sound_values = _largest(probe.batch) <= _CORRUPT * max(_largest(self._ordinary), 1.0)
        harm = loss - self._ordinary_loss
        return all(self._comm.all_gather(sound_values)) and (
            harm <= _HARM * self._run.monitor.usual_loss
        )

    def explain(self, probe: StepProbe | None) -> str:
        """Asks the best snapshot about the batch of a spike that has been undone."""
        run = self._run
        best = self._snapshots.best
        pair = self._probes.compare(probe, best) if best else None
        self._was_the_datas = None
        if best is None or pair is None or not run.monitor.is_odd({LOSS: pair[0]}):
            return ""
        self._was_the_datas = pair[1] > pair[0] / 10
        if self._was_the_datas and not run.escalation.consecutive_failures:
            self._episodes.append(run.step)
        cause = "the batch is the cause" if self._was_the_datas else "the model has got worse"
        return f"the weights of step {best.step} give it a loss of {pair[1]:.3g}, so {cause}"


def _largest(batch: Batch) -> float:
    floats = (values for values in batch.arrays(own=True).values() if values.dtype.kind == "f")
    return max((float(np.abs(v[np.isfinite(v)]).max(initial=0)) for v in floats), default=0.0)
