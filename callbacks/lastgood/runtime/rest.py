"""What falls due as a step ends: a snapshot, a save or a signal, at one step on all ranks."""

import signal
import time

from lastgood.recovery import escalation
from lastgood.runtime.checkpoint_writer import CheckpointWriter
from lastgood.runtime.context import RunContext, RunPart
from lastgood.runtime.history_writer import HistoryWriter
from lastgood.runtime.rollback import SnapshotManager
from lastgood.runtime.signals import SignalHandler
from lastgood.runtime.step_flags import StepFlags
from lastgood.runtime.verdict import Verdict

_POLL_INTERVAL = 10  # steps between all-reduces, where the steps themselves make none


class DueWork(RunPart):
    """Knows when work is next due. A rank's timer and signals go with the step's all-reduce."""

    def __init__(
        self,
        context: RunContext,
        signals: SignalHandler,
        writer: CheckpointWriter,
        snapshots: SnapshotManager,
        history: HistoryWriter,
    ) -> None:
        super().__init__(context)
        self._signals = signals
        self._writer = writer
        self._snapshots = snapshots
        self._history = history
        self._totals: StepFlags | None = None  # of the last all-reduce since the step before ended
        self._next_poll = 0
        self.start()

    def start(self) -> None:
        self._last_step = self._run.step
        self._quiet_until = 0  # a count of attempts

    def plan_ahead(self) -> None:
        """Call with nothing left to do. Several ranks have to look after every step."""
        if self._comm.world_size == 1:
            self._quiet_until = self._run.step + self._steps_until_counted_work()

    def is_anything_due(self, steps_ahead: int = 0) -> bool:
        """False only if nothing can be, after that many more healthy steps."""
        due_at = min(self._writer.schedule.due_at, self._history.due_at)
        counted = self._run.step + steps_ahead >= self._quiet_until
        return counted or self._signals.save_requested or time.monotonic() >= due_at

    def steps_on_one_plan(self, steps_until_probe: int | None) -> int:
        """How many healthy steps a compiled loop may run, with nothing falling due."""
        limits = (
            self._steps_until_counted_work(),
            self._run.monitor.steps_until_limits,
            steps_until_probe,
            escalation.steps_until_lr_change(self._run.escalation),
        )
        return min(filter(None, limits))

    @property
    def weight_norm(self) -> float | None:
        """The weights' mean norm over the ranks, if this step's all-reduce carried it."""
        return self._totals.weight_norm if self._totals else None

    @property
    def is_starved(self) -> bool:
        """Whether layers starve on every rank, as of their last all-reduce if steps make one."""
        if self._totals:
            return self._totals.starved == self._comm.world_size
        return bool(self._run.starvation.starved)

    def all_reduce(self, verdict: Verdict) -> Verdict:
        comm = self._comm
        if comm.world_size == 1:
            return verdict
        own = StepFlags(
            save_due=comm.is_rank_zero and self._timed_save_is_due(steps_ahead=1),
            sigterm=self._signals.is_waiting(signal.SIGTERM),
            sigint=self._signals.is_waiting(signal.SIGINT),
            requeue=self._signals.is_waiting(self._signals.requeue_signal),
            snapshots_on_disk=self._snapshots.on_disk,
            starved=bool(self._run.starvation.starved),
        )
        totals = own.with_verdict(verdict).all_reduce(comm)
        if self._totals and self._totals.save_due:
            totals = totals._replace(save_due=True)
        self._totals = totals
        self._snapshots.any_on_disk = bool(totals.snapshots_on_disk)
        return totals.applied_to(verdict)

    def take(self) -> tuple[str | None, int | None]:
        """The reason for a save that is due, and a signal that all ranks now act on."""
        step = self._run.step
        counted = self._writer.schedule.due_by_count(self._last_step, step)
        self._last_step = step
        self._quiet_until = 0
        stop: int | None = None
        if self._comm.world_size == 1:
            timed = self._timed_save_is_due(steps_ahead=0)
        else:
            # In JAX, a check of global arrays is itself a collective, and carries no flags.
            if self._totals is None and step >= self._next_poll:
                self._next_poll = step + _POLL_INTERVAL
                self.all_reduce(Verdict({}))
            totals = self._totals or StepFlags()
            self._totals = None
            timed = bool(totals.save_due)
            stop = signal.SIGTERM if totals.sigterm else signal.SIGINT if totals.sigint else None
            if totals.requeue and not stop:
                stop = self._signals.requeue_signal
        if stop or self._signals.take_save_request():
            return "stop", stop
        return "periodic" if timed or counted else None, None

    def _steps_until_counted_work(self) -> int:
        until_save = self._writer.schedule.steps_until_due(self._run.step)
        return min(filter(None, (self._snapshots.steps_until_due, until_save)))

    def _timed_save_is_due(self, steps_ahead: int) -> bool:
        may_wait = self._snapshots.is_worth_waiting_for(self._run.healthy_steps + steps_ahead)
        return self._writer.timed_save_is_due(may_wait)
