"""Keeps a large frozen base out of the snapshots, and verifies that it does stay frozen."""

import logging
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from lastgood.recovery.snapshot_file import SnapshotFile
from lastgood.torch import _compat, dtensor
from lastgood.torch.state import TensorIndex, nbytes, smallest_within
from lastgood.torch.undo import raw
from lastgood.torch.undo.copies import CopyTarget, SavedTensor

_SMALL = 2**20  # bytes of frozen weights that go into each snapshot, like any others
_MAX_COPIED = 2**31  # bytes of them that are written to disk, beyond the size of the trained ones

log = logging.getLogger("lastgood")


class _FrozenWeight(NamedTuple):
    """A weight as it was first seen. `saved` is None if it is too large to copy."""

    name: str
    weight: Tensor
    checksum: int | None
    saved: SavedTensor | None


class SavedFrozen:
    """The weights that a snapshot has left out. Only those that have changed are written back."""

    def __init__(self, entries: list[_FrozenWeight]) -> None:
        self.weight_ids = {id(entry.weight) for entry in entries}
        self._entries = entries

    def restore(self) -> None:
        lost = []
        for entry in self._entries:
            if _checksum(entry.weight) == entry.checksum:
                continue
            if entry.saved:
                entry.saved.restore()
            else:
                lost.append(entry.name)
        if lost:
            log.warning(
                "%d weights that were frozen have changed, such as %s. The snapshot has no copy "
                "of so large a base, so they stay as they are.",
                len(lost),
                lost[0],
            )


class FrozenWeights:
    """Holds one copy, on disk, of the weights that no optimizer trains. All snapshots share it.

    Each snapshot compares their checksums. One that has changed, as an average does, goes into
    every snapshot from then on.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._entries: dict[int, _FrozenWeight] = {}
        self._changing: _compat.WeakIdKeyDictionary = _compat.WeakIdKeyDictionary()

    def nbytes(self, index: TensorIndex) -> int:
        """Of those that the next snapshot is expected to leave out."""
        return sum(nbytes(weight) for _, weight in self._candidates(index))

    def save(self, index: TensorIndex) -> SavedFrozen:
        candidates = self._candidates(index)
        budget = _MAX_COPIED + sum(map(nbytes, index.trainable))
        affordable = set(map(id, smallest_within([weight for _, weight in candidates], budget)))
        entries = {}
        target: CopyTarget | None = None
        for name, weight in candidates:
            checksum = _checksum(weight)
            known = self._entries.get(id(weight))
            if checksum is None or (known and known.checksum != checksum):
                self._changing[weight] = True
                continue
            if known is None:
                saved = None
                if id(weight) in affordable:
                    saved, target = self._copy(weight, target)
                known = _FrozenWeight(name, weight, checksum, saved)
            entries[id(weight)] = known
        self._entries = entries
        return SavedFrozen(list(entries.values()))

    def _candidates(self, index: TensorIndex) -> list[tuple[str, Tensor]]:
        trained = set(map(id, index.trainable))
        found = [
            (name, weight)
            for name, weight in index.weights()
            if id(weight) not in trained and weight not in self._changing
        ]
        return found if sum(nbytes(weight) for _, weight in found) > _SMALL else []

    def _copy(self, weight: Tensor, target: CopyTarget | None) -> tuple[SavedTensor, CopyTarget]:
        """Also returns where the next copy should go. Host memory stands in for a full disk."""
        try:
            target = target or SnapshotFile(self._folder)
            return SavedTensor(weight, target), target
        except OSError:
            return SavedTensor(weight, "host"), "host"


def _checksum(weight: Tensor) -> int | None:
    """It sees a write through `data` too. None for a weight that has no plain bytes."""
    try:
        return int(raw.checksum(raw.as_bytes(dtensor.local(weight).detach())))
    except (NotImplementedError, RuntimeError, TypeError):
        return None
