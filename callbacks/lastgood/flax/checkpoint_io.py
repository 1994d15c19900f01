"""The Flax guard's checkpoint: the state in Orbax, and the guard's notes in a file beside it."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from lastgood.core.errors import CannotResume, check_format
from lastgood.flax import _compat, orbax_io
from lastgood.flax.capture import HostArray, to_host
from lastgood.flax.check import StateLayout
from lastgood.flax.extra import Extra, is_stateful
from lastgood.flax.inventory import JaxInventory, Snapshot, step_count
from lastgood.flax.leaves import Leaf, dtype_of, is_array, shape_of
from lastgood.report import text
from lastgood.report.resume import Framework
from lastgood.runtime.cursor import DataCursor
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.protocols import PreparedSave, TrialSave
from lastgood.runtime.run import Run
from lastgood.storage import layout
from lastgood.storage.schema import FORMAT, FlaxNotes, StoredGuard

_KEPT_BYTES = 2**24  # of an abridged state's smallest leaves
_KEPT_OF_A_KIND = 2**26  # bytes, up to which one more stays if none like it has


class FlaxCheckpointIO:
    """Saves and loads the live leaves, and each process's position in its data.

    Args:
        loop_is_unfinished: Tells whether the loop may yet change the live state.
    """

    framework: Framework = "flax"

    def __init__(
        self,
        state: JaxInventory,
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
        leaves = _abridged(self._state.leaves) if abridged else self._state.leaves

        def read_back(entry: Path) -> None:
            read = orbax_io.read(entry, state_layout, leaves, _read_notes(entry))
            _require_same(state_layout.names, leaves, read)

        return TrialSave(self._prepare(leaves, guard_state, abridged, None), read_back)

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
            names = orbax_io.present_names(state_layout, notes["leaves"])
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

    def notes(self, guard_state: StoredGuard) -> FlaxNotes:
        """What a resume needs besides the state."""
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
        notes = self.notes(guard_state)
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


def _abridged(leaves: Sequence[Leaf]) -> list[Leaf]:
    """With None for the large leaves. That bounds the device memory of reading them back too."""
    kept = list(leaves)
    kinds = set()
    total = 0
    for i in sorted(range(len(leaves)), key=lambda i: _nbytes(leaves[i])):
        leaf = leaves[i]
        total += _nbytes(leaf)
        kind = dtype_of(leaf), getattr(leaf, "sharding", None)
        if total > _KEPT_BYTES and (kind in kinds or _nbytes(leaf) > _KEPT_OF_A_KIND):
            kept[i] = None
        kinds.add(kind)
    return kept


def _require_same(names: Sequence[str], written: Sequence[Leaf], read: Sequence[Leaf]) -> None:
    for name, one, other in zip(names, written, read, strict=True):
        if one is other:
            _require_constant(name, one)
        elif _content(one) != _content(other):
            raise CannotResume(
                f"{name} does not come back as it was saved. Keep it as an ordinary array, in "
                "storage that returns what it is given."
            )


def _require_constant(name: str, leaf: Leaf) -> None:
    """A leaf that is not stored comes from the program again, as a function or a setting may."""
    if dtype_of(leaf) is not None or callable(leaf):
        return
    has_arrays = any(map(is_array, jax.tree.leaves(getattr(leaf, "__dict__", None))))
    if has_arrays or is_stateful(leaf):
        raise CannotResume(
            f"{name} is a {type(leaf).__name__}, which JAX does not look into. Register its class "
            "as a pytree, or give it to the Guard in `extra`."
        )


def _content(leaf: Leaf) -> object:
    """Its type and this process's bytes of it."""
    with _compat.without_mesh():
        copy = to_host(leaf)
    parts = copy.parts.values() if isinstance(copy, HostArray) else [copy]
    return str(dtype_of(leaf)), shape_of(leaf), [np.asarray(part).tobytes() for part in parts]


def _nbytes(leaf: Leaf) -> int:
    """Of all its shards, so that every process abridges alike."""
    return math.prod(shape_of(leaf)) * leaf.dtype.itemsize if is_array(leaf) else 0
