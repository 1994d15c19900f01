"""Files from `flax.serialization.to_bytes`.

The msgpack library is not used: it would hold three copies of an array, where this seeks past it.
"""

import io
import math
import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

from lastgood.scan.readers import arrays
from lastgood.scan.readers.contents import Block, Contents, Keys, StoredTensor, Unreadable

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3  # Flax's extension types
_CHUNKED = "__msgpack_chunked_array__"
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
# For each first byte, what follows and the type of its length.
_SIZED = {
    first + i: (kind, code)
    for first, kind, codes in (
        (0xC4, "bin", "BHI"),
        (0xC7, "ext", "BHI"),
        (0xD9, "str", "BHI"),
        (0xDC, "list", "HI"),
        (0xDE, "map", "HI"),
    )
    for i, code in enumerate(codes)
}
_START = re.compile(
    rb"([\x81-\x9f]|[\xdc\xde]..|[\xdd\xdf]....)[\xa0-\xbf\xd9\x80-\x8f\xc7-\xc9]"
    rb"|(\xd8|\xc7.|\xc8..|\xc9....)[\x01\x03]\x93",
    re.DOTALL,
)
_AN_ARRAY = re.compile(rb"[\x01\x03]\x93[\x90-\x9f].{0,60}?(float|int|complex|bool)", re.DOTALL)


def may_be(head: bytes) -> bool:
    return bool(_START.match(head))


def recognises(head: bytes) -> bool:
    """Msgpack has no signature, so this looks for the start of an array."""
    return may_be(head) and bool(_AN_ARRAY.search(head))


def read(file: IO[bytes], prefix: Keys = ()) -> Contents:
    parser = _Parser(file)
    root = parser.value()
    if file.tell() != parser.size:
        raise Unreadable("it is damaged: more bytes follow the end of its msgpack data")
    step = root.get("step") if isinstance(root, dict) else None
    return Contents("msgpack", list(_tensors(root, prefix)), step if type(step) is int else None)


class _Parser:
    """Reads MessagePack, and leaves the bytes of arrays in the file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.size = arrays.size_of(file)
        file.seek(0)

    def value(self) -> Any:
        first = self._number("B")
        if first < 0x80 or first >= 0xE0:
            return first if first < 0x80 else first - 0x100
        if first in _CONSTANTS:
            return _CONSTANTS[first]
        if first in _NUMBERS:
            return self._number(_NUMBERS[first])
        kind, length = self._header(first)
        if kind == "map":
            return {str(self.value()): self.value() for _ in range(length)}
        if kind == "list":
            return [self.value() for _ in range(length)]
        if kind == "str":
            return self._take(length).decode(errors="replace")
        if kind == "ext":
            return self._extension(self._number("b"), length)
        start = self._file.tell()
        self._require(length)
        self._file.seek(length, io.SEEK_CUR)
        return range(start, start + length)

    def _header(self, first: int) -> tuple[str, int]:
        if first in _SIZED:
            kind, code = _SIZED[first]
            return kind, self._number(code)
        if 0xD4 <= first <= 0xD8:
            return "ext", 2 ** (first - 0xD4)
        if first < 0xA0:
            return "map" if first < 0x90 else "list", first & 0x0F
        if first < 0xC0:
            return "str", first & 0x1F
        raise Unreadable(f"it is damaged: byte {self._file.tell() - 1:,} is not msgpack")

    def _extension(self, code: int, length: int) -> Any:
        self._require(length)
        end = self._file.tell() + length
        found: Any = None
        if code == _COMPLEX:
            found = complex(*self.value())
        elif code in (_ARRAY, _SCALAR):
            shape, dtype, data = self.value()
            found = self._array(shape, dtype, data, plain=code == _SCALAR)
        self._file.seek(end)
        return found

    def _array(
        self, shape: list[int], dtype: str, data: range, plain: bool
    ) -> StoredTensor | int | None:
        if dtype.startswith(("str", "bytes", "void", "datetime", "timedelta")):
            return None
        fetch = arrays.reader(self._file, data.start)
        if not shape and dtype.startswith(("int", "uint")):
            return int.from_bytes(fetch(0, len(data)), "little")  # it may be the step
        array = replace(arrays.raw((), tuple(shape), dtype, fetch), plain=plain)
        floats = arrays.can_be_bad(dtype)
        if floats and len(data) != array.size * arrays.numpy_dtype(dtype).itemsize:
            raise Unreadable("it is damaged: the shape of an array does not fit its data")
        return array

    def _number(self, code: str) -> Any:
        return struct.unpack(f">{code}", self._take(struct.calcsize(f">{code}")))[0]

    def _take(self, length: int) -> bytes:
        self._require(length)
        return self._file.read(length)

    def _require(self, length: int) -> None:
        if self._file.tell() + length > self.size:
            raise Unreadable(f"it is truncated: its msgpack data goes on past byte {self.size:,}")


def _tensors(value: Any, keys: Keys) -> Iterator[StoredTensor]:
    if isinstance(value, StoredTensor):
        yield replace(value, keys=keys)
    elif isinstance(value, float | complex) and not math.isfinite(abs(value)):
        yield arrays.number(keys, value)
    elif isinstance(value, dict) and _CHUNKED in value:
        chunks = list(value["chunks"].values())

        def blocks() -> Iterator[Block]:
            return (block for chunk in chunks for block in chunk.blocks())

        yield StoredTensor(keys, tuple(value["shape"].values()), chunks[0].dtype, blocks)
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(item, (*keys, str(key)))
