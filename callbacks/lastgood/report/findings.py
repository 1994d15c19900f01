"""The page's diagnoses, each with its source lines."""

import os
import tokenize
from collections.abc import Iterator, Sequence
from itertools import islice

from lastgood.core.incident import Incident, Origin
from lastgood.report import groups
from lastgood.report.groups import Group
from lastgood.report.markup import Markup, table, tag
from lastgood.report.wording import counted, moment

_CONTEXT = 3  # lines on each side
_FULL = 50
_BRIEF = 200
_EVENTS = 30
_LONGEST = 2000  # characters


def diagnoses(found: Sequence[Group]) -> Iterator[Markup]:
    yield from map(_diagnosis, found[:_FULL])
    if brief := found[_FULL : _FULL + _BRIEF]:
        rows = ((g.title, groups.tally(g.incidents), g.steps) for g in brief)
        yield table(["other origins", "incidents", "at"], rows)
    if rest := found[_FULL + _BRIEF :]:
        yield tag("p", f"And {counted(len(rest), 'more origin')}, in lastgood status --json.")


def events(incidents: Sequence[Incident]) -> Iterator[Markup]:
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
    try:
        with tokenize.open(origin.file) as file:
            around = islice(enumerate(file, 1), max(0, origin.line - 1 - _CONTEXT), None)
            lines = {
                number: line.rstrip()
                for number, line in islice(around, 2 * _CONTEXT + 1)
                if number <= origin.line + _CONTEXT
            }
    except (OSError, SyntaxError, ValueError):
        return []
    unchanged = lines.get(origin.line, "").strip() == origin.source.strip()
    return list(lines.items()) if unchanged else []
