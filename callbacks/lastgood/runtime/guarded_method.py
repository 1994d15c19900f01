"""What `wrap` returns for a bound method, so that it can be assigned in that method's place."""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class GuardedMethod:
    """A pickle or a copy of an object that holds it has the unguarded method."""

    def __init__(self, method: MethodType, guarded: Callable[..., Any]) -> None:
        functools.update_wrapper(self, method, updated=())
        self._method = method
        self._guarded = guarded

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._guarded(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._method.__func__, self._method.__self__)


def in_place_of(fn: Callable[..., Any], guarded: F) -> F:
    return cast(F, GuardedMethod(fn, guarded)) if inspect.ismethod(fn) else guarded
