"""`JaxInventory`: all that a JAX step can change, in its state and in the Python around it."""

import math
import random
import re
import zlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from lastgood.core.stats import WeightNorm
from lastgood.detection.finite import FiniteChecker, Suspect
from lastgood.flax import _compat, pytree
from lastgood.flax.capture import (
    HostArray,
    from_host,
    local_bytes,
    local_parts,
    move_to_disk,
    to_host,
)
from lastgood.flax.check import Squares, StateLayout, StatsReader, sums_of_squares, suspects_in
from lastgood.flax.compiled import is_jitted
from lastgood.flax.leaves import (
    Leaf,
    any_deleted,
    is_array,
    is_float,
    is_key,
    local_nbytes,
    shape_of,
    to_numpy,
)
from lastgood.flax.pytree import KeyPath, PyTree
from lastgood.flax.redo import RedoLog
from lastgood.recovery import causes
from lastgood.recovery.snapshot_file import SnapshotFile
from lastgood.runtime.capture import Capture, Entry, Values
from lastgood.runtime.inventory import Inventory
from lastgood.runtime.walk import Roots, Walk

Snapshot = tuple[StateLayout, Sequence[object]]  # with a host copy of each leaf

_STEP = re.compile(r"(\w+\.)?step")
_MAX_FUNCTIONS = 8  # whose Python state is followed. A loop may wrap a new one for each step
_MIN_FROZEN = 2**16  # bytes of one leaf
_FEW_FROZEN = 2**20  # bytes of frozen leaves that go into each snapshot, like any others


