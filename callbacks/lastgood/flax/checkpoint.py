"""The Flax guard's checkpoint: the state in Orbax, and the guard's notes in a file beside it."""

import ast
import json
import math
import re
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum, Flag
from itertools import chain, repeat
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import orbax.checkpoint as ocp

from lastgood.core.errors import CannotResume, check_format
from lastgood.flax import _compat, growth, pytree
from lastgood.flax.capture import HostArray, from_host, local_bytes, to_host, values_for
from lastgood.flax.check import StateLayout
from lastgood.flax.extra import Extra, is_stateful
from lastgood.flax.hook.record import FIELD
from lastgood.flax.hook.transformation import INNER_STATE
from lastgood.flax.inventory import JaxInventory, Snapshot, step_count
from lastgood.flax.leaves import Leaf, dtype_of, is_array, is_global, is_key, shape_of, sharding_of
from lastgood.flax.pytree import PyTree
from lastgood.flax.replicas import Replicas, replicated_on_host
from lastgood.flax.transfers import transfers_allowed
from lastgood.report import text
from lastgood.report.resume import Framework
from lastgood.runtime.cursor import DataCursor
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.protocols import PreparedSave, TrialSave
from lastgood.runtime.run import Run
from lastgood.storage import layout
from lastgood.storage.schema import FORMAT, FlaxNotes, StoredGuard, StoredLeaf

_KEPT_BYTES = 2**24  # of an abridged state's smallest leaves
_KEPT_OF_A_KIND = 2**26  # bytes, up to which one more stays if none like it has

# Orbax takes a folder's path for a glob pattern, and TensorStore for a URL.
_PLAIN_PATH = re.compile(r"[\w/\\:.,=+@ -]*")


