"""A run as one HTML page, which runs no script and loads nothing."""

import time
from collections.abc import Iterator, Sequence
from importlib import resources

import numpy as np

from lastgood.report import figures, findings, samples
from lastgood.report.markup import Markup, table, tag
from lastgood.report.summary import Summary
from lastgood.report.wording import moment, size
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
        yield from findings.diagnoses(summary.groups)
    yield from findings.events(summary.incidents)
    if summary.checkpoints:
        yield tag("h2", "Checkpoints")
        yield _checkpoints(summary)
    yield tag("footer", f"Written by lastgood at {moment(time.time())}.", class_="quiet")


def _header(summary: Summary) -> Markup:
    rows: list[tuple[str, object]] = [("incidents", summary.assessment)]
    if summary.halt and summary.halt.origin:
        group = next(group for group in summary.groups if summary.halt in group.incidents)
        rows.append(("origin", group.title))
    for label, indices in samples.as_lists(samples.blamed(summary.incidents)).items():
        rows.append((f"samples that {label}", tag("code", indices)))
    if point := summary.resume_point:
        rows.append(("resume point", f"{point.name}, {point.status}"))
    line = summary.resume_line
    if line or not point:
        rows.append(
            ("resume", tag("code", line) if line else f"Not possible: {summary.no_resume}.")
        )
    problems = [saved.cause for saved in summary.checkpoints if saved.cause]
    rows += [("damage", str(problem)) for problem in [*problems, *summary.damage][:_DAMAGE]]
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
