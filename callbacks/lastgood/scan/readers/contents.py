"""What every reader gives: tensors that are read only on demand."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

Keys = tuple[str, ...]
Shape = tuple[int, ...]


class Unreadable(Exception):
    """The message is the cause, on one line."""


class Block(NamedTuple):
    """A box of a tensor's values, and the index of its first corner."""

    start: Shape
    values: NDArray[Any]


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a checkpoint.

    Attributes:
        keys: The way to it from the top of the checkpoint.
        plain: It is a bare number, and not a framework's tensor.
    """

    keys: Keys
    shape: Shape
    dtype: str
    blocks: Callable[[], Iterable[Block]]
    plain: bool = False

    @property
    def name(self) -> str:
        return ".".join(self.keys) or "tensor"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class Contents:
    """An open checkpoint.

    Attributes:
        guard: The guard's own state, a `StoredGuard`, if one left it in the checkpoint.
        checks: To call once the tensors are read. They raise if a checksum does not match.
    """

    format: str
    tensors: list[StoredTensor] = field(default_factory=list)
    step: int | None = None
    guard: dict[str, Any] | None = None
    checks: list[Callable[[], None]] = field(default_factory=list)

    def include(self, part: "Contents") -> None:
        self.tensors += part.tensors
        self.checks += part.checks
        if self.step is None:
            self.step = part.step
        if self.guard is None:
            self.guard = part.guard