@dataclass
class FlaxCheckpointIO:
    """Saves and loads the live leaves, and each process's position in its data.

    Attributes:
        loop_is_unfinished: Tells whether the loop may yet change the live state.
    """

    state: JaxInventory
    cursor: DataCursor
    extra: Extra
    replicas: Replicas
    comm: Communicator
    loop_is_unfinished: Callable[[], bool]
    framework: Framework = "flax"

    def prepare_save(
        self, guard_state: StoredGuard, background: bool, snapshot: Snapshot | None
    ) -> PreparedSave:
        return self._prepare(self.state.leaves, self.notes(guard_state), background, snapshot)

    def prepare_trial(self, guard_state: StoredGuard, abridged: bool) -> TrialSave:
        state_layout = self.state.stored_layout
        leaves = _abridged(self.state.leaves) if abridged else self.state.leaves

        def read_back(entry: Path) -> None:
            read = _read(entry, state_layout, leaves, _read_notes(entry))
            for name, written, found in zip(state_layout.names, leaves, read, strict=True):
                _require_same(name, written, found)

        return TrialSave(self._prepare(leaves, self.notes(guard_state), abridged, None), read_back)

    def load_for_rollback(self, entry: Path) -> StoredGuard:
        notes = _read_notes(entry)
        self.state.leaves = _read(entry, self.state.stored_layout, self.state.leaves, notes)
        return notes["guard"]

    def load_for_resume(
        self, source: Path | str, tree: PyTree, run: Run
    ) -> tuple[StateLayout, list[Leaf]]:
        """Loads the guard's part, and returns the state. It must fit `tree`, or have grown from it.

        Args:
            source: A checkpoint, or the notes on a save from which the loop has loaded `tree`.
        """
        comm = self.comm
        replicas = 0
        notes: FlaxNotes = json.loads(source) if isinstance(source, str) else _read_notes(source)
        tree = growth.grown(tree, notes, self.extra.codec)
        state_layout = StateLayout(tree, self.state.checker)
        leaves = like = jax.tree.leaves(tree)
        if not isinstance(source, str):
            replicas = _replicas_to_drop(notes, state_layout)
            target = replicated_on_host(like, replicas) if replicas else like
            leaves = _read(source, state_layout, target, notes)
            stored_at = pytree.named(_positions_as_stored(state_layout, notes["leaves"]))
            names = {name: state_layout.names[position] for name, position in stored_at}
            infinities = notes["guard"]["infinities"].items()
            notes["guard"]["infinities"] = {names.get(name, name): at for name, at in infinities}
            given, stored = (step_count(state_layout.names, each) for each in (like, leaves))
            if given > stored:
                comm.warn(text.REPLACES_LATER_STATE, given, stored)
        run.load_state_dict(notes["guard"])
        if replicas:
            leaves = self.replicas.first_of(leaves, like)
        used = notes["used"]
        passes = notes.get("passes") or [[]]
        self.cursor.resume(
            used[comm.rank % len(used)], run.state.step, passes[comm.rank % len(passes)]
        )
        if notes.get("loop") == "interrupted":
            comm.warn(text.INTERRUPTED_LOOP, run.state.step - 1)
        extra = notes.get("extra") or [{}]
        if missing := self.extra.load(extra[comm.rank % len(extra)]):
            comm.warn("The checkpoint has no state for %s in `extra`.", ", ".join(missing))
        draws = notes.get("draws") or [[]]
        self.cursor.order.load(draws[comm.rank % len(draws)])
        if len(used) != comm.world_size:
            comm.warn(text.OTHER_WORLD, len(used), comm.world_size)
        return state_layout, leaves

    def notes(self, guard_state: StoredGuard) -> FlaxNotes:
        """What a resume needs besides the state."""
        cursor = self.cursor
        positions = self.comm.all_gather((cursor.used, cursor.dump_passes(), cursor.dump_draws()))
        used, passes, draws = map(list, zip(*positions, strict=True))
        notes: FlaxNotes = {
            "format": FORMAT,
            "leaves": {},
            "guard": guard_state,
            "used": used,
            "passes": passes,
        }
        if any(draws):
            notes["draws"] = draws
        if self.replicas.count:
            notes["replicas"] = self.replicas.count
        if self.loop_is_unfinished():
            notes["loop"] = "interrupted"
        extra = self.comm.on_all_ranks(self.extra.dump)
        if any(extra):
            notes["extra"] = extra
        return notes

    def _prepare(
        self, leaves: list[Leaf], notes: FlaxNotes, background: bool, snapshot: Snapshot | None
    ) -> PreparedSave:
        state = self.state
        comm = self.comm
        named = dict(zip(state.layout.names, leaves, strict=True))
        notes["leaves"] = {
            name: _describe(leaf, state.first_dtypes.get(name))
            for name, leaf in named.items()
            if _is_stored(leaf)
        }
        if texts := {name: leaf for name, leaf in named.items() if type(leaf) is str}:
            notes["texts"] = texts
        if literals := {name: found for name, leaf in named.items() if (found := _literal(leaf))}:
            notes["literals"] = literals
        start = tuple(zip(state.first_layout.names, state.first_layout.shapes, strict=True))
        if not any(leaf is None for leaf in leaves):  # as in an abridged trial
            whole = state.stored_layout.structure.unflatten(leaves)
            growth.note_growth(notes, start, whole, self.extra.codec)
        leaves = [leaf if _is_stored(leaf) else None for leaf in leaves]
        several = comm.world_size > 1
        # Orbax's processes wait for each other on the devices, which only the main thread may do.
        copies = _copy_to_host(leaves, snapshot) if background and not several else None
        leaves, own = (
            _split_local([*named], leaves, notes, comm) if several else (copies or leaves, {})
        )
        positions = state.stored_layout.structure.unflatten(range(len(leaves)))
        tree = _as_stored(positions, leaves.__getitem__)
        content = json.dumps(notes).encode()

        def write(folder: Path) -> None:
            with _orbax_in(folder) as (orbax, place):
                orbax.save(place / layout.FLAX_ENTRY, args=ocp.args.StandardSave(tree))
            if own:
                np.savez(folder / layout.flax_local_leaves(comm.rank), **own)
            if comm.is_rank_zero:
                (folder / layout.FLAX_NOTES).write_bytes(content)

        return PreparedSave(
            layout.FLAX_ENTRY, write, copies is not None, _writer_rank if several else None
        )


def _read_notes(entry: Path) -> FlaxNotes:
    path = entry.parent / layout.FLAX_NOTES
    if not path.exists():
        raise ValueError(f"{entry} was not written by lastgood.flax.Guard. Use another `dirpath`.")
    notes: FlaxNotes = json.loads(path.read_bytes())
    check_format(notes.get("format"), FORMAT, path)
    return notes


