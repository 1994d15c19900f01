"""The changes with which a failed step is run again, to learn what cures it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lastgood.diagnosis.provenance import Array, CallSite, OpLocation

Locate = Callable[[], OpLocation]

NARROW = ("float16", "bfloat16")

_HUGE = {"float16": 1e4}  # no weight is initialised so large
_HUGE_OTHERWISE = 1e6
_MARGINS = {"float16": 1e-3, "bfloat16": 1e-2}
_MARGIN_OTHERWISE = 1e-6
_TYPICAL = 0.02  # the size of a value where all others are zero too

# For a primitive, the operand that has a singular point, and where that may be.
_AWAY_FROM_ZERO = {"div": 1, "reciprocal": 0, "integer_pow": 0, "addcdiv": 2, "atan2": 1}
_ABOVE_ZERO = {"log": 0, "log2": 0, "log10": 0, "sqrt": 0, "rsqrt": 0, "pow": 0, "xlogy": 1}
_WITHIN_ONE = dict.fromkeys(("acos", "asin", "atanh", "erfinv", "erf_inv"), 0)
_OTHERS = dict.fromkeys(("log1p", "acosh", "logit"), 0)
SINGULAR_OPERAND = _AWAY_FROM_ZERO | _ABOVE_ZERO | _WITHIN_ONE | _OTHERS


class Widen(NamedTuple):
    """Computes in `dtype` whatever the step computes in a narrower one."""

    dtype: str


class Nudge(NamedTuple):
    """Keeps the operands of one call, and of its derivative, off their singular points."""

    call: CallSite


class FillNaN(NamedTuple):
    """Puts `value` in place of each NaN that one call makes."""

    call: CallSite
    value: float


class FromSnapshot(NamedTuple):
    """Starts from an earlier state, as the framework has copied it."""

    state: Any


class ResetWeights(NamedTuple):
    """Starts with small values in place of these weights' huge ones, or of all their zeros."""

    names: tuple[str, ...]


class HalveWeights:
    """Starts with half of each trained weight."""


class ZeroMoments:
    """Starts with zeros in the optimizer's state for each weight."""


class ShortenStep(NamedTuple):
    """Multiplies the learning rate of the updates within the step."""

    factor: float


class LiftRate:
    """Puts a tiny learning rate in place of one that is zero."""


class LineSearch:
    """Turns on the optimizer's line search."""


class Sighting(NamedTuple):
    """An element or a row among an operation's results."""

    location: OpLocation
    position: tuple[int, ...]
    value: float = 0.0


@dataclass
class CountedChange:
    """A change to the first `limit` items that a step makes. A replay fills in the other fields.

    Attributes:
        met: How many the step has made.
        last: The last one within the limit.
    """

    limit: float = math.inf
    met: int = 0
    last: Sighting | None = None


@dataclass
class Redraw(CountedChange):
    """Draws random numbers anew, but for the one at `kept`. Each `seed` gives other ones.

    The generators of Python and NumPy are seeded anew whatever the limit is.
    """

    seed: int = 0
    kept: int = -1

    def choose(self, shape: Sequence[int], value_at: Callable[..., Any], locate: Locate) -> Array:
        """Which elements of the step's next draw are to be replaced."""
        first = self.met
        self.met += math.prod(shape)
        chosen = np.zeros(self.met - first, bool)
        chosen[: int(max(0, min(self.limit, self.met) - first))] = True
        if first <= self.kept < self.met:
            chosen[self.kept - first] = False
        if first < self.limit <= self.met:
            at = tuple(map(int, np.unravel_index(int(self.limit) - 1 - first, shape)))
            self.last = Sighting(locate(), at, float(value_at(at).real))
        return chosen.reshape(shape)


@dataclass
class FillZeroRows(CountedChange):
    """Puts ordinary values into the activations' vectors that are all zeros. It counts results."""

    def filling(self, is_zero: Array, width: int, size: float, locate: Locate) -> Array | None:
        """The vector for the next result that has such rows, and whose values have that `size`."""
        self.met += 1
        if self.met > self.limit:
            return None
        self.last = Sighting(locate(), tuple(np.argwhere(is_zero)[0].tolist()))
        return (size or _TYPICAL) * np.random.default_rng(0).standard_normal(width)


StateChange = FromSnapshot | ResetWeights | HalveWeights | ZeroMoments
OptionChange = ShortenStep | LiftRate | LineSearch
Change = StateChange | OptionChange | Widen | Nudge | FillNaN | Redraw | FillZeroRows


class WeightPeak(NamedTuple):
    """A weight, and its value of the greatest magnitude."""

    name: str
    dtype: str
    value: float


class RunPast(NamedTuple):
    """What came before a bad step.

    Attributes:
        updates: How many have gone into the state. None if that is not known.
        snapshot_step, snapshot: The newest copy of a state with fewer, if one can be tried.
    """

    updates: int | None = None
    snapshot_step: int = 0
    snapshot: Any = None


@dataclass
class Outcomes:
    """Whether each experiment has made the step finite. None for those that were not made.

    Attributes:
        step: The step that they were made on, if that is an earlier one.
        wider: For the dtype `wide_dtype`.
        weight: One whose values alone make the step fail.
        zero_row: Where the vector of zeros that does so is made.
        idle_weight: One that the update has spoilt, although its gradient is all zeros.
        overshot: The optimizer whose updates within the step make it fail.
        draw: The fewest new draws that cure it. It has no `last` if Python or NumPy makes them.
        draw_is_alone: That last one fails the step, whatever else is drawn.
    """

    step: int | None = None
    without_rows: bool | None = None
    wider: bool | None = None
    wide_dtype: str = "float32"
    nudged: bool | None = None
    from_snapshot: bool | None = None
    snapshot_step: int = 0
    weight: WeightPeak | None = None
    zero_row: Sighting | None = None
    zero_moments: bool | None = None
    lifted_rate: bool | None = None
    idle_weight: str | None = None
    overshot: str | None = None
    line_search: bool | None = None
    shorter_step: bool | None = None
    scaled_inputs: bool | None = None
    halved_weights: bool | None = None
    redrawn: bool | None = None
    draw: Redraw | None = None
    draw_is_alone: bool = False

    @property
    def blames_optimizer(self) -> bool:
        return bool(self.overshot or self.lifted_rate or self.zero_moments)


def huge_value(dtype: str) -> float:
    return _HUGE.get(dtype, _HUGE_OTHERWISE)


def reset(values: Array, dtype: str) -> Array:
    """A weight's values, as `ResetWeights` leaves them."""
    small = _TYPICAL * np.random.default_rng(0).standard_normal(values.shape)
    return np.where(np.abs(values) >= huge_value(dtype) if values.any() else True, small, values)


def margin(dtype: str) -> float:
    """How far from a singular point `Nudge` keeps an operand."""
    return _MARGINS.get(dtype, _MARGIN_OTHERWISE)


def nudged(primitive: str, values: Array, dtype: str) -> Array:
    """The values of a primitive's `SINGULAR_OPERAND`, kept off its singular point."""
    gap = margin(dtype)
    if primitive in _AWAY_FROM_ZERO:
        return np.where(np.abs(values) < gap, np.copysign(gap, values), values)
    bounds = {"log1p": (gap - 1, math.inf), "acosh": (1 + gap, math.inf), "logit": (gap, 1 - gap)}
    default = (gap - 1, 1 - gap) if primitive in _WITHIN_ONE else (gap, math.inf)
    return np.asarray(np.clip(values, *bounds.get(primitive, default)))
