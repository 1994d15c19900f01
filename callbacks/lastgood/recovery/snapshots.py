"""Which snapshots to keep, and which one a rollback takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

EVERY = 50  # healthy steps between snapshots in memory
EVERY_ON_DISK = 500
MOST = 4  # held at once
CONFIRM = 100  # calm steps that must follow a state before it is trusted
DEPTH = 200  # healthy steps between the fallbacks for a rollback that failed


class Snapshot(NamedTuple):
    """A finite state.

    Attributes:
        step: The attempt that it was taken before.
        progress: The healthy steps that went into it. Unlike `step`, this rewinds.
        state: The framework's copy, or the checkpoint that holds one.
        trend: The spike detectors' state, which rewinds with it.
    """

    step: int
    progress: int
    state: Any
    trend: Any = None


class SnapshotPool:
    """Two that are not yet confirmed, the newest confirmed, and an older one."""

    def __init__(self, trusted: Sequence[Snapshot]) -> None:
        self._trusted = list(trusted)
        self._pending: list[Snapshot] = []
        self._tried: Snapshot | None = None

    @property
    def newest(self) -> Snapshot:
        return (self._pending or self._trusted)[-1]

    def make_room(self) -> None:
        """While none is confirmed, the oldest that waits stays: it is the likeliest to be."""
        del self._pending[MOST - 3 :]

    def add(self, snapshot: Snapshot) -> None:
        self._pending.append(snapshot)

    def confirm(self, calm: int) -> None:
        """`calm` is the progress up to which the loss gave no cause for doubt."""
        while self._pending and calm - self._pending[0].progress >= CONFIRM:
            older, outgoing = self._trusted[0], self._trusted[-1]
            if outgoing.progress - older.progress >= DEPTH:
                older = outgoing
            self._trusted = [older, self._pending.pop(0)]
            self._tried = None

    def acquit(self, calm: int) -> None:
        """After a collapse: if the loss was good for a while, only the rate was at fault."""
        if self._tried and calm - self._tried.progress >= EVERY:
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

    def discard(self, snapshot: Snapshot, spare: Snapshot) -> bool:
        """For one that cannot be brought back. `spare` stands in if no other is trusted.

        Says whether any is left.
        """
        self._pending = [kept for kept in self._pending if kept is not snapshot]
        self._trusted = [kept for kept in self._trusted if kept is not snapshot]
        if not self._trusted and spare is not snapshot:
            self._trusted = [spare]
        return bool(self._trusted)
