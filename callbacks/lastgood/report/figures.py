"""The page's two sections of charts: the course of the run, and the layers that grew first."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from lastgood.core.incident import Incident
from lastgood.report import charts, growth
from lastgood.report.curves import Curve, column_of
from lastgood.report.growth import Growth
from lastgood.report.markup import Markup, swatch, table, tag
from lastgood.report.text import counted
from lastgood.storage.history import Layers, Stretch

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


def course(stretches: Sequence[Stretch], incidents: Sequence[Incident]) -> Iterator[Markup]:
    found = {label: column_of(stretches, column) for column, label in _LABELS.items()}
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


def layers(episodes: Sequence[Layers]) -> Iterator[Markup]:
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
            yield _table(ranking)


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


def _table(ranking: Sequence[Growth]) -> Markup:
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
