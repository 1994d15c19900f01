"""Brings all ranks to save and to stop at the same step, though their clocks and signals differ."""

import signal
from typing import NamedTuple

from lastgood.runtime.checkpoint_writer import CheckpointWriter
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.protocols import StepCheck
from lastgood.runtime.rollback import SnapshotManager
from lastgood.runtime.run_state import RunState
from lastgood.runtime.signals import SignalHandler
from lastgood.runtime.step_flags import StepFlags

_POLL_INTERVAL = 10  # steps between all-reduces, where the steps themselves make none


class DueWork(NamedTuple):
    """What is due at a checkpoint boundary: a save, and a signal that all ranks now act on."""

    save_reason: str | None = None
    signal: int | None = None


_NOTHING = DueWork()


class RankSync:
    """Sends each rank's timer and signals along with the step's all-reduce."""

    def __init__(
        self,
        run: RunState,
        comm: Communicator,
        signals: SignalHandler,
        writer: CheckpointWriter,
        snapshots: SnapshotManager,
    ) -> None:
        self._run = run
        self._comm = comm
        self._signals = signals
        self._writer = writer
        self._snapshots = snapshots
        self._totals: StepFlags | None = None  # of the last all-reduce since the boundary
        self._next_poll = 0
        self._last_boundary = 0

    def start(self) -> None:
        self._last_boundary = self._run.step

    @property
    def weight_norm(self) -> float | None:
        """The weights' mean norm over the ranks, if this step's all-reduce carried it."""
        return self._totals.as_check().weight_norm if self._totals else None

    def all_reduce(self, check: StepCheck) -> StepCheck:
        comm = self._comm
        if comm.world_size == 1:
            return check
        own = StepFlags(
            save_due=comm.is_rank_zero and self._timed_save_is_due(steps_ahead=1),
            sigterm=self._signals.is_waiting(signal.SIGTERM),
            sigint=self._signals.is_waiting(signal.SIGINT),
            requeue=self._signals.is_waiting(self._signals.requeue_signal),
            snapshots_on_disk=self._snapshots.on_disk,
        )
        totals = own.with_check(check).all_reduce(comm)
        if self._totals and self._totals.save_due:
            totals = totals._replace(save_due=True)
        self._totals = totals
        self._snapshots.any_on_disk = bool(totals.snapshots_on_disk)
        return totals.as_check()

    def expects_work(self) -> bool:
        """Whether a single process would save after one more step."""
        counted = self._writer.schedule.due_by_count(self._last_boundary, self._run.step + 1)
        return counted or self._signals.save_requested or self._timed_save_is_due(steps_ahead=1)

    def at_boundary(self) -> DueWork:
        step = self._run.step
        counted = self._writer.schedule.due_by_count(self._last_boundary, step)
        self._last_boundary = step
        stop: int | None = None
        if self._comm.world_size == 1:
            timed = self._timed_save_is_due(steps_ahead=0)
        else:
            # In JAX, a check of global arrays is itself a collective, and carries no flags.
            if self._totals is None and step >= self._next_poll:
                self._next_poll = step + _POLL_INTERVAL
                self.all_reduce(StepCheck({}))
            totals = self._totals or StepFlags()
            self._totals = None
            timed = bool(totals.save_due)
            stop = signal.SIGTERM if totals.sigterm else signal.SIGINT if totals.sigint else None
            if totals.requeue and not stop:
                stop = self._signals.requeue_signal
        if stop or self._signals.take_save_request():
            return DueWork("stop", stop)
        if timed or counted:
            return DueWork("periodic")
        return _NOTHING

    def _timed_save_is_due(self, steps_ahead: int) -> bool:
        may_wait = self._snapshots.is_worth_waiting_for(self._run.healthy_steps + steps_ahead)
        return self._writer.timed_save_is_due(may_wait)
