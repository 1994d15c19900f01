"""`lastgood status DIR`: one run in full, and for a folder of many runs a row for each."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from lastgood.cli import reading, survey, terminal
from lastgood.cli.survey import Row
from lastgood.report.groups import Group, tally
from lastgood.report.inventory import CheckpointInfo
from lastgood.report.summary import Summary
from lastgood.report.text import ago, counted, moment, size

_NEEDS_ATTENTION = 3
_GROUPS = 20
_OTHERS = 5
_DAMAGE = 5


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
    found = survey.dirpaths(top)
    rows = survey.rows_of(found) if len(found) > len(own) else []
    if not (own or rows):
        reading.refuse(top)
    if arguments.json:
        terminal.say_json(document | ({"runs": [*map(_entry, rows)]} if rows else {}))
    elif rows:
        terminal.say(*[""] * len(own), *survey.table(top, rows))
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


def _entry(row: Row) -> dict[str, Any]:
    if row.summary:
        return _vital_signs(row.summary)
    unknown = dict.fromkeys(("state", "alive", "steps"))
    return {"run": str(row.dirpath), **unknown, "counts": {}, "error": row.error}
