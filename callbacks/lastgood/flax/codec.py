"""Pytrees as JSON, and back into their own classes, even where a resumed program has only a None.

A node's class and static fields, such as `apply_fn`, belong to the program. They come from the
value in its place, or else from a node like it in the state that `restore` is given, or else from
a module that the program has imported.
"""

import base64
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.core import FrozenDict
from jax.tree_util import keystr

from lastgood.flax import _compat, pytree
from lastgood.flax.capture import HostArray, from_host
from lastgood.flax.leaves import abstract, is_float, is_key, shape_of, sharding_of
from lastgood.flax.pytree import PyTree

_KEPT_CLASSES = (Counter, defaultdict, OrderedDict)
_FLAX_MAPPINGS = (FrozenDict, nnx.State)


class Codec:
    """`state` is the one that each run of the program starts from. Its arrays are not kept."""

    def __init__(self, state: PyTree = None) -> None:
        nodes = pytree.subtrees(jax.tree.map(abstract, pytree.plain(state)))
        self._examples = {keystr(path): node for path, node in nodes}
        self._graphs = {
            keystr(path): (type(node), nnx.graphdef(node))
            for path, node in pytree.nnx_objects_by_path(state).items()
        }

    def encode(self, name: str, value: Any) -> Any:
        """Each value that JSON lacks becomes an object whose first key names its kind."""
        if isinstance(value, jax.Array):
            if is_key(value):
                data = np.asarray(jax.random.key_data(value))
                return {"key": [str(jax.random.key_impl(value)), self.encode(name, data)]}
            return {"jax": self.encode(name, np.asarray(value)), "weak": value.weak_type}
        if isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
            if array.dtype.kind in "biufc" or is_float(array):
                # NumPy has no code for a type such as bfloat16.
                dtype = array.dtype.name if array.dtype.isbuiltin == 2 else array.dtype.str
                return {"array": [dtype, array.shape, self.encode(name, array.tobytes())]}
        elif isinstance(value, None | bool | int | float | str):
            return value
        elif isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        elif isinstance(value, list):
            return [self.encode(name, item) for item in value]
        elif isinstance(value, tuple):
            return {"tuple": self.encode(name, list(value))} | self._class_of(value)
        elif isinstance(value, Mapping):
            items = [list(item) for item in _unwrapped(value).items()]
            return {"dict": self.encode(name, items)} | self._class_of(value)
        elif pytree.is_nnx(value):
            if (path := self._original_of(value)) is not None:
                return {"clone": [path, self.encode(name, nnx.state(value))]}
        elif not jax.tree_util.all_leaves([value]):
            # Functions come from the program again, as in an Equinox module.
            fields = {key: v for key, v in pytree.fields(value).items() if not _is_function(v)}
            node = [type(value).__name__, self.encode(name, fields)]
            return {"node": node} | self._class_of(value)
        raise TypeError(
            f"The state of `extra[{name!r}]` holds a {type(value).__name__}. Only numbers, text, "
            "bytes, arrays and pytrees of them can be saved. NNX objects go to `restore`."
        )

    def decode(self, stored: Any, like: Any = None) -> Any:
        """`like` is the value in its place, which gives a node its class and an array its place."""
        if isinstance(stored, dict) and _name_of(type(like)) != stored.get("class"):
            like = self._stand_in(stored, like)
        match stored:
            case {"array": [dtype, shape, raw]}:
                return np.frombuffer(self.decode(raw), dtype).reshape(shape).copy()[()]
            case {"jax": array}:
                return _placed(np.asarray(self.decode(array)), like, stored.get("weak", False))
            case {"key": [impl, data]}:
                return jax.random.wrap_key_data(self.decode(data), impl=impl)
            case {"bytes": text}:
                return base64.b64decode(text)
            case {"tuple": items}:
                fits = hasattr(like, "_make") and len(like) == len(items)
                return (like._make if fits else tuple)(self.decode(items, like))
            case {"clone": [path, state]}:
                return nnx.merge(self._graphs[path][1], self.decode(state, self._examples[path]))
            case {"node": [kind, fields]}:
                return self._decode_node(kind, fields, like)
            case {"dict": items} if isinstance(like, _FLAX_MAPPINGS):
                return type(like)(self._decode_dict(items, _unwrapped(like)))
            case {"dict": items}:
                return self._decode_dict(items, like if isinstance(like, Mapping) else {})
            case list():
                likes = chain(like if isinstance(like, list | tuple) else (), repeat(None))
                return list(map(self.decode, stored, likes))
        return stored

    def _class_of(self, node: Any) -> dict[str, Any]:
        """What `_stand_in` needs."""
        if type(node) in (tuple, dict):
            return {}
        found: dict[str, Any] = {"class": _name_of(type(node))}
        if isinstance(node, defaultdict) and isinstance(node.default_factory, type):
            return found | {"default": _name_of(node.default_factory)}
        if isinstance(node, Mapping):
            return found
        with suppress(TypeError, ValueError):  # static fields may be anything
            if (path := self._example_of(node)) is not None:
                return found | {"like": path}
            if not any(map(_is_function, pytree.children(node).values())):
                return found | {"static": self.encode("", _compat.static_data(node))}
        return found

    def _example_of(self, node: Any) -> str | None:
        """The path of a node with its static fields, and if possible with those of all below."""
        alike = {path: own for path, own in self._examples.items() if type(own) is type(node)}
        for key in (jax.tree.structure, _compat.static_data):
            wanted = key(node)
            if (path := next((p for p in alike if key(alike[p]) == wanted), None)) is not None:
                return path
        return None

    def _original_of(self, clone: nnx.Pytree) -> str | None:
        """The path of the first NNX object that it could be a clone of."""
        outline = pytree.outline(nnx.state(clone))
        alike = (path for path, (kind, _) in self._graphs.items() if kind is type(clone))
        return next((p for p in alike if pytree.outline(self._examples[p]) == outline), None)

    def _stand_in(self, stored: dict[str, Any], like: Any) -> Any:
        """A node of the stored one's class, for a place that has none. Failing that, `like`."""
        if stored.get("like") in self._examples:
            return self._examples[stored["like"]]
        kind = _find_class(stored.get("class"))
        if kind is defaultdict:
            return defaultdict(_find_class(stored.get("default")))
        if kind in (*_KEPT_CLASSES, *_FLAX_MAPPINGS):
            return kind({})
        if kind and "static" in stored:
            count = len(stored["tuple"] if "tuple" in stored else stored["node"][1]["dict"])
            with suppress(Exception):  # the class may have changed, or be no pytree
                return _compat.blank_node(kind, self.decode(stored["static"]), count)
        return like

    def _decode_node(self, kind: str, stored: Any, like: Any) -> Any:
        own = pytree.fields(like) if type(like).__name__ == kind else {}
        fields = own | self.decode(stored, own)
        if type(like).__name__ != kind or len(fields) != len(own):
            raise ValueError(
                f"The checkpoint has a {kind}, with the fields {', '.join(fields)}. Put one like "
                f"it in that place ahead of `restore`, where there is a {type(like).__name__}."
            )
        return jax.tree.structure(like, lambda node: node is not like).unflatten(fields.values())

    def _decode_dict(self, items: list[Any], like: Mapping[Any, Any]) -> dict[Any, Any]:
        """A dict that gives defaults stays one, or the loop's next new key would raise."""
        found: dict[Any, Any] = like.copy() if isinstance(like, _KEPT_CLASSES) else {}
        found.clear()
        default = like.default_factory if isinstance(like, defaultdict) else None
        for stored_key, item in items:
            key = self.decode(stored_key)
            found[key] = self.decode(item, like.get(key, default and default()))
        return found


def _name_of(kind: type) -> list[str]:
    return [kind.__module__, kind.__qualname__]


def _find_class(name: list[str] | None) -> Any:
    """Only among what is imported already, so that a checkpoint runs no code of its choosing."""
    if name is None:
        return None
    found = sys.modules.get(name[0])
    for part in name[1].split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _placed(values: np.ndarray, like: Any, weak: bool) -> Any:
    sharding = sharding_of(like) if shape_of(like) == values.shape else None
    if sharding and not sharding.is_fully_addressable:
        sharding = None
    return from_host(HostArray({...: values}, values.shape, sharding, weak, None))


def _is_function(value: Any) -> bool:
    return callable(value) and jax.tree_util.all_leaves([value])


def _unwrapped(mapping: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Flax's mappings hold plain dicts, and wrap each one as it is looked up."""
    if not isinstance(mapping, _FLAX_MAPPINGS):
        return mapping
    return {key.key: child for key, child in pytree.children(mapping).items()}
