"""Experiments that change many values of a step, and then ever fewer, to find the one at fault."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from lastgood.diagnosis.provenance import Array, OpLocation

_TYPICAL = 0.02  # the size of a value where all others are zero too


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

    def choose(
        self, shape: tuple[int, ...], values: Callable[[], Array], locate: Callable[[], OpLocation]
    ) -> Array:
        """Which elements of the step's next draw are to be replaced."""
        first = self.met
        self.met += math.prod(shape)
        chosen = np.zeros(self.met - first, bool)
        chosen[: int(max(0, min(self.limit, self.met) - first))] = True
        if first <= self.kept < self.met:
            chosen[self.kept - first] = False
        if first < self.limit <= self.met:
            at = tuple(map(int, np.unravel_index(int(self.limit) - 1 - first, shape)))
            self.last = Sighting(locate(), at, float(values()[at].real))
        return chosen.reshape(shape)


@dataclass
class FillZeroRows(CountedChange):
    """Puts ordinary values into the activations' vectors that are all zeros. It counts results."""

    def filling(
        self, is_zero: Array, width: int, size: float, locate: Callable[[], OpLocation]
    ) -> Array | None:
        """The vector for the next result that has such rows, and whose values have that `size`."""
        self.met += 1
        if self.met > self.limit:
            return None
        self.last = Sighting(locate(), tuple(np.argwhere(is_zero)[0].tolist()))
        return (size or _TYPICAL) * np.random.default_rng(0).standard_normal(width)


class DrawAtFault(NamedTuple):
    """A random draw without which the step is finite.

    Attributes:
        sighting: None if no operation has made it, but a generator of Python's or NumPy's.
        is_alone: That one value fails the step, whatever else is drawn.
    """

    sighting: Sighting | None
    is_alone: bool = False


C = TypeVar("C", Redraw, FillZeroRows)


def draw_at_fault(passing: Redraw, cures: Callable[[Redraw], bool | None]) -> DrawAtFault:
    least = least_change(passing, cures, fails_at=-1)
    if least.last is None:
        return DrawAtFault(None)
    all_others = Redraw(seed=passing.seed, kept=int(least.limit) - 1)
    return DrawAtFault(least.last, cures(all_others) is False)


def least_change(whole: C, cures: Callable[[C], bool | None], fails_at: int = 0) -> C:
    """Of a change that cures the step, the one with the lowest limit that still does."""
    least = None
    low = fails_at
    high = whole.met + 1
    while high - low > 1:
        limit = (low + high) // 2
        change = replace(whole, limit=limit, met=0, last=None)
        if cures(change):
            least, high = change, limit
        else:
            low = limit
    return least or whole
