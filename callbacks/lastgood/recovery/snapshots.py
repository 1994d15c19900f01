"""Which snapshots to keep, and which one a rollback takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lastgood.detection.monitor import DivergenceMonitor
from lastgood.detection.setbacks import Baseline

MAX_SNAPSHOTS = 4  # held at once

# Counts of healthy steps.
INTERVAL = 50  # between snapshots in memory
INTERVAL_ON_DISK = 500
CONFIRM_STEPS = 100  # that must follow a state, with no doubt about the loss, before it is trusted
FALLBACK_GAP = 200  # between the two trusted snapshots


class Snapshot(NamedTuple):
    """A finite state.

    Attributes:
        step: The attempt that it was taken before.
        healthy_steps: Those that went into it. Unlike `step`, this count rewinds in a rollback.
        state: The framework's copy, or the checkpoint that holds one. None if the copy failed.
        monitor: A copy of the run's. A checkpoint holds its own.
        baseline: How well the run was doing. A checkpoint has none.
    """

    step: int
    healthy_steps: int
    state: Any
    monitor: DivergenceMonitor | None = None
    baseline: Baseline | None = None


class SnapshotPool:
    """Holds two snapshots that are not yet confirmed, the newest confirmed one, and an older one.

    The `best` one, which probes compare with, may be a fifth, or take the older one's place.
    `sound_steps` is the count of healthy steps up to which the loss gave no cause for doubt.
    """

    def __init__(self, trusted: Sequence[Snapshot]) -> None:
        self.best: Snapshot | None = None
        self._trusted = list(trusted)
        self._pending: list[Snapshot] = []
        self._tried: Snapshot | None = None

    @property
    def newest(self) -> Snapshot:
        return (self._pending or self._trusted)[-1]

    @property
    def stand_in(self) -> Snapshot | None:
        """The oldest, if it is a checkpoint that stands in for a snapshot."""
        oldest = self._trusted[0]
        return oldest if oldest.monitor is None and oldest.state is not None else None

    def replace_stand_in(self, candidates: Sequence[Snapshot]) -> None:
        """Takes the newest of these checkpoints that is older than the next trusted snapshot."""
        later = self._trusted[1:]
        older = [c for c in candidates if not later or c.healthy_steps < later[0].healthy_steps]
        self._trusted = [*older[-1:], *later] or self._trusted

    def make_room(self, has_spare_place: bool = False) -> None:
        """Frees a place for `add`. The oldest unconfirmed one stays, as the next to be trusted."""
        del self._pending[MAX_SNAPSHOTS - 3 :]
        is_held = any(kept is self.best for kept in (*self._trusted, *self._pending))
        if self.best and not (is_held or has_spare_place):
            del self._trusted[:-1]

    def add(self, snapshot: Snapshot) -> None:
        self._pending.append(snapshot)

    def confirm(self, sound_steps: int) -> None:
        """Trusts the snapshots that enough sound steps have followed."""
        while self._pending and sound_steps - self._pending[0].healthy_steps >= CONFIRM_STEPS:
            older = self._trusted[0]
            if self._trusted[-1].healthy_steps - older.healthy_steps >= FALLBACK_GAP:
                older = self._trusted[-1]
            self._trusted = [older, self._pending.pop(0)]
            self._tried = None

    def allow_retry(self, sound_steps: int) -> None:
        """After a collapse: a snapshot that was followed by a good loss may be tried again."""
        if self._tried and sound_steps - self._tried.healthy_steps >= INTERVAL:
            self._tried = None

    def fall_back(self) -> Snapshot:
        """The newest confirmed snapshot, or the older one if that was already tried.

        Everything newer is dropped: the run will no longer descend from it.
        """
        self._pending.clear()
        if self._trusted[-1] is self._tried and len(self._trusted) > 1:
            self._trusted.pop()
        self._tried = self._trusted[-1]
        return self._tried

    def go_to(self, best: Snapshot) -> Snapshot:
        """Trusts a snapshot that probes have shown to be better, and drops everything newer."""
        older = [kept for kept in self._trusted if kept.healthy_steps < best.healthy_steps]
        self._pending.clear()
        self._trusted = [*older[-1:], best]
        self._tried = best
        return best

    def discard(self, snapshot: Snapshot, spare: Snapshot) -> bool:
        """Drops one that cannot be restored, and says whether any is left.

        `spare` stands in if no other is trusted.
        """
        self._pending = [kept for kept in self._pending if kept is not snapshot]
        self._trusted = [kept for kept in self._trusted if kept is not snapshot]
        if not self._trusted and spare is not snapshot:
            self._trusted = [spare]
        return bool(self._trusted)
