"""The incident journal: one line of JSON for each incident."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from lastgood.core import display
from lastgood.core.incident import BadTensor, Incident, Origin
from lastgood.storage import layout
from lastgood.storage.folder import Folder
from lastgood.storage.lines import Lines, OnDamage
from lastgood.storage.schema import JOURNAL_START

_LINES = Lines(layout.JOURNAL)


def append(run: Folder, incidents: Sequence[Incident], start: str = "") -> None:
    """`start` is a token that differs for each time that the run was started or resumed."""
    _LINES.append(run, [_record(run, i) | {JOURNAL_START: start} for i in incidents], durable=True)


def read(run: Folder, on_damage: OnDamage | None = None) -> list[Incident]:
    """Of an incident that a resume from an older checkpoint repeated, the later record stands."""
    # A write that failed only in its sync is made again.
    entries = dict.fromkeys(_LINES.read(run, partial(_entry, run), on_damage))
    seen: Counter[tuple[str, int, str]] = Counter()
    incidents: dict[tuple[int, str, int], Incident] = {}
    for start, incident in entries:
        # Several saves may be refused at one step.
        seen[start, incident.step, incident.action] += 1
        key = (incident.step, incident.action, seen[start, incident.step, incident.action])
        incidents.pop(key, None)
        incidents[key] = incident
    return list(incidents.values())


def _record(run: Folder, incident: Incident) -> dict[str, Any]:
    """The batch's path is stored from the run's folder on, so that the folder can be moved."""
    batch = incident.batch and incident.batch.removeprefix(run.address)[1:]
    return _without_credentials(asdict(incident) | {"batch": batch})


def _without_credentials(value: Any) -> Any:
    """A refusal names the user's target, and a source line or an error may have a URL too."""
    if isinstance(value, dict):
        return {key: _without_credentials(item) for key, item in value.items()}
    return display.without_credentials(value) if isinstance(value, str) else value


def _entry(run: Folder, record: dict[str, Any]) -> tuple[str, Incident]:
    entry = str(record.get(JOURNAL_START, "")), _incident(run, record)
    hash(entry)  # raises for a field that holds a list of lists, or a dict
    return entry


def _incident(run: Folder, record: dict[str, Any]) -> Incident:
    if not (isinstance(record["step"], int) and isinstance(record["action"], str)):
        raise TypeError("not an incident")
    parts = {
        "tensors": [_build(BadTensor, tensor) for tensor in record["tensors"]],
        "origin": record["origin"] and _build(Origin, record["origin"]),
        "batch": record.get("batch") and (run / record["batch"]).address,
    }
    return _build(Incident, record | parts)


def _build(kind: Any, record: dict[str, Any]) -> Any:
    """Fields may be added within a format, so unknown ones are passed over."""
    known = {name: record[name] for name in kind.__dataclass_fields__ if name in record}
    return kind(**{name: tuple(v) if isinstance(v, list) else v for name, v in known.items()})