def _replicas_to_drop(notes: FlaxNotes, state_layout: StateLayout) -> int:
    """How many a checkpoint holds, if the state to fill is yet to be replicated. Otherwise 0."""
    saved = notes["leaves"]
    pairs = zip(state_layout.names, state_layout.shapes, strict=True)
    lacks_axis = any(
        len(saved[name]["shape"]) > len(shape) for name, shape in pairs if name in saved
    )
    return notes.get("replicas", 0) if lacks_axis else 0


# The trial of a resume.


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


def _require_same(name: str, written: Leaf, read: Leaf) -> None:
    """A leaf that is not stored comes from the program again, as a function or a setting may."""
    if written is not read and _content(written) != _content(read):
        raise CannotResume(
            f"{name} does not come back as it was saved. Keep it as an ordinary array, in "
            "storage that returns what it is given."
        )
    if dtype_of(written) is not None or callable(written):
        return
    has_arrays = any(map(is_array, jax.tree.leaves(getattr(written, "__dict__", None))))
    if has_arrays or is_stateful(written):
        raise CannotResume(
            f"{name} is a {type(written).__name__}, which JAX does not look into. Register its "
            "class as a pytree, or give it to the Guard in `extra`."
        )


def _content(leaf: Leaf) -> object:
    return str(dtype_of(leaf)), shape_of(leaf), local_bytes(leaf)


def _nbytes(leaf: Leaf) -> int:
    """Of all its shards, so that every process abridges alike."""
    return math.prod(shape_of(leaf)) * leaf.dtype.itemsize if is_array(leaf) else 0


# Orbax.


def _read(entry: Path, state_layout: StateLayout, like: list[Leaf], notes: FlaxNotes) -> list[Leaf]:
    """The stored leaves, each placed as its counterpart in `like` is."""
    saved = notes["leaves"]
    positions = _positions_as_stored(state_layout, saved)
    names = {i: name for name, i in pytree.named(positions)}
    stored = {i: name for i, name in names.items() if _is_stored(like[i])}
    if problem := _find_mismatch({name: like[i] for i, name in stored.items()}, saved):
        raise ValueError(
            f"The checkpoint {entry} does not fit the state passed to `restore`: {problem}. "
            "Build the state as that run did, or use another `dirpath`."
        )
    targets = {i: _target(like[i], saved[name]) for i, name in stored.items()}
    restore = ocp.args.StandardRestore(_as_stored(positions, targets.get))
    order = jax.tree.leaves(_as_stored(positions, stored.get))
    with _with_index(entry) as indexed, _orbax_in(indexed.parent) as (orbax, place):
        tree = orbax.restore(place / entry.name, args=restore)
        loaded = dict(zip(order, jax.tree.leaves(tree), strict=True))
        loaded |= _read_local(entry.parent, loaded, processes=len(notes["used"]))
        placed = {i: _place(loaded[name], like[i], saved[name]) for i, name in stored.items()}
    texts = notes.get("texts", {})
    placed |= {i: texts[name] for i, name in names.items() if name in texts}
    literals = notes.get("literals", {})
    placed |= {i: _parsed(literals[n], like[i]) for i, n in names.items() if n in literals}
    return [placed.get(i, leaf) for i, leaf in enumerate(like)]


@contextmanager
def _orbax_in(folder: Path) -> Iterator[tuple[ocp.Checkpointer, Path]]:
    """A checkpointer, and a path of `folder` that it can take: a link, if the name is unusual."""
    with _compat.without_mesh(), transfers_allowed(), ExitStack() as stack:
        if not _PLAIN_PATH.fullmatch(str(folder)):
            link = Path(stack.enter_context(tempfile.TemporaryDirectory()), "checkpoint")
            link.symlink_to(folder, target_is_directory=True)
            folder = link
        yield stack.enter_context(_compat.own_checkpointer()), folder


@contextmanager
def _with_index(entry: Path) -> Iterator[Path]:
    """Format 1 has checkpoints without the index of their arrays, from under names with brackets.

    That of a single process lists them all, so links put it in the place of the missing one.
    """
    own = _compat.lone_unmerged_store(entry)
    if own is None:
        yield entry
        return
    with tempfile.TemporaryDirectory() as temp:
        indexed = Path(temp, entry.name)
        indexed.mkdir()
        for name, path in {path.name: path for path in (*entry.iterdir(), *own.iterdir())}.items():
            (indexed / name).symlink_to(path)
        yield indexed


