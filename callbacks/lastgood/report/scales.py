"""An axis for values of any sign and size.

Matplotlib's own logarithmic axes overflow near the largest floats, and label ticks with mathtext.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lastgood.report.series import Floats

_WIDE = 30.0  # the ratio of the largest value to a small one, beyond which a linear axis hides most
_EXTREME = 1e100
_TICKS = 6


@dataclass(frozen=True)
class Scale:
    """A "signed log" axis is linear within `10 ** unit` of zero."""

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


def fitting(values: Floats) -> Scale:
    known = values[np.isfinite(values)]
    sizes = np.abs(known[known != 0])
    if not sizes.size:
        return Scale("linear")
    positive = bool((known > 0).all())
    # Values that cross zero come close to it by chance, which is no reason for a wide axis.
    small = np.quantile(sizes, 0.5 if (known < 0).any() else 0.1, method="lower")
    if sizes.max() / _WIDE < small and 1 / _EXTREME < sizes.max() < _EXTREME:
        return Scale("linear")
    return Scale("log") if positive else Scale("signed log", max(-300, math.floor(np.log10(small))))


def _power(exponent: int) -> str:
    return f"{10.0**exponent:g}" if -4 < exponent < 4 else f"1e{exponent}"
