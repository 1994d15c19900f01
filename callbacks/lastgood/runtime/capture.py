"""`Capture`: a copy of some entries of the state, and the kinds of entry that Python itself has.

Undo, snapshots and reruns are all captures. An entry is restored in place, since other objects may
refer to it, and is written only if it differs, since another thread may be reading it.
"""

import zlib
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from operator import is_
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

SAMPLED = 4096  # elements of an array that is too large to read whole


class Entry(ABC):
    """A part of the state that can change in place.

    Attributes:
        name: The way to it from a root, for a message.
        owner: The object that changes.
    """

    __slots__ = ("name", "owner")

    def __init__(self, name: str, owner: Any) -> None:
        self.name = name
        self.owner = owner

    @abstractmethod
    def read(self) -> Any:
        """A copy of what it holds."""

    @abstractmethod
    def holds(self, value: Any) -> bool:
        """Whether it is still as `read` found it."""

    @abstractmethod
    def write(self, value: Any) -> None:
        """Puts back what `read` gave, and leaves that fit to be put back again."""

    def restore(self, value: Any) -> bool:
        """Writes `value` if it has to, and says whether it did."""
        changed = not self.holds(value)
        if changed:
            self.write(value)
        return changed

    def describe_change(self, value: Any) -> str:
        """The name of what differs from `value`."""
        return self.name


class Capture:
    """Entries, and the values that they had when it was made. It can be restored many times."""

    __slots__ = ("saved",)

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.saved = [(entry, entry.read()) for entry in entries]

    def __add__(self, other: "Capture") -> "Capture":
        """Both. Where they share an entry, `other` is restored last, and so prevails."""
        both = Capture()
        both.saved = self.saved + other.saved
        return both

    @property
    def entries(self) -> list[Entry]:
        return [entry for entry, _ in self.saved]

    def restore(self) -> list[Entry]:
        """Returns the entries that had changed."""
        return [entry for entry, value in self.saved if entry.restore(value)]

    def of(self, entries: Iterable[Entry]) -> "Capture":
        """The part of it that has these entries."""
        chosen = set(entries)
        part = Capture()
        part.saved = [(entry, value) for entry, value in self.saved if entry in chosen]
        return part

    def differences(self) -> dict[Entry, str]:
        """The entries that are no longer as they were, each with the name of what has changed."""
        return {e: e.describe_change(value) for e, value in self.saved if not e.holds(value)}


class Bindings(Entry):
    """Names and the objects that they are bound to: a dict's items, or an object's attributes."""

    __slots__ = ()

    def read(self) -> dict[Any, Any]:
        owner = self.owner
        # A subclass's own methods may be lazy, or refuse.
        return owner.copy() if type(owner) is dict else dict(self._base().items(owner))

    def holds(self, value: dict[Any, Any]) -> bool:
        now = self.read()
        return _are_the_same([*now, *now.values()], [*value, *value.values()])

    def write(self, value: dict[Any, Any]) -> None:
        now = self.read()
        kept = [key for key in now if key in value]
        in_order = _are_the_same(kept, list(value)[: len(kept)])
        for key in now:
            if not (in_order and key in value):
                self._unbind(key)
        for key, bound in value.items():
            if not (in_order and key in now and now[key] is bound):
                self._bind(key, bound)

    def describe_change(self, value: dict[Any, Any]) -> str:
        now = self.read()
        changed = (k for k in (*now, *value) if now.get(k, self) is not value.get(k, self))
        return self.name_of(next(changed, ""))

    def name_of(self, key: object) -> str:
        return ".".join(filter(None, (self.name, key if isinstance(key, str) else "*")))

    def _base(self) -> Any:
        return OrderedDict if isinstance(self.owner, OrderedDict) else dict

    def _bind(self, key: Any, value: object) -> None:
        self._base().__setitem__(self.owner, key, value)

    def _unbind(self, key: Any) -> None:
        self._base().__delitem__(self.owner, key)


class Globals(Bindings):
    """Those of a module's globals that some functions name."""

    __slots__ = ("names",)

    def __init__(self, owner: dict[str, Any]) -> None:
        super().__init__("", owner)
        self.names: list[str] = []

    def read(self) -> dict[Any, Any]:
        owner = self.owner
        return {name: owner[name] for name in self.names if name in owner}


