"""Commits a run's checkpoints, in the background where it may, and rotates the old ones."""

import functools
import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from lastgood.core.errors import DamagedCheckpoint, cause_of_failure
from lastgood.core.incident import BadTensor
from lastgood.recovery import retention
from lastgood.recovery.retention import Ancestor
from lastgood.runtime import _compat, bounded_io
from lastgood.runtime.context import RunContext, RunPart
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.protocols import PreparedSave
from lastgood.runtime.rollback import SnapshotManager
from lastgood.runtime.save_schedule import SaveSchedule
from lastgood.storage import checkpoint, runs
from lastgood.storage.checkpoint import Checkpoint
from lastgood.storage.folder import Folder
from lastgood.storage.stage import stage_for

log = logging.getLogger("lastgood")


class CorruptSave(Exception):
    """A checkpoint was not written, since it would have held these tensors."""

    def __init__(self, tensors: tuple[BadTensor, ...]) -> None:
        super().__init__(tensors)
        self.tensors = tensors


@dataclass
class _SaveJob:
    """One save, from its start to its outcome. `kept` are the checkpoints that rotation left."""

    run_folder: Folder
    target: Checkpoint
    reason: str
    lineage: list[Ancestor]
    way_back: list[int]
    thread: threading.Thread | None = None
    failure: str | None = None
    kept: set[int] | None = None
    paused_s: float = 0.0
    writing_s: float = 0.0


def write_checkpoint(
    target: Checkpoint, reason: str, save: PreparedSave, writers: Communicator
) -> None:
    """Commits `save` as `target`, or leaves nothing of it. All of the `writers` make this call."""
    stage = stage_for(target.folder)

    def is_own(name: str) -> bool:
        return save.owner is None or save.owner(name) == writers.rank

    try:
        writers.on_rank_zero(stage.begin)
        writers.on_all_ranks(lambda: save.write(stage.path))
        shares = writers.on_all_ranks(lambda: stage.seal(is_own))
        files = {name: digest for share in shares for name, digest in share.items()}
        manifest = checkpoint.manifest_for(target.step, reason, save.entry, files)
        writers.on_rank_zero(lambda: stage.publish(manifest, files))
    except BaseException:
        with suppress(OSError):
            if writers.is_rank_zero:
                stage.abort()
        raise
    finally:
        stage.close()


