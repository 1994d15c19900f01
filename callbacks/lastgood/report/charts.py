"""The page's charts, as inline SVG. No user's text goes into one: the page has the legends."""

import io
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lastgood.core.incident import Incident
from lastgood.report.curves import BUCKETS, Curve, Scale, fitting, thinned

MARKS = {
    "skip": "#d98a00",
    "rollback": "#7c4dcc",
    "halt": "#d1242f",
    "refuse_save": "#0f8b8d",
    "warn": "#6e7781",
}
PALETTE = "#d1242f", "#d98a00", "#1a7f37", "#2563b0", "#7c4dcc"
OTHERS = "#b6bec8"

_CURVE = "#2563b0"
_WIDTH, _PANEL, _AXIS = 10.0, 1.75, 0.45  # inches
_RUG = 0.08  # of a panel's height: the strip below the curve, for skips
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.edgecolor": OTHERS,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#eaedf0",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "lines.linewidth": 1.1,
}

_drawing = threading.Lock()


def course(
    curves: Mapping[str, Curve], incidents: Sequence[Incident], first: int, last: int
) -> str:
    """A panel for each curve, from step `first` to step `last`, with the incidents marked."""
    width = max(1.0, (last - first) / BUCKETS)
    shown = [incident for incident in incidents if first <= incident.step <= last]
    with _style():
        figure, panels = _figure(len(curves), first, last)
        for axes, (label, whole) in zip(panels, curves.items(), strict=True):
            part = whole.between(first, last)
            scale = fitting(part.values)
            steps, values = thinned(part, width)
            _line(axes, Curve(steps, scale.heights(values)))
            low, high = axes.get_ylim()
            axes.set_ylim(low - _RUG * (high - low), high)
            _label(axes, label, scale)
            _mark(axes, shown, width)
        return _svg(figure)


def norms(ranked: Sequence[Curve], others: Sequence[Curve], first: int, last: int) -> str:
    """`ranked` take the palette's colours in order."""
    scale = fitting(np.concatenate([curve.values for curve in (*ranked, *others)]))
    with _style():
        figure, [axes] = _figure(1, first, last)
        if others:
            steps, values = (
                np.concatenate([np.append(part, np.nan) for part in parts])
                for parts in zip(*others, strict=True)
            )
            axes.plot(steps, scale.heights(values), color=OTHERS, linewidth=0.7)
        for (steps, values), colour in reversed(list(zip(ranked, PALETTE, strict=False))):
            axes.plot(steps, scale.heights(values), ".-", color=colour, markersize=4, gid="norm")
        _label(axes, "norm", scale)
        return _svg(figure)


@contextmanager
def _style() -> Iterator[None]:
    """Matplotlib has only global settings. The user's, such as TeX, are put back afterwards."""
    defaults: Any = {k: v for k, v in matplotlib.rcParamsDefault.items() if k != "backend"}
    with _drawing, matplotlib.rc_context(defaults | _STYLE):
        yield


def _figure(count: int, first: int, last: int) -> tuple[Figure, list[Axes]]:
    height = count * _PANEL + _AXIS
    figure = Figure((_WIDTH, height))
    margins = {"left": 0.085, "right": 0.97, "top": 1 - 0.08 / height, "bottom": _AXIS / height}
    grid = figure.subplots(count, sharex=True, squeeze=False, gridspec_kw=margins | {"hspace": 0.1})
    panels: list[Axes] = list(grid[:, 0])
    bottom = panels[-1]
    margin = max(0.5, (last - first) / 100)
    bottom.set_xlim(first - margin, last + margin)
    bottom.set_xlabel("step")
    bottom.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5], min_n_ticks=1))
    bottom.xaxis.set_major_formatter("{x:,.0f}")
    return figure, panels


def _line(axes: Axes, curve: Curve) -> None:
    steps, heights = curve
    axes.plot(steps, heights, color=_CURVE, gid="curve")
    known = np.pad(np.isfinite(heights), 1)
    alone = known[1:-1] & ~known[:-2] & ~known[2:]
    axes.plot(steps[alone], heights[alone], ".", color=_CURVE, markersize=3)


def _label(axes: Axes, label: str, scale: Scale) -> None:
    if scale.kind == "linear":
        axes.yaxis.set_major_locator(MaxNLocator(5))
        axes.yaxis.set_major_formatter("{x:.5g}")
    else:
        ticks = scale.ticks(*axes.get_ylim())
        axes.set_yticks(list(ticks), list(ticks.values()))
        label += f" ({scale.kind})"
    axes.set_ylabel(label)
    axes.yaxis.set_label_coords(-0.068, 0.5)


def _mark(axes: Axes, incidents: Sequence[Incident], width: float) -> None:
    """At most one mark of a kind in each `width` steps."""
    upright = axes.get_xaxis_transform()
    for action, colour in MARKS.items():
        steps = list({i.step // width: i.step for i in incidents if i.action == action}.values())
        if steps:
            top = 1 if action in ("rollback", "halt") else _RUG
            xs = np.repeat(steps, 3)
            ys = [0, top, np.nan] * len(steps)
            axes.plot(xs, ys, color=colour, transform=upright, gid=action, zorder=1.9)
    for start, end in _undone(incidents, width):
        axes.axvspan(start, end, color=MARKS["rollback"], alpha=0.09, linewidth=0, gid="undone")


def _undone(incidents: Sequence[Incident], width: float) -> list[tuple[int, int]]:
    """The spans of steps that were rolled back, if they are wide enough to see."""
    spans: list[tuple[int, int]] = []
    for start, end in sorted(
        (i.restored_step, i.step) for i in incidents if i.restored_step is not None
    ):
        if spans and start <= spans[-1][1] + width:
            spans[-1] = spans[-1][0], max(end, spans[-1][1])
        else:
            spans.append((start, end))
    return [(start, end) for start, end in spans if end - start >= 2 * width]


def _svg(figure: Figure) -> str:
    buffer = io.StringIO()
    figure.savefig(
        buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    _, tag, rest = buffer.getvalue().partition("<svg")
    # Ids would repeat from chart to chart. Only clip paths and markers are referred to by theirs.
    rest = re.sub(r'<g id="(\w+?)(?:_\d+)?"', r'<g class="\1"', rest.replace(".axis_", "_axis_"))
    return tag + re.sub(r' xmlns(:\w+)?="[^"]*"', "", rest)
