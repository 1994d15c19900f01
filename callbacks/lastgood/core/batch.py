"""A step's input, as the parts that know no framework see it."""

from collections.abc import Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

SMALL_BYTES = 2**20  # a batch this small is worth a copy

Arrays = dict[str, NDArray[Any]]


class Draw(Protocol):
    """What a data loader has made one batch of."""

    @property
    def indices(self) -> tuple[int, ...]:
        """Those that its sampler gave."""

    @property
    def is_one_item(self) -> bool:
        """Whether the batch is a single item of the data set, which the loader has not collated."""

    def load_each(self) -> list[Arrays] | None:
        """Each sample as a batch by itself. None if the batch is sure to have them in order."""


class Batch(Protocol):
    """What one attempt was given. Most are never read.

    Attributes:
        draws: For each micro-batch, what it was made of, where that is known.
        source: The batch as it was loaded, if the framework's hooks have changed it since.
    """

    draws: Sequence[Draw | None] = ()
    source: "Batch | None" = None

    def nbytes(self) -> float:
        """The bytes that it keeps alive."""

    def keep(self) -> "Batch":
        """One that still has these values after the loop has refilled its buffers.

        If it is too large to copy, reading it may raise `RuntimeError` then.
        """

    def nonfinite(self) -> frozenset[str]:
        """The names of the parts that hold NaN or Inf."""

    def arrays(self, own: bool = False) -> Arrays:
        """Host copies of its arrays, by name.

        One that spans processes is gathered by them all, unless `own` asks for this one's part.
        """

    def split(self, arrays: Arrays) -> list[Arrays]:
        """Its arrays, by micro-batch."""
        return [arrays]
