"""The iterators, host generators and counters that a JAX loop has saved with its state."""

import base64
import copy
import random
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, MutableMapping
from functools import partial
from itertools import chain, repeat
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx
from flax.core import FrozenDict

from lastgood.flax import pytree
from lastgood.flax.capture import HostArray, from_host
from lastgood.flax.leaves import is_float, is_global, is_key, sharding_of
from lastgood.runtime.capture import Entry, RandomStream
from lastgood.runtime.held import held

T = TypeVar("T")

_KEPT_CLASSES = (Counter, defaultdict, OrderedDict)


class _ExtraState(RandomStream):
    """The state of one object, through its own getter and setter."""

    __slots__ = ()

    def read(self) -> Any:
        return copy.deepcopy(self._get())

    def holds(self, value: Any) -> bool:
        return bool(_encode(self.name, self._get()) == _encode(self.name, value))

    def write(self, value: Any) -> None:
        self._set(copy.deepcopy(value))


class Extra:
    """The objects in `Guard(extra=...)`. Like the data, they move on through a rollback.

    Attributes:
        dicts: Those of them that are dicts.
        entries: Those of all but the dicts.
        sources: The states of all but the dicts, at the end of the last attempt. The loop may have
            drawn another batch since.
    """

    def __init__(self, objects: Mapping[str, Any] | None) -> None:
        if not isinstance(objects, Mapping | None):
            raise TypeError(
                f'`extra` must be a dict, such as {{"data": iterator}}, not {objects!r}.'
            )
        self._objects = dict(objects or {})
        for name in self._objects:
            if not isinstance(name, str):
                raise TypeError(f"The keys of `extra` must be names, not {name!r}.")
        self.dicts = {name: v for name, v in self._objects.items() if isinstance(v, dict)}
        self.entries = [_entry(n, v) for n, v in self._objects.items() if n not in self.dicts]
        self._held_dicts: dict[str, Any] = {}
        self.sources = self.capture()
        self.dump()

    def holding_dicts(self, batches: Iterator[T]) -> Iterator[T]:
        """What the loop counts after it has drawn a batch belongs to that batch's step.

        So until `release_dicts`, `dump` gives the dicts as they were at the first draw.
        """
        for batch in batches:
            self._held_dicts = self._held_dicts or {k: held(v) for k, v in self.dicts.items()}
            yield batch

    def release_dicts(self) -> None:
        self._held_dicts = {}

    def has(self, value: object) -> bool:
        return any(value is own for own in self._objects.values())

    def capture(self) -> dict[str, Any]:
        """The states of the iterators and generators now."""
        return {entry.name: entry.read() for entry in self.entries}

    def rewind(self) -> None:
        """Puts the iterators and generators back to `sources`."""
        for entry in self.entries:
            entry.write(self.sources[entry.name])

    def dump(self) -> dict[str, Any]:
        """All their states, as JSON can hold them."""
        states = self._objects | self._held_dicts | self.sources
        return {name: _encode(name, state) for name, state in states.items()}

    def load(self, stored: Mapping[str, Any]) -> list[str]:
        """Returns the names of the objects for which there is no state."""
        live = self._objects | self.sources
        for name in stored.keys() & self._objects.keys():
            value = _decode(stored[name], live[name])
            if name in self.dicts:
                MutableMapping.update(self.dicts[name], value)  # a Counter's own would add
            else:
                _entry(name, self._objects[name]).write(value)
        self.sources = self.capture()
        self.release_dicts()
        return [name for name in self._objects if name not in stored]


def is_stateful(value: object) -> bool:
    """Whether it is an object that `extra` could save."""
    try:
        _entry("", value)
    except TypeError:
        return isinstance(value, dict)
    return True


def _entry(name: str, value: Any) -> Entry:
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _ExtraState(name, value, lambda: bits.state, partial(setattr, bits, "state"))
    if value is random or isinstance(value, random.Random):
        return _ExtraState(name, value, value.getstate, value.setstate)
    for getter, setter in (("get_state", "set_state"), ("state_dict", "load_state_dict")):
        if hasattr(value, getter) and hasattr(value, setter):
            return _ExtraState(name, value, getattr(value, getter), getattr(value, setter))
    raise TypeError(
        f"`extra[{name!r}]` is a {type(value).__name__}, which cannot be resumed. Give a dict, a "
        "random generator, or an object with get_state and set_state, or with state_dict and "
        "load_state_dict."
    )


