"""Decides which state to save, and when: on the way, after an incident, and when the run ends."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lastgood.core import display
from lastgood.core.errors import SaveFailed
from lastgood.core.incident import Incident
from lastgood.detection.finite import merge_ranks
from lastgood.recovery.escalation import Decision
from lastgood.report import text
from lastgood.runtime import save_schedule
from lastgood.runtime.checkpoint_writer import CheckpointWriter, CorruptSave
from lastgood.runtime.context import RunContext, RunPart
from lastgood.runtime.protocols import Mend
from lastgood.runtime.rollback import SnapshotManager
from lastgood.runtime.run_state import RunStatus

_NOT_FINITE = "the state is not finite"
_DRY_RUN = "this run writes no checkpoints"
_SETTLED = (None, _NOT_FINITE, _DRY_RUN)  # the outcomes of a save that another try would not change
# For the other ranks, ahead of the last save. After an error, most often they never come.
_END_TIMEOUT_S = 1800.0
_ERROR_TIMEOUT_S = 10.0
_MAX_DEFERRAL = 1024  # attempts that a save waits for the loop's next batch

log = logging.getLogger("lastgood")


class _DeferredSave(NamedTuple):
    """A save that fell due at `step`, and waits for the loop's own work on that step."""

    step: int
    reason: str
    confirmed: bool


