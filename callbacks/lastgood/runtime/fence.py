"""Stand-ins that stop a rerun before it uses what could not be put back.

An iterator cannot be rewound. To restore a queue, or an object that another thread works on, would
lose that thread's work.
"""

import functools
import io
import queue
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from multiprocessing import connection, process, queues
from types import BuiltinMethodType, MethodType, MethodWrapperType
from typing import Any, Self

_WORKERS = (threading.Thread, Executor, process.BaseProcess, connection.Connection, socket.socket)
_QUEUES = (queue.Queue, queue.SimpleQueue, queues.Queue, queues.SimpleQueue)
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)
_MAX_TUPLE = 64  # items of a tuple in which an iterator is looked for

NEVER_WALKED = (*_WORKERS, *_LOCKS, threading.Event, threading.local, io.IOBase)


class Fenced(BaseException):
    """Leaves a rerun that has come to a stand-in. Its argument is the name of the original."""


def is_consumed(value: object) -> bool:
    """Whether to use it is to take something that cannot be given back."""
    if issubclass(type(value), io.IOBase):
        file: Any = value
        return not file.closed and file.readable() and not file.writable()
    return issubclass(type(value), (Iterator, Executor, connection.Connection, *_QUEUES))


def owns_a_worker(attributes: Iterable[object]) -> bool:
    """Whether these are the attributes of an object that has a thread or a process."""
    # A pool's workers are in a list, and one of them tells.
    firsts = (v[0] if type(v) in (list, tuple) and v else v for v in attributes)  # type: ignore[index]
    return any(issubclass(type(value), _WORKERS) for value in firsts)


def holds_a_lock(attributes: Iterable[object]) -> bool:
    return any(issubclass(type(value), _LOCKS) for value in attributes)


def parts_of(value: Any) -> list[Any]:
    """What a value leads to that cannot be rebound: a method's object, or a tuple's items."""
    kind = type(value)
    if kind in (MethodType, BuiltinMethodType, MethodWrapperType):
        return [value.__self__]
    if issubclass(kind, functools.partial):
        return [value.func, *value.args]
    return list(value) if issubclass(kind, tuple) and len(value) <= _MAX_TUPLE else []


class RerunFence:
    """Makes the stand-ins of one rerun. They stop only its thread, and only within its block.

    Args:
        is_fenced: Says which objects need a stand-in.
    """

    def __init__(self, is_fenced: Callable[[object], bool]) -> None:
        self._is_fenced = is_fenced
        self._thread: int | None = None

    def __enter__(self) -> Self:
        self._thread = threading.get_ident()
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread = None

    def around(self, name: str, value: Any) -> Any:
        """`value`, or what takes its place in a rerun."""
        if self._is_fenced(value):
            return _Gatekeeper(functools.partial(self._admit, name, value), type(value))
        parts = parts_of(value)
        fenced = [self.around(name, part) for part in parts]
        if all(new is old for new, old in zip(fenced, parts, strict=True)):
            return value
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(fenced)
        return _Gatekeeper(functools.partial(self._admit, name, value), type(value))

    def _admit(self, name: str, original: object) -> object:
        if threading.get_ident() == self._thread:
            raise Fenced(name)
        return original


def _passing(method: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self.__getattr__(method)(*args, **kwargs)


class _Gatekeeper:
    """Passes every use on to what `admit` gives, which raises within the rerun."""

    __slots__ = ("_admit", "_kind")

    def __init__(self, admit: Callable[[], object], kind: type) -> None:
        object.__setattr__(self, "_admit", admit)
        object.__setattr__(self, "_kind", kind)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._admit(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._admit(), name, value)

    def __bool__(self) -> bool:
        return True

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    __next__ = _passing("__next__")
    __iter__ = _passing("__iter__")
    __call__ = _passing("__call__")
    __len__ = _passing("__len__")
    __contains__ = _passing("__contains__")
    __getitem__ = _passing("__getitem__")
    __setitem__ = _passing("__setitem__")
    __delitem__ = _passing("__delitem__")
    __enter__ = _passing("__enter__")
    __exit__ = _passing("__exit__")
