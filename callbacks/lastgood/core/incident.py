"""The record of one thing that the guard did."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from lastgood.core import display

Action = Literal["skip", "rollback", "halt", "refuse_save", "warn"]
Phase = Literal["input", "forward", "backward", "update"]
Blame = Literal["batch", "state", "draw", "memory", "optimizer", "precision"]

_SHOWN_NUMBERS = 12


@dataclass(frozen=True)
class BadTensor:
    """A tensor that held NaN, or an infinity that was not there at the start.

    Attributes:
        name: Its path in the state, such as `net.0.weight.grad`, or `loss`.
        shape: Its shape. For a sharded tensor, that of one rank's part.
        dtype: The name of its type.
        nan_count: How many of its elements were NaN.
        inf_count: How many were infinite.

    Example:
        >>> import lastgood
        >>> from lastgood.flax import Guard
        >>> with Guard("runs/a") as guard:
        ...     _ = guard.wrap(lambda weight: (weight, float("nan")))(1.0)
        >>> [(bad.name, bad.nan_count) for bad in guard.last_incident.tensors]
        [('loss', 1)]
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    nan_count: int
    inf_count: int


@dataclass(frozen=True)
class Origin:
    """Where a bad value was made. A field is None where it does not apply, or was not found.

    Printing it gives the account that a halt's message has.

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
        hint: What happened, and the fix if one is known.
        chain: Each place where the value was made or turned from Inf into NaN, in order.
        blame: What the step is finite without: its "batch", its random "draw", unwritten "memory",
            the "optimizer" or its "precision". It is the "state" if other data fails too.
        growth: How the loss or the gradients grew over the steps before.
        samples: The data set's own indices of `rows`, where the loader tells them.
        library_file: If `line` calls a library that made the value, the innermost file in that.
        library_line: The line in it.
        library_source: The text of that line.
        tested: The experiments that were made, and what came of each.

    Example:
        >>> import torch
        >>> from lastgood.torch import diagnose
        >>> origin = diagnose(lambda x: torch.log(x).mean(), torch.tensor([1.0, -1.0, 2.0]))
        >>> origin.phase, origin.op, origin.rows
        ('forward', 'log', (1,))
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
    blame: Blame | None = None
    growth: str | None = None
    samples: tuple[int, ...] | None = None
    library_file: str | None = None
    library_line: int | None = None
    library_source: str | None = None
    tested: str | None = None

    def __str__(self) -> str:
        return as_table(origin_facts(self))


@dataclass(frozen=True)
class Incident:
    """A skip, a rollback, a halt, a refused save, or a warning of trouble that was left alone.

    Attributes:
        step: The attempt that failed. For a refused save, the last attempt before it.
        action: What the guard did.
        cause: "nonfinite"; "spike" for a huge but finite step and for a collapse; or "rerun" for a
            warning that running a step again has left a trace.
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

    Example:
        >>> from lastgood.flax import Guard
        >>> def alert(incident):
        ...     print(incident.step, incident.action, incident.cause)
        >>> with Guard("runs/a", on_incident=alert) as guard:
        ...     _ = guard.wrap(lambda weight: (weight, float("nan")))(1.0)
        0 skip nonfinite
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


def origin_facts(origin: Origin) -> dict[str, str | None]:
    """An origin's account, under short labels."""
    rows = listed(origin.rows or ())
    if origin.blame == "state":
        rows = "none: the last healthy batch now fails too, so the state is at fault"
    return {
        "origin": "\n".join(filter(None, (origin_place(origin), origin.source))),
        "library": "\n".join(filter(None, (library_place(origin), origin.library_source))) or None,
        "chain": "\n".join(origin.chain) if origin.chain[1:] else None,
        "rows": rows or None,
        "samples": listed(origin.samples or ()) or None,
        "growth": origin.growth,
        "hint": origin.hint,
        "tested": origin.tested,
    }


def origin_place(origin: Origin) -> str:
    if origin.op is None:
        stage = {"input": "batch", "update": "update"}.get(origin.phase, f"{origin.phase} pass")
        return f"the {stage}"
    details = {
        "in {}": origin.module,
        "at site {!r}": origin.site,
        "iteration {}": origin.iteration,
    }
    action = {"backward": f"backward of {origin.op}", "update": f"{origin.op} in the update"}
    done = action.get(origin.phase, origin.op)
    parts = [f"memory from {origin.op}" if origin.blame == "memory" else done]
    parts += [form.format(value) for form, value in details.items() if value is not None]
    where = f" ({os.path.basename(origin.file)}:{origin.line})" if origin.file else ""
    return display.line(", ".join(parts) + where)


def library_place(origin: Origin) -> str | None:
    """The library's file from its package on, and the line."""
    if origin.library_file is None:
        return None
    return f"{origin.library_file.rpartition('-packages/')[2]}:{origin.library_line}"


def listed(numbers: Sequence[object]) -> str:
    more = f" and {len(numbers) - _SHOWN_NUMBERS} more" if numbers[_SHOWN_NUMBERS:] else ""
    return ", ".join(map(str, numbers[:_SHOWN_NUMBERS])) + more


def as_table(facts: Mapping[str, str | None]) -> str:
    """The facts that are known, each behind its label."""
    indented = {key: text.replace("\n", "\n" + " " * 11) for key, text in facts.items() if text}
    return display.lines("\n".join(f"  {key:<8} {text}" for key, text in indented.items()))
