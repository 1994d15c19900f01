"""The incident journal: one line of JSON for each incident, only ever appended to."""

import json
import logging
import os
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from lastgood.core.errors import check_format
from lastgood.core.incident import BadTensor, Incident, Origin
from lastgood.store import atomic

FORMAT = 1
NAME = "incidents.jsonl"

log = logging.getLogger("lastgood")


def append(run: Path, incident: Incident) -> None:
    # The batch's file is stored by name, so that a run's folder can be moved.
    record = asdict(incident) | {"batch": incident.batch and Path(incident.batch).name}
    line = json.dumps({"format": FORMAT, **record}).encode() + b"\n"
    atomic.make_folder(run)
    with open(run / NAME, "a+b") as file:
        if file.tell():
            # A crash may have torn the last line, which must not take this one with it.
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                line = b"\n" + line
        file.write(line)
        file.flush()
        os.fsync(file.fileno())
    atomic.sync(run)


def read(run: Path) -> list[Incident]:
    path = run / NAME
    if not path.exists():
        return []
    found = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            record = dict(json.loads(line))
            check_format(record.get("format"), FORMAT, path)
            found.append(_incident(record, run))
        except (KeyError, TypeError, ValueError):
            log.warning("Line %d of %s is damaged, and was left out.", number, path)
    return found


def _incident(record: dict[str, Any], run: Path) -> Incident:
    parts = {
        "tensors": [_build(BadTensor, tensor) for tensor in record["tensors"]],
        "origin": record["origin"] and _build(Origin, record["origin"]),
        "batch": record.get("batch") and str(run / record["batch"]),
    }
    return _build(Incident, record | parts)


def _build(kind: Any, record: dict[str, Any]) -> Any:
    """Fields may be added within a format, so unknown ones are passed over."""
    known = {field.name: record[field.name] for field in fields(kind) if field.name in record}
    return kind(**{name: tuple(v) if isinstance(v, list) else v for name, v in known.items()})
