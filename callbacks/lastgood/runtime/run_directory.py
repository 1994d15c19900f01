"""A guard's `dirpath`: the lock on it, the run's folder in it, and the way to its checkpoints."""

import logging
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from lastgood.core.errors import DamagedCheckpoint, LeaseLost
from lastgood.runtime import takeover
from lastgood.runtime.bounded_io import BoundedIO
from lastgood.runtime.distributed import Communicator
from lastgood.storage import checkpoint, ending, left_pass, passed, runs
from lastgood.storage.checkpoint import Checkpoint
from lastgood.storage.folder import Folder
from lastgood.storage.lock import Lock
from lastgood.storage.runs import ResumePoint
from lastgood.storage.schema import PassedSave

log = logging.getLogger("lastgood")


class RunDirectory:
    """Where a run writes. Rank 0 holds the lock and chooses the run's folder, for all ranks.

    Attributes:
        root: The `dirpath`. None in a dry run, which writes nothing.
        run: The run's folder, once it has been chosen.
        io: Makes the small writes for which training should not wait out an outage.
        last_commit: The path of the run's newest checkpoint, as far as this process has seen.
        last_number: That of the last save that was begun in the run's folder.
    """

    def __init__(self, root: Folder | None, comm: Communicator) -> None:
        self.root = root
        self.run: Folder | None = None
        self.io = BoundedIO()
        self.last_commit: str | None = None
        self.last_number = 0
        self.locked = False
        self._comm = comm
        self._lock: Lock | None = None
        self._close_for_successor: takeover.Close | None = None
        self._borrowed = False
        self._exists = False

    def __getstate__(self) -> dict[str, Any]:
        unlocked = {"_lock": None, "locked": False, "_close_for_successor": None}
        return vars(self) | unlocked | {"io": BoundedIO()}

    @property
    def run_name(self) -> str:
        return self.run.name if self.run else ""

    def lock(self) -> None:
        def take() -> Folder | None:
            if self.root is None:
                return None
            root, self._lock = runs.claim(self.root)
            return root

        if not self.locked:
            if self.root:
                takeover.close_holder(self.root)
            self.root = self._comm.on_rank_zero(take)
            self.locked = True
            self._offer()

    def allow_takeover(self, close: Callable[[], None] | None) -> None:
        """Says how a later guard of this process may close this one. With None it is refused."""
        self._close_for_successor = None if close is None else weakref.WeakMethod(close)
        self._offer()

    def _offer(self) -> None:
        if self.root and self.locked:
            takeover.offer(self.root, self._close_for_successor)

    def unlock(self) -> None:
        if self.root and self.locked:
            takeover.offer(self.root, None)
        if self._lock:
            self._lock.release()
        self._lock = None
        self.locked = False

    def is_lost(self) -> bool:
        """Whether another run is known to have taken the folder. All ranks make this call."""
        return self._comm.on_rank_zero(self.has_lost_lease)

    def has_lost_lease(self) -> bool:
        """Only rank 0 can know. It does not wait out an outage."""
        errors: list[Exception] = []
        if self.root and self.root.fence.check:
            self.io.run(self.root.fence, errors.append)
        return any(isinstance(error, LeaseLost) for error in errors)

    def choose_run(self, resumed: str | None) -> bool:
        """Goes on with the run named `resumed`, or with this one, if no newer one has saved.

        Otherwise it names a new run. Says whether an existing run goes on.
        """
        if self._borrowed:
            self.run = None
            self._borrowed = False
        root = self.root
        if root is None:
            return False

        def choose() -> tuple[Folder, bool]:
            run, exists = runs.choose(root, resumed or self.run_name)
            self.last_commit = None
            with suppress(DamagedCheckpoint):
                for newest in checkpoint.committed(run)[:1]:
                    self.last_commit = (newest.folder / newest.manifest()["entry"]).address
            return run, exists

        run, self._exists = self._comm.on_rank_zero(choose)
        self.run = run
        self.last_number = self._comm.on_rank_zero(lambda: runs.last_number(run))
        return self._exists

    def borrow_run(self) -> None:
        """Finds a folder for an incident that comes ahead of the start.

        A new run would hide the one that is about to resume, so the newest one is used.
        """
        if self.run is None and self.root is not None and self._comm.is_rank_zero:
            newest = runs.newest(self.root)
            self.run = newest or runs.new(self.root)
            self._borrowed = newest is not None

    def create_run(self) -> None:
        """Makes this the newest run. A start that fails before this hides no older one."""
        if self._exists:
            return
        self._exists = True
        try:
            if self.run and self._comm.is_rank_zero:
                self.run.make()
        except OSError as error:
            log.error("Could not make the run's folder %s: %s", self.run, error)

    def resume_point(self) -> ResumePoint | None:
        """The newest sound checkpoint of the newest run in `root` that has any."""
        root = self.root
        found = self._comm.on_rank_zero(lambda: runs.resume_candidates(root) if root else [])
        return runs.resume_point(found, self.verify)

    def record_ending(self, step: int, reason: str) -> None:
        try:
            if self.run and self._comm.is_rank_zero:
                ending.write(self.run, step, reason)
        except OSError as error:
            log.warning("Could not record the end of the run in %s: %s", self.run, error)

    def record_left_pass(self, place: list[int] | None) -> None:
        if run := self._folder_for_notes():
            warn = partial(log.warning, "Could not record in %s where a pass was left: %s", run)
            self.io.run(partial(left_pass.write, run, place), warn)

    def left_pass(self) -> list[int] | None:
        """What `record_left_pass` was given last. All ranks make this call."""
        return self._comm.on_rank_zero(lambda: left_pass.read(self.run) if self.run else None)

    def record_passed(self, step: int, save: Path | PassedSave) -> None:
        """Notes a save of the user's: a trainer's checkpoint, or what a loop's one lacks."""
        run = self._folder_for_notes()
        if run is None:
            return
        warn = partial(log.warning, "Could not note a save in %s, so no resume takes it: %s", run)
        with suppress(OSError):  # the user's own rotation may have been quicker
            if isinstance(save, Path):
                save = {"stored": passed.describe_files(run, save)}
            self.io.run(partial(passed.add, run, step, self.last_number, save), warn)

    def _folder_for_notes(self) -> Folder | None:
        return self.run if self.locked and self._exists and self._comm.is_rank_zero else None

    def passed_notes(self, digest: Callable[[], int]) -> str | None:
        """The guard's part of a loop's own save, if that is the live state and the newest point."""
        run = self.root and self._comm.world_size == 1 and runs.newest(self.root)
        saves = [save for save in passed.read(run) if "digest" in save] if run else []
        if not (run and saves):
            return None
        own = max(((c.number, c.step) for c in checkpoint.committed(run)), default=(0, 0))
        newer = {s["digest"]: s["notes"] for s in saves if (s["after"], s["step"]) > own}
        return newer.get(digest()) if newer else None

    def verify(self, stored: Checkpoint) -> str:
        """`Checkpoint.verify`, with each rank reading its share of the files."""
        share = slice(self._comm.rank, None, self._comm.world_size)
        return self._comm.on_all_ranks(lambda: stored.verify(share))[0]

    def latest_checkpoint(self) -> str | None:
        """This run's newest sound checkpoint, for a message. It needs no other rank.

        During an outage it is the last one that was committed.
        """
        try:
            found = runs.resume_point(runs.checkpoints_of(self.run)) if self.run else None
        except DamagedCheckpoint as error:
            log.error("%s", error)
            return None
        except OSError as error:
            log.error("The checkpoints in %s cannot be verified now: %s", self.run, error)
            return self.last_commit
        return found.path if found else None
