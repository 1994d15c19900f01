"""Finds the tensors among the stand-ins of an unpickled object."""

import io
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lastgood.scan.readers import arrays
from lastgood.scan.readers.contents import Keys, StoredTensor, Unreadable
from lastgood.scan.readers.inert import StandIn, as_bytes, as_shape

_TENSORS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_qtensor")
# Left out of names, so that a whole pickled module's are those of its `state_dict`.
_MODULE_FIELDS = ("_parameters", "_buffers", "_modules")


@dataclass(eq=False)
class Storage:
    """The bytes that a pickle's tensors are views of."""

    dtype: str
    count: int
    byteorder: str
    read: arrays.Read


def tensors_in(root: Any, prefix: Keys = ()) -> Iterator[StoredTensor]:
    """Also gives the plain numbers that are not finite."""
    # Holding each object keeps its id from being used again.
    seen: dict[int, Any] = {}
    stack = [(prefix, root)]
    while stack:
        keys, value = stack.pop()
        if isinstance(value, float) and not math.isfinite(value):
            yield arrays.number(keys, value)
        elif isinstance(value, Storage):
            yield _view(keys, value, 0, (value.count,), (1,), value.dtype)
        elif isinstance(value, StandIn) and (tensor := _tensor(keys, value)):
            yield tensor
        elif isinstance(value, StandIn | dict | list | tuple) and id(value) not in seen:
            seen[id(value)] = value
            inner = [
                (keys if key is None else (*keys, key), child)
                for key, child in _children(value)
                if not isinstance(child, int | str)
            ]
            stack += reversed(inner)


def _children(value: Any) -> Iterator[tuple[str | None, Any]]:
    """A child whose key is None takes its parent's name."""
    if isinstance(value, dict):
        yield from _named(value.items())
    elif not isinstance(value, StandIn):
        yield from _named(enumerate(value))
    elif value.name == "_rebuild_from_type_v2":
        rebuild, _, args, state = value.args
        yield None, rebuild(*args)
        yield from _attributes(state)
    elif value.name == "_rebuild_sparse_tensor":
        parts = value.args[1]
        yield None, parts[2] if _is_tensor(parts[2]) else parts[1]
    elif value.name == "_reconstruct_array" and value.module.startswith("jax"):
        array = value.args[0](*value.args[1])
        array.state = value.args[2]
        yield None, array
    elif value.name.startswith("_rebuild_") and value.module.startswith("torch"):
        yield from ((None, arg) for arg in value.args)
    else:
        yield from [(None, value.args[0])] if len(value.args) == 1 else _children(value.args)
        yield from _named(value.items)
        yield from _attributes(value.state)


def _attributes(state: Any) -> list[tuple[None, Any]]:
    """An object with slots has a pair of dicts, of which the first may be None."""
    slotted = isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict)
    return [(None, part) for part in (state if slotted else [state])]


def _named(items: Iterable[tuple[Any, Any]]) -> Iterator[tuple[str | None, Any]]:
    for index, (key, child) in enumerate(items):
        # A pickled optimizer's state has the weights themselves for keys.
        name = str(key if isinstance(key, str | int | float) else index)
        yield None if name in _MODULE_FIELDS else name, child


def _is_tensor(value: Any) -> bool:
    return isinstance(value, StandIn) and value.name in _TENSORS


def _tensor(keys: Keys, value: StandIn) -> StoredTensor | None:
    args = value.args
    if _is_tensor(value):
        storage, offset, shape, strides = args[:4]
        if not isinstance(storage, Storage):
            raise Unreadable(f"the data of {'.'.join(keys)} is not in the file")
        dtype = args[6].name if value.name.endswith("v3") else storage.dtype
        return _view(keys, storage, offset, as_shape(shape), as_shape(strides), dtype)
    if not value.module.startswith("numpy"):
        return None
    if value.name == "scalar" and len(args) == 2:
        scalar = _numpy(keys, (), args[0], False, args[1])
        return scalar and replace(scalar, plain=True)
    if value.name == "_frombuffer":
        return _numpy(keys, args[2], args[1], args[3] == "F", args[0])
    if value.name in ("_reconstruct", "_mareconstruct") and isinstance(value.state, tuple):
        return _numpy(keys, *value.state[1:5])
    return None


def _view(
    keys: Keys, storage: Storage, offset: int, shape: Any, steps: Any, dtype: str
) -> StoredTensor:
    if dtype == "complex32":
        dtype = "float16"
        offset = 2 * offset
        shape = (*shape, 2)
        steps = (*(2 * step for step in steps), 1)
    return arrays.raw(keys, shape, dtype, storage.read, offset, steps, storage.byteorder)


def _numpy(keys: Keys, shape: Any, dtype: StandIn, fortran: bool, data: Any) -> StoredTensor | None:
    """None for an array of anything but floats. One of objects is then searched like a list."""
    code = dtype.args[0] if dtype.name == "dtype" else ""
    if isinstance(code, type) and issubclass(code, StandIn):
        name = code.name
    elif isinstance(code, str) and code[:1] in ("f", "c"):
        name = np.dtype(code).name
    else:
        return None
    read = arrays.reader(io.BytesIO(as_bytes(data)))
    steps = tuple(math.prod(shape[:axis]) for axis in range(len(shape))) if fortran else None
    byteorder = ">" if dtype.state and dtype.state[1] == ">" else "<"
    return arrays.raw(keys, tuple(shape), name, read, 0, steps, byteorder)