def _copy_to_host(leaves: Sequence[Leaf], snapshot: Snapshot | None) -> list[Leaf] | None:
    """As arrays that Orbax does not copy again. None if JAX cannot, and the save has to block."""

    def copy(leaf: Leaf, in_snapshot: object) -> Leaf:
        if not isinstance(leaf, jax.Array):
            return to_host(leaf)
        shared = values_for(leaf, in_snapshot)
        if shared is not None:
            return jax.device_put(shared, host)
        if leaf.sharding.memory_kind != host.default_memory().kind:
            return from_host(to_host(leaf)._replace(sharding=host))  # it has been offloaded
        moved = jax.device_put(leaf, host, may_alias=False)
        # Of a replicated array, that may still be one of its own buffers.
        return moved.copy() if len(leaf.sharding.device_set) > 1 else moved

    copies = chain(snapshot[1] if snapshot else (), repeat(None))
    try:
        host = jax.local_devices(backend="cpu")[0]
        with _compat.without_mesh():
            return jax.block_until_ready([*map(copy, leaves, copies)])
    except (RuntimeError, ValueError):
        return None


def _writer_rank(name: str) -> int:
    local = layout.FLAX_LOCAL_LEAVES.fullmatch(name)
    return int(local[1]) if local else _compat.orbax_writer_rank(name)


def _as_stored(positions: PyTree, leaf_at: Callable[[int], Leaf]) -> PyTree:
    """The tree that Orbax is given. It takes no bare array, and joins keys with dots."""
    if pytree.has_clashing_names(positions):
        return {name: leaf_at(position) for name, position in pytree.named(positions)}
    tree = jax.tree.map(leaf_at, positions)
    return {"state": tree} if jax.tree_util.all_leaves([positions]) else tree


def _is_stored(leaf: Leaf) -> bool:
    """Orbax takes neither functions nor empty arrays. They come from the live state."""
    return dtype_of(leaf) is not None and 0 not in shape_of(leaf)


def _literal(leaf: Leaf) -> str | None:
    """A leaf that Orbax does not take, as Python writes it. None if it is no plain value."""
    if isinstance(leaf, Enum):
        return repr(leaf.value if isinstance(leaf, Flag) else leaf.name)
    if isinstance(leaf, np.ndarray | np.generic):
        return repr(leaf.tolist()) if leaf.dtype.kind in "US" else None
    if isinstance(leaf, complex):
        return repr(str(leaf))  # it may hold an infinity, for which there is no literal
    return repr(leaf) if isinstance(leaf, bytes) else None


def _parsed(literal: str, like: Leaf) -> Leaf:
    value = ast.literal_eval(literal)
    if isinstance(like, Enum) and not isinstance(like, Flag):
        return type(like)[value]
    return np.array(value) if isinstance(like, np.ndarray) else type(like)(value)


def _describe(leaf: Leaf, first_dtype: str | None) -> StoredLeaf:
    kind: Literal["numpy", "python"] = (
        "numpy" if isinstance(leaf, np.ndarray | np.generic) else "python"
    )
    return {
        "kind": "jax" if isinstance(leaf, jax.Array) else kind,
        "shape": list(shape_of(leaf)),
        "dtype": str(dtype_of(leaf)),
        "weak": not is_key(leaf) and bool(getattr(leaf, "weak_type", False)),
        "first_dtype": first_dtype,
    }


def _find_mismatch(live: dict[str, Leaf], saved: dict[str, StoredLeaf]) -> str | None:
    for name, leaf in live.items():
        if name not in saved:
            return f"it has no leaf {name}"
        shape = tuple(saved[name]["shape"])
        if shape != shape_of(leaf):
            return f"{name} was saved with shape {shape}, and now has {shape_of(leaf)}"
        # Orbax would cast in silence. A step may change a dtype, as from a Python int to int32.
        dtype = saved[name]["dtype"]
        if str(dtype_of(leaf)) not in (dtype, saved[name]["first_dtype"]):
            return f"{name} was saved as {dtype}, and now is {dtype_of(leaf)}"
    return next((f"the state has no leaf {name}" for name in saved if name not in live), None)


