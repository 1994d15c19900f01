"""The page's charts, as inline SVG. No user's text goes into one: the page has the legends."""

import io
import math
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from lastgood.core.incident import Incident
from lastgood.storage.history import Stretch

Floats = NDArray[np.float64]

MARKS = {
    "skip": "#d98a00",
    "rollback": "#7c4dcc",
    "halt": "#d1242f",
    "refuse_save": "#0f8b8d",
    "warn": "#6e7781",
}
PALETTE = "#d1242f", "#d98a00", "#1a7f37", "#2563b0", "#7c4dcc"
OTHERS = "#b6bec8"

_BUCKETS = 900  # about one for each pixel
_WIDE = 30.0  # the ratio of the largest value to a small one, beyond which a linear axis hides most
_EXTREME = 1e100
_TICKS = 6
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


class Curve(NamedTuple):
    """`steps` rise. A NaN among the `values` breaks the line."""

    steps: Floats
    values: Floats

    def between(self, first: int, last: int) -> "Curve":
        part = slice(*np.searchsorted(self.steps, [first, last + 1]))
        return Curve(self.steps[part], self.values[part])


def column_of(stretches: Sequence[Stretch], column: str) -> Curve:
    """The column's finite values. Of a repeated attempt, only the last counts."""
    steps = [np.empty(0)]
    values = [np.empty(0)]
    for first, columns in stretches:
        length = max(map(len, columns.values()), default=0)
        values.append(np.array(columns.get(column, [None] * length), dtype=np.float64))
        steps.append(first + np.arange(len(values[-1]), dtype=np.float64))
    at = np.concatenate(steps)
    found = np.concatenate(values)
    if (np.diff(at) <= 0).any():
        at, latest = np.unique(at[::-1], return_index=True)
        found = found[::-1][latest]
    known = np.isfinite(found)
    return Curve(at[known], found[known])


def _thinned(whole: Curve, width: float) -> Curve:
    """The least and the greatest in each `width` steps, so that a lone spike stays."""
    steps, values = whole
    if len(steps) > 2 * _BUCKETS:
        edges = np.flatnonzero(np.diff(steps // width)) + 1
        kept = {0, len(steps) - 1}
        for start, bucket in zip([0, *edges], np.split(values, edges), strict=True):
            kept |= {int(start + bucket.argmin()), int(start + bucket.argmax())}
        steps = steps[sorted(kept)]
        values = values[sorted(kept)]
    gaps = np.flatnonzero(np.diff(steps) > max(1, 2 * width)) + 1
    return Curve(np.insert(steps, gaps, steps[gaps]), np.insert(values, gaps, np.nan))


@dataclass(frozen=True)
class _Scale:
    """An axis for values of any sign and size. A "signed log" is linear within `10 ** unit` of 0.

    Matplotlib's own logarithmic axes overflow near the largest floats, and label ticks with
    mathtext.
    """

    kind: Literal["linear", "log", "signed log"]
    unit: int = 0

    def heights(self, values: Floats) -> Floats:
        if self.kind == "linear":
            return values
        if self.kind == "log":
            return np.log10(values)
        size = np.abs(values)
        outer = np.log10(size) - self.unit + 1
        return np.sign(values) * np.where(outer < 1, size / 10.0**self.unit, outer)

    def ticks(self, low: float, high: float) -> dict[float, str]:
        """For an axis that is not linear: the labels at heights between `low` and `high`."""
        stride = max(1, math.ceil((high - low) / _TICKS))
        whole = range(math.ceil(low / stride) * stride, math.floor(high) + 1, stride)
        if self.kind == "log":
            return {height: _power(height) for height in whole}
        return {h: "-" * (h < 0) + _power(abs(h) - 1 + self.unit) if h else "0" for h in whole}


def _fitting(values: Floats) -> _Scale:
    known = values[np.isfinite(values)]
    sizes = np.abs(known[known != 0])
    if not sizes.size:
        return _Scale("linear")
    positive = bool((known > 0).all())
    # Values that cross zero come close to it by chance, which is no reason for a wide axis.
    small = np.quantile(sizes, 0.5 if (known < 0).any() else 0.1, method="lower")
    if sizes.max() / _WIDE < small and 1 / _EXTREME < sizes.max() < _EXTREME:
        return _Scale("linear")
    return (
        _Scale("log") if positive else _Scale("signed log", max(-300, math.floor(np.log10(small))))
    )


def _power(exponent: int) -> str:
    return f"{10.0**exponent:g}" if -4 < exponent < 4 else f"1e{exponent}"


def course(
    curves: Mapping[str, Curve], incidents: Sequence[Incident], first: int, last: int
) -> str:
    """A panel for each curve, from step `first` to step `last`, with the incidents marked."""
    width = max(1.0, (last - first) / _BUCKETS)
    shown = [incident for incident in incidents if first <= incident.step <= last]
    with _style():
        figure, panels = _figure(len(curves), first, last)
        for axes, (label, whole) in zip(panels, curves.items(), strict=True):
            part = whole.between(first, last)
            scale = _fitting(part.values)
            steps, values = _thinned(part, width)
            _line(axes, Curve(steps, scale.heights(values)))
            low, high = axes.get_ylim()
            axes.set_ylim(low - _RUG * (high - low), high)
            _label(axes, label, scale)
            _mark(axes, shown, width)
        return _svg(figure)


def norms(ranked: Sequence[Curve], others: Sequence[Curve], first: int, last: int) -> str:
    """`ranked` take the palette's colours in order."""
    scale = _fitting(np.concatenate([curve.values for curve in (*ranked, *others)]))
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


def _label(axes: Axes, label: str, scale: _Scale) -> None:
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
