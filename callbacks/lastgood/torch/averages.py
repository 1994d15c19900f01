"""Finds averages of the weights that callbacks, or the module's plain attributes, keep.

They are known by name. Going by content would also rewind a callback that merely records weights.
"""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import TypeVar

from torch import Tensor, nn

T = TypeVar("T")

AVERAGE = frozenset(
    ["ema", "swa", "shadow", "shadows", "avg", "average", "averaged", "averaging", "polyak"]
)
_COUNT = frozenset(["n", "num", "count", "updates"])


def find(module: nn.Module, callbacks: Iterable[object]) -> list[tuple[object, str]]:
    """Each average, as its owner and the name of the attribute."""
    found = list(_averages_in(module, module, is_average=False))
    return found + [pair for callback in callbacks for pair in _in_callback(callback, module)]


def callbacks_with_average(module: nn.Module, callbacks: Iterable[T]) -> list[T]:
    return [callback for callback in callbacks if any(_in_callback(callback, module))]


def _in_callback(callback: object, module: nn.Module) -> Iterator[tuple[object, str]]:
    return _averages_in(callback, module, is_average=has_word(type(callback).__name__, AVERAGE))


def _averages_in(
    owner: object, module: nn.Module, is_average: bool, outermost: bool = True
) -> Iterator[tuple[object, str]]:
    """`is_average` is set if `owner` itself is named as an average."""
    attributes = vars(owner)
    for name, named in _candidates(
        tuple(attributes), tuple(map(type, attributes.values())), is_average
    ):
        value = attributes[name]
        if value is module:
            continue
        if _holds_tensors(value) or (type(value) is int and has_word(name, _COUNT)):
            yield owner, name
        elif outermost and named and hasattr(value, "__dict__") and not callable(value):
            yield from _averages_in(value, module, is_average=True, outermost=False)


@functools.lru_cache(64)
def _candidates(
    names: tuple[str, ...], kinds: tuple[type, ...], is_average: bool
) -> list[tuple[str, bool]]:
    """The attributes that may be part of an average, and whether each is named as one."""
    pairs = zip(names, kinds, strict=True)
    named = ((n, has_word(n, AVERAGE) or has_word(kind.__name__, AVERAGE)) for n, kind in pairs)
    return [(name, says) for name, says in named if says or is_average]


def _holds_tensors(value: object) -> bool:
    if isinstance(value, dict | list):
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        return isinstance(first, Tensor)
    return isinstance(value, Tensor | nn.Module)


@functools.cache
def has_word(name: str, words: frozenset[str]) -> bool:
    return any(w.lower() in words for w in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))