class CheckpointWriter(RunPart):
    """Runs one save at a time, so the extra memory stays within one copy of the state.

    Attributes:
        saved_step: The attempt count of the newest checkpoint.
        saved_reason: Why that one was saved, if this process has saved it.
        begun_step: The attempt count of the last save that was begun.
        reserved: What `reserve` has kept.
    """

    def __init__(self, context: RunContext, snapshots: SnapshotManager) -> None:
        super().__init__(context)
        self._snapshots = snapshots
        self.schedule = SaveSchedule(self._options.every_n_train_steps)
        self.saved_step = 0
        self.saved_reason: str | None = None
        self.begun_step = 0
        self._job: _SaveJob | None = None
        self.reserved: tuple[_SaveJob, PreparedSave] | None = None

    def timed_save_is_due(self, may_wait: bool) -> bool:
        job = self._job
        if job and job.thread and not job.thread.is_alive():
            self._finish(job)
        return self._job is None and self.schedule.due_by_time(may_wait)

    def is_held_up(self, reason: str) -> bool:
        """Whether a save on the way would make training wait out an outage."""
        if self._directory.io.stalled:
            return True
        thread = self._job.thread if self._job else None
        if thread and reason == "skip":
            thread.join(bounded_io.PATIENCE_S)
            return thread.is_alive()
        return False

    def commit(self, reason: str, confirmed: bool) -> str | None:
        """Saves the live state. Returns None, or why that failed. It may raise `CorruptSave`.

        A failure is also logged, and one in the background is only logged.
        """
        began = time.monotonic()
        run = self._run
        self.wait()
        self.reserved = None
        job = self._next_job(reason, confirmed)
        self.begun_step = run.step
        self._directory.last_number = job.target.number
        run.lineage = list(job.lineage)
        # An upload may hang for minutes, which is not worth waiting for after a skip.
        is_brief = reason == "skip" and job.run_folder.is_bucket
        try:
            save = self._comm.on_each_rank(lambda: self._prepare(is_brief or reason == "periodic"))
        except CorruptSave:
            run.lineage.pop()
            raise
        except Exception as error:
            self._fail(job, error)
        else:
            self._job = job
            self._launch(job, save)
        if job.thread and is_brief:
            job.thread.join(bounded_io.PATIENCE_S)
        job.paused_s = time.monotonic() - began
        self.schedule.record_wait(job.target.step, reason, job.paused_s)
        if job.thread:
            return None
        self._finish(job)
        return job.failure

    def reserve(self) -> None:
        """Keeps a copy of the live state, which `commit_reserve` may save in place of a later one.

        It lasts until it is dropped, or the next commit. A run that cannot afford it does without.
        """
        is_single = self._comm.world_size == 1 and self._directory.run is not None
        if not (is_single and self.schedule.affords_reserve()) or self._find_bad():
            return
        began = time.monotonic()
        run = self._run
        self.wait()
        job = self._next_job("interrupt", confirmed=False)
        lineage = run.lineage
        run.lineage = list(job.lineage)
        try:
            save = self._prepare(background=True)
            self.reserved = (job, save._replace(background=False)) if save.background else None
        except Exception as error:
            log.info("Could not keep a copy of the state in reserve: %r", error)
        finally:
            run.lineage = lineage
            self.schedule.record_reserve(time.monotonic() - began)

    def commit_reserve(self) -> str | None:
        """Returns None, or why that failed. It can then be called again."""
        assert self.reserved is not None
        job, save = self.reserved
        job.failure = None
        if job.target.step > self.saved_step:
            self._directory.last_number = job.target.number
            self._launch(job, save)
            self._finish(job)
        return job.failure

    def wait(self) -> None:
        """Returns once no save is under way."""
        job = self._job
        if job:
            if job.thread:
                job.thread.join()
            self._finish(job)

    def _next_job(self, reason: str, confirmed: bool) -> _SaveJob:
        run = self._run
        folder = self._directory.run
        assert folder is not None
        number = self._directory.last_number + 1
        # The checkpoint stores the lineage, and is part of it for whoever resumes from it.
        this = Ancestor(number, run.healthy_steps, confirmed)
        lineage = [*retention.confirm(run.lineage, run.sound_steps), this]
        target = checkpoint.named(folder, number, run.step)
        return _SaveJob(folder, target, reason, lineage, self._snapshots.way_back)

    def _prepare(self, background: bool) -> PreparedSave:
        snapshot = self._snapshots.just_taken()
        save = self._checkpoint_io.prepare_save(self._guard_state(), background, snapshot)
        if bad := self._run.checker.find_bad_in_save(save.suspects):
            raise CorruptSave(bad)
        return save

    def _launch(self, job: _SaveJob, save: PreparedSave) -> None:
        comm = self._comm
        if save.owner:
            self._write(job, save, comm)
        elif not save.background:
            job.failure = comm.on_rank_zero(lambda: self._write(job, save, Communicator()))
        elif comm.is_rank_zero:
            job.thread = threading.Thread(
                target=self._write, args=(job, save, Communicator()), name="lastgood-save"
            )
            assert self._directory.root is not None
            _await_saves_at_exit()
            job.thread.start()
            runs.saving[job.thread] = self._directory.root

    def _write(self, job: _SaveJob, save: PreparedSave, writers: Communicator) -> str | None:
        began = time.monotonic()
        try:
            write_checkpoint(job.target, job.reason, save, writers)
        except BaseException as error:
            self._fail(job, error)
            if not isinstance(error, Exception) and job.thread is None:
                raise
        else:
            self._run.saved_step = job.target.step
            self._directory.last_commit = (job.target.folder / save.entry).address
            # Only the real rank 0 knows which checkpoints a rollback needs.
            if writers.is_rank_zero and not self._comm.lone_rank:
                self._rotate(job)
        finally:
            job.writing_s = time.monotonic() - began
        return job.failure

    def _fail(self, job: _SaveJob, error: BaseException) -> None:
        job.failure = cause_of_failure(error)
        if self._comm.is_rank_zero:
            log.error("Could not save a checkpoint in %s: %s", job.run_folder, job.failure)

    def _rotate(self, job: _SaveJob) -> None:
        try:
            found = checkpoint.committed(job.run_folder)
            numbers = [stored.number for stored in found]
            job.kept = retention.survivors(numbers, job.lineage, self._options.keep, job.way_back)
            for old in (c for c in found if c.number not in job.kept):
                # With no manifest, nothing says which files are ours to delete.
                with suppress(DamagedCheckpoint):
                    old.remove()
        except Exception as error:
            log.warning("Could not remove an old checkpoint in %s: %r", job.run_folder, error)

    def _finish(self, job: _SaveJob) -> None:
        """Takes in a job's outcome, on the training thread."""
        run = self._run
        self._job = None
        if job.failure:
            self.schedule.record_failure()
            run.lineage = [a for a in run.lineage if a.number != job.target.number]
            return
        self.schedule.record_save(job.paused_s, job.writing_s, job.thread is not None)
        self.saved_step = job.target.step
        self.saved_reason = job.reason
        if job.kept is not None:
            run.lineage = [a for a in run.lineage if a.number in job.kept]
        elif not self._comm.is_rank_zero:
            run.lineage = []


@functools.cache
def _await_saves_at_exit() -> None:
    def wait() -> None:
        for thread in list(runs.saving):
            thread.join()

    _compat.before_threads_end(wait)
