"""Wraps methods of single objects, and takes the wrappers off again."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Calls to `owner.name(...)` become `around(original, ...)`."""
        original = getattr(owner, name)

        # A bound method with the original's attributes, as an LR scheduler expects of `step`.
        @functools.wraps(getattr(original, "__func__", original))
        def method(_: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._made:
                return original(*args, **kwargs)
            return around(original, *args, **kwargs)

        wrapper = MethodType(method, owner)
        self._made.append((owner, name, vars(owner).get(name, _ABSENT), wrapper))
        setattr(owner, name, wrapper)

    def remove(self) -> None:
        """A wrapper that somebody has wrapped in turn stays, and passes its calls through."""
        while self._made:
            owner, name, previous, wrapper = self._made.pop()
            if vars(owner).get(name) is not wrapper:
                continue
            if previous is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)
