"""The newest finite state of a JAX run, as the run sees it."""

import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from flax import nnx

from lastgood.core.stats import WeightNorm
from lastgood.detection.finite import FiniteChecker, Suspect
from lastgood.flax import host_copy, pytree
from lastgood.flax._compat import without_mesh
from lastgood.flax.checks import kernels
from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.checks.stats import StatsReader
from lastgood.flax.frozen import FrozenLeaves
from lastgood.flax.leaves import (
    Leaf,
    any_deleted,
    is_array,
    is_float,
    local_nbytes,
    shape_of,
    to_numpy,
)
from lastgood.flax.pytree import KeyPath, PyTree
from lastgood.recovery.snapshot_file import SnapshotFile

Snapshot = tuple[StateLayout, Sequence[object]]  # with a host copy of each leaf

_STEP = re.compile(r"(\w+\.)?step")


class JaxState:
    """The `StateBackend` for JAX: the state's leaves, and the layout that they have.

    Args:
        folder: Where the one copy of the frozen leaves goes.

    Attributes:
        first_dtypes: Each leaf's dtype at the start, which a step may since have changed.
        held: The leaves as the user's loop last got them.
        objects: The NNX objects that `Guard.restore` was given, by their paths.
        step_objects: Those of the step that is running.
    """

    layout: StateLayout

    def __init__(self, checker: FiniteChecker, folder: Path | None = None) -> None:
        self.checker = checker
        self.leaves: list[Leaf] = []
        self.first_dtypes: dict[str, str] = {}
        self.held: list[Leaf] = []
        self.objects: dict[KeyPath, nnx.Pytree] = {}
        self.step_objects: list[nnx.Pytree] = []
        self._frozen = FrozenLeaves(folder)
        self._weight_names: set[str] = set()
        self._stats_reader: StatsReader | None = None

    @property
    def intact(self) -> bool:
        """False while the leaves have been donated, and no copy has taken their place."""
        return not any_deleted(self.leaves)

    def tree(self, leaves: Iterable[Leaf] | None = None) -> PyTree:
        return self.layout.structure.unflatten(self.leaves if leaves is None else leaves)

    def with_objects(self, tree: PyTree) -> PyTree:
        """`tree`, with what the NNX objects hold now."""
        current = {path: nnx.state(node) for path, node in self.objects.items()}
        return pytree.replace(tree, current) if self.objects else tree

    def fill_objects(self) -> None:
        """Puts the live leaves into the NNX objects."""
        tree = self.tree()
        for path, node in self.objects.items():
            nnx.update(node, pytree.at(tree, path))

    def add_weights(self, positions: Sequence[int]) -> None:
        """Takes these leaves as weights, besides those that another step trains."""
        self._weight_names.update(self.layout.names[i] for i in positions)
        self._stats_reader = None

    def weight_positions(self) -> list[int]:
        return self.stats_reader(self.layout).weight_positions

    def stats_reader(self, layout: StateLayout) -> StatsReader:
        if self._stats_reader is None or self._stats_reader.checked is not layout.checked:
            weights = [i for i, name in enumerate(layout.names) if name in self._weight_names]
            self._stats_reader = StatsReader(layout, weights)
        return self._stats_reader

    def shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        return list(zip(self.layout.names, self.layout.shapes, strict=True))

    def suspects(self) -> list[Suspect]:
        return self.layout.suspects(self.leaves)

    def weight_norms(self) -> list[WeightNorm]:
        if not self.intact:
            return []
        squares = np.asarray(self.layout.squares(self.leaves))
        return self.stats_reader(self.layout).weight_norms(squares)

    def nbytes(self) -> int:
        return sum(local_nbytes(leaf) for leaf in self.leaves if is_float(leaf) and shape_of(leaf))

    def snapshot(self, file: SnapshotFile | None) -> Snapshot:
        with without_mesh():
            return self.layout, self._frozen.snapshot(self.leaves, file)

    def restore(self, snapshot: Snapshot) -> None:
        self.layout, copies = snapshot
        with without_mesh():
            self.leaves = [host_copy.from_host(copy) for copy in copies]

    def release(self) -> None:
        self._frozen.release()


def step_count(names: Sequence[str], leaves: Sequence[Leaf]) -> int:
    """The value of a state's `step`, or of its parts', if they agree. Otherwise 0."""
    counts = set()
    for name, leaf in zip(names, leaves, strict=True):
        is_counter = _STEP.fullmatch(name) and not is_float(leaf)
        if is_counter and (is_array(leaf) or type(leaf) is int):
            counts.update(to_numpy(leaf).ravel().tolist())
    return max(counts.pop(), 0) if len(counts) == 1 else 0


def digest(tree: PyTree) -> int:
    """A checksum of a state's step and of its arrays' norms, by which it is known again."""
    names, leaves = zip(*pytree.named(tree), strict=True)
    arrays = [leaf for leaf in leaves if is_array(leaf) and is_float(leaf)]
    squares = np.asarray(kernels.squares(arrays, [None] * len(arrays)))
    return zlib.crc32(squares.tobytes() + str(step_count(names, leaves)).encode())
