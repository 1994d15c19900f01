"""A run's hyper-parameters as plain values by name, which a resume compares."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from lastgood.core import arguments

Settings = dict[str, Any]

LR = "lr"  # the base learning rate of the first parameter group


def check_rate(name: str, value: object) -> float | None:
    return None if value is None else arguments.positive(name, value)


def differ(one: object, other: object) -> bool:
    """Rounding, as in a rate that was scaled, is no difference."""
    if isinstance(one, Real) and isinstance(other, Real):
        return not math.isclose(one, other, rel_tol=1e-6) and repr(one) != repr(other)
    return one != other


def changed(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """The names that both have, with other values."""
    return [name for name in given if name in stored and differ(stored[name], given[name])]
