"""A step's input, as the parts that know no framework see it."""

from typing import Any, Protocol

from numpy.typing import NDArray

SMALL_BYTES = 2**20  # a batch this small is worth a copy


class Batch(Protocol):
    """What one attempt was given. Most are never read."""

    def nbytes(self) -> float:
        """The bytes that it keeps alive."""

    def keep(self) -> "Batch":
        """One that still has these values after the loop has refilled its buffers.

        If it is too large to copy, reading it may raise `RuntimeError` then.
        """

    def nonfinite(self) -> frozenset[str]:
        """The names of the parts that hold NaN or Inf."""

    def arrays(self, own: bool = False) -> dict[str, NDArray[Any]]:
        """Host copies of its arrays, by name.

        One that spans processes is gathered by them all, unless `own` asks for this one's part.
        """