class JaxInventory(Inventory):
    """The live leaves, and which of them are trained or frozen. It is the run's `StateBackend`.

    Args:
        folder: Where the one copy of the frozen leaves goes. None for the temp folder.
        extra: The entries of `Guard(extra=...)`, which know how to put their objects back.

    Attributes:
        first_layout: That of the state at the start, which a resume will be given again.
        first_dtypes: Each leaf's dtype at the start, which a step may since have changed.
        held: The leaves as the user's loop last got them.
        edited: The positions of the leaves that the loop has replaced since the last step.
        objects: The NNX objects that `Guard.restore` was given, by their paths.
        redo: The steps since the last snapshot, if they have kept no copy of what they donated.
    """

    layout: StateLayout
    first_layout: StateLayout

    def __init__(
        self, checker: FiniteChecker, folder: Path | None = None, extra: Sequence[Entry] = ()
    ) -> None:
        super().__init__()
        self.checker = checker
        self.leaves: list[Leaf] = []
        self.first_dtypes: dict[str, str] = {}
        self.held: list[Leaf] = []
        self.edited: set[int] = set()
        self.objects: dict[KeyPath, nnx.Pytree] = {}
        self.redo = RedoLog()
        self._folder = folder
        self._extra = extra
        self._weight_names: set[str] = set()
        self._stats_readers: dict[int, StatsReader] = {}  # by the id of their positions
        self._last_check: tuple[list[int], Squares] = [], np.zeros(0)
        self._frozen: tuple[list[str], dict[int, HostArray]] = [], {}  # by position among the names

    @property
    def intact(self) -> bool:
        """False while the leaves have been donated, and no copy has taken their place."""
        return not any_deleted(self.leaves)

    @property
    def stored_layout(self) -> StateLayout:
        """That of checkpoints. A step may hold the same leaves in other containers."""
        return self.first_layout if self.first_layout.names == self.layout.names else self.layout

    def tree(self, leaves: Iterable[Leaf] | None = None) -> PyTree:
        return self.layout.structure.unflatten(self.leaves if leaves is None else leaves)

    def with_objects(self, tree: PyTree) -> PyTree:
        """`tree`, with what the NNX objects hold now."""
        current = {path: pytree.plain(node) for path, node in self.objects.items()}
        return pytree.replace(tree, current) if self.objects else tree

    def positions_in_objects(self) -> set[int]:
        positions = self.tree(range(len(self.leaves)))
        return {i for path in self.objects for i in jax.tree.leaves(pytree.at(positions, path))}

    def fill_objects(self) -> None:
        """Puts the live leaves into the NNX objects."""
        tree = self.tree()
        for path, node in self.objects.items():
            nnx.update(node, pytree.at(tree, path))

    def note_accepted(self, checked: list[int], squares: Squares) -> None:
        """Takes the check of a step that is kept, and whose result the live leaves are."""
        self._last_check = checked, squares
        self.edited = set()

    def last_squares(self) -> dict[int, float]:
        """By position, each checked leaf's sum of squares after the last healthy step."""
        checked, squares = self._last_check
        return dict(zip(checked, squares.tolist(), strict=False))

    # The trained leaves.

    def add_weights(self, positions: Sequence[int]) -> None:
        """Takes these leaves as weights, besides those that another step trains."""
        self._weight_names.update(self.layout.names[i] for i in positions)
        self._stats_readers = {}

    def stats_reader(self, layout: StateLayout, checked: list[int] | None = None) -> StatsReader:
        """For the squares of all the leaves that are checked, or of only these."""
        positions = checked or layout.checked
        if id(positions) not in self._stats_readers:
            if len(self._stats_readers) > _MAX_FUNCTIONS:
                self._stats_readers = {}
            weights = [i for i, name in enumerate(layout.names) if name in self._weight_names]
            self._stats_readers[id(positions)] = StatsReader(layout, weights, positions)
        return self._stats_readers[id(positions)]

    def is_trained(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether a leaf is a weight, or has a weight's shape and is named as a moment would be."""
        alike = {n for n, own in self.shapes() if own == shape and n in self._weight_names}
        endings = {weight.rpartition(".")[2] for weight in alike}
        return name.rpartition(".")[2] in endings or bool(alike and shape and "opt" in name)

    def weight_norms(self) -> list[WeightNorm]:
        if not self.intact:
            return []
        squares = np.asarray(self.layout.squares(self.leaves))
        return self.stats_reader(self.layout).weight_norms(squares)

    def rate(self) -> None:
        """A schedule is a function within the step."""

    def defect(self) -> str | None:
        leaves = dict(zip(self.layout.names, self.leaves, strict=True))
        for name, second in leaves.items() if self.intact else ():
            first = leaves.get(name.replace(".nu.", ".mu."))
            is_pair = (
                first is not second and is_float(first) and shape_of(first) == shape_of(second)
            )
            if is_pair and (count := _impossible_moments(first, second)):
                return causes.impossible_moments(name, count)
        return None

    # The whole state.

    def shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        return list(zip(self.layout.names, self.layout.shapes, strict=True))

    def nbytes(self) -> int:
        return sum(local_nbytes(leaf) for leaf in self.leaves if is_float(leaf) and shape_of(leaf))

    def suspects(self) -> list[Suspect]:
        """It is no collective, since the gate asks for them when one process saves alone."""
        if jax.process_count() == 1 and self.intact:
            found = self.layout.suspects(self.leaves)
        else:
            found = [s for s in suspects_in(self.tree()) if not self.checker.ignores(s.name)]
        self.allow_edits(found, self.edited)
        return found

    def allow_edits(self, suspects: Iterable[Suspect], edited: Iterable[int]) -> None:
        """Allows the masks and the resets that the loop has put into the `edited` leaves.

        That work cannot be run again, so it is judged by its look. A reset fills a leaf with one
        infinity, and follows values that were nowhere near an overflow.
        """
        positions = {self.layout.names[i]: i for i in edited}
        before = self.last_squares()
        kept = []
        for suspect in suspects:
            name, shape, values = suspect.name, suspect.region.global_shape, suspect.values
            if name not in positions or self.is_trained(name, shape):
                continue
            is_filled = np.isinf(values).all() and (values == values.flat[0]).all()
            may_be_weight = shape and not self._weight_names
            if is_filled and not may_be_weight and math.isfinite(before.get(positions[name], 0.0)):
                kept.append(Suspect(name, suspect.dtype, np.broadcast_to(values.flat[0], shape)))
            elif self.checker.looks_deliberate(suspect):
                kept.append(suspect)
        if self.checker.find_bad(kept):
            self.checker.allow_infinities(kept)

    def snapshot(self, file: SnapshotFile | None) -> Snapshot:
        """A host copy of each leaf. A frozen one, such as a base under LoRA, has one copy on disk.

        A step returns new arrays even for those, so each snapshot compares their bytes. A leaf that
        has changed once goes into every snapshot from then on.
        """
        self.redo.clear()
        with _compat.without_mesh():
            copies = self._host_copies(file)
        self.redo.start(copies, self.nbytes())
        return self.layout, copies

    def _host_copies(self, file: SnapshotFile | None) -> list[object]:
        leaves = self.leaves
        names, frozen = self._frozen
        if names != self.layout.names:
            copies = [to_host(leaf, file) for leaf in leaves]
            large = {i: copies[i] for i, leaf in enumerate(leaves) if _may_be_frozen(leaf)}
            self._frozen = self.layout.names, large
            return copies
        frozen = {
            i: c for i, c in frozen.items() if _may_be_frozen(leaves[i]) and c.holds(leaves[i])
        }
        if sum(local_nbytes(leaves[i]) for i in frozen) <= _FEW_FROZEN:
            frozen = {}
        self._frozen = names, frozen
        with suppress(OSError):  # host memory stands in for a full disk
            move_to_disk(frozen.values(), self._folder)
        return [
            frozen[i].placed_like(leaf) if i in frozen else to_host(leaf, file)
            for i, leaf in enumerate(leaves)
        ]

    def restore(self, snapshot: Snapshot) -> None:
        self.layout, copies = snapshot
        self.edited = set()
        with _compat.without_mesh():
            self.leaves = [from_host(copy) for copy in copies]

    def floats_from(self, snapshot: Snapshot) -> list[Leaf] | None:
        """A snapshot's leaves, with the live counters and random keys. None if it has others."""
        layout, copies = snapshot
        if layout.names != self.layout.names:
            return None
        pairs = zip(self.leaves, copies, strict=True)
        return [from_host(old) if is_float(now) else now for now, old in pairs]

    def release(self) -> None:
        self._frozen = [], {}
        self.redo.clear()
        self.forget_moving()

    # The Python around a step.

    def new_walk(self, roots: Roots, shared: set[int]) -> Walk:
        # A library may draw from the global streams, where no walk would find them.
        streams = {"numpy.random": np.random.random, "random": random.random}
        owners = [(name, getattr(draw, "__self__", None)) for name, draw in streams.items()]
        walk = JaxWalk([*roots, *owners], shared)
        for entry in self._extra:
            if id(entry.owner) in walk.objects and not walk.is_fenced(entry.owner):
                walk.entries.setdefault(id(entry.owner), entry)
        return walk

    def before_call(self, kind: Hashable, roots: Callable[[], Roots]) -> Capture:
        if kind not in self._roots and len(self._roots) >= _MAX_FUNCTIONS:
            del self._roots[next(iter(self._roots))]
        return super().before_call(kind, roots)

    def _runs_python(self) -> bool:
        return not all(is_jitted(roots[0][1]) for roots in self._roots.values())

    def after_call(self) -> None:
        if self._under_way:
            wait_for_callbacks()
            super().after_call()


class JaxWalk(Walk):
    """JAX's own objects lead nowhere, but for the function that a transformation has wrapped.

    Attributes:
        arrays: JAX's and NumPy's, each with its name.
    """

    def __init__(self, roots: Roots, shared: set[int]) -> None:
        self.arrays: list[tuple[str, Leaf]] = []
        super().__init__(roots, shared)

    def enter(self, name: str, value: Any) -> None:
        if issubclass(type(value), np.ndarray | jax.Array):
            self.arrays.append((name, value))
        if issubclass(type(value), jax.Ref):
            self.entries[id(value)] = _RefValues(name, value)
        elif _belongs_to_jax(value):
            self.visit(name, getattr(value, "__wrapped__", None))
        else:
            super().enter(name, value)

    def is_fenced(self, value: object) -> bool:
        return not _belongs_to_jax(value) and super().is_fenced(value)


class _RefValues(Values):
    """The values in a `jax.Ref`, which is the one array of JAX's that changes in place."""

    __slots__ = ()

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.owner.shape) * self.owner.dtype.itemsize)

    def digest(self) -> int:
        return zlib.crc32(b"".join(local_bytes(self.copy())))

    mark = digest

    def copy(self) -> Any:
        return self.owner[...]

    def equals(self, copy: Any) -> bool:
        return local_bytes(self.copy()) == local_bytes(copy)

    def put(self, copy: Any) -> None:
        self.owner[...] = copy


