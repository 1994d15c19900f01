"""`lastgood status` for a folder of many runs: one row for each."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from lastgood.cli import reading
from lastgood.report import groups, text
from lastgood.report.summary import Summary
from lastgood.storage import layout, runs
from lastgood.storage.folder import Folder

MAX_FOLDERS = 100_000

_GRAVEST_FIRST = ("unreadable", "halted", "dead", "damaged", "unknown", "alive", "stopped", "ended")


class Row(NamedTuple):
    """The newest run in one `dirpath`, or why that cannot be read."""

    dirpath: Folder
    summary: Summary | None
    error: str | None = None

    @property
    def condition(self) -> str:
        known = self.summary
        if known is None:
            return "unreadable"
        if known.needs_attention:
            return "halted" if known.halt else "dead"
        if known.damaged:
            return "damaged"
        return "alive" if known.alive else "unknown" if known.state == "open" else known.state


def dirpaths(top: Folder) -> list[Folder]:
    """Those at or below `top`. It does not look into runs, checkpoints or hidden folders."""
    found = []
    waiting = [top]
    seen = set()
    while waiting:
        folder = waiting.pop()
        place = os.path.realpath(folder.path) if folder.path else folder.address
        if place in seen:
            continue
        seen.add(place)
        if len(seen) > MAX_FOLDERS:
            raise reading.Refusal(f"{top} has over {MAX_FOLDERS:,} folders. Name one further down.")
        try:
            entries = folder.entries()
        except PermissionError:
            continue
        below = [name for name, is_folder in entries.items() if is_folder]
        if any(map(layout.RUN.fullmatch, below)) or {layout.JOURNAL, layout.HISTORY} & {*entries}:
            found.append(folder)
        skipped = (".", "checkpoint-")
        others = (n for n in below if not (n.startswith(skipped) or layout.RUN.fullmatch(n)))
        waiting += [folder / name for name in others]
    return found


def read(found: list[Folder]) -> list[Row]:
    """The troubled ones come first, and within a condition those with the most incidents."""

    def gravity(row: Row) -> tuple[object, ...]:
        counts = _counts(row)
        order = _GRAVEST_FIRST.index(row.condition)
        return order, -counts["rollback"], -counts.total(), str(row.dirpath)

    return sorted(filter(None, map(_read_one, found)), key=gravity)


def table(top: Folder, rows: list[Row]) -> Iterator[str]:
    cells = [("state", "run", "step", "heard of", "saved", "incidents")]
    for row in rows:
        name = str(row.dirpath).removeprefix(str(top)).lstrip("/") or "."
        facts = ("", "", "", row.error or "")
        if known := row.summary:
            ages = text.ago(known.heard_at), text.ago(known.saved_at)
            facts = (f"{known.attempts:,}", *ages, groups.tally(known.incidents))
        cells.append((row.condition, name, *facts))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    yield from ("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
    tally = Counter(row.condition for row in rows)
    yield ""
    yield f"{text.counted(len(rows), 'run')}: {', '.join(f'{n} {c}' for c, n in tally.items())}"


def entry(row: Row) -> dict[str, Any]:
    if row.summary:
        return vital_signs(row.summary)
    unknown = dict.fromkeys(("state", "alive", "steps"))
    return {"run": str(row.dirpath), **unknown, "counts": {}, "error": row.error}


def vital_signs(summary: Summary) -> dict[str, Any]:
    """The fields that a run has in JSON, whether alone or among others."""
    return {
        "run": str(summary.run),
        "state": summary.state,
        "alive": summary.alive,
        "steps": summary.attempts,
        "heard_at": summary.heard_at,
        "saved_at": summary.saved_at,
        "damaged": summary.damaged,
        "counts": Counter(incident.action for incident in summary.incidents),
    }


def _read_one(dirpath: Folder) -> Row | None:
    try:
        run = runs.newest(dirpath)
        return Row(dirpath, reading.read_run(run)) if run else None
    # Each of fsspec's filesystems has errors of its own.
    except Exception as error:
        return Row(dirpath, None, reading.cause_of(error, str(dirpath)))


def _counts(row: Row) -> Counter[str]:
    return Counter(incident.action for incident in (row.summary.incidents if row.summary else ()))
