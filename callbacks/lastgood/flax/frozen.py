"""Keeps the leaves that a run never changes, such as a base under LoRA, out of host memory."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np

from lastgood.flax import host_copy
from lastgood.flax.host_copy import HostArray
from lastgood.flax.leaves import Leaf, is_key, local_nbytes
from lastgood.recovery.snapshot_file import SnapshotFile, SpilledArray

_MIN_LEAF = 2**16  # bytes
_SMALL = 2**20  # bytes of frozen leaves that go into each snapshot, like any others


class FrozenLeaves:
    """Holds one copy, on disk, of the leaves that are the same in every snapshot.

    A step returns new arrays even for those, so each snapshot compares their bytes. A leaf that
    has changed once goes into every snapshot from then on.

    Args:
        folder: Where the copy goes. None for the temp folder.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self.release()

    def release(self) -> None:
        self._count: int | None = None  # of the leaves in the first snapshot
        self._unchanged: dict[int, HostArray] = {}  # by position

    def snapshot(self, leaves: Sequence[Leaf], file: SnapshotFile | None) -> list[object]:
        """A host copy of each leaf. That of a frozen one is the first snapshot's."""
        if len(leaves) != self._count:
            self.release()
            copies = [host_copy.to_host(leaf, file) for leaf in leaves]
            self._count = len(leaves)
            self._unchanged = {i: copies[i] for i, leaf in enumerate(leaves) if _is_large(leaf)}
            return copies
        same = {i: copy for i, copy in self._unchanged.items() if _is_copy(copy, leaves[i])}
        if sum(local_nbytes(leaves[i]) for i in same) <= _SMALL:
            same = {}
        self._unchanged = same
        with suppress(OSError):  # host memory stands in for a full disk
            self._move_to_disk()
        return [
            host_copy.placed_like(leaf, same[i]) if i in same else host_copy.to_host(leaf, file)
            for i, leaf in enumerate(leaves)
        ]

    def _move_to_disk(self) -> None:
        file = None
        for copy in self._unchanged.values():
            for place, values in copy.parts.items():
                if isinstance(values, np.ndarray):
                    file = file or SnapshotFile(self._folder)
                    copy.parts[place] = file.put(values)


def _is_large(leaf: Leaf) -> bool:
    return isinstance(leaf, jax.Array) and not is_key(leaf) and local_nbytes(leaf) >= _MIN_LEAF


def _is_copy(copy: HostArray, leaf: Leaf) -> bool:
    if not _is_large(leaf):
        return False
    parts = host_copy.parts_of(leaf)
    if leaf.shape != copy.shape or parts.keys() != copy.parts.keys():
        return False
    for place, part in parts.items():
        kept = copy.parts[place]
        old = kept.get() if isinstance(kept, SpilledArray) else kept
        if (old.dtype, old.shape) != (part.dtype, part.shape):
            return False
        if not np.array_equal(_bytes(old), _bytes(np.asarray(part))):
            return False
    return True


def _bytes(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1).view(np.uint8)
