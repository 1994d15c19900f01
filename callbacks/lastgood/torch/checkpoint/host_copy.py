"""The copy of a checkpoint's content that is written while training goes on."""

import copy
from collections.abc import Hashable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from lastgood.torch import raw, tree
from lastgood.torch.capture.snapshot_memory import SnapshotMemory

T = TypeVar("T")


class HostCopy(Generic[T]):
    """A deep copy with its tensors on the host. Tied tensors stay tied.

    Args:
        snapshot: Holds tensors that need no second copy, if they have not changed since.
    """

    def __init__(self, content: T, snapshot: SnapshotMemory | None = None) -> None:
        # The copy of an object may look at its tensors, and a shared one is empty until `get`.
        outside_objects = tree.leaves(content, tree.is_tensor, plain_objects=False)
        shared = snapshot.copies_of(tensor for _, tensor in outside_objects) if snapshot else {}
        by_view: dict[Hashable, Tensor] = {
            key: torch.empty(0, dtype=kept.layout.dtype, device="cpu")
            for key, kept in shared.items()
        }
        self._unfilled = [(by_view[key], kept) for key, kept in shared.items()]
        by_id: dict[int, Tensor] = {}
        for _, tensor in tree.leaves(content, tree.is_tensor):
            key = raw.view_key(tensor) if raw.is_plain(tensor) else id(tensor)
            if key not in by_view:
                by_view[key] = tensor if tensor.is_meta else tensor.detach().to("cpu", copy=True)
            by_id[id(tensor)] = by_view[key]
        self._content = copy.deepcopy(content, memo=by_id)

    def get(self) -> T:
        """Waits for the shared tensors. Any thread may call it."""
        while self._unfilled:
            empty, kept = self._unfilled.pop()
            empty.data = kept.load()
        return self._content
