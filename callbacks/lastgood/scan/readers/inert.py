"""Unpickles without running anything: each global that a pickle names becomes a stand-in."""

import pickle
import pickletools
from collections.abc import Callable, Iterable
from typing import IO, Any

from lastgood.scan.readers.contents import Unreadable

# Their results are used as classes, and the unpickler insists on a real class for that.
_CLASS_MAKERS = {
    "getattr",
    "_getattr",
    "_create_type",
    "_load_type",
    "_create_namedtuple",
    "_make_skeleton_class",
    "_make_skeleton_enum",
    "_class_setstate",
}


class StandIn:
    """Records what a pickle does to an object: its arguments, its state and its items."""

    module = ""
    name = ""
    args: tuple[Any, ...]
    state: Any
    items: list[tuple[Any, Any]]

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        if cls.name in _CLASS_MAKERS:
            return _stand_in("", "")
        self = super().__new__(cls)
        self.args = args
        self.state = None
        self.items = list(kwargs.items())
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> "StandIn":
        return StandIn(*args, **kwargs)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def append(self, value: Any) -> None:
        self[len(self.items)] = value

    def extend(self, values: Iterable[Any]) -> None:
        for value in values:
            self.append(value)

    add = append


class _Unpickler(pickle.Unpickler):
    """Gives a stand-in for every global."""

    def __init__(self, file: IO[bytes], persistent: Callable[[Any], Any]) -> None:
        super().__init__(file, encoding="latin1")
        self._persistent = persistent

    def find_class(self, module: str, name: str) -> type[StandIn]:
        return _stand_in(module, name)

    def persistent_load(self, saved: Any) -> Any:
        return self._persistent(saved)


def load(file: IO[bytes], persistent: Callable[[Any], Any] = StandIn) -> Any:
    try:
        _check_memo(file)
        return _Unpickler(file, persistent).load()
    except (Unreadable, OSError):
        raise
    except Exception as error:
        cause = str(error) or type(error).__name__
        raise Unreadable(f"its pickle is truncated or damaged: {cause}") from error


def fields(value: Any) -> dict[Any, Any]:
    """The items of a mapping or the attributes of an object. Anything else has none."""
    if isinstance(value, dict):
        return value
    if not isinstance(value, StandIn):
        return {}
    found = {}
    # An object with slots has a pair of dicts.
    for state in value.state if isinstance(value.state, tuple) else [value.state]:
        found.update(state if isinstance(state, dict) else {})
    return found | dict(value.items)


def lookup(value: Any, *keys: str) -> Any:
    for key in keys:
        value = fields(value).get(key)
    return value


def as_bytes(value: Any) -> bytes:
    """Protocol 2, which is torch's, writes bytes as a call that encodes a string."""
    while isinstance(value, StandIn):
        value = value.args[0] if value.args else b""
    return value.encode("latin1") if isinstance(value, str) else bytes(memoryview(value))


def as_shape(value: Any) -> tuple[int, ...]:
    """From a tuple or a `torch.Size`."""
    return tuple(value.args[0] if isinstance(value, StandIn) else value)


def _check_memo(file: IO[bytes]) -> None:
    """The unpickler fills a table up to any index that it meets: gigabytes, for one flipped bit."""
    start = file.tell()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        if opcode.name.endswith("PUT") and int(argument or 0) > count + 1:
            raise ValueError("it refers to more objects than it has")
    file.seek(start)


def _stand_in(module: str, name: str) -> type[StandIn]:
    return type("StandIn", (StandIn,), {"module": module, "name": name})
