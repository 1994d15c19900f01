"""Finds the tensors among the stand-ins of an unpickled object."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lastgood.scan.readers import arrays
from lastgood.scan.readers.contents import Block, Keys, Shape, StoredTensor, Unreadable
from lastgood.scan.readers.inert import StandIn, as_bytes, as_shape

_LARGEST_OVERLAP = 2**24  # elements of a view that overlaps itself, and is still read as such
_PASSES = 2  # over a storage by its views, after which it is checked as a whole

_Axes = tuple[tuple[int, int], ...]  # the length of each, and its stride in bytes

_TENSORS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_qtensor")
# Left out of names, so that a whole pickled module's are those of its `state_dict`.
_MODULE_FIELDS = ("_parameters", "_buffers", "_modules")


@dataclass(eq=False)
class Storage:
    """The values that a pickle's tensors are views of, read at a cost that goes by their size.

    The views may overlap each other, and themselves.
    """

    dtype: str
    count: int
    byteorder: str
    read: arrays.Read
    _visited: int = 0  # elements, with repeats
    _finite_as: dict[str, bool] = field(default_factory=dict)

    def view(self, keys: Keys, offset: int, shape: Shape, steps: Shape, dtype: str) -> StoredTensor:
        """`offset` and `steps` count elements of `dtype`."""
        if dtype == "complex32":
            halves = (*(2 * step for step in steps), 1)
            return self.view(keys, 2 * offset, (*shape, 2), halves, "float16")
        tensor = arrays.raw(keys, shape, dtype, self.read, offset, steps, self.byteorder)

        def blocks() -> Iterator[Block]:
            if 0 in shape or not arrays.can_be_bad(dtype):
                return
            length = self._length(dtype)
            span = arrays.span(shape, steps)
            if offset + span > length:
                raise Unreadable(f"it is damaged: {tensor.name} reaches past the end of its data")
            size = math.prod(n for n, step in zip(shape, steps, strict=True) if step)
            self._visited += max(size, span)
            if self._visited > _PASSES * length and self._is_finite(dtype):
                return
            if size <= max(span, _LARGEST_OVERLAP):
                yield from tensor.blocks()
                return
            covered = _coverage(shape, steps)
            for start, values in self._stretch(dtype, offset, span):
                yield Block((0,), values[covered[start[0] : start[0] + len(values)]])

        return replace(tensor, blocks=blocks)

    def _length(self, dtype: str) -> int:
        return self.count * arrays.itemsize(self.dtype) // arrays.numpy_dtype(dtype).itemsize

    def _stretch(self, dtype: str, offset: int, length: int) -> Iterable[Block]:
        return arrays.raw((), (length,), dtype, self.read, offset, None, self.byteorder).blocks()

    def _is_finite(self, dtype: str) -> bool:
        if dtype not in self._finite_as:
            whole = self._stretch(dtype, 0, self._length(dtype))
            self._finite_as[dtype] = all(arrays.is_finite(block.values) for block in whole)
        return self._finite_as[dtype]


def _coverage(shape: Shape, steps: Shape) -> NDArray[np.bool_]:
    """Which elements of its span a view holds. Each shift doubles the reach along an axis."""
    covered = np.zeros(arrays.span(shape, steps), bool)
    covered[0] = True
    for length, step in zip(shape, steps, strict=True):
        reached = 1
        while step and reached < length:
            shift = min(reached, length - reached)
            covered[shift * step :] |= covered[: -shift * step].copy()
            reached += shift
    return covered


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
            yield value.view(keys, 0, (value.count,), (1,), value.dtype)
        elif isinstance(value, StandIn) and (found := _tensors(keys, value)):
            yield from found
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


def _tensors(keys: Keys, value: StandIn) -> list[StoredTensor]:
    """What is stored of one tensor or array. Nothing for any other object."""
    args = value.args
    if _is_tensor(value):
        storage, offset, shape, strides = args[:4]
        if not isinstance(storage, Storage):
            raise Unreadable(f"the data of {'.'.join(keys)} is not in the file")
        dtype = args[6].name if value.name.endswith("v3") else storage.dtype
        view = storage.view(keys, offset, as_shape(shape), as_shape(strides), dtype)
        return [view, *_scales(keys, args[4][1])] if value.name == "_rebuild_qtensor" else [view]
    if not value.module.startswith("numpy"):
        return []
    if value.name == "scalar" and len(args) == 2:
        return [replace(part, plain=True) for part in _numpy(keys, (), args[0], False, args[1])]
    if value.name == "_frombuffer":
        return _numpy(keys, args[2], args[1], args[3] == "F", args[0])
    if value.name in ("_reconstruct", "_mareconstruct") and isinstance(value.state, tuple):
        return _numpy(keys, *value.state[1:5])
    return []


def _scales(keys: Keys, scales: Any) -> list[StoredTensor]:
    """A quantized tensor's only floats: one scale, or one for each channel."""
    keys = (*keys, "scale")
    if isinstance(scales, StandIn):
        return _tensors(keys, scales)
    return [_in_memory(keys, np.asarray(scales, np.float64))]


def _numpy(keys: Keys, shape: Any, dtype: StandIn, fortran: bool, data: Any) -> list[StoredTensor]:
    """The floats of an array, by field if it has any. One with objects is searched like a list."""
    fields = [] if isinstance(data, list | tuple) else list(_float_fields(keys, dtype, 0, ()))
    if not fields:
        return []
    content = as_bytes(data)
    itemsize = len(content) // max(math.prod(shape), 1)
    inner = (shape[:axis] if fortran else shape[axis + 1 :] for axis in range(len(shape)))
    outer = [(n, itemsize * math.prod(rest)) for n, rest in zip(shape, inner, strict=True)]
    found = []
    for name, kind, offset, axes in fields:
        lengths = [length for length, _ in (*outer, *axes)]
        strides = [stride for _, stride in (*outer, *axes)]
        values = np.ndarray(lengths, kind, content, offset if content else 0, strides)
        found.append(_in_memory(name, values))
    return found


def _float_fields(
    keys: Keys, dtype: StandIn, offset: int, axes: _Axes
) -> Iterator[tuple[Keys, np.dtype[Any], int, _Axes]]:
    """The name, type, offset in bytes and own axes of each part of an element that is a float."""
    if dtype.name != "dtype":
        return
    code = dtype.args[0]
    _, order, subarray, names, fields, itemsize, *_ = dtype.state
    if subarray:
        shape = subarray[1]
        own = tuple((n, itemsize // max(math.prod(shape[: i + 1]), 1)) for i, n in enumerate(shape))
        yield from _float_fields(keys, subarray[0], offset, axes + own)
    elif names is not None:
        for name in names:
            inner, start, *_ = fields[name]
            yield from _float_fields((*keys, name), inner, offset + start, axes)
    elif isinstance(code, type) and issubclass(code, StandIn):
        if arrays.can_be_bad(code.name):
            yield keys, arrays.numpy_dtype(code.name, ">" if order == ">" else "<"), offset, axes
    elif isinstance(code, str) and code[:1] in ("f", "c"):
        yield keys, np.dtype(code).newbyteorder(">" if order == ">" else "<"), offset, axes


def _in_memory(keys: Keys, values: NDArray[Any]) -> StoredTensor:
    whole = Block((0,) * values.ndim, values)
    return StoredTensor(keys, values.shape, values.dtype.name, lambda: arrays.split(whole))