def _encode(name: str, value: Any) -> Any:
    """Each value that JSON lacks becomes an object whose first key names its kind."""
    if isinstance(value, jax.Array):
        if is_key(value):
            data = np.asarray(jax.random.key_data(value))
            return {"key": [str(jax.random.key_impl(value)), _encode(name, data)]}
        return {"jax": _encode(name, np.asarray(value)), "weak": value.weak_type}
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "biufc" or is_float(array):
            # NumPy has no code for a type such as bfloat16.
            dtype = array.dtype.name if array.dtype.isbuiltin == 2 else array.dtype.str
            return {"array": [dtype, array.shape, _encode(name, array.tobytes())]}
    elif isinstance(value, None | bool | int | float | str):
        return value
    elif isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    elif isinstance(value, list | tuple):
        items = [_encode(name, item) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    elif isinstance(value, Mapping):
        return {"dict": [_encode(name, list(item)) for item in value.items()]}
    elif not (jax.tree_util.all_leaves([value]) or pytree.is_nnx(value)):
        # Functions come from the program again, as in an Equinox module.
        fields = {
            key: child for key, child in pytree.fields(value).items() if not _is_function(child)
        }
        return {"node": [type(value).__name__, _encode(name, fields)]}
    raise TypeError(
        f"The state of `extra[{name!r}]` holds a {type(value).__name__}. Only numbers, text, "
        "bytes, arrays and pytrees of them can be saved. NNX objects go to `restore`."
    )


def _decode(stored: Any, like: Any = None) -> Any:
    """`like` is the live value, from which a container takes its class and an array its place."""
    match stored:
        case {"array": [dtype, shape, raw]}:
            return np.frombuffer(_decode(raw), dtype).reshape(shape).copy()[()]
        case {"jax": array}:
            values = np.asarray(_decode(array))
            fits = isinstance(like, jax.Array) and like.shape == values.shape
            sharding = sharding_of(like) if fits and not is_global(like) else None
            weak = stored.get("weak", False)
            return from_host(HostArray({...: values}, values.shape, sharding, weak, None))
        case {"key": [impl, data]}:
            return jax.random.wrap_key_data(_decode(data), impl=impl)
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"tuple": items}:
            fits = hasattr(like, "_make") and len(like) == len(items)
            return (like._make if fits else tuple)(_decode(items, like))
        case {"node": [kind, fields]}:
            return _decode_node(kind, fields, like)
        case {"dict": items} if isinstance(like, FrozenDict | nnx.State):
            return type(like)(_decode_dict(items, _plain_dict(like)))
        case {"dict": items}:
            return _decode_dict(items, like if isinstance(like, Mapping) else {})
        case list():
            likes = chain(like if isinstance(like, list | tuple) else (), repeat(None))
            return list(map(_decode, stored, likes))
    return stored


def _decode_node(kind: str, stored: Any, like: Any) -> Any:
    """Only the program has the class of a pytree's node, and its static fields."""
    own = pytree.fields(like) if type(like).__name__ == kind else {}
    fields = own | _decode(stored, own)
    if type(like).__name__ != kind or len(fields) != len(own):
        raise ValueError(
            f"The checkpoint has a {kind} in `extra`, with the fields {', '.join(fields)}. Put "
            f"one like it in that place ahead of `restore`, where there is a {type(like).__name__}."
        )
    return jax.tree.structure(like, lambda node: node is not like).unflatten(fields.values())


def _is_function(value: Any) -> bool:
    return callable(value) and jax.tree_util.all_leaves([value])


def _plain_dict(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    """Flax's mappings hold plain dicts, and wrap each one as it is looked up."""
    return {key.key: child for key, child in pytree.children(mapping).items()}


def _decode_dict(items: list[Any], like: Mapping[Any, Any]) -> dict[Any, Any]:
    """A dict that gives defaults stays one, or the loop's next new key would raise."""
    found: dict[Any, Any] = like.copy() if isinstance(like, _KEPT_CLASSES) else {}
    found.clear()
    default = like.default_factory if isinstance(like, defaultdict) else None
    for stored_key, item in items:
        key = _decode(stored_key)
        found[key] = _decode(item, like.get(key, default and default()))
    return found
