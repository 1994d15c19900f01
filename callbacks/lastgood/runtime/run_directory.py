"""A run's folder: the claim on it, the way to its checkpoints, and its incidents."""

import logging
import time
from collections.abc import Callable
from typing import Any, BinaryIO

from lastgood.core.errors import DamagedCheckpoint, FolderInUse
from lastgood.core.incident import BadTensor, Incident
from lastgood.core.options import GuardOptions
from lastgood.report import text
from lastgood.runtime.distributed import Communicator
from lastgood.storage import checkpoint, journal, runs
from lastgood.storage.checkpoint import Checkpoint
from lastgood.storage.folder import Folder
from lastgood.storage.lock import Lock

_BATCHES = 20  # failing batches kept for a run, besides those of halts
_UNJOURNALED = 1000  # incidents that wait for a journal which cannot be written

log = logging.getLogger("lastgood")


class RunDirectory:
    """With no `root`, as in a dry run, incidents only go to the log. Only rank 0 journals."""

    def __init__(self, root: Folder | None, settings: GuardOptions, team: Communicator) -> None:
        self.root = root
        self.run: Folder | None = None
        self.counts = {"skip": 0, "rollback": 0, "halt": 0, "refuse_save": 0}
        self.refused_at: int | None = None
        self.locked = False
        self._settings = settings
        self._team = team
        self._lock: Lock | None = None
        self._borrowed = False
        self._unjournaled: list[Incident] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None, "locked": False}

    def lock(self) -> None:
        def take() -> None:
            self._lock = runs.claim(self.root) if self.root else None

        if not self.locked:
            self._team.lead(take)
            self.locked = True

    def unlock(self) -> None:
        self.flush()
        if self._lock:
            self._lock.release()
        self._lock, self.locked = None, False

    def require_claim(self) -> None:
        if self._lock and self._lock.lost:
            raise FolderInUse(self.root, "another run, which took this one for dead")

    def open(self, resumed: str | None) -> bool:
        """Goes on with the run named `resumed`, or this one, if that is the newest in the folder.

        Says whether it was.
        """
        if self._borrowed:
            self.run, self._borrowed = None, False
        root, name = self.root, resumed or (self.run and self.run.name)

        def choose() -> tuple[Folder | None, bool]:
            newest = root and runs.newest(root)
            if newest:
                checkpoint.clear_debris(newest)
            if newest and newest.name == name:
                return newest, True
            return root and runs.new(root), False

        self.run, continued = self._team.lead(choose)
        return continued

    def claim(self) -> None:
        """Makes this the newest run. A start that fails before this hides no older one."""
        try:
            if self.run and self._team.leads:
                self.run.make()
        except OSError as error:
            log.error("Could not make the run's folder %s: %s", self.run, error)

    def resume_point(self) -> tuple[Checkpoint, str] | None:
        """The newest sound checkpoint in the folder, and the file to open."""
        root = self.root

        def candidates() -> list[Checkpoint]:
            run = root and runs.newest(root)
            return checkpoint.committed(run) if run else []

        return runs.resume_point(self._team.lead(candidates), self.verify)

    def verify(self, stored: Checkpoint) -> str:
        """Each process reads its share of the files."""
        team = self._team
        return team.each(lambda: stored.verify(slice(team.rank, None, team.size)))[0]

    def latest(self) -> str | None:
        """For a message: this never raises, and needs no other process."""
        try:
            found = runs.resume_point(checkpoint.committed(self.run)) if self.run else None
        except (DamagedCheckpoint, OSError) as error:
            log.error("%s", error)
            return None
        return str(found[0].folder / found[1]) if found else None

    def note(self, incident: Incident) -> None:
        self.counts[incident.action] += 1
        mild = incident.action in ("skip", "rollback")
        # Any one rank may be refused a save. Everything else happens to all alike.
        if self._team.leads or incident.action == "refuse_save":
            log.log(logging.WARNING if mild else logging.ERROR, text.line(incident))
        if self._team.leads and self.run:
            self._unjournaled = [*self._unjournaled[-_UNJOURNALED:], incident]
            self.flush()

    def flush(self) -> None:
        """Journals the incidents that are not yet."""
        try:
            if self.run and self._unjournaled:
                journal.append(self.run, self._unjournaled)
                self._unjournaled = []
        except OSError as error:
            log.error("Could not write to the journal in %s: %s", self.run, error)

    def keep_batch(self, step: int, write: Callable[[BinaryIO], None], always: bool) -> str | None:
        if self.run is None:
            return None
        rank = f"-rank-{self._team.rank}" if self._team.size > 1 else ""
        name = f"failed-step-{step}{rank}.batch"
        try:
            if not always and sum(n.endswith(".batch") for n in self.run.entries()) >= _BATCHES:
                return None
            with self.run.writing(name) as file:
                write(file)
        except Exception as error:
            log.warning("Could not save the batch of step %d: %r", step, error)
            return None
        return str(self.run / name)

    def notify(self, incident: Incident) -> None:
        if self._settings.on_incident and self._team.leads:
            self._settings.on_incident(incident)

    def refuse(self, attempts: int, bad: tuple[BadTensor, ...], what: str, scale: float) -> None:
        self.refused_at = attempts
        if self.run is None and self.root is not None and self._team.leads:
            # Ahead of the first step. A new run here would hide the one that is about to resume.
            newest = runs.newest(self.root)
            self.run, self._borrowed = newest or runs.new(self.root), newest is not None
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
