"""The iterators, host generators and counters that a JAX loop has saved with its state."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

from lastgood.core.options import check_extra
from lastgood.flax.codec import Codec
from lastgood.runtime import streams
from lastgood.runtime.capture import Entry, RandomStream
from lastgood.runtime.held import held

T = TypeVar("T")

_PLAIN = Codec()


class _ExtraState(RandomStream):
    """The state of one object, through its own getter and setter."""

    __slots__ = ()

    def read(self) -> Any:
        return copy.deepcopy(self._get())

    def holds(self, value: Any) -> bool:
        return bool(_PLAIN.encode(self.name, self._get()) == _PLAIN.encode(self.name, value))

    def write(self, value: Any) -> None:
        self._set(copy.deepcopy(value))


class Extra:
    """The objects in `Guard(extra=...)`. Like the data, they move on through a rollback.

    Attributes:
        codec: For their states. It knows the classes in the guard's state, once there is one.
        dicts: Those of them that are dicts.
        entries: Those of all but the dicts.
        generators: The random ones, with text for their states.
        sources: The states of all but the dicts, at the end of the last attempt. The loop may have
            drawn another batch since.
    """

    def __init__(self, objects: Mapping[str, Any] | None) -> None:
        self._objects = check_extra(objects, example='{"data": iterator}')
        found = (streams.of(name, value) for name, value in self._objects.items())
        self.generators = [streams.as_text(stream) for stream in found if stream]
        self.dicts = {name: v for name, v in self._objects.items() if isinstance(v, dict)}
        self.entries = [_entry(n, v) for n, v in self._objects.items() if n not in self.dicts]
        self._held_dicts: dict[str, Any] = {}
        self.codec = _PLAIN
        self.sources = self.capture()
        self.dump()

    def holding_dicts(self, batches: Iterator[T]) -> Iterator[T]:
        """What the loop counts after it has drawn a batch belongs to that batch's step.

        So until `release_dicts`, `dump` gives the dicts as they were at the first draw.
        """
        for batch in batches:
            self._held_dicts = self._hold_dicts()
            yield batch

    def release_dicts(self) -> None:
        self._held_dicts = {}

    def hold(self) -> dict[str, Any]:
        """All that `dump` would give now, for `go_back`."""
        return self._hold_dicts() | self.sources

    def go_back(self, states: dict[str, Any]) -> None:
        """Has `dump` give these states. The objects stay as they are."""
        self.sources = states

    def _hold_dicts(self) -> dict[str, Any]:
        return self._held_dicts or {name: held(own) for name, own in self.dicts.items()}

    def has(self, value: object) -> bool:
        return any(value is own for own in self._objects.values())

    def capture(self) -> dict[str, Any]:
        """The states of the iterators and generators now."""
        return {entry.name: entry.read() for entry in self.entries}

    def rewind(self, but: Sequence[object]) -> None:
        """Puts the iterators and generators back to `sources`, except for these."""
        for entry in self.entries:
            if not any(entry.owner is other for other in but):
                entry.write(self.sources[entry.name])

    def dump(self) -> dict[str, Any]:
        """All their states, as JSON can hold them."""
        states = self._objects | self._held_dicts | self.sources
        return {name: self.codec.encode(name, state) for name, state in states.items()}

    def load(self, stored: Mapping[str, Any]) -> list[str]:
        """Returns the names of the objects for which there is no state."""
        live = self._objects | self.sources
        for name in stored.keys() & self._objects.keys():
            value = self.codec.decode(stored[name], live[name])
            if name in self.dicts:
                _refill(self.dicts[name], value)
            else:
                _entry(name, self._objects[name]).write(value)
        self.sources = self.capture()
        self.release_dicts()
        return [name for name in self._objects if name not in stored]


def _refill(own: dict[Any, Any], stored: Mapping[Any, Any]) -> None:
    """A list or dict that starts empty is filled in place, as the loop may hold it by a name."""
    for key, value in stored.items():
        empty: Any = own.get(key)
        if not (type(empty) is type(value) and isinstance(empty, list | dict) and not empty):
            own[key] = value
        elif isinstance(empty, list):
            empty.extend(value)
        else:
            MutableMapping.update(empty, value)  # a Counter's own would add


def is_stateful(value: object) -> bool:
    """Whether it is an object that `extra` could save."""
    try:
        _entry("", value)
    except TypeError:
        return isinstance(value, dict)
    return True


def _entry(name: str, value: Any) -> Entry:
    if stream := streams.of(name, value):
        return _ExtraState(name, value, stream.read, stream.write)
    for getter, setter in (("get_state", "set_state"), ("state_dict", "load_state_dict")):
        if hasattr(value, getter) and hasattr(value, setter):
            return _ExtraState(name, value, getattr(value, getter), getattr(value, setter))
    raise TypeError(
        f"`extra[{name!r}]` is a {type(value).__name__}, which cannot be resumed. Give a dict, a "
        "random generator, or an object with get_state and set_state, or with state_dict and "
        "load_state_dict."
    )
