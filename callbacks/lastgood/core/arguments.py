"""Checks on arguments, with errors that name the argument."""

import math
from collections.abc import Iterable
from numbers import Integral, Real


def count(name: str, value: object, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"`{name}` must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"`{name}` must be {least} or more, not {value}.")
    return int(value)


def fraction(name: str, value: object, *, zero: bool) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"`{name}` must be a number, not {value!r}.")
    number = float(value)
    if not (0 < number <= 1 or (zero and number == 0)):
        raise ValueError(f"`{name}` must be in {'[' if zero else '('}0, 1], not {value}.")
    return number


def positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"`{name}` must be a number, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"`{name}` must be above 0 and finite, not {value}.")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"`{name}` must be True or False, not {value!r}.")
    return value


def patterns(name: str, value: object) -> tuple[str, ...]:
    """One string is one pattern: its letters would each match something, or everything."""
    found = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(pattern, str) for pattern in found):
        raise TypeError(f"`{name}` takes fnmatch patterns, such as ['cache.*'], not {value!r}.")
    return found
