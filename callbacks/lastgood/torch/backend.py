"""The live PyTorch state, as the run sees it."""

from collections.abc import Callable
from pathlib import Path

import torch

from lastgood.core.stats import WeightNorm
from lastgood.detection.finite import Suspect
from lastgood.recovery.snapshot_file import SnapshotFile
from lastgood.torch import dtensor
from lastgood.torch.checks import fused
from lastgood.torch.checks.fused import FusedCheck
from lastgood.torch.checks.step_checks import launch_state_check
from lastgood.torch.state import TensorIndex, TrainingState
from lastgood.torch.undo import saved_state
from lastgood.torch.undo.frozen import FrozenWeights
from lastgood.torch.undo.pinned import Transfer
from lastgood.torch.undo.saved_state import SavedState
from lastgood.torch.undo.snapshot_memory import SnapshotMemory


class TorchBackend:
    """The `StateBackend` of every PyTorch front end.

    `get_state` is called at each use, since a run may gain modules and optimizers as it goes.

    Args:
        folder: Where the one copy of the frozen weights goes. None for the temp folder.
        moments_stand_still: Tells whether only guarded updates write the optimizers' state.

    Attributes:
        planned_index: The index for which the fused check's plans hold.
    """

    def __init__(
        self,
        get_state: Callable[[], TrainingState],
        check: FusedCheck,
        folder: Path | None,
        moments_stand_still: Callable[[], bool],
    ) -> None:
        self.planned_index: TensorIndex | None = None
        self._get_state = get_state
        self._check = check
        self._folder = folder
        self._moments_stand_still = moments_stand_still
        self._transfers: list[Transfer] = []
        self._frozen = FrozenWeights(folder)
        self._index: TensorIndex | None = None
        self._snapshot_outline: tuple[object, ...] = ()

    def index(self) -> TensorIndex:
        state = self._get_state()
        self._index = self._index.refreshed(state) if self._index else TensorIndex(state)
        return self._index

    def plan_for(self, index: TensorIndex) -> None:
        self._check.forget_plans()
        self.planned_index = index

    def fits_snapshots(self, index: TensorIndex) -> bool:
        return index.outline() == self._snapshot_outline

    def release(self) -> None:
        self._index = None
        self._frozen = FrozenWeights(self._folder)
        self.planned_index = None

    def shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        index = self.index()
        self._snapshot_outline = index.outline()
        return [(name, tuple(tensor.shape)) for name, tensor in index.all_tensors()]

    def suspects(self) -> list[Suspect]:
        index = self.index()
        if index is self.planned_index:
            readings = fused.read(launch_state_check(self._check, index))
            if all(reading.finite for reading in readings):
                return []
        return self._check.exact.check(index.all_tensors()).suspects

    def weight_norms(self) -> list[WeightNorm]:
        weights, norms = self._check.launch_norms(self.index().trained_weights())
        return fused.as_weight_norms(weights, fused.read([norms])[0])

    def nbytes(self) -> int:
        return self.total_nbytes() - self._frozen.nbytes(self.index())

    def total_nbytes(self) -> int:
        tensors = self.index().all_tensors()
        return sum(dtensor.local(tensor).numel() * tensor.element_size() for _, tensor in tensors)

    def snapshot(self, file: SnapshotFile | None) -> SavedState:
        index = self.index()
        steady = index.optimizer_state_values() if self._moments_stand_still() else ()
        memory = SnapshotMemory(steady)
        snapshot = saved_state.snapshot(index, file or memory, self._frozen.save(index))
        self._transfers += memory.start()
        return snapshot

    @torch.compiler.disable
    def before_write(self) -> None:
        """Call ahead of a write to the optimizers' state, which a snapshot may still be reading."""
        while self._transfers:
            self._transfers.pop().hold_device()

    def restore(self, snapshot: SavedState) -> None:
        self.before_write()
        snapshot.restore()
