"""Takes snapshots of the training state, and restores one on a rollback."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from statistics import geometric_mean

from lastgood.diagnosis.experiments import RunPast
from lastgood.recovery import retention, snapshots
from lastgood.recovery.escalation import SnapshotChoice
from lastgood.recovery.retention import Ancestor
from lastgood.recovery.snapshot_file import SnapshotFile, default_budget
from lastgood.recovery.snapshots import Snapshot, SnapshotPool
from lastgood.runtime import state_dict
from lastgood.runtime.context import RunContext, RunPart
from lastgood.storage import checkpoint
from lastgood.storage.checkpoint import Checkpoint

_FAR = 1000  # healthy steps back to a checkpoint, beyond which the resumed state is tried first
_LARGE = 2**24  # bytes of a state whose second copy is worth sparing

log = logging.getLogger("lastgood")


class SnapshotManager(RunPart):
    """Takes periodic host copies of the training state, and restores one on a rollback.

    Every rank keeps snapshots of the same steps, so that all roll back together. After a resume,
    checkpoints stand in for the older snapshots, so no save may be under way during a restore.

    Attributes:
        on_disk: This rank's snapshots are too large for its memory.
        any_on_disk: Some rank's are, so they are taken less often.
    """

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self.on_disk = False
        self.any_on_disk = False
        given = self._options.policy.snapshot_bytes
        self._budget = default_budget() // self._comm.local_world_size if given is None else given
        self._pool: SnapshotPool | None = None
        self._has_spare_place = False
        self._is_large = False
        self._next_snapshot = 0  # a count of healthy steps

    @property
    def steps_until_due(self) -> int:
        return max(self._next_snapshot - self._run.healthy_steps, 1)

    @property
    def newest(self) -> Snapshot | None:
        return self._pool.newest if self._pool else None

    @property
    def way_back(self) -> list[int]:
        """The checkpoint that stands in for a snapshot, which rotation spares if it has room."""
        stand_in = self._pool.stand_in if self._pool else None
        return [stand_in.state.number] if stand_in else []

    def just_taken(self) -> object:
        """The backend's copy in memory, if no update has been made since. Otherwise None."""
        newest = self.newest
        if newest is None or self.on_disk or isinstance(newest.state, Checkpoint):
            return None
        return newest.state if newest.healthy_steps == self._run.healthy_steps else None

    def is_worth_waiting_for(self, healthy_steps: int) -> bool:
        """Whether a save after that many steps would do better to share the next snapshot."""
        return self._is_large and not self.any_on_disk and healthy_steps < self._next_snapshot

    def before_divergence(self) -> Snapshot | None:
        """The one with which to test an error, if this process holds it and there is no other."""
        found = self.best or self.newest
        is_older = found and found.healthy_steps < self._run.healthy_steps
        is_held = found and not isinstance(found.state, Checkpoint)
        return found if is_older and is_held and self._comm.world_size == 1 else None

    def past(self) -> RunPast:
        """For a diagnosis. It tries a snapshot only from memory, and only in a single process."""
        updates = self._run.healthy_steps
        newest = self.newest
        if newest is None or newest.healthy_steps == updates or self._comm.world_size > 1:
            return RunPast(updates)
        in_memory = not (self.on_disk or isinstance(newest.state, Checkpoint))
        return RunPast(updates, newest.step, newest.state if in_memory else None)

    @property
    def best(self) -> Snapshot | None:
        """The newest whose loss was as good as any, unless the run has since started afresh."""
        best = self._pool.best if self._pool else None
        baseline = self._run.setbacks.baseline
        # A checkpoint that stands in for a snapshot has no baseline.
        return best if best and baseline and best.baseline is baseline else None

    def reset(self, resumed: bool = False) -> None:
        """Starts afresh from the live state, and if `resumed` from the run's checkpoints too.

        Call it also when the state has gained or lost a tensor, so that older snapshots do not fit.
        """
        self.release()
        self._run.checker.note_live_shapes(self._backend.shapes())
        self._run.setbacks.start_afresh()
        fifth = (snapshots.MAX_SNAPSHOTS + 1) * self._backend.nbytes() <= self._budget
        self._has_spare_place = all(self._comm.all_gather(fifth))
        self._take()
        live = self.newest
        if resumed and live:
            self._pool = _pool_after_resume(live, self._ancestors_on_disk())
            self._pool.best = live

    def note_first_norms(self) -> None:
        """Completes the first snapshot, if it was taken before the weights were known."""
        best = self.best
        if best and best.baseline and best.monitor:
            best.baseline.size = self._measure_weights()
            best.monitor.from_zero = self._run.monitor.from_zero

    def release(self) -> None:
        self._pool = None

    def take_if_due(self) -> None:
        run = self._run
        if run.healthy_steps < self._next_snapshot:
            return
        self._next_snapshot = run.healthy_steps + snapshots.INTERVAL
        if self._pool:
            self._pool.confirm(run.sound_steps)
            age = run.healthy_steps - self._pool.newest.healthy_steps
            if self.any_on_disk and age < snapshots.INTERVAL_ON_DISK:
                return
        self._take()

    def restore(self, choice: SnapshotChoice) -> Snapshot | None:
        """Brings a snapshot back, and says which it was. None if none can be."""
        pool = self._pool
        if pool is None:
            return None
        spare = pool.newest
        best = self.best if choice == "best" else None
        if pool.stand_in and choice != "newest" and not best:
            self._renew_stand_in(pool)
        if self._run.monitor.collapsed:
            pool.allow_retry(self._run.sound_steps)
        while True:
            if best:
                snapshot, best = pool.go_to(best), None
            else:
                snapshot = pool.newest if choice == "newest" else pool.fall_back()
            try:
                self._load(snapshot)
                pool.best = snapshot
                self._run.setbacks.start_afresh(snapshot.baseline)
                return snapshot
            except Exception as error:
                log.error("Could not bring back the state of step %d: %r", snapshot.step, error)
            if not pool.discard(snapshot, spare):
                self.release()
                return None

    @contextmanager
    def at_confirmed_state(self) -> Iterator[Snapshot | None]:
        """Goes to the confirmed snapshot for a block, and back if the live state could be kept."""
        live = self._copy()
        try:
            yield self.restore("confirmed")
        finally:
            if all(self._comm.all_gather(live.state is not None)):
                self._load(live)

    def _load(self, snapshot: Snapshot) -> None:
        run = self._run
        state = snapshot.state
        if not all(self._comm.all_gather(state is not None)):
            raise LookupError("not every process has a snapshot of it")
        if isinstance(state, Checkpoint):
            entry = self._directory.verify(state)
            with state.folder.fetched() as folder:
                stored = self._comm.on_all_ranks(
                    lambda: self._checkpoint_io.load_for_rollback(folder / entry)
                )
            monitor = state_dict.load_monitor(stored[0], run.monitor.mode)
        else:
            self._comm.on_all_ranks(lambda: self._backend.restore(state))
            assert snapshot.monitor is not None
            monitor = snapshot.monitor.copy()
        # The checkpoints that came after the snapshot are no longer ancestors.
        lineage = retention.confirm(run.lineage, run.sound_steps)
        run.lineage = [a for a in lineage if a.healthy_steps <= snapshot.healthy_steps]
        run.monitor = monitor
        run.healthy_steps = snapshot.healthy_steps
        self._next_snapshot = run.healthy_steps + snapshots.INTERVAL

    def _take(self) -> None:
        """A snapshot that fails on one of several ranks keeps its place, so that all stay alike."""
        run = self._run
        self._next_snapshot = run.healthy_steps + snapshots.INTERVAL
        single_process = self._comm.world_size == 1
        # If the state was spoilt from outside a step, the next attempt fails and reports it.
        spoilt = self._find_bad()
        if spoilt and single_process:
            return
        if self._pool:
            self._pool.best = self.best
            self._pool.make_room(self._has_spare_place)
        size = run.monitor.size or self._measure_weights()
        snapshot = Snapshot(run.step, run.healthy_steps, None) if spoilt else self._copy()
        if single_process:
            self.any_on_disk = self.on_disk
            if snapshot.state is None:
                return
        rate = self._backend.rate() or 0.0
        baseline = run.setbacks.describe(run.monitor.usual_loss, size, not run.healthy_steps, rate)
        snapshot = snapshot._replace(baseline=baseline)
        if self._pool:
            self._pool.add(snapshot)
        else:
            self._pool = SnapshotPool([snapshot])
        if run.setbacks.offer(baseline):
            self._pool.best = snapshot

    def _measure_weights(self) -> float:
        """Their size, alike on all ranks. At the start it also notes those that are zero."""
        monitor = self._run.monitor
        norms = self._backend.weight_norms()
        if not self._run.healthy_steps:
            monitor.note_first_norms(norms)
        sizes = [size for size in self._comm.all_gather(monitor.size_of(norms)) if size]
        return geometric_mean(sizes) if sizes else 0.0

    def _copy(self) -> Snapshot:
        run = self._run
        root = self._directory.root
        state = None
        try:
            nbytes = self._backend.nbytes()
            self._is_large = nbytes >= _LARGE
            self.on_disk = snapshots.MAX_SNAPSHOTS * nbytes > self._budget
            file = SnapshotFile(root.path if root else None) if self.on_disk else None
            state = self._backend.snapshot(file)
        except Exception as error:
            log.error("Could not take a snapshot to roll back to: %r", error)
        return Snapshot(run.step, run.healthy_steps, state, run.monitor.copy())

    def _renew_stand_in(self, pool: SnapshotPool) -> None:
        """Since the resume, newer checkpoints have been confirmed, and older ones removed."""
        self._run.lineage = retention.confirm(self._run.lineage, self._run.sound_steps)
        with suppress(OSError):
            pool.replace_stand_in(_stand_ins(self._ancestors_on_disk()))

    def _ancestors_on_disk(self) -> list[tuple[Ancestor, Checkpoint]]:
        folder = self._directory.run

        def find() -> list[tuple[Ancestor, Checkpoint]]:
            found = {c.number: c for c in checkpoint.committed(folder)} if folder else {}
            return [(a, found[a.number]) for a in self._run.lineage if a.number in found]

        return self._comm.on_rank_zero(find)


def _stand_ins(ancestors: list[tuple[Ancestor, Checkpoint]]) -> list[Snapshot]:
    """The checkpoints that are confirmed, or else the oldest."""
    trusted = [pair for pair in ancestors if pair[0].confirmed] or ancestors[:1]
    return [Snapshot(stored.step, ancestor.healthy_steps, stored) for ancestor, stored in trusted]


def _pool_after_resume(
    live: Snapshot, ancestors: list[tuple[Ancestor, Checkpoint]]
) -> SnapshotPool:
    """Trusts the newest confirmed checkpoint before the resumed state, or else the oldest."""
    older = [pair for pair in ancestors if pair[0].healthy_steps < live.healthy_steps]
    trusted = _stand_ins(older)[-1:]
    proven = any(a.confirmed and a.healthy_steps == live.healthy_steps for a, _ in ancestors)
    if proven or not trusted or live.healthy_steps - trusted[0].healthy_steps > _FAR:
        return SnapshotPool([*trusted, live])
    pool = SnapshotPool(trusted)
    pool.add(live)
    return pool
