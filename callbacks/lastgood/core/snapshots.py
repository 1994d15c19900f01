"""Which in-memory snapshots to keep, and which one a rollback takes."""

from typing import Any, NamedTuple

EVERY = 50  # healthy steps between snapshots
CONFIRM = 100  # healthy steps that must follow a state before it is trusted
DEPTH = 200  # healthy steps between the fallbacks for a rollback that failed


class Snapshot(NamedTuple):
    """A finite state.

    Attributes:
        step: The attempt that it was taken before.
        progress: The healthy steps that went into it. Unlike `step`, this rewinds.
        state: The framework's copy.
    """

    step: int
    progress: int
    state: Any


class Snapshots:
    """At most four snapshots: two not yet confirmed, the newest confirmed, and an older one."""

    def __init__(self, start: Snapshot) -> None:
        self._trusted = [start]
        self._pending: list[Snapshot] = []
        self._tried: Snapshot | None = None

    @property
    def newest(self) -> Snapshot:
        return (self._pending or self._trusted)[-1]

    def add(self, snapshot: Snapshot) -> None:
        self._pending.append(snapshot)

    def confirm(self, progress: int) -> None:
        while self._pending and progress - self._pending[0].progress >= CONFIRM:
            older, outgoing = self._trusted[0], self._trusted[-1]
            if outgoing.progress - older.progress >= DEPTH:
                older = outgoing
            self._trusted = [older, self._pending.pop(0)]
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