class Attributes(Bindings):
    """Attributes that are in no `__dict__` of their owner's: slots, and those of a class."""

    __slots__ = ("_names", "_setter")

    def __init__(self, name: str, owner: object, names: Sequence[str]) -> None:
        super().__init__(name, owner)
        self._names = names
        self._setter: Any = type if isinstance(owner, type) else object  # a dataclass may be frozen

    def read(self) -> dict[Any, Any]:
        found = {}
        for name in self._names:
            try:
                found[name] = self._setter.__getattribute__(self.owner, name)
            except (AttributeError, ValueError):  # a slot or a cell that is empty
                continue
        return found

    def _bind(self, key: Any, value: object) -> None:
        self._setter.__setattr__(self.owner, key, value)

    def _unbind(self, key: Any) -> None:
        self._setter.__delattr__(self.owner, key)


class Cell(Attributes):
    """A variable of a closure."""

    __slots__ = ()

    def __init__(self, name: str, owner: object) -> None:
        super().__init__(name, owner, ["cell_contents"])

    def name_of(self, key: object) -> str:
        return self.name


class Items(Entry):
    """The items of a list, a deque or a set."""

    __slots__ = ()

    def read(self) -> list[Any]:
        return list(self._base().__iter__(self.owner))

    def holds(self, value: list[Any]) -> bool:
        now = self.read()
        if isinstance(self.owner, set):
            return set(map(id, now)) == set(map(id, value))
        return _are_the_same(now, value)

    def write(self, value: list[Any]) -> None:
        base = self._base()
        base.clear(self.owner)
        (base.update if base is set else base.extend)(self.owner, value)

    def _base(self) -> Any:
        owner = self.owner
        return list if isinstance(owner, list) else deque if isinstance(owner, deque) else set


class Length(Entry):
    """A container that is too long to copy. Only what is appended to a list can be taken back."""

    __slots__ = ()

    def read(self) -> int:
        return len(self.owner)

    def holds(self, value: int) -> bool:
        return len(self.owner) == value

    def write(self, value: int) -> None:
        if isinstance(self.owner, list):
            del self.owner[value:]


class RandomStream(Entry):
    """A random generator, with the functions that get and set its state."""

    __slots__ = ("_get", "_set")

    def __init__(
        self, name: str, owner: object, get: Callable[[], Any], put: Callable[[Any], object]
    ) -> None:
        super().__init__(name, owner)
        self._get = get
        self._set = put

    def read(self) -> Any:
        return self._get()

    def holds(self, value: Any) -> bool:
        return _as_plain(self._get()) == _as_plain(value)

    def write(self, value: Any) -> None:
        self._set(value)


class Values(Entry):
    """The values in an array. This class is for NumPy's, and a framework derives its own.

    Attributes:
        read_as: What `read` gives. A digest shows a change but cannot take it back, and a mark is
            the digest of a sample.
    """

    __slots__ = ("read_as",)

    def __init__(self, name: str, owner: Any) -> None:
        super().__init__(name, owner)
        self.read_as: Literal["copy", "digest", "mark"] = "copy"

    @property
    def nbytes(self) -> int:
        return int(self.owner.nbytes)

    def read(self) -> Any:
        return getattr(self, self.read_as)()

    def holds(self, value: Any) -> bool:
        return self.equals(value) if self.read_as == "copy" else self.read() == value

    def write(self, value: Any) -> None:
        if self.read_as == "copy":
            self.put(value)

    def digest(self) -> int:
        return zlib.crc32(_bytes_of(self.owner).data)

    def mark(self) -> int:
        return zlib.crc32(self.owner.flat[:: self.owner.size // SAMPLED + 1].tobytes())

    def copy(self) -> Any:
        return np.array(self.owner)

    def equals(self, copy: Any) -> bool:
        return np.array_equal(_bytes_of(self.owner), _bytes_of(copy))

    def put(self, copy: Any) -> None:
        with suppress(ValueError):  # it has another shape now, which `holds` goes on to show
            np.copyto(self.owner, copy)


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _are_the_same(now: Sequence[object], before: Sequence[object]) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))


def _as_plain(state: Any) -> object:
    """A generator's state, with lists in place of its arrays."""
    if isinstance(state, dict):
        return {key: _as_plain(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state
