"""A snapshot's host memory, which a GPU fills while training goes on and a save may share."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from lastgood.torch import digest, raw
from lastgood.torch.capture import pinned
from lastgood.torch.raw import Layout

_MIN_SHARED = 2**16  # bytes of a tensor, below which a copy is cheaper than a digest


@dataclass
class HostTensor:
    """A tensor's bytes on the host.

    Attributes:
        checksum: The tensor's digest when the snapshot was taken. None for a small one.
        overlaps: It is copied during the next step, and so is verified when it is loaded.
        transfer: Ends when the bytes and the checksum have arrived.
    """

    layout: Layout
    pieces: list[Tensor]
    checksum: Tensor | None
    overlaps: bool
    transfer: pinned.Transfer | None = None

    def load(self) -> Tensor:
        """The value, in this memory where that can be. The caller must leave it as it is."""
        if self.transfer:
            self.transfer.wait()
        content = torch.cat(self.pieces) if len(self.pieces) > 1 else self.pieces[0]
        if self.overlaps and digest.of_bytes(content) != self.checksum:
            raise RuntimeError("The optimizer's state was changed while it was being copied.")
        # With a storage of its own, or `torch.save` would write the whole block.
        return self.layout.from_bytes(torch.from_numpy(content.numpy()))


class SnapshotMemory:
    """Takes one snapshot's tensors with `put`, and then `start`. The host waits for neither.

    Args:
        steady: Tensors that nothing writes ahead of the next update. A GPU copies them beside the
            next step's passes, and the others ahead of those.
    """

    def __init__(self, steady: Iterable[object] = ()) -> None:
        self._steady = {
            raw.view_key(t) for t in steady if isinstance(t, Tensor) and raw.is_plain(t)
        }
        self._pinned = pinned.PinnedMemory()
        self._large: dict[Hashable, HostTensor] = {}
        self._unsent: dict[torch.device, list[tuple[HostTensor, Tensor | None]]] = defaultdict(list)

    def takes(self, plain: Tensor) -> bool:
        return self._pinned.takes(plain) or plain.nbytes >= _MIN_SHARED

    def put(self, plain: Tensor) -> HostTensor:
        content = raw.as_bytes(plain)
        key = raw.view_key(plain)
        is_large = plain.nbytes >= _MIN_SHARED
        checksum = (
            digest.of_bytes(content).to("cpu", non_blocking=plain.is_cuda) if is_large else None
        )
        if self._pinned.takes(plain):
            overlaps = is_large and key in self._steady and plain.is_contiguous()
            copy = HostTensor(
                Layout.of(plain), self._pinned.allocate(plain.nbytes), checksum, overlaps
            )
            self._unsent[plain.device].append((copy, content if overlaps else None))
            for target, source in () if overlaps else _pairs(copy, content):
                target.copy_(source, non_blocking=True)
        else:
            copy = HostTensor(Layout.of(plain), [content.to("cpu", copy=True)], checksum, False)
        if is_large:
            self._large[key] = copy
        return copy

    def start(self) -> list[pinned.Transfer]:
        """Starts the copies of the steady tensors. The next update must wait for the result."""
        transfers = []
        for device, entries in self._unsent.items():
            pairs = [p for copy, left in entries if left is not None for p in _pairs(copy, left)]
            transfers.append(pinned.Transfer(device, pairs))
            for copy, _ in entries:
                copy.transfer = transfers[-1]
        self._unsent.clear()
        return transfers

    def copies_of(self, tensors: Iterable[Tensor]) -> dict[Hashable, HostTensor]:
        """By `view_key`, the copies here of those tensors that have not changed since."""
        live = {raw.view_key(tensor): tensor for tensor in tensors if raw.is_plain(tensor)}
        sums = {
            key: digest.of_bytes(raw.as_bytes(live[key].detach()))
            for key in live.keys() & self._large.keys()
        }
        # To read a sum from the device is also to wait for the snapshot's own.
        return {
            key: self._large[key] for key in sums if sums[key].cpu() == self._large[key].checksum
        }


def _pairs(copy: HostTensor, content: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    return zip(copy.pieces, content.split([*map(len, copy.pieces)]), strict=True)
