"""The states that a run can go back to, and the way there."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from lastgood.core import snapshots
from lastgood.core.policy import Policy
from lastgood.core.snapshots import Snapshot, Snapshots
from lastgood.run import shelf
from lastgood.run.backend import Backend
from lastgood.run.record import Record
from lastgood.run.rules import Rules
from lastgood.run.shelf import Shelf
from lastgood.run.trend import Trend
from lastgood.store.checkpoint import Checkpoint

_FAR = 1000  # healthy steps back to a checkpoint, beyond which the resumed state is tried first

log = logging.getLogger("lastgood")


class Past:
    """`progress` counts the healthy steps that went into the live state."""

    def __init__(self, backend: Backend, rules: Rules, record: Record, policy: Policy) -> None:
        self.progress = 0
        self.trend = Trend(policy, backend.measure)
        self._backend = backend
        self._rules = rules
        self._record = record
        self._budget = policy.snapshot_bytes
        self._snapshots: Snapshots | None = None
        self._due = 0
        self._on_disk = False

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
        here, ancestors = self._snapshots.newest, self._record.ancestors()
        older = [
            (Snapshot(stored.step, ancestor.progress, stored), ancestor.confirmed)
            for ancestor, stored in ancestors
            if ancestor.progress < self.progress
        ]
        trusted = [s for s, confirmed in older if confirmed][-1:] or [s for s, _ in older[:1]]
        proven = any(a.confirmed and a.progress == self.progress for a, _ in ancestors)
        if proven or not trusted or self.progress - trusted[0].progress > _FAR:
            self._snapshots = Snapshots([*trusted, here])
        else:
            self._snapshots = Snapshots(trusted)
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
            if self._on_disk and age < snapshots.EVERY_ON_DISK:
                return
        self._take(step)

    def go_back(self, confirmed: bool) -> Snapshot | None:
        """Brings back the newest snapshot, or a confirmed one, and says which it was."""
        if self._snapshots is None:
            return None
        newest = self._snapshots.newest
        if self.trend.collapsed:
            self._snapshots.acquit(self.calm)
        while True:
            snapshot = self._snapshots.fall_back() if confirmed else newest
            try:
                self._restore(snapshot)
            except Exception as error:
                if snapshot is newest:
                    raise
                log.error("Could not bring back the state of step %d: %r", snapshot.step, error)
                self._snapshots.discard(snapshot, newest)
            else:
                return snapshot

    @contextmanager
    def visiting_confirmed(self, step: int) -> Iterator[Snapshot | None]:
        here = self._copy(step)
        try:
            yield self.go_back(confirmed=True)
        finally:
            self._restore(here)

    def _restore(self, snapshot: Snapshot) -> None:
        trend = snapshot.trend
        if isinstance(snapshot.state, Checkpoint):
            trend = self._backend.recall(snapshot.state.verify())["trend"]
        else:
            self._backend.restore(snapshot.state)
        self._record.rewind(self.calm, snapshot.progress)
        self.trend.load(trend)
        self.progress = snapshot.progress
        self._due = self.progress + snapshots.EVERY

    def _take(self, step: int) -> None:
        self._due = self.progress + snapshots.EVERY
        if self._rules.judge(self._backend.suspects()):
            return  # spoilt from outside a step: the next attempt fails, and reports it
        if self._snapshots:
            self._snapshots.make_room()
        try:
            snapshot = self._copy(step)
        except Exception as error:
            log.error("Could not take a snapshot to roll back to: %r", error)
            return
        if self._snapshots:
            self._snapshots.add(snapshot)
        else:
            self._snapshots = Snapshots([snapshot])

    def _copy(self, step: int) -> Snapshot:
        if self._budget is None:
            self._budget = shelf.default_budget()
        self._on_disk = snapshots.MOST * self._backend.size() > self._budget
        state = self._backend.snapshot(Shelf(self._record.root) if self._on_disk else None)
        return Snapshot(step, self.progress, state, self.trend.dump())
