"""The Flax guard's checkpoint: the state in Orbax, and the guard's notes in a file beside it."""

import json
from collections.abc import Callable
from pathlib import Path

from lastgood.core.errors import check_format
from lastgood.flax.checkpoint import before_hook, orbax_io, trial
from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.extra import Extra
from lastgood.flax.leaves import Leaf
from lastgood.flax.state import JaxState, Snapshot, step_count
from lastgood.report import text
from lastgood.report.resume import Framework
from lastgood.runtime.cursor import DataCursor
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.protocols import PreparedSave, TrialSave
from lastgood.runtime.run import Run
from lastgood.storage import layout
from lastgood.storage.schema import FORMAT, FlaxNotes, StoredGuard


class FlaxCheckpointIO:
    """Saves and loads the live leaves, and each process's position in its data.

    Args:
        loop_is_unfinished: Tells whether the loop may yet change the live state.
    """

    framework: Framework = "flax"

    def __init__(
        self,
        state: JaxState,
        cursor: DataCursor,
        extra: Extra,
        comm: Communicator,
        loop_is_unfinished: Callable[[], bool],
    ) -> None:
        self._state = state
        self._cursor = cursor
        self._extra = extra
        self._comm = comm
        self._loop_is_unfinished = loop_is_unfinished

    def prepare_save(
        self, guard_state: StoredGuard, background: bool, snapshot: Snapshot | None
    ) -> PreparedSave:
        return self._prepare(self._state.leaves, guard_state, background, snapshot)

    def prepare_trial(self, guard_state: StoredGuard, abridged: bool) -> TrialSave:
        state_layout = self._state.layout
        leaves = trial.abridged(self._state.leaves) if abridged else self._state.leaves

        def read_back(entry: Path) -> None:
            read = orbax_io.read(entry, state_layout, leaves, _read_notes(entry))
            trial.require_same(state_layout.names, leaves, read)

        return TrialSave(self._prepare(leaves, guard_state, abridged, None), read_back)

    def notes_for_own_save(self, guard_state: StoredGuard) -> str:
        """What a resume needs besides the state."""
        return json.dumps(self._notes(guard_state))

    def load_for_rollback(self, entry: Path) -> StoredGuard:
        state = self._state
        notes = _read_notes(entry)
        state.leaves = orbax_io.read(entry, state.layout, state.leaves, notes)
        return notes["guard"]

    def load_for_resume(
        self,
        source: Path | str,
        state_layout: StateLayout,
        like: list[Leaf],
        run: Run,
    ) -> list[Leaf]:
        """Loads the guard's part, and returns the leaves. They must fit those of `like`.

        Args:
            source: A checkpoint, or the notes on a save from which the loop has loaded `like`.
        """
        comm = self._comm
        if isinstance(source, str):
            notes: FlaxNotes = json.loads(source)
            leaves = like
        else:
            notes = _read_notes(source)
            leaves = orbax_io.read(source, state_layout, like, notes)
            names = before_hook.present_names(state_layout, notes["leaves"])
            infinities = notes["guard"]["infinities"].items()
            notes["guard"]["infinities"] = {names.get(name, name): at for name, at in infinities}
            given, stored = (step_count(state_layout.names, each) for each in (like, leaves))
            if given > stored:
                comm.warn(text.REPLACES_LATER_STATE, given, stored)
        run.load_state_dict(notes["guard"])
        used = notes["used"]
        passes = notes.get("passes") or [[]]
        self._cursor.resume(
            used[comm.rank % len(used)], run.state.step, passes[comm.rank % len(passes)]
        )
        if notes.get("loop") == "interrupted":
            comm.warn(text.INTERRUPTED_LOOP, run.state.step - 1)
        extra = notes.get("extra") or [{}]
        missing = self._extra.load(extra[comm.rank % len(extra)])
        if missing:
            comm.warn("The checkpoint has no state for %s in `extra`.", ", ".join(missing))
        if len(used) != comm.world_size:
            comm.warn(text.OTHER_WORLD, len(used), comm.world_size)
        return leaves

    def _notes(self, guard_state: StoredGuard) -> FlaxNotes:
        positions = self._comm.all_gather((self._cursor.used, self._cursor.dump_passes()))
        notes: FlaxNotes = {
            "format": FORMAT,
            "leaves": {},
            "guard": guard_state,
            "used": [used for used, _ in positions],
            "passes": [passes for _, passes in positions],
        }
        if self._loop_is_unfinished():
            notes["loop"] = "interrupted"
        extra = self._comm.on_all_ranks(self._extra.dump)
        if any(extra):
            notes["extra"] = extra
        return notes

    def _prepare(
        self,
        leaves: list[Leaf],
        guard_state: StoredGuard,
        background: bool,
        snapshot: Snapshot | None,
    ) -> PreparedSave:
        state = self._state
        notes = self._notes(guard_state)
        save, notes["leaves"] = orbax_io.prepare_save(
            state, leaves, self._comm, background, snapshot
        )
        named = zip(state.layout.names, leaves, strict=True)
        if texts := {name: leaf for name, leaf in named if type(leaf) is str}:
            notes["texts"] = texts
        content = json.dumps(notes).encode()

        def write(folder: Path) -> None:
            save.write(folder)
            if self._comm.is_rank_zero:
                (folder / layout.FLAX_NOTES).write_bytes(content)

        return save._replace(write=write)


def _read_notes(entry: Path) -> FlaxNotes:
    path = entry.parent / layout.FLAX_NOTES
    if not path.exists():
        raise ValueError(f"{entry} was not written by lastgood.flax.Guard. Use another `dirpath`.")
    notes: FlaxNotes = json.loads(path.read_bytes())
    check_format(notes.get("format"), FORMAT, path)
    return notes
