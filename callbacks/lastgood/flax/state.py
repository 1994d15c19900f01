"""The newest finite state of a JAX run, as the coordinator sees it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from lastgood.core.options import GuardOptions
from lastgood.detection.finite import Suspect
from lastgood.detection.monitor import WeightNorm
from lastgood.flax import distributed, pytree
from lastgood.flax.checkpoint import orbax_io
from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.checks.stats import StatsReader
from lastgood.flax.leaves import (
    dtype_of,
    from_host,
    is_deleted,
    is_float,
    own_bytes,
    shape_of,
    to_host,
)
from lastgood.recovery.snapshot_file import SnapshotFile
from lastgood.report import text
from lastgood.report.resume import Framework
from lastgood.runtime.controller import Controller
from lastgood.runtime.loop_guard import DataCursor
from lastgood.runtime.protocols import PreparedSave
from lastgood.storage.folder import Folder


class JaxState:
    framework: Framework = "flax"
    layout: StateLayout

    def __init__(self, root: Folder, settings: GuardOptions) -> None:
        self.run = Controller(root, settings, self, distributed.current())
        if self.run.team.size > 1 and root.path is None:
            raise NotImplementedError(
                f"Several JAX processes write one Orbax checkpoint together, which they cannot do "
                f"in {root}. Use a folder that all of them share, such as a mounted bucket."
            )
        self.leaves: list[Any] = []
        self.restored_objects: list[Any] = []
        self.objects: list[Any] = []
        self.cursor = DataCursor()
        self._first_dtypes: dict[str, str] = {}
        self._weights: set[str] = set()
        self._gauge: StatsReader | None = None

    @property
    def intact(self) -> bool:
        """False once the user has donated the state to something other than the wrapped step."""
        return not any(map(is_deleted, self.leaves))

    def start(self, tree: Any, entry: Path | None = None) -> None:
        """Begins the run from `tree`, or from the checkpoint `entry`, which must fit `tree`."""
        layout, leaves = StateLayout(tree, self.run.rules), jax.tree.leaves(tree)
        self._first_dtypes = {name: str(dtype_of(leaf)) for name, leaf in pytree.named(tree)}
        if not layout.checked and not any(dtype_of(leaf) is not None for leaf in leaves):
            raise ValueError(
                "The state holds no arrays. It must be a pytree or an NNX object; if it is not "
                "the step's first argument, pass `state_argnums=`."
            )
        if entry:
            leaves, notes = orbax_io.read(entry, layout, leaves)
            self.run.load(notes["guard"])
            used, team = notes["used"], self.run.team
            self.cursor.resume(used[team.rank % len(used)], self.run.step)
            if len(used) != team.size:
                self.run.warn(text.OTHER_WORLD, len(used), team.size)
            layout.check_as(leaves)
        self.layout, self.leaves = layout, leaves
        self.run.start()
        layout.check_as(leaves)

    def survey(self) -> list[tuple[str, tuple[int, ...]]]:
        return list(zip(self.layout.names, self.layout.shapes, strict=True))

    def suspects(self) -> list[Suspect]:
        return self.layout.suspects(self.leaves)

    def weigh(self, weights: Sequence[int]) -> None:
        """Takes these leaves as weights, besides those that another step trains."""
        self._weights.update(self.layout.names[i] for i in weights)
        self._gauge = None

    def gauge(self, layout: StateLayout) -> StatsReader:
        if self._gauge is None or self._gauge.checked is not layout.checked:
            weights = [i for i, name in enumerate(layout.names) if name in self._weights]
            self._gauge = StatsReader(layout, weights)
        return self._gauge

    def measure(self) -> list[WeightNorm]:
        if not self.intact:
            return []
        return self.gauge(self.layout).norms(np.asarray(self.layout.squares(self.leaves)))

    def size(self) -> int:
        return sum(own_bytes(leaf) for leaf in self.leaves if is_float(leaf) and shape_of(leaf))

    def snapshot(self, shelf: SnapshotFile | None) -> tuple[StateLayout, Sequence[Any]]:
        return self.layout, [to_host(leaf, shelf) for leaf in self.leaves]

    def recall(self, entry: Path) -> dict[str, Any]:
        self.leaves, notes = orbax_io.read(entry, self.layout, self.leaves)
        guard: dict[str, Any] = notes["guard"]
        return guard

    def restore(self, snapshot: tuple[StateLayout, Sequence[Any]]) -> None:
        self.layout = snapshot[0]
        self.leaves = [from_host(leaf) for leaf in snapshot[1]]

    def draft(self, detach: bool) -> PreparedSave:
        team = self.run.team
        notes = {"guard": self.run.dump(), "used": team.gather(self.cursor.used)}
        return orbax_io.draft(self.layout, self.leaves, self._first_dtypes, notes, team, detach)
