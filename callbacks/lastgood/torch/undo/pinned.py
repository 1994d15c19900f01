"""Page-locked host memory for a snapshot, which a GPU fills at the full speed of its bus."""

import torch
from torch import Tensor

# Bytes in a block.
_FIRST = 2**20
_LARGEST = 2**26


class PinnedMemory:
    """One snapshot's memory, in blocks: PyTorch would round each tensor up to a power of two."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._next = _FIRST
        self._devices: set[torch.device] = set()

    def takes(self, tensor: Tensor) -> bool:
        return tensor.is_cuda and tensor.numel() > 0

    def put(self, content: Tensor) -> list[Tensor]:
        """Starts to copy a vector of bytes. Call `wait` before its pieces are read."""
        self._devices.add(content.device)
        pieces = []
        while len(content):
            if not len(self._free):
                self._free = self._block()
            size = min(len(content), len(self._free))
            pieces.append(self._free[:size].copy_(content[:size], non_blocking=True))
            content = content[size:]
            self._free = self._free[size:]
        return pieces

    def wait(self) -> None:
        for device in self._devices:
            torch.get_device_module(device).synchronize(device)

    def _block(self) -> Tensor:
        size = self._next
        self._next = min(2 * self._next, _LARGEST)
        try:
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError:  # the system allows no more
            return torch.empty(size, dtype=torch.uint8, device="cpu")