def _target(leaf: Leaf, saved: StoredLeaf) -> Leaf:
    """What tells Orbax how to restore one leaf."""
    if saved["kind"] == "python":
        return np.zeros((), saved["dtype"]).item()
    if saved["kind"] == "numpy":
        return np.empty(saved["shape"], saved["dtype"])
    if saved.get("local"):
        return np.empty_like(_values(leaf), None if is_key(leaf) else saved["dtype"])
    sharding = sharding_of(leaf) or jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    if is_key(leaf):
        # Orbax stores a key as its data, and an older one cannot cast that to the key's type.
        data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
        return jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=sharding)
    return jax.ShapeDtypeStruct(tuple(saved["shape"]), np.dtype(saved["dtype"]), sharding=sharding)


def _place(loaded: Leaf, live: Leaf, saved: StoredLeaf) -> Leaf:
    """Orbax pins every array and drops weak types, and either would recompile the step."""
    sharding = sharding_of(live)
    if saved["kind"] == "jax" and saved.get("local"):
        impl = jax.random.key_impl(live) if is_key(live) else None
        return from_host(HostArray({...: loaded}, loaded.shape, sharding, saved["weak"], impl))
    if saved["kind"] != "jax" or is_global(loaded) or (sharding is not None and not saved["weak"]):
        return loaded
    return from_host(to_host(loaded)._replace(sharding=sharding, weak=saved["weak"]))


# Each of several processes may have leaves by itself, such as the state under `pmap`. Orbax refuses
# them as JAX arrays, and saves rank 0's as NumPy ones. Those that differ from rank 0's, such as
# random keys, go into a file for each rank.


def _values(leaf: Leaf) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def _split_local(
    names: Sequence[str], leaves: Sequence[Leaf], notes: FlaxNotes, comm: Communicator
) -> tuple[list[Leaf], dict[str, Any]]:
    """The leaves as Orbax takes them, and what this rank's file holds. Marks the local ones."""
    pairs = list(zip(names, leaves, strict=True))
    own = {name: _values(leaf) for name, leaf in pairs if leaf is not None and not is_global(leaf)}
    for name in own:
        notes["leaves"][name]["local"] = True
    sums = {name: zlib.crc32(array.tobytes()) for name, array in own.items()}
    first = comm.on_rank_zero(lambda: sums)
    stored = [own[n] if n in own and isinstance(leaf, jax.Array) else leaf for n, leaf in pairs]
    # As bytes, since NumPy's files know no bfloat16.
    differing = (name for name in own if sums[name] != first[name])
    return stored, {name: np.frombuffer(own[name].tobytes(), np.uint8) for name in differing}


def _read_local(folder: Path, loaded: dict[str, Leaf], processes: int) -> dict[str, Leaf]:
    """This process's own values for some of the `loaded` leaves."""
    path = folder / layout.flax_local_leaves(jax.process_index())
    if processes != jax.process_count() or not path.exists():
        return {}
    found = {}
    with np.load(path) as file:
        for name, raw in file.items():
            like = np.asarray(loaded[name])
            own = raw.view(like.dtype).reshape(like.shape)
            found[name] = own if isinstance(loaded[name], np.ndarray | np.generic) else own.item()
    return found


# A checkpoint from before the hook was added fills a state that has it.


def _positions_as_stored(state_layout: StateLayout, stored_names: Collection[str]) -> PyTree:
    """The positions of the state's leaves, in a tree without the hooks that a checkpoint lacks."""
    tree = state_layout.structure.unflatten(range(len(state_layout.names)))
    records = [
        path for path, _ in pytree.subtrees(tree) if path and pytree.name_of(path[-1:]) == FIELD
    ]
    for record in sorted(records, key=len, reverse=True):
        if f"{pytree.name_of(record)}.skipped" not in stored_names:
            fields = pytree.fields(pytree.at(tree, record[:-1]))
            del fields[FIELD]
            old = fields[INNER_STATE] if fields.keys() == {INNER_STATE} else fields
            tree = pytree.replace(tree, {record[:-1]: old})
    return tree