def _belongs_to_jax(value: object) -> bool:
    package = str(type(value).__module__).partition(".")[0]
    return package in ("jax", "jaxlib") and not issubclass(type(value), partial)


def wait_for_callbacks() -> None:
    """Lets a compiled step's Python finish. An error in it comes out where the step is read."""
    with suppress(Exception):
        jax.effects_barrier()


def _impossible_moments(first: Leaf, second: Leaf) -> int:
    """As far as this process has them. It works on the host, since a mesh would need them all."""
    parts = zip(*(local_parts(leaf) for leaf in (first, second)), strict=False)
    return sum(int(((v.real <= 0) & (abs(m) > causes.LEAST_MOMENT)).sum()) for m, v in parts)


def _may_be_frozen(leaf: Leaf) -> bool:
    return isinstance(leaf, jax.Array) and not is_key(leaf) and local_nbytes(leaf) >= _MIN_FROZEN


def step_count(names: Sequence[str], leaves: Sequence[Leaf]) -> int:
    """The value of a state's `step`, or of its parts', if they agree. Otherwise 0."""
    counts = set()
    for name, leaf in zip(names, leaves, strict=True):
        is_counter = _STEP.fullmatch(name) and not is_float(leaf)
        if is_counter and (is_array(leaf) or type(leaf) is int):
            counts.update(to_numpy(leaf).ravel().tolist())
    return max(counts.pop(), 0) if len(counts) == 1 else 0


def digest(tree: PyTree) -> int:
    """A checksum of a state's step and of its arrays' norms, by which a passed save is known again.

    Runs store it, so it must stay as it is.
    """
    names, leaves = zip(*pytree.named(tree), strict=True)
    squares = sums_of_squares([leaf for leaf in leaves if is_array(leaf) and is_float(leaf)])
    return zlib.crc32(np.asarray(squares).tobytes() + str(step_count(names, leaves)).encode())
