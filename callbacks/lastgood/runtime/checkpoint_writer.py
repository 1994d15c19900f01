"""Writes a run's checkpoints, in the background where it may, and removes the old ones."""

import functools
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from lastgood.core.errors import DamagedCheckpoint
from lastgood.core.options import GuardOptions
from lastgood.recovery import retention
from lastgood.recovery.retention import Ancestor
from lastgood.runtime import _compat
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.protocols import PreparedSave
from lastgood.runtime.run_directory import RunDirectory
from lastgood.runtime.save_schedule import SaveSchedule
from lastgood.storage import checkpoint, runs
from lastgood.storage.checkpoint import Checkpoint
from lastgood.storage.folder import Folder
from lastgood.storage.stage import stage_for

log = logging.getLogger("lastgood")


@dataclass
class _Save:
    run: Folder
    target: Checkpoint
    reason: str
    lineage: list[Ancestor]
    thread: threading.Thread | None = None
    failure: str | None = None
    kept: set[int] | None = None
    paused: float = 0.0
    seconds: float = 0.0


class CheckpointWriter:
    """At most one is under way, so the extra memory stays within one copy of the state.

    Attributes:
        lineage: The checkpoints that the live state descends from.
        saved_at: The attempt count of the newest one.
    """

    def __init__(self, record: RunDirectory, settings: GuardOptions, team: Communicator) -> None:
        self.cadence = SaveSchedule(settings.every_n_train_steps)
        self.lineage: list[Ancestor] = []
        self.saved_at = 0
        self._record = record
        self._keep = settings.keep
        self._team = team
        self._number = 0
        self._pending: _Save | None = None

    @property
    def busy(self) -> bool:
        if self._pending and self._pending.thread and not self._pending.thread.is_alive():
            self._conclude(self._pending)
        return self._pending is not None

    def open(self, continued: bool) -> None:
        run = self._record.run
        self._number = self._team.lead(lambda: checkpoint.last_number(run)) if run else 0
        self.lineage = self.lineage if continued else []

    def ancestors(self) -> list[tuple[Ancestor, Checkpoint]]:
        """Those of the lineage that are on disk, oldest first."""
        run = self._record.run

        def present() -> list[tuple[Ancestor, Checkpoint]]:
            found = {c.number: c for c in checkpoint.committed(run)} if run else {}
            return [(a, found[a.number]) for a in self.lineage if a.number in found]

        return self._team.lead(present)

    def rewind(self, calm: int, then: int) -> None:
        """After a rollback to progress `then`, later checkpoints are no ancestors."""
        self.lineage = [a for a in retention.confirm(self.lineage, calm) if a.progress <= then]

    def commit(
        self,
        step: int,
        reason: str,
        here: Ancestor,
        calm: int,
        draft: Callable[[bool], PreparedSave],
    ) -> str | None:
        """Returns None, or why it failed. A failure in the background is logged when it happens."""
        began, run = time.monotonic(), self._record.run
        assert run is not None
        self.wait()
        self._number += 1
        # The checkpoint stores the lineage, and is part of it for whoever resumes from it.
        self.lineage = [*retention.confirm(self.lineage, calm), here._replace(number=self._number)]
        target = checkpoint.named(run, self._number, step)
        self._pending = save = _Save(run, target, reason, list(self.lineage))
        drafts: list[PreparedSave] = []
        try:
            self._team.each(lambda: drafts.append(draft(reason == "periodic")))
        except Exception as error:
            self._failed(save, error)
        except BaseException:
            self._pending = None
            raise
        else:
            self._carry_out(save, drafts.pop())
        save.paused = time.monotonic() - began
        if save.thread is None:
            self._conclude(save)
        return None if save.thread else save.failure

    def wait(self) -> None:
        """Returns once no save is under way."""
        if save := self._pending:
            if save.thread:
                save.thread.join()
            self._conclude(save)

    def _carry_out(self, save: _Save, draft: PreparedSave) -> None:
        team = self._team
        if draft.owner:
            self._store(save, draft, team)
        elif not draft.detached:
            save.failure = team.lead(lambda: self._store(save, draft, Communicator()))
        elif team.leads:
            save.thread = threading.Thread(
                target=self._store, args=(save, draft, Communicator()), name="lastgood-save"
            )
            assert self._record.root is not None
            _await_saves_at_exit()
            save.thread.start()
            runs.saving[save.thread] = self._record.root

    def _store(self, save: _Save, draft: PreparedSave, team: Communicator) -> str | None:
        began, stage, owner = time.monotonic(), stage_for(save.target.folder), draft.owner

        def begin() -> None:
            self._record.require_claim()
            stage.begin()

        try:
            team.lead(begin)
            team.each(lambda: draft.write(stage.path))
            shares = team.each(lambda: stage.seal(lambda n: not owner or owner(n) == team.rank))
            files = {name: entry for share in shares for name, entry in share.items()}
            manifest = checkpoint.manifest_for(save.target.step, save.reason, draft.entry, files)
            team.lead(lambda: stage.publish(manifest, files))
        except BaseException as error:
            self._failed(save, error)
            with suppress(OSError):
                if team.leads:
                    stage.abort()
            if not isinstance(error, Exception) and save.thread is None:
                raise
        else:
            if team.leads:
                self._rotate(save)
        finally:
            stage.close()
            save.seconds = time.monotonic() - began
        return save.failure

    def _failed(self, save: _Save, error: BaseException) -> None:
        save.failure = repr(error)
        if self._team.leads:
            log.error("Could not save a checkpoint in %s: %r", save.run, error)

    def _rotate(self, save: _Save) -> None:
        try:
            found = checkpoint.committed(save.run)
            save.kept = retention.survivors([c.number for c in found], save.lineage, self._keep)
            for old in (c for c in found if c.number not in save.kept):
                # With no manifest, nothing says which files are ours to delete.
                with suppress(DamagedCheckpoint):
                    old.remove()
        except Exception as error:
            log.warning("Could not remove an old checkpoint in %s: %r", save.run, error)

    def _conclude(self, save: _Save) -> None:
        self._pending = None
        self.cadence.tried(save.target.step, save.reason, save.paused, save.seconds)
        if save.failure:
            self.lineage = [a for a in self.lineage if a.number != save.target.number]
            return
        self.saved_at = save.target.step
        if save.kept is not None:
            self.lineage = [ancestor for ancestor in self.lineage if ancestor.number in save.kept]
        elif not self._team.leads:
            self.lineage = []


@functools.cache
def _await_saves_at_exit() -> None:
    def wait() -> None:
        for thread in list(runs.saving):
            thread.join()

    _compat.before_threads_end(wait)
