"""The record of one thing that the guard did."""

from dataclasses import dataclass
from typing import Literal

Action = Literal["skip", "rollback", "halt", "refuse_save"]
Phase = Literal["input", "forward", "backward", "update"]


@dataclass(frozen=True)
class BadTensor:
    """A tensor that held NaN, or an infinity that was not there at the start."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    nan_count: int
    inf_count: int


@dataclass(frozen=True)
class Origin:
    """Where a bad value was made. A field is None where it does not apply, or was not found.

    Attributes:
        phase: "input" if the value was in the batch; else "forward" if the loss is bad,
            "backward" if only gradients are, and "update" if only the new state is.
        op: The function that the user called, and in brackets the primitive, if that differs.
        file: The innermost file of the user's own code.
        line: The line in it. For a backward failure, the forward line whose derivative failed.
        source: The text of that line.
        module: The submodule's path in the model.
        iteration: The iteration of a loop or scan, from 0.
        rows: The rows of the batch that cause it.
        site: The NumPyro sample site.
        hint: The likely cause and the usual fix.
        chain: Each place where the value was made or turned from Inf into NaN, in order.
        blame: "batch" if other data passes on the same state, "state" if it fails too.
        growth: How the loss or the gradients grew over the steps before.
    """

    phase: Phase
    op: str | None = None
    file: str | None = None
    line: int | None = None
    source: str | None = None
    module: str | None = None
    iteration: int | None = None
    rows: tuple[int, ...] | None = None
    site: str | None = None
    hint: str | None = None
    chain: tuple[str, ...] = ()
    blame: Literal["batch", "state"] | None = None
    growth: str | None = None


@dataclass(frozen=True)
class Incident:
    """A skip, a rollback, a halt or a refused save.

    Attributes:
        step: The attempt that failed. For a refused save, the last attempt before it.
        action: What the guard did.
        cause: "nonfinite", or "spike" for a huge but finite step and for a collapse.
        tensors: What was bad.
        restored_step: Where a snapshot came back, the step that it was taken before.
        origin: Where the bad value was made. None where no diagnosis ran, or none was found.
        reason: Why the guard took this action, as text for people.
        lr_scale: The factor on the weights' update from here on.
        time: Seconds since the Unix epoch.
        diagnosis: What kept the diagnosis from running or from going further, if anything did.
        batch: The path of the file that holds the failing batch, if that was saved.
        ranks: With several processes, those where it began, if that is known. `origin` and `batch`
            are the first one's.
    """

    step: int
    action: Action
    cause: str = "nonfinite"
    tensors: tuple[BadTensor, ...] = ()
    restored_step: int | None = None
    origin: Origin | None = None
    reason: str = ""
    lr_scale: float = 1.0
    time: float = 0.0
    diagnosis: str | None = None
    batch: str | None = None
    ranks: tuple[int, ...] = ()
