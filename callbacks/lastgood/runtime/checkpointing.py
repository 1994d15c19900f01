"""Decides which state to save, and when: on the way, after an incident, and when the run ends."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from lastgood.core.incident import Incident
from lastgood.detection.finite import merge_ranks
from lastgood.recovery.escalation import Decision
from lastgood.runtime.checkpoint_writer import CheckpointWriter, CorruptSave
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.incident_log import IncidentLog
from lastgood.runtime.protocols import PreparedSave, StateBackend
from lastgood.runtime.rollback import SnapshotManager
from lastgood.runtime.run_directory import RunDirectory
from lastgood.runtime.run_state import RunState

_NOT_FINITE = "the state is not finite"
# For the other ranks, ahead of the last save. After an error, most often they never come.
_END_TIMEOUT_S = 1800.0
_ERROR_TIMEOUT_S = 10.0

log = logging.getLogger("lastgood")


class HaltSave(NamedTuple):
    """What a halt saved, in words, and the checkpoint to resume from."""

    description: str
    checkpoint: str | None


class CheckpointManager:
    """Saves the live state if it is finite. `prepare(background)` gives that state's files."""

    def __init__(
        self,
        run: RunState,
        backend: StateBackend,
        prepare: Callable[[bool], PreparedSave],
        directory: RunDirectory,
        writer: CheckpointWriter,
        snapshots: SnapshotManager,
        incident_log: IncidentLog,
        comm: Communicator,
    ) -> None:
        self._run = run
        self._backend = backend
        self._prepare = prepare
        self._directory = directory
        self._writer = writer
        self._snapshots = snapshots
        self._log = incident_log
        self._comm = comm

    def save(self, reason: str, confirmed: bool = False) -> str | None:
        """Returns None, or why it could not save. That is logged, and not raised."""
        if self._directory.run is None:
            return "this run writes no checkpoints"
        own = self._run.checker.find_bad(self._backend.suspects())
        bad = merge_ranks(self._comm.all_gather(own))
        if not bad:
            self._log.flush()
            try:
                return self._writer.commit(reason, confirmed, self._prepare)
            except CorruptSave as refusal:
                bad = refusal.tensors
        if self._log.last_refusal != self._run.step:
            self._log.record_refusal(bad, "the guard's own checkpoint")
        return _NOT_FINITE

    def save_after(self, decision: Decision, due: str | None) -> None:
        """Saves after a skip or a rollback. `due` is the reason for a save that was due anyway."""
        run = self._run
        if decision.action == "rollback":
            self.save("rollback", confirmed=decision.restore == "confirmed")
        elif run.escalation.consecutive_failures == 1 and self._comm.on_rank_zero(
            lambda: self._writer.schedule.due_after_skip(run.step)
        ):
            self.save("skip")
        elif due:
            self.save(due)

    def save_at_halt(self, incident: Incident, decision: Decision) -> HaltSave:
        failure = self.save("halt")
        saved = "the state before that step"
        if incident.restored_step is not None:
            saved = f"the state before step {incident.restored_step}"
        if decision.diverged and self._snapshots.newest and not failure:
            # Committed last, so that a requeued job does not start from a doomed state.
            with self._snapshots.at_confirmed_state() as snapshot:
                if snapshot and not self.save("confirmed", confirmed=True):
                    saved += (
                        f", then the confirmed state before step {snapshot.step} to resume from"
                    )
        checkpoint = self._comm.on_rank_zero(self._directory.latest_checkpoint)
        if failure:
            saved = f"nothing: {failure}. The newest checkpoint is {checkpoint or 'none at all'}"
        else:
            saved += f", finite and verified: {checkpoint}"
        return HaltSave(saved, checkpoint)

    def save_last(self, reason: str, intact: bool, force: bool) -> None:
        """Saves the live state, or if that is not sound the newest snapshot."""
        step = self._run.step
        comm = self._comm
        met = comm.barrier("end", _END_TIMEOUT_S if reason == "end" else _ERROR_TIMEOUT_S)
        ranks = comm.all_gather((step, intact, self._writer.saved_step)) if met else []
        if len({step for step, _, _ in ranks}) != 1:
            newest = "the one that rank 0 names"
            if comm.is_rank_zero:
                newest = self._directory.latest_checkpoint() or "none at all"
            log.warning(
                "The processes did not stop at one step, so there is no last save. The newest "
                "checkpoint is %s.",
                newest,
            )
            return
        _, _, saved_step = ranks[0]
        if saved_step == step and not force:
            return
        if all(intact for _, intact, _ in ranks) and self.save(reason) != _NOT_FINITE:
            return
        snapshot = self._snapshots.newest
        if snapshot and snapshot.step > saved_step:
            restored = self._snapshots.restore("newest")
            if restored:
                comm.warn("The state is not sound. Saving the one from step %d.", restored.step)
                self.save(reason)
