"""A step's input, as the parts that know no framework see it."""

from typing import Any, Protocol

from numpy.typing import NDArray


class Batch(Protocol):
    """What one attempt was given. Most are never read."""

    def nbytes(self) -> float:
        """The bytes that it keeps alive."""

    def nonfinite(self) -> frozenset[str]:
        """The names of the parts that hold NaN or Inf."""

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Host copies of its arrays, by name."""