class CheckpointManager(RunPart):
    """Saves the live state if it is finite.

    Attributes:
        defers: The saves on the way wait for a call to `save_deferred`.
    """

    def __init__(
        self, context: RunContext, writer: CheckpointWriter, snapshots: SnapshotManager
    ) -> None:
        super().__init__(context)
        self.defers = False
        self._deferred: _DeferredSave | None = None
        self._writer = writer
        self._snapshots = snapshots

    def save(self, reason: str, confirmed: bool = False) -> str | None:
        """Returns None, or why it could not save. That is logged, and not raised."""
        self._deferred = None
        if self._directory.run is None:
            return _DRY_RUN
        bad = merge_ranks(self._comm.all_gather(self._find_bad()))
        if not bad:
            self._journal.flush()
            try:
                return self._writer.commit(reason, confirmed)
            except CorruptSave as refusal:
                bad = refusal.tensors
        self._writer.schedule.record_refusal()
        if self._journal.last_refusal != self._run.step:
            self._journal.record_refusal(bad, "the guard's own checkpoint")
        return _NOT_FINITE

    @property
    def has_deferred(self) -> bool:
        return self._deferred is not None

    @property
    def is_current(self) -> bool:
        """Whether a save of the last attempt has begun. All ranks give the same answer."""
        return self._writer.begun_step == self._run.step

    def is_saved(self) -> bool:
        """Whether there has been no attempt since the newest checkpoint."""
        self._writer.wait()
        return self._writer.saved_step == self._run.step

    def request(self, reason: str, confirmed: bool = False) -> None:
        """Saves on the way: now, or once the loop has done its own work on this step."""
        earlier = self._deferred
        if not self.defers or reason == "interrupt":
            self._save_unless_held_up(reason, confirmed)
        elif earlier is None or reason != "periodic":
            step = earlier.step if earlier else self._run.step
            self._deferred = _DeferredSave(step, reason, confirmed)

    def save_deferred(self, only_overdue: bool = False) -> None:
        deferred = self._deferred
        if deferred is None or (only_overdue and self._run.step - deferred.step < _MAX_DEFERRAL):
            return
        self._deferred = None
        confirmed = deferred.confirmed and deferred.step == self._run.step
        self._save_unless_held_up(deferred.reason, confirmed)

    def start(self) -> None:
        """Forgets what was still to be saved of the state before."""
        self._deferred = None
        self.drop_reserve()

    @property
    def has_reserve(self) -> bool:
        return self._writer.reserved is not None

    def drop_reserve(self) -> None:
        self._writer.reserved = None

    def _save_unless_held_up(self, reason: str, confirmed: bool) -> None:
        can_wait = reason in ("skip", "periodic")
        if can_wait and self._comm.on_rank_zero(lambda: self._writer.is_held_up(reason)):
            self._writer.schedule.record_wait(self._run.step, reason, 0.0)
            self._writer.schedule.record_failure()
        elif reason == "end":
            self._insist(reason)  # `save_last` raises for a failure
        else:
            self.save(reason, confirmed)

    def save_after(self, decision: Decision, due: str | None) -> None:
        """Saves after a skip or a rollback. `due` is the reason for a save that was due anyway."""
        run = self._run
        if decision.action == "rollback":
            self.request("rollback", confirmed=decision.restore != "newest")
        elif run.escalation.consecutive_failures == 1 and self._comm.on_rank_zero(
            lambda: self._writer.schedule.due_after_skip(run.step)
        ):
            self.request("skip")
        elif due:
            self.request(due)

    def save_at_halt(
        self, incident: Incident, decision: Decision, proven: bool
    ) -> tuple[str, str | None]:
        """Returns what it has saved, in words, and the checkpoint to resume from.

        `proven` says that this run has read a checkpoint of its kind back.
        """
        failure = self._insist("halt")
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
            saved = f"nothing: {failure}. {text.newest_checkpoint(checkpoint)}"
        else:
            quality = "and verified" if proven else "but perhaps of no use to a resume"
            saved += f", finite {quality}: {checkpoint}"
        return saved, checkpoint

    def save_last(
        self,
        reason: str,
        intact: bool,
        force: bool,
        mend: Mend | None,
        is_doomed: Callable[[], bool],
    ) -> bool:
        """Saves the live state, mended if need be, or if that is not sound the newest snapshot.

        Returns False if some rank did not come to save with the others.

        Args:
            is_doomed: Is asked once the ranks have met. If the live state may be, the confirmed
                one is saved first, as a way back.

        Raises:
            SaveFailed: No try at it has succeeded.
        """
        step = self._run.step
        comm = self._comm
        met = comm.barrier("end", _END_TIMEOUT_S if reason == "end" else _ERROR_TIMEOUT_S)
        ranks = comm.all_gather((step, intact, force, self._writer.saved_step)) if met else []
        if len({step for step, *_ in ranks}) != 1:
            self.warn_of_no_save(
                "The processes did not stop at one step, so they make no last save"
            )
            return met
        *_, saved_step = ranks[0]
        if is_doomed() and self._snapshots.newest and saved_step != step:
            with self._snapshots.at_confirmed_state() as snapshot:
                if snapshot:
                    self.save("confirmed", confirmed=True)
        if reason == "interrupt" and self.has_reserve:
            self._require_saved(self._insist(reason, from_reserve=True))
        elif saved_step != step or any(force for _, _, force, _ in ranks):
            intact = all(intact for _, intact, *_ in ranks)
            self._require_saved(self._save_sound_state(reason, intact, saved_step, mend))
            return True
        has_stepped = self._run.status is RunStatus.RUNNING
        if has_stepped and (self._writer.saved_step, self._writer.saved_reason) != (step, reason):
            self._directory.record_ending(step, reason)
        return True

    def warn_of_no_save(self, cause: str) -> None:
        newest: str | None = "the one that rank 0 names"
        if self._comm.is_rank_zero:
            newest = self._directory.latest_checkpoint()
        log.warning("%s. %s.", cause, text.newest_checkpoint(newest))

    def _save_sound_state(
        self, reason: str, intact: bool, saved_step: int, mend: Mend | None
    ) -> str | None:
        failure = self._insist(reason) if intact else _NOT_FINITE
        snapshot = self._snapshots.newest
        if failure == _NOT_FINITE and intact and mend:
            mended = max(self._comm.all_gather(mend(snapshot.state if snapshot else None)))
            if mended:
                self._comm.warn("For the last save: %s.", mended)
                failure = self._insist(reason)
        if failure == _NOT_FINITE and snapshot and snapshot.step > saved_step:
            restored = self._snapshots.restore("newest")
            if restored:
                message = "The state is not sound. Saving the one from step %d."
                self._comm.warn(message, restored.step)
                failure = self._insist(reason)
        return failure

    def _insist(self, reason: str, from_reserve: bool = False) -> str | None:
        """Makes a save that nothing follows, and so tries again if it fails."""
        save = self._writer.commit_reserve if from_reserve else partial(self.save, reason)
        failure = save()
        tries = None if reason == "end" else save_schedule.HURRIED_RETRIES
        for pause in save_schedule.RETRY_PAUSES_S[:tries]:
            if failure in _SETTLED or self._directory.is_lost():
                break
            time.sleep(pause)
            failure = save()
        return failure

    def _require_saved(self, failure: str | None) -> None:
        """A state that is not finite has been refused, and journaled as that."""
        if failure not in _SETTLED:
            newest = self._comm.on_rank_zero(self._directory.latest_checkpoint)
            raise SaveFailed(
                display.line(
                    f"The run's last state could not be saved in {self._directory.root}: "
                    f"{failure}. {text.newest_checkpoint(newest)}."
                )
            )
