"""What a run leaves behind: incidents in the log and the journal, and checkpoints."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from lastgood.core.errors import DamagedCheckpoint
from lastgood.core.incident import BadTensor, Incident
from lastgood.report import text
from lastgood.run.settings import Settings
from lastgood.store import atomic, checkpoint, journal, retention, runs
from lastgood.store.checkpoint import Checkpoint
from lastgood.store.retention import Ancestor

_BATCHES = 20  # failing batches kept for a run, besides those of halts

log = logging.getLogger("lastgood")


class Record:
    """One run's folder. With no `root`, as in a dry run, incidents only go to the log."""

    def __init__(self, root: Path | None, settings: Settings) -> None:
        self.root = root
        self.run: Path | None = None
        self.lineage: list[Ancestor] = []
        self.counts = {"skip": 0, "rollback": 0, "halt": 0, "refuse_save": 0}
        self.refused_at: int | None = None
        self._settings = settings
        self._borrowed = False

    def open(self, resumed: str | None) -> bool:
        """Goes on with the run named `resumed`, or this one, if that is the newest in the folder.

        Says whether it was.
        """
        if self.root is None:
            return False
        if self._borrowed:
            self.run, self._borrowed = None, False
        newest = runs.newest(self.root)
        if newest and newest.name == (resumed or (self.run and self.run.name)):
            self.run = newest
            checkpoint.clear_debris(newest)
            return True
        self.run = runs.new(self.root)
        self.lineage = []
        return False

    def claim(self) -> None:
        """Makes this the newest run. A start that fails before this hides no older one."""
        try:
            if self.run:
                atomic.make_folder(self.run)
        except OSError as error:
            log.error("Could not make the run's folder %s: %s", self.run, error)

    def note(self, incident: Incident) -> None:
        self.counts[incident.action] += 1
        mild = incident.action in ("skip", "rollback")
        log.log(logging.WARNING if mild else logging.ERROR, text.line(incident))
        try:
            if self.run:
                journal.append(self.run, incident)
        except OSError as error:
            log.error("Could not write that incident to the journal in %s: %s", self.run, error)

    def keep_batch(self, step: int, write: Callable[[BinaryIO], None], always: bool) -> str | None:
        if self.run is None or (len(list(self.run.glob("*.batch"))) >= _BATCHES and not always):
            return None
        path = self.run / f"failed-step-{step}.batch"
        try:
            atomic.make_folder(self.run)
            with atomic.writing(path) as file:
                write(file)
        except Exception as error:
            log.warning("Could not save the batch of step %d: %r", step, error)
            return None
        return str(path)

    def notify(self, incident: Incident) -> None:
        if self._settings.on_incident:
            self._settings.on_incident(incident)

    def refuse(self, attempts: int, bad: tuple[BadTensor, ...], what: str, scale: float) -> None:
        self.refused_at = attempts
        if self.run is None and self.root is not None:
            # Ahead of the first step. A new run here would hide the one that is about to resume.
            self.run = runs.newest(self.root) or runs.new(self.root)
            self._borrowed = self.run.exists()
        incident = Incident(
            max(attempts - 1, 0),
            "refuse_save",
            tensors=bad,
            reason=f"{what} would have been corrupt",
            lr_scale=scale,
            time=time.time(),
        )
        self.note(incident)
        self.notify(incident)

    def ancestors(self) -> list[tuple[Ancestor, Checkpoint]]:
        """The checkpoints on disk that the live state descends from, oldest first."""
        found = {c.number: c for c in checkpoint.committed(self.run)} if self.run else {}
        return [(a, found[a.number]) for a in self.lineage if a.number in found]

    def rewind(self, calm: int, then: int) -> None:
        """After a rollback to progress `then`, later checkpoints are no ancestors."""
        self.lineage = [a for a in retention.confirm(self.lineage, calm) if a.progress <= then]

    def commit(
        self,
        step: int,
        progress: int,
        calm: int,
        reason: str,
        confirmed: bool,
        write: Callable[[Path], str],
    ) -> Path:
        assert self.run is not None
        number = checkpoint.next_number(self.run)
        # The checkpoint stores the lineage, and is part of it for whoever resumes from it.
        self.lineage = retention.confirm(self.lineage, calm)
        self.lineage.append(Ancestor(number, progress, confirmed))
        try:
            entry = checkpoint.commit(self.run, number, step, reason, write)
        except BaseException:
            self.lineage.pop()
            raise
        self._rotate(self.run)
        return entry

    def latest(self) -> str | None:
        try:
            entry = self.run and runs.resume_point(self.run)
        except (DamagedCheckpoint, OSError) as error:
            log.error("%s", error)
            return None
        return str(entry) if entry else None

    def _rotate(self, run: Path) -> None:
        found = checkpoint.committed(run)
        kept = retention.survivors([c.number for c in found], self.lineage, self._settings.keep)
        self.lineage = [ancestor for ancestor in self.lineage if ancestor.number in kept]
        for old in (c for c in found if c.number not in kept):
            try:
                old.remove()
            except DamagedCheckpoint:
                continue  # with no manifest, nothing says which files are ours to delete
            except OSError as error:
                log.warning("Could not remove the old checkpoint %s: %s", old.folder, error)
