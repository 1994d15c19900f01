"""Names what has gone first in a run that is rolled back, from its state before and after."""

from collections.abc import Sequence
from typing import NamedTuple

from lastgood.core.stats import WeightNorm

LEAST_MOMENT = 1e-12  # a first moment whose square float32 still holds, with room to spare

_NOTABLE = 2  # a factor, by which a rate or a matrix has grown


class Vitals(NamedTuple):
    """A state's greatest learning rate, if that is known, and its weights' norms."""

    rate: float | None
    norms: Sequence[WeightNorm]


def of_rollback(abandoned: Vitals, restored: Vitals) -> list[str]:
    found = []
    if abandoned.rate and restored.rate and abandoned.rate >= _NOTABLE * restored.rate:
        found.append(
            f"the learning rate had risen from {restored.rate:.3g} to {abandoned.rate:.3g}"
        )
    before = {norm.name: norm.value for norm in restored.norms if norm.ndim > 1 and norm.value}
    growths = [(n.value / before[n.name], n.name) for n in abandoned.norms if n.name in before]
    growth, name = max((pair for pair in growths if pair[0] >= _NOTABLE), default=(0.0, ""))
    if name:
        found.append(f"{name} had grown most, {growth:.3g}-fold")
    return found


def impossible_moments(name: str, count: int) -> str:
    return (
        f"{name} is zero or negative in {count:,} places where the first moment is not zero, as "
        "when moments have been stored in float16. Each such weight takes huge steps. Load the "
        "optimizer's state in float32, or start it afresh"
    )
