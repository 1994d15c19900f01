"""`lastgood status DIR`"""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from lastgood.cli import reading, terminal
from lastgood.report import groups
from lastgood.report.groups import Group
from lastgood.report.inventory import CheckpointInfo
from lastgood.report.summary import Summary
from lastgood.report.text import counted, moment, size

_GROUPS = 20
_OTHERS = 5
_DAMAGE = 5


def run(arguments: Namespace) -> int:
    try:
        summary = reading.read(arguments.folder)
        if not arguments.json:
            # Ahead of the verification, which takes minutes for a large model.
            terminal.say(*_opening(summary))
        if not arguments.no_verify:
            summary = reading.verified(summary, "all")
        if arguments.json:
            terminal.say_json(_document(summary))
        else:
            terminal.say(*_findings(summary))
    except BrokenPipeError:
        raise
    # Each of fsspec's filesystems has errors of its own.
    except Exception as error:
        return reading.fail(error, arguments.folder, arguments.json)
    return int(summary.damaged)


def _opening(summary: Summary) -> Iterator[str]:
    yield f"run          {summary.run}"
    yield f"state        {summary.headline}"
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
        "count": f"{groups.tally(group.incidents)}, at {group.steps}",
    }
    for label, fact in (facts | group.facts()).items():
        for number, line in enumerate(fact.split("\n") if fact else ()):
            yield f"    {'' if number else label:<8} {line}"


def _document(summary: Summary) -> dict[str, Any]:
    point = summary.resume_point
    return {
        "format": reading.FORMAT,
        "run": str(summary.run),
        "other_runs": list(map(str, summary.others)),
        "state": summary.state,
        "steps": summary.attempts,
        "damaged": summary.damaged,
        "problems": list(map(str, summary.damage)),
        "checkpoints": list(map(asdict, summary.checkpoints)),
        "counts": Counter(incident.action for incident in summary.incidents),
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
