"""Safetensors files. The library is not used, since it needs a framework to read bfloat16."""

import json
import math
from typing import IO

from lastgood.scan.readers import arrays
from lastgood.scan.readers.contents import Contents, Unreadable

_LONGEST_HEADER = 100_000_000  # the format's own limit
_DTYPES = {
    "BF16": "bfloat16",
    "F4": "float4_e2m1fn",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_KINDS = {"F": "float", "C": "complex", "I": "int", "U": "uint", "B": "b"}


def recognises(head: bytes) -> bool:
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= _LONGEST_HEADER


def read(file: IO[bytes]) -> Contents:
    size = arrays.size_of(file)
    fetch = arrays.reader(file)
    base = 8 + int.from_bytes(fetch(0, 8), "little")
    arrays.require_size(size, base)
    try:
        header = json.loads(fetch(8, base - 8))
    except ValueError as error:
        raise Unreadable("it is damaged: its safetensors header is not JSON") from error
    notes = header.pop("__metadata__", None) or {}
    ends = (entry["data_offsets"][1] for entry in header.values())
    arrays.require_size(size, base + max(ends, default=0))

    steps = (str(notes.get(key)) for key in ("global_step", "step"))
    contents = Contents("safetensors", step=next((int(s) for s in steps if s.isdecimal()), None))
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        (start, end) = entry["data_offsets"]
        shape = tuple(entry["shape"])
        dtype = _dtype(entry["dtype"])
        floats = arrays.can_be_bad(dtype)
        if floats and end - start != math.prod(shape) * arrays.numpy_dtype(dtype).itemsize:
            raise Unreadable(f"it is damaged: the shape of {name} does not fit its data")
        contents.tensors.append(
            arrays.raw((name,), shape, dtype, arrays.reader(file, base + start))
        )
    return contents


def _dtype(code: str) -> str:
    return _DTYPES.get(code) or _KINDS.get(code[0], code[0]) + code[1:].lower()
