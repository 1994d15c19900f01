"""A run's history for the report: its steps' statistics, and weight norms ahead of trouble."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lastgood.core.stats import GRADIENT_NORM, LOSS, WEIGHT_NORM, StepStats
from lastgood.storage import layout
from lastgood.storage.folder import Folder
from lastgood.storage.lines import Lines, OnDamage
from lastgood.storage.schema import NormsLine, StepsLine

_LINES = Lines(layout.HISTORY)
_COLUMNS = {"loss": LOSS, "gradient": GRADIENT_NORM, "weights": WEIGHT_NORM}


class Stretch(NamedTuple):
    """Healthy attempts in a row. A column is left out if it is unknown, and may hold None.

    A resume from an older checkpoint repeats attempts, and the later stretch then stands.
    """

    first: int
    columns: dict[str, list[float | None]]


class Layers(NamedTuple):
    """Each trained weight's norm at `steps`, which lead up to the rollback or halt at `step`."""

    step: int
    steps: list[int]
    norms: dict[str, list[float | None]]


def append(
    run: Folder, stretches: Sequence[tuple[int, list[StepStats]]], layers: Sequence[Layers]
) -> None:
    records: list[StepsLine | NormsLine] = []
    for first, steps in stretches:
        known = {key: name for key, name in _COLUMNS.items() if any(name in s for s in steps)}
        columns = {key: [_short(stats.get(name)) for stats in steps] for key, name in known.items()}
        records.append({"first": first, "columns": columns})
    for step, at, norms in layers:
        short = {name: [_short(value) for value in values] for name, values in norms.items()}
        records.append({"step": step, "steps": at, "norms": short})
    _LINES.append(run, records, durable=False)


def read(run: Folder, on_damage: OnDamage | None = None) -> list[Stretch | Layers]:
    return list(_LINES.read(run, _entry, on_damage))


def reached(run: Folder) -> int:
    """The count of attempts at the end of the latest stretch."""
    for entry in _LINES.tail(run, _entry):
        if isinstance(entry, Stretch):
            return entry.first + max(map(len, entry.columns.values()), default=1)
    return 0


def _entry(record: dict[str, Any]) -> Stretch | Layers:
    if "first" in record:
        return Stretch(int(record["first"]), _lists(record["columns"]))
    return Layers(int(record["step"]), list(map(int, record["steps"])), _lists(record["norms"]))


def _lists(found: Any) -> dict[str, list[float | None]]:
    lists = dict(found)
    if any(set(map(type, values)) - {float, int, type(None)} for values in lists.values()):
        raise TypeError("not lists of numbers")
    return lists


def _short(value: float | None) -> float | None:
    return float(f"{value:.4g}") if value is not None and math.isfinite(value) else None
