"""The record of one thing that the guard did."""

from dataclasses import dataclass
from typing import Literal

Action = Literal["skip", "rollback", "halt", "refuse_save"]


@dataclass(frozen=True)
class BadTensor:
    """A tensor that held NaN, or an infinity that was not there at the start."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    nan_count: int
    inf_count: int


@dataclass(frozen=True)
class Incident:
    """A skip, a rollback, a halt or a refused save.

    Attributes:
        step: The attempt that failed. For a refused save, the last attempt before it.
        action: What the guard did.
        cause: The kind of failure.
        tensors: What was bad.
        restored_step: Where a snapshot came back, the step that it was taken before.
        origin: Where the bad value was made. None where no diagnosis ran.
        reason: Why the guard took this action, as text for people.
        lr_scale: The factor on the weights' update from here on.
        time: Seconds since the Unix epoch.
    """

    step: int
    action: Action
    cause: str = "nonfinite"
    tensors: tuple[BadTensor, ...] = ()
    restored_step: int | None = None
    origin: None = None
    reason: str = ""
    lr_scale: float = 1.0
    time: float = 0.0
