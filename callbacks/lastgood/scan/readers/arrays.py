"""Arrays that lie in a file as raw bytes."""

import io
import math
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import IO, Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from lastgood.scan.readers.contents import Block, Keys, Shape, StoredTensor, Unreadable

Read = Callable[[int, int], bytes]  # takes an offset and a length

_BLOCK = 2**20  # elements
# The 4-bit and 6-bit floats have no code for NaN or Inf.
_ALWAYS_FINITE = ("int", "uint", "bool", "bits", "qint", "quint", "float4_", "float6_")
# The exponent's bits, which are all set in NaN and Inf. NumPy is slow on the types themselves.
_EXPONENTS = {"float16": 0x7C00, "bfloat16": 0x7F80}


def can_be_bad(dtype: str) -> bool:
    return not dtype.startswith(_ALWAYS_FINITE)


def is_finite(values: NDArray[Any]) -> bool:
    if not can_be_bad(values.dtype.name):
        return True
    if values.dtype.isnative and (exponent := _EXPONENTS.get(values.dtype.name)):
        return bool((values.view(np.uint16) & exponent).max(initial=0) != exponent)
    return bool(np.isfinite(widened(values)).all())


def widened(values: NDArray[Any]) -> NDArray[Any]:
    if values.itemsize >= 4:
        return values
    # Casting a signalling NaN warns.
    with np.errstate(invalid="ignore"):
        return values.astype(np.float32)


def itemsize(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1


@cache
def numpy_dtype(name: str, byteorder: str = "<") -> np.dtype[Any]:
    is_known = hasattr(ml_dtypes, name) or hasattr(np, name)
    if not (is_known and name.startswith(("float", "bfloat", "complex"))):
        raise Unreadable(f"it holds a tensor of the type {name}, which is not supported")
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    return dtype if byteorder == "<" else dtype.newbyteorder(">")


def reader(file: IO[bytes], base: int = 0) -> Read:
    def read(offset: int, length: int) -> bytes:
        file.seek(base + offset)
        if len(data := file.read(length)) != length:
            raise Unreadable("it is truncated: the data of a tensor is cut short")
        return data

    return read


def size_of(file: IO[bytes]) -> int:
    file.seek(0, io.SEEK_END)
    return file.tell()


def require_size(found: int, needed: int, what: str = "it") -> None:
    if found < needed:
        raise Unreadable(f"{what} is truncated: it has {found:,} bytes and needs {needed:,}")


def number(keys: Keys, value: float | complex) -> StoredTensor:
    values = np.asarray(value)
    return StoredTensor(keys, (), values.dtype.name, lambda: [Block((), values)], plain=True)


def raw(
    keys: Keys,
    shape: Shape,
    dtype: str,
    read: Read,
    offset: int = 0,
    strides: Shape | None = None,
    byteorder: str = "<",
) -> StoredTensor:
    """`offset` and `strides` count elements."""
    if not all(type(n) is int and n >= 0 for n in (*shape, *(strides or ()), offset)):
        raise Unreadable(f"it is damaged: {'.'.join(keys)} has an impossible shape")
    steps = strides or tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

    def blocks() -> Iterator[Block]:
        if 0 in shape or not can_be_bad(dtype):
            return
        kind = numpy_dtype(dtype, byteorder)
        # An expanded tensor repeats its values, and once is enough.
        distinct = tuple(n if step else 1 for n, step in zip(shape, steps, strict=True))
        for start, box in _boxes((0,) * len(shape), distinct, steps):
            first = offset + sum(i * step for i, step in zip(start, steps, strict=True))
            data = read(first * kind.itemsize, span(box, steps) * kind.itemsize)
            in_bytes = [step * kind.itemsize for step in steps]
            yield Block(start, np.ndarray(box, kind, data, strides=in_bytes))

    return StoredTensor(keys, shape, dtype, blocks)


def split(block: Block) -> Iterator[Block]:
    """Views that are small enough to compute on."""
    values = block.values
    steps = tuple(abs(stride) // values.itemsize for stride in values.strides)
    for start, box in _boxes((0,) * values.ndim, values.shape, steps):
        yield moved(Block(start, values[region(start, box)]), block.start)


def moved(block: Block, by: Shape) -> Block:
    return Block(tuple(i + j for i, j in zip(block.start, by, strict=True)), block.values)


def region(start: Shape, shape: Shape) -> Any:
    return (*(slice(i, i + n) for i, n in zip(start, shape, strict=True)), ...)


def _boxes(start: Shape, shape: Shape, steps: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Halves the outermost axis, so that the boxes come in the order of their bytes."""
    if max(math.prod(shape), span(shape, steps)) <= _BLOCK:
        yield start, shape
        return
    axis = max((a for a, n in enumerate(shape) if n > 1), key=steps.__getitem__)
    half = shape[axis] // 2
    for skip, length in ((0, half), (half, shape[axis] - half)):
        yield from _boxes(
            (*start[:axis], start[axis] + skip, *start[axis + 1 :]),
            (*shape[:axis], length, *shape[axis + 1 :]),
            steps,
        )


def span(shape: Shape, steps: Shape) -> int:
    """The elements from a view's first to its last."""
    return 1 + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
