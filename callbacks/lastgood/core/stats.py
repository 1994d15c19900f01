"""The numbers that describe one finite step."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# The names of a step's statistics, as messages give them. They are also keys in checkpoints.
LOSS = "loss"
GRADIENT_NORM = "gradient norm"
OPTIMIZER_STATE_NORM = "optimizer state's norm"
WEIGHT_NORM = "weights' norm"

ROUNDING = 2e-3  # the share by which a loss may vary, from kernels that sum in any order

# The statistics that a front end could measure, under the names above.
StepStats = Mapping[str, float]


class WeightNorm(NamedTuple):
    """The norm of one trained weight, and that of its latest gradient if that is known."""

    name: str
    ndim: int
    value: float
    gradient: float | None = None


def mean_norm(norms: Sequence[WeightNorm]) -> float:
    """The geometric mean of the weights' norms, or 0 if there are none.

    In a plain norm, one large embedding would hide the rest. Biases begin at zero, so their growth
    means nothing, and they count only where there is no matrix.
    """
    usable = [norm for norm in norms if 0 < norm.value < math.inf]
    matrices = [norm for norm in usable if norm.ndim > 1]
    logs = [math.log(norm.value) for norm in matrices or usable]
    return math.exp(sum(logs) / len(logs)) if logs else 0.0
