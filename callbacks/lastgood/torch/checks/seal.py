"""Shows that gradients have not been written, so that one read of them does for a step."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lastgood.torch import _compat


class Seal:
    """A mark on some tensors' memory, which any write removes, also one through `data` or NumPy.

    A pointer that was taken earlier gets past it, so the tensors must be new. It is for a CPU:
    a GPU's allocator does not know marked memory for its own, and ignores `record_stream` on it.

    Args:
        gradients: One for each weight, or None.
        sealed: The tensors among them.

    Raises:
        RuntimeError: Their memory is not PyTorch's own.
    """

    def __init__(self, gradients: Sequence[Any], sealed: list[Tensor]) -> None:
        self._gradients = gradients
        self._sealed: list[Tensor] | None = sealed
        _compat.mark_unwritten(sealed)

    @property
    def is_intact(self) -> bool:
        return self._sealed is not None and _compat.are_unwritten(self._sealed)

    def covers(self, gradients: Sequence[Any]) -> bool:
        """Whether these are the same gradients, with the same values."""
        return [*map(id, gradients)] == [*map(id, self._gradients)] and self.is_intact

    def remove(self) -> None:
        if self._sealed:
            _compat.clear_unwritten(self._sealed)
        self._sealed = None
