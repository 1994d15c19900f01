"""Page-locked host memory, which a GPU fills at the full speed of its bus while it computes."""

from collections.abc import Iterable

import torch
from torch import Tensor

# Bytes in a block.
_FIRST = 2**20
_LARGEST = 2**26

_ALIGNMENT = 64  # bytes, so that a piece can be viewed as any dtype


class PinnedMemory:
    """One snapshot's memory, in blocks: PyTorch would round each tensor up to a power of two."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._next = _FIRST

    def takes(self, tensor: Tensor) -> bool:
        return tensor.is_cuda and tensor.numel() > 0

    def allocate(self, nbytes: int) -> list[Tensor]:
        """Vectors of that many bytes in all. There are several if they span blocks."""
        pieces = []
        while nbytes:
            if not len(self._free):
                self._free = self._block()
            size = min(nbytes, len(self._free))
            pieces.append(self._free[:size])
            self._free = self._free[size + -size % _ALIGNMENT :]
            nbytes -= size
        return pieces

    def _block(self) -> Tensor:
        size = self._next
        self._next = min(2 * self._next, _LARGEST)
        try:
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError:  # the system allows no more
            return torch.empty(size, dtype=torch.uint8, device="cpu")


class Transfer:
    """Copies (target, source) pairs on a stream of their own, after the work queued so far."""

    def __init__(self, device: torch.device, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        self._device = device
        stream = torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
                source.record_stream(stream)
        self._done = stream.record_event()

    def hold_device(self) -> None:
        """Makes the kernels that are launched from now on wait for it. The host goes on."""
        torch.cuda.current_stream(self._device).wait_event(self._done)

    def wait(self) -> None:
        self._done.synchronize()
