"""The incident journal: one line of JSON for each incident."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from functools import cache, partial
from pathlib import PurePath
from typing import Any

from lastgood.core.incident import BadTensor, Incident, Origin
from lastgood.storage import layout
from lastgood.storage.folder import Folder
from lastgood.storage.lines import Lines, OnDamage
from lastgood.storage.schema import FORMAT

_LINES = Lines(layout.JOURNAL, FORMAT)


def append(run: Folder, incidents: Sequence[Incident]) -> None:
    # The batch's file is stored by name, so that a run's folder can be moved.
    records = [asdict(i) | {"batch": i.batch and PurePath(i.batch).name} for i in incidents]
    _LINES.append(run, records, durable=True)


def read(run: Folder, on_damage: OnDamage | None = None) -> list[Incident]:
    # A write that failed only in its sync is made again.
    return list(dict.fromkeys(_LINES.read(run, partial(_incident, run), on_damage)))


def _incident(run: Folder, record: dict[str, Any]) -> Incident:
    if not (isinstance(record["step"], int) and isinstance(record["action"], str)):
        raise TypeError("not an incident")
    parts = {
        "tensors": [_build(BadTensor, tensor) for tensor in record["tensors"]],
        "origin": record["origin"] and _build(Origin, record["origin"]),
        "batch": record.get("batch") and str(run / record["batch"]),
    }
    return _build(Incident, record | parts)


def _build(kind: Any, record: dict[str, Any]) -> Any:
    """Fields may be added within a format, so unknown ones are passed over."""
    known = {name: record[name] for name in _names(kind) if name in record}
    return kind(**{name: tuple(v) if isinstance(v, list) else v for name, v in known.items()})


@cache
def _names(kind: Any) -> list[str]:
    return [field.name for field in fields(kind)]
