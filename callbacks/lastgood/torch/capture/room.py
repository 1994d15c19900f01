"""`Room`: whether a device has the memory for the guard's copies, beside what a step needs."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from lastgood.torch.capture.copies import CopyTarget
from lastgood.torch.state import nbytes

_MARGIN = 0.03  # of a device's memory, for fragments and for a longer batch
_INTERVAL = 50  # updates between two looks
_FIRST_UPDATES = 2  # after which the optimizers have made their state, and a step has peaked


class Room:
    """Says where each copy goes. Until a step's own needs are known, that is the host.

    Attributes:
        shortage: How it is known that there is no room, once it is.
    """

    def __init__(self) -> None:
        self.shortage: str | None = None
        self._looks: dict[object, tuple[int, CopyTarget]] = {}  # the next one, and the last answer

    def place_for(
        self, purpose: object, updates: int, tensors: Callable[[], Iterable[Tensor]]
    ) -> CopyTarget:
        """For a copy that is made again at each step. `updates` is the run's count so far."""
        if self.shortage:
            return "host"
        due, place = self._looks.get(purpose, (0, "host"))
        if updates >= due:
            needed: Counter[torch.device] = Counter()
            for tensor in tensors():
                # An earlier copy on the device is part of the peak by now.
                needed[tensor.device] += nbytes(tensor) * (place == "host")
            free = {d: size for d in needed if (size := free_bytes(d)) is not None}
            if free and updates < _FIRST_UPDATES:
                return "host"
            for device in (device for device in free if free[device] < needed[device]):
                self.shortage = f"{device} has no room for a copy beside the step"
            place = "host" if self.shortage else "device"
            self._looks[purpose] = updates + _INTERVAL, place
        return place


def free_bytes(device: torch.device) -> float | None:
    """Those that were still free at the process's peak, less a margin. None if that is unknown."""
    module: Any = None if device.type == "meta" else torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):
        return None
    free, total = module.mem_get_info(device)
    limit = free + module.memory_reserved(device)
    if hasattr(module, "get_per_process_memory_fraction"):
        limit = min(limit, total * module.get_per_process_memory_fraction(device))
    return float((1 - _MARGIN) * limit - module.max_memory_reserved(device))


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch has no type for it on a CPU, nor on MPS."""
    texts = ("can't allocate memory", "out of memory")
    is_said = isinstance(error, RuntimeError) and any(text in str(error) for text in texts)
    return is_said or isinstance(error, torch.OutOfMemoryError | MemoryError)
