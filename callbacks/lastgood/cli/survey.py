"""Finds the runs below a folder, and shows them as a table with the troubled ones first."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from lastgood.cli import reading
from lastgood.cli.reading import Refusal
from lastgood.report.groups import tally
from lastgood.report.summary import Summary
from lastgood.report.text import ago, counted
from lastgood.storage import layout, runs
from lastgood.storage.folder import Folder

_MAX_FOLDERS = 100_000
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
        if len(seen) > _MAX_FOLDERS:
            raise Refusal(f"{top} has over {_MAX_FOLDERS:,} folders. Name one further down.")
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


def rows_of(found: list[Folder]) -> list[Row]:
    return sorted(filter(None, map(_row, found)), key=_gravity)


def _row(dirpath: Folder) -> Row | None:
    try:
        run = runs.newest(dirpath)
        return Row(dirpath, reading.read_run(run)) if run else None
    # Each of fsspec's filesystems has errors of its own.
    except Exception as error:
        return Row(dirpath, None, reading.cause_of(error, str(dirpath)))


def _gravity(row: Row) -> tuple[int, int, int, str]:
    """The troubled ones come first, and within a condition those with the most incidents."""
    counts = row.summary.counts if row.summary else Counter()
    order = _GRAVEST_FIRST.index(row.condition)
    return order, -counts["rollback"], -counts.total(), str(row.dirpath)


def table(top: Folder, rows: list[Row]) -> Iterator[str]:
    cells = [("state", "run", "step", "heard of", "saved", "incidents")]
    for row in rows:
        name = str(row.dirpath).removeprefix(str(top)).lstrip("/") or "."
        facts = ("", "", "", row.error or "")
        if known := row.summary:
            ages = ago(known.heard_at), ago(known.saved_at)
            facts = (f"{known.attempts:,}", *ages, tally(known.incidents))
        cells.append((row.condition, name, *facts))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    yield from ("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
    conditions = Counter(row.condition for row in rows)
    tallied = ", ".join(f"{n} {condition}" for condition, n in conditions.items())
    yield ""
    yield f"{counted(len(rows), 'run')}: {tallied}"
