"""Incidents, counts, sizes and times as text, for someone whose run just died."""

import time
from collections.abc import Mapping, Sequence

from lastgood.core import display
from lastgood.core.incident import (
    BadTensor,
    Incident,
    as_table,
    library_place,
    listed,
    origin_facts,
    origin_place,
)

OTHER_WORLD = (
    "This resume is not exact in its data and random numbers: the checkpoint is from %d "
    "processes, and there are now %d."
)

INTERRUPTED_LOOP = (
    "This resume may not be exact: the run was stopped between two steps, so whatever its loop had "
    "yet to do after step %d is left out."
)
REPLACES_LATER_STATE = (
    "`restore` replaces a state of %d updates with the checkpoint's, which has %d. If you had "
    "loaded a save of your own to go on from, make such saves through `guard.protect`, or use "
    "another `dirpath`."
)
LOW_MEMORY = (
    "Since %s, the guard goes on as with `low_memory=True`. Every step is still checked, but one "
    "that only a copy could have undone costs more."
)
FINISHED = (
    "The run in %s was resumed after %d steps, and made no more: it had already finished. For a "
    "new run, such as the next trial of a sweep, use another `dirpath`."
)

_UNITS = (("days", 86400), ("h", 3600), ("min", 60))
_SHOWN = 3
_SHOWN_SETTINGS = 6


def tensors(bad: Sequence[BadTensor]) -> str:
    named = ", ".join(f"{display.line(tensor.name)} ({_counts(tensor)})" for tensor in bad[:_SHOWN])
    return named + (f" and {len(bad) - _SHOWN} more" if bad[_SHOWN:] else "")


def line(incident: Incident) -> str:
    """The incident on one line, for the log."""
    step = incident.step
    start = {
        "skip": f"Skipped step {step}",
        "rollback": f"Rolled back from step {step} to step {incident.restored_step}",
        "halt": f"Training halted at step {step}",
        "refuse_save": f"Refused a save after step {step}",
        "warn": f"Took no action at step {step}",
    }[incident.action]
    text = f"{start}: {incident.reason}."
    if incident.ranks:
        text += f" It began on {_ranks(incident)}."
    if incident.tensors:
        text += f" Bad: {tensors(incident.tensors)}."
    if origin := incident.origin:
        parts = {
            "Origin: ": origin_place(origin),
            "by way of ": library_place(origin),
            "rows ": listed(origin.rows or ()),
            "samples ": listed(origin.samples or ()),
        }
        text += f" {', '.join(label + part for label, part in parts.items() if part)}."
    if origin and origin.growth:
        text += f" Before this, {origin.growth}."
    text += "".join(f" {more}" for more in (origin and origin.hint, _note(incident)) if more)
    if incident.action == "rollback" and incident.lr_scale != 1:
        text += f" Updates are now multiplied by {incident.lr_scale:g}."
    return text


def changes(stored: Mapping[str, object], given: Mapping[str, object], names: Sequence[str]) -> str:
    """The settings called `names`, as a checkpoint and as the program have them."""
    shown = [f"{name} is {stored[name]!r}, not {given[name]!r}" for name in names]
    rest = shown[_SHOWN_SETTINGS:]
    return "; ".join(shown[:_SHOWN_SETTINGS]) + (f"; and {len(rest)} more" if rest else "")


def advises_lower_rate(incident: Incident) -> bool:
    return bool(incident.origin and "learning rate" in (incident.origin.hint or ""))


def halt(
    incident: Incident,
    saved: str,
    resume: str | None,
    page: str | None = None,
    lower_rate: str | None = None,
) -> str:
    """The message of `TrainingHalted`."""
    rows = details(incident) | {"saved": saved, "report": page, "resume": resume}
    rows["lower lr"] = lower_rate
    headline = f"Training halted at step {incident.step}: {incident.reason}."
    return f"{headline}\n{as_table(rows)}"


def details(incident: Incident) -> dict[str, str | None]:
    """What is known of an incident, under short labels."""
    rows: dict[str, str | None] = {"began": f"on {_ranks(incident)}" if incident.ranks else None}
    rows["bad"] = tensors(incident.tensors)
    if incident.origin:
        rows |= origin_facts(incident.origin)
    return rows | {"note": _note(incident), "batch": incident.batch}


def _note(incident: Incident) -> str | None:
    """With nothing else to say, the hint is the note."""
    hint = incident.origin and incident.origin.hint
    return None if incident.diagnosis == hint else incident.diagnosis


def _ranks(incident: Incident) -> str:
    return f"rank{'s' * (len(incident.ranks) > 1)} {listed(incident.ranks)}"


def _counts(tensor: BadTensor) -> str:
    counts = {"NaN": tensor.nan_count, "Inf": tensor.inf_count}
    return ", ".join(f"{n} {kind}" if tensor.shape else kind for kind, n in counts.items() if n)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(count: int | None) -> str:
    if count is None:
        return ""
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count} B"


def ago(seconds: float | None) -> str:
    if not seconds:
        return "never"
    age = max(time.time() - seconds, 0)
    unit, length = next(((u, n) for u, n in _UNITS if age >= 2 * n), ("s", 1))
    return f"{age / length:.0f} {unit} ago"


def newest_checkpoint(path: str | None) -> str:
    return f"The newest checkpoint is {path}" if path else "There is no checkpoint"


def moment(seconds: float | None) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds)) if seconds else ""
