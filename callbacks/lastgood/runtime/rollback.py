"""The states that a run can go back to, and the way there."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from lastgood.core.policy import Policy
from lastgood.detection.finite import FiniteChecker
from lastgood.detection.monitor import DivergenceMonitor
from lastgood.recovery import snapshot_file, snapshots
from lastgood.recovery.snapshot_file import SnapshotFile
from lastgood.recovery.snapshots import Snapshot, SnapshotPool
from lastgood.runtime.checkpoint_writer import CheckpointWriter
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.protocols import Backend
from lastgood.runtime.run_directory import RunDirectory
from lastgood.storage.checkpoint import Checkpoint

_FAR = 1000  # healthy steps back to a checkpoint, beyond which the resumed state is tried first

log = logging.getLogger("lastgood")


class SnapshotManager:
    """Every process has snapshots of the same steps.

    Attributes:
        progress: The healthy steps that went into the live state.
        on_disk: This process's snapshots are too large for its memory.
        sparse: Some process's are, so they are taken less often.
    """

    def __init__(
        self,
        backend: Backend,
        rules: FiniteChecker,
        record: RunDirectory,
        saves: CheckpointWriter,
        policy: Policy,
        team: Communicator,
    ) -> None:
        self.progress = 0
        self.on_disk = self.sparse = False
        self.trend = DivergenceMonitor(policy, backend.measure)
        self._backend = backend
        self._rules = rules
        self._record = record
        self._saves = saves
        self._team = team
        given = policy.snapshot_bytes
        self._budget = snapshot_file.default_budget() // team.neighbours if given is None else given
        self._snapshots: SnapshotPool | None = None
        self._due = 0

    @property
    def calm(self) -> int:
        return self.progress - self.trend.doubt

    @property
    def room(self) -> int:
        """The healthy steps until `tend` has work to do."""
        return max(self._due - self.progress, 1)

    @property
    def newest(self) -> Snapshot | None:
        return self._snapshots.newest if self._snapshots else None

    def begin(self, step: int, resumed: bool) -> None:
        """Starts the snapshots afresh, from the live state and a resumed run's checkpoints."""
        self._snapshots = None
        self._take(step)
        if not (resumed and self._snapshots):
            return
        here, ancestors = self._snapshots.newest, self._saves.ancestors()
        older = [
            (Snapshot(stored.step, ancestor.progress, stored), ancestor.confirmed)
            for ancestor, stored in ancestors
            if ancestor.progress < self.progress
        ]
        trusted = [s for s, confirmed in older if confirmed][-1:] or [s for s, _ in older[:1]]
        proven = any(a.confirmed and a.progress == self.progress for a, _ in ancestors)
        if proven or not trusted or self.progress - trusted[0].progress > _FAR:
            self._snapshots = SnapshotPool([*trusted, here])
        else:
            self._snapshots = SnapshotPool(trusted)
            self._snapshots.add(here)

    def release(self) -> None:
        self._snapshots = None

    def tend(self, step: int) -> None:
        if self.progress < self._due:
            return
        self._due = self.progress + snapshots.EVERY
        if self._snapshots:
            self._snapshots.confirm(self.calm)
            age = self.progress - self._snapshots.newest.progress
            if self.sparse and age < snapshots.EVERY_ON_DISK:
                return
        self._take(step)

    def go_back(self, confirmed: bool) -> Snapshot | None:
        """Brings back the newest snapshot, or a confirmed one, and says which it was."""
        if self._snapshots is None:
            return None
        self._saves.wait()
        spare = self._snapshots.newest
        if self.trend.collapsed:
            self._snapshots.acquit(self.calm)
        while True:
            snapshot = self._snapshots.fall_back() if confirmed else self._snapshots.newest
            try:
                self._restore(snapshot)
                return snapshot
            except Exception as error:
                log.error("Could not bring back the state of step %d: %r", snapshot.step, error)
            if not self._snapshots.discard(snapshot, spare):
                self._snapshots = None
                return None

    @contextmanager
    def visiting_confirmed(self, step: int) -> Iterator[Snapshot | None]:
        """Leaves the run at the confirmed state if there is no room to keep the live one."""
        here = self._copy(step)
        try:
            yield self.go_back(confirmed=True)
        finally:
            if all(self._team.gather(here.state is not None)):
                self._restore(here)

    def _restore(self, snapshot: Snapshot) -> None:
        trend, state = snapshot.trend, snapshot.state
        if not all(self._team.gather(state is not None)):
            raise LookupError("not every process has a snapshot of it")
        if isinstance(state, Checkpoint):
            entry = self._record.verify(state)
            with state.folder.fetched() as folder:
                trend = self._team.each(lambda: self._backend.recall(folder / entry))[0]["trend"]
        else:
            self._team.each(lambda: self._backend.restore(state))
        self._saves.rewind(self.calm, snapshot.progress)
        self.trend.load(trend)
        self.progress = snapshot.progress
        self._due = self.progress + snapshots.EVERY

    def _take(self, step: int) -> None:
        """One that fails on one of several processes keeps its place, so that theirs stay alike."""
        self._due, alone = self.progress + snapshots.EVERY, self._team.size == 1
        # Spoilt from outside a step: the next attempt fails, and reports it.
        spoilt = self._rules.judge(self._backend.suspects())
        if spoilt and alone:
            return
        if self._snapshots:
            self._snapshots.make_room()
        snapshot = Snapshot(step, self.progress, None) if spoilt else self._copy(step)
        self.sparse = self.on_disk if alone else self.sparse
        if snapshot.state is None and alone:
            return
        if self._snapshots:
            self._snapshots.add(snapshot)
        else:
            self._snapshots = SnapshotPool([snapshot])

    def _copy(self, step: int) -> Snapshot:
        root, state = self._record.root, None
        try:
            self.on_disk = snapshots.MOST * self._backend.size() > self._budget
            state = self._backend.snapshot(
                SnapshotFile(root.path if root else None) if self.on_disk else None
            )
        except Exception as error:
            log.error("Could not take a snapshot to roll back to: %r", error)
        return Snapshot(step, self.progress, state, self.trend.dump())
