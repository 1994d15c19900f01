"""A run as one HTML page, which runs no script and loads nothing."""

import linecache
import os
import time
from collections.abc import Iterator, Sequence
from importlib import resources

import numpy as np

from lastgood.core.incident import Incident, Origin
from lastgood.report import figures, groups
from lastgood.report.groups import Group
from lastgood.report.markup import Markup, table, tag
from lastgood.report.summary import Summary
from lastgood.report.text import counted, moment, size
from lastgood.storage.history import Layers, Stretch

_HEAD = Markup(
    '<meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
    # Without an icon, a browser asks the server for one.
    '<link rel="icon" href="data:,">'
)
_CHECKPOINTS = 50
_DAMAGE = 10

_CONTEXT = 3  # source lines on each side
_FULL = 50  # diagnoses
_BRIEF = 200  # more of them, in a table
_EVENTS = 30
_LONGEST = 2000  # characters


def render(summary: Summary, history: Sequence[Stretch | Layers]) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    title = tag("title", f"lastgood: {summary.root or summary.run}")
    # A user who hunts NaN may have made NumPy raise on the arithmetic of gaps and zeros.
    with np.errstate(all="ignore"):
        body = tag("main", *_sections(summary, history))
    head = tag("head", _HEAD, title, tag("style", Markup(style)))
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', body), lang='en')}\n"


def _sections(summary: Summary, history: Sequence[Stretch | Layers]) -> Iterator[Markup]:
    yield _header(summary)
    yield from figures.course([e for e in history if isinstance(e, Stretch)], summary.incidents)
    yield from figures.layers([entry for entry in history if isinstance(entry, Layers)])
    if summary.incidents:
        yield tag("h2", "Diagnoses")
        yield from _diagnoses(summary.groups)
    yield from _events(summary.incidents)
    if summary.checkpoints:
        yield tag("h2", "Checkpoints")
        yield _checkpoints(summary)
    yield tag("footer", f"Written by lastgood at {moment(time.time())}.", class_="quiet")


def _header(summary: Summary) -> Markup:
    rows: list[tuple[str, object]] = [("incidents", summary.assessment)]
    if summary.halt and summary.halt.origin:
        group = next(group for group in summary.groups if summary.halt in group.incidents)
        rows.append(("origin", group.title))
    for label, indices in summary.sample_lists.items():
        rows.append((f"samples that {label}", tag("code", indices)))
    if point := summary.resume_point:
        rows.append(("resume point", f"{point.name}, {point.status}"))
    line = summary.resume_line
    if line or not point:
        rows.append(
            ("resume", tag("code", line) if line else f"Not possible: {summary.no_resume}.")
        )
    rows += [("damage", problem) for problem in summary.problems[:_DAMAGE]]
    if summary.others:
        rows.append(("other runs", ", ".join(other.name for other in summary.others)))
    return tag(
        "header",
        tag("p", summary.run, class_="quiet"),
        tag("h1", summary.headline),
        tag("dl", *(part for label, fact in rows for part in (tag("dt", label), tag("dd", fact)))),
        class_=summary.state,
    )


def _checkpoints(summary: Summary) -> Markup:
    rows = (
        (
            tag("code", saved.name),
            tag("span", saved.status, class_=saved.status),
            saved.reason,
            size(saved.bytes),
            tag("time", moment(saved.time)),
        )
        for saved in summary.checkpoints[:_CHECKPOINTS]
    )
    return table(["newest first", "checksums", "reason", "size", "time"], rows)


def _diagnoses(found: Sequence[Group]) -> Iterator[Markup]:
    yield from map(_diagnosis, found[:_FULL])
    if brief := found[_FULL : _FULL + _BRIEF]:
        rows = ((g.title, groups.tally(g.incidents), g.steps) for g in brief)
        yield table(["other origins", "incidents", "at"], rows)
    if rest := found[_FULL + _BRIEF :]:
        yield tag("p", f"And {counted(len(rest), 'more origin')}, in lastgood status --json.")


def _events(incidents: Sequence[Incident]) -> Iterator[Markup]:
    """Rollbacks and halts, in order."""
    grave = [incident for incident in incidents if incident.action in ("rollback", "halt")]
    if not grave:
        return
    yield tag("h2", "Rollbacks and halts")
    if len(grave) > _EVENTS:
        yield tag("p", f"The last {_EVENTS} of {len(grave):,}.", class_="quiet")
    rows = (
        (
            i.step,
            i.action,
            i.restored_step,
            f"{i.lr_scale:g}",
            i.reason,
            tag("time", moment(i.time)),
        )
        for i in grave[-_EVENTS:]
    )
    yield table(["step", "action", "back to", "update factor", "reason", "time"], rows)


def _diagnosis(group: Group) -> Markup:
    example = group.example
    facts = (
        part
        for label, fact in group.facts().items()
        for part in (tag("dt", label), tag("dd", fact[:_LONGEST], class_=label))
    )
    return tag(
        "article",
        tag("h3", group.title),
        tag("p", f"{groups.tally(group.incidents)}, at {group.steps}", class_="quiet"),
        _source(example.origin) if example.origin else None,
        tag("dl", *facts),
        class_=example.action,
    )


def _source(origin: Origin) -> Markup | None:
    if not origin.source:
        return None
    lines = (
        tag(
            "mark" if number == origin.line else "div",
            tag("span", number, class_="number"),
            line[:_LONGEST],
        )
        for number, line in _context(origin) or [(origin.line, origin.source)]
    )
    return tag("figure", tag("figcaption", origin.file), tag("pre", *lines), class_="source")


def _context(origin: Origin) -> Sequence[tuple[int | None, str]]:
    """Nothing, if the file is gone or has been edited since."""
    if not (origin.file and origin.line and origin.source and os.path.isfile(origin.file)):
        return []
    linecache.checkcache(origin.file)
    lines = enumerate(map(str.rstrip, linecache.getlines(origin.file)), 1)
    around = {number: line for number, line in lines if abs(number - origin.line) <= _CONTEXT}
    unchanged = around.get(origin.line, "").strip() == origin.source.strip()
    return list(around.items()) if unchanged else []
