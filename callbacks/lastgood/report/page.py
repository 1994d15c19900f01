"""A run as one HTML page, which runs no script and loads nothing."""

import linecache
import math
import os
import time
from collections.abc import Iterator, Sequence
from importlib import resources

import numpy as np

from lastgood.core.incident import Incident, Origin
from lastgood.report import charts, growth
from lastgood.report.charts import Curve
from lastgood.report.groups import Group, tally
from lastgood.report.growth import Growth
from lastgood.report.markup import Markup, swatch, table, tag
from lastgood.report.summary import Summary
from lastgood.report.text import counted, moment, size
from lastgood.storage.history import Layers, Stretch

_HEAD = (
    '<meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
    # Without an icon, a browser asks the server for one.
    '<link rel="icon" href="data:,">'
)
_LABELS = {"loss": "loss", "gradient": "gradient norm", "weights": "weights' norm"}
_MARKS = {
    "rollback": "rollback, with the undone steps shaded",
    "refuse_save": "refused save",
    "warn": "warning",
}
_LONG = 3000  # steps, beyond which the whole run's chart is too coarse to show a failure
_BEFORE = 400
_AFTER = 100
_ROWS = 10
_EPISODES = 12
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
    head = tag("head", Markup(_HEAD), title, tag("style", Markup(style)))
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', body), lang='en')}\n"


def _sections(summary: Summary, history: Sequence[Stretch | Layers]) -> Iterator[Markup]:
    yield _header(summary)
    yield from _course([e for e in history if isinstance(e, Stretch)], summary.incidents)
    yield from _layers([entry for entry in history if isinstance(entry, Layers)])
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


def _course(stretches: Sequence[Stretch], incidents: Sequence[Incident]) -> Iterator[Markup]:
    found = {label: charts.column_of(stretches, column) for column, label in _LABELS.items()}
    curves = {label: curve for label, curve in found.items() if curve.steps.size}
    yield tag("h2", "Loss and gradient size")
    if not curves:
        yield tag("p", "No healthy step has been recorded, so there is nothing to draw.")
        return
    ends = [int(curve.steps[end]) for curve in curves.values() for end in (0, -1)]
    ends += [incident.step for incident in incidents]
    first = min(ends)
    last = max(ends)
    actions = {incident.action for incident in incidents}
    legend = [
        tag("span", swatch(colour), _MARKS.get(action, action))
        for action, colour in charts.MARKS.items()
        if action in actions
    ]
    names = " and ".join(curves)
    yield _figure(charts.course(curves, incidents, first, last), f"{names} over steps", *legend)
    if _LABELS["gradient"] not in curves and _LABELS["weights"] in curves:
        note = "The guard does not see this step's gradients, so the weights' norm stands in."
        yield tag("p", note, class_="quiet")
    grave = [incident for incident in incidents if incident.action in ("rollback", "halt")]
    if incidents and last - first > _LONG:
        latest = (grave or incidents)[-1]
        near = max(first, latest.step - _BEFORE), min(last, latest.step + _AFTER)
        title = f"Around step {latest.step}"
        yield tag("h3", title)
        yield _figure(charts.course(curves, incidents, *near), title)


def _layers(episodes: Sequence[Layers]) -> Iterator[Markup]:
    """The first episode in which any weight grew is drawn, and so is the last."""
    yield tag("h2", "Layers that grew first")
    if not episodes:
        note = (
            "Each weight's norm is recorded at a rollback or a halt, and there is no such record."
        )
        yield tag("p", note)
        return
    half = _EPISODES // 2
    chosen = [*episodes[:half], *episodes[half:][-half:]]
    if len(chosen) < len(episodes):
        yield tag("p", f"The first and last {half} of {len(episodes):,} records.", class_="quiet")
    rankings = [growth.ranked(episode) for episode in chosen]
    grown = [index for index, ranking in enumerate(rankings) if ranking]
    for index, (episode, ranking) in enumerate(zip(chosen, rankings, strict=True)):
        yield tag("p", tag("b", f"Before step {episode.step}: "), *_verdict(episode, ranking))
        if index in grown[:1] + grown[-1:]:
            yield _norms(episode, ranking)
            yield _ranking(ranking)


def _verdict(episode: Layers, ranking: Sequence[Growth]) -> list[str]:
    if len(episode.steps) < 2:
        return ["too few healthy steps came first to tell whether any weight grew."]
    if not ranking:
        return [f"no weight's norm grew unusually since step {episode.steps[0]}."]
    first = ranking[0]
    tied = sum(other.since == first.since for other in ranking) - 1
    when = f"after step {first.since}"
    if first.since == episode.steps[0]:
        when = f"from the earliest measurement, at step {first.since}"
    if tied:
        rest = f" grew first, {when}, and fastest of the {tied + 1} that began then."
        return [tag("code", first.name), rest]
    return [tag("code", first.name), f" grew first, {when}."]


def _norms(episode: Layers, ranking: Sequence[Growth]) -> Markup:
    steps = np.array(episode.steps, dtype=np.float64)
    curves = {}
    for name, norms in episode.norms.items():
        values = np.array(norms[: len(steps)], dtype=np.float64)
        curves[name] = Curve(steps[: len(values)], np.where(values > 0, values, np.nan))
    leaders = [curves.pop(grown.name) for grown in ranking[: len(charts.PALETTE)]]
    chart = charts.norms(leaders, list(curves.values()), min(episode.steps), max(episode.steps))
    return _figure(chart, f"each weight's norm before step {episode.step}")


def _ranking(ranking: Sequence[Growth]) -> Markup:
    colours = [*charts.PALETTE, *[charts.OTHERS] * _ROWS]
    rows: list[Sequence[object]] = [
        (
            tag("code", swatch(colour), grown.name),
            grown.since,
            f"{grown.before:.3g}",
            f"{grown.peak:.3g}" if math.isfinite(grown.peak) else "not finite",
        )
        for grown, colour in zip(ranking[:_ROWS], colours, strict=False)
    ]
    if rest := ranking[_ROWS:]:
        rows.append((f"and {counted(len(rest), 'more weight')}", None, None, None))
    return table(["weight", "grew after step", "norm then", "norm at its peak"], rows)


def _figure(svg: str, description: str, *legend: Markup) -> Markup:
    chart = tag("div", Markup(svg), role="img", aria_label=description)
    return tag("figure", chart, tag("figcaption", *legend) if legend else None, class_="chart")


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
        rows = ((g.title, tally(g.incidents), g.steps) for g in brief)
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
        tag("p", f"{tally(group.incidents)}, at {group.steps}", class_="quiet"),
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
