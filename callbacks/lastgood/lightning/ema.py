"""Finds averages of the weights that callbacks, or the module's plain attributes, keep.

They are known by name. Going by content would also rewind a callback that merely records weights.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

_AVERAGE = frozenset(
    ["ema", "swa", "shadow", "shadows", "avg", "average", "averaged", "averaging", "polyak"]
)
_COUNT = frozenset(["n", "num", "count", "updates"])


def find(trainer: Any) -> list[tuple[Any, str]]:
    module = trainer.lightning_module
    found = list(_in(module, module, whole=False))
    for callback in trainer.callbacks:
        found += _in(callback, module, whole=_says(type(callback).__name__, _AVERAGE))
    return found


def keepers(trainer: Any) -> list[Any]:
    """The callbacks that keep one."""
    module = trainer.lightning_module
    named = ((c, _says(type(c).__name__, _AVERAGE)) for c in trainer.callbacks)
    return [callback for callback, whole in named if any(_in(callback, module, whole))]


def _in(owner: Any, module: nn.Module, whole: bool, top: bool = True) -> Iterator[tuple[Any, str]]:
    """`whole` is set if `owner` itself is named as an average."""
    attributes = vars(owner)
    for name, named in _candidates(tuple(attributes), tuple(map(type, attributes.values())), whole):
        if (value := attributes[name]) is module:
            continue
        if _holds_tensors(value) or (type(value) is int and _says(name, _COUNT)):
            yield owner, name
        elif top and named and hasattr(value, "__dict__") and not callable(value):
            yield from _in(value, module, whole=True, top=False)


@functools.lru_cache(64)
def _candidates(
    names: tuple[str, ...], kinds: tuple[type, ...], whole: bool
) -> list[tuple[str, bool]]:
    """The attributes that may be part of an average, and whether each is named as one."""
    pairs = zip(names, kinds, strict=True)
    named = ((n, _says(n, _AVERAGE) or _says(kind.__name__, _AVERAGE)) for n, kind in pairs)
    return [(name, says) for name, says in named if says or whole]


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, dict | list):
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        return isinstance(first, Tensor)
    return isinstance(value, Tensor | nn.Module)


@functools.cache
def _says(name: str, words: frozenset[str]) -> bool:
    return any(w.lower() in words for w in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))
