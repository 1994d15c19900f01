"""`lastgood status DIR`: one run in full, and for a folder of many runs a row for each."""

import os
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

from lastgood.cli import reading, terminal
from lastgood.cli.reading import Refusal
from lastgood.report.groups import Group, tally
from lastgood.report.inventory import CheckpointInfo
from lastgood.report.summary import Summary
from lastgood.report.text import ago, counted, moment, size
from lastgood.storage import layout, runs
from lastgood.storage.folder import Folder

_MAX_FOLDERS = 100_000
_GRAVEST_FIRST = ("unreadable", "halted", "dead", "damaged", "unknown", "alive", "stopped", "ended")
_NEEDS_ATTENTION = 3
_GROUPS = 20
_OTHERS = 5
_DAMAGE = 5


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


def run(arguments: Namespace) -> int:
    try:
        rows = _show(arguments)
    except BrokenPipeError:
        raise
    # Each of fsspec's filesystems has errors of its own.
    except Exception as error:
        return reading.fail(error, arguments.folder, arguments.json)
    if arguments.check and any(row.summary and row.summary.needs_attention for row in rows):
        return _NEEDS_ATTENTION
    return int(any(row.summary is None or row.summary.damaged for row in rows))


def _show(arguments: Namespace) -> list[Row]:
    """The folder's own run in full, and a row for each if there are others below it."""
    top = reading.locate(arguments.folder)
    document: dict[str, Any] = {}
    own = []
    if run := reading.own_run(top):
        summary = reading.read_run(run)
        if not arguments.json:
            # Ahead of the verification, which takes minutes for a large model.
            terminal.say(*_opening(summary))
        if not arguments.no_verify:
            summary = reading.verified(summary, "all")
        if not arguments.json:
            terminal.say(*_findings(summary))
        document = _document(summary)
        own = [Row(top, summary)]
        # A Trainer's folder may hold data sets too.
        top = summary.root if summary.root and run != top else top
    found = _dirpaths(top)
    rows = sorted(filter(None, map(_row, found)), key=_gravity) if len(found) > len(own) else []
    if not (own or rows):
        reading.refuse(top)
    if arguments.json:
        terminal.say_json(document | ({"runs": [*map(_entry, rows)]} if rows else {}))
    elif rows:
        terminal.say(*[""] * len(own), *_table(top, rows))
    return own + rows


def _opening(summary: Summary) -> Iterator[str]:
    yield f"run          {summary.run}"
    yield f"state        {summary.headline}"
    yield f"heard of     {ago(summary.heard_at)}"
    yield f"last saved   {ago(summary.saved_at)}"
    if others := [other.name for other in summary.others]:
        more = f"{len(others) - _OTHERS} more, then " if others[_OTHERS:] else ""
        yield f"other runs   {more}{', '.join(others[-_OTHERS:])}"
    yield from (f"journal      {line}" for line in summary.damage[:_DAMAGE])
    if rest := summary.damage[_DAMAGE:]:
        yield f"journal      and {counted(len(rest), 'more line')}"
    yield ""


def _findings(summary: Summary) -> Iterator[str]:
    yield f"checkpoints  {'newest first' if summary.checkpoints else 'None.'}"
    yield from _checkpoints(summary.checkpoints)
    yield ""
    yield f"incidents    {summary.assessment}"
    for group in summary.groups[:_GROUPS]:
        yield from _group(group)
    if unlisted := summary.groups[_GROUPS:]:
        yield f"  and {counted(len(unlisted), 'more origin')}, which --json lists"
    for label, indices in summary.sample_lists.items():
        yield f"samples      {label}: {indices}"
    yield ""
    if point := summary.resume_point:
        yield f"resume from  {point.path}"
    if summary.resume_line or not point:
        yield f"resume       {summary.resume_line or f'not possible: {summary.no_resume}'}"


def _checkpoints(checkpoints: list[CheckpointInfo]) -> Iterator[str]:
    width = max((len(saved.name) for saved in checkpoints), default=0)
    for saved in checkpoints:
        facts = f"{saved.reason:<9}  {size(saved.bytes):>8}  " if saved.reason else ""
        yield f"  {saved.status:<9}  {saved.name:<{width}}  {facts}{moment(saved.time)}".rstrip()
        if saved.cause:
            yield f"  {'':<9}  {saved.cause}"


def _group(group: Group) -> Iterator[str]:
    origin = group.example.origin
    yield f"  {group.title}"
    facts = {
        "source": origin.source if origin else None,
        "count": f"{tally(group.incidents)}, at {group.steps}",
    }
    for label, fact in (facts | group.facts()).items():
        for number, line in enumerate(fact.split("\n") if fact else ()):
            yield f"    {'' if number else label:<8} {line}"


def _document(summary: Summary) -> dict[str, Any]:
    point = summary.resume_point
    return {
        **_vital_signs(summary),
        "other_runs": list(map(str, summary.others)),
        "problems": list(map(str, summary.damage)),
        "checkpoints": list(map(asdict, summary.checkpoints)),
        "incidents": [
            {
                "title": group.title,
                "cause": group.example.cause,
                "origin": group.example.origin and asdict(group.example.origin),
                "count": len(group.incidents),
                "actions": Counter(incident.action for incident in group.incidents),
                "steps": [incident.step for incident in group.incidents],
                "ranks": group.ranks,
                "example": asdict(group.example),
            }
            for group in summary.groups
        ],
        "samples": [
            {"index": index, "count": len(steps), "steps": steps}
            for index, steps in summary.samples.items()
        ],
        "resume": point and {"path": point.path, "step": point.step, "line": summary.resume_line},
    }


def _vital_signs(summary: Summary) -> dict[str, Any]:
    """The fields that a run has in JSON, whether alone or among others."""
    return {
        "run": str(summary.run),
        "state": summary.state,
        "alive": summary.alive,
        "steps": summary.attempts,
        "heard_at": summary.heard_at,
        "saved_at": summary.saved_at,
        "damaged": summary.damaged,
        "counts": summary.counts,
    }


def _dirpaths(top: Folder) -> list[Folder]:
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


def _table(top: Folder, rows: list[Row]) -> Iterator[str]:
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


def _entry(row: Row) -> dict[str, Any]:
    if row.summary:
        return _vital_signs(row.summary)
    unknown = dict.fromkeys(("state", "alive", "steps"))
    return {"run": str(row.dirpath), **unknown, "counts": {}, "error": row.error}
