"""Folders from `torch.distributed.checkpoint`, which Lightning's and Fabric's sharded ones are.

`.metadata` says where each piece of each tensor lies, and a piece is a small `torch.save` file.
"""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import IO, Any, NamedTuple

from lastgood.scan.location import Location
from lastgood.scan.readers import arrays, files, inert, safetensors, torch_save
from lastgood.scan.readers.archive import window
from lastgood.scan.readers.contents import Block, Contents, Shape, StoredTensor, Unreadable
from lastgood.storage import layout

_METADATA = re.compile(r"(__\d+)?\.metadata")
_HEAD = 16  # bytes


class _Piece(NamedTuple):
    """Where one shard of a tensor is stored."""

    path: Location
    offset: int
    length: int
    start: Shape


def recognises(names: Iterable[str]) -> bool:
    return any(name.endswith(".distcp") for name in names)


def is_metadata(name: str) -> bool:
    return bool(_METADATA.fullmatch(name))


def owns(name: str) -> bool:
    return name.endswith(".distcp") or name == layout.SHARDED_REST or is_metadata(name)


def read(folder: Location, stack: ExitStack) -> Contents:
    indexes = sorted((path for path in folder.iterdir() if is_metadata(path.name)), key=str)
    if not indexes:
        raise Unreadable("it has no .metadata, so the save did not finish")
    contents = Contents("distributed")
    if (folder / layout.SHARDED_REST).exists():
        contents.include(files.read_part(folder / layout.SHARDED_REST, stack))
    for index in indexes:
        with files.blaming(index.name):
            metadata = inert.fields(inert.load(io.BytesIO(index.read_bytes())))
            if "state_dict_metadata" not in metadata:
                raise Unreadable("it does not describe a distributed checkpoint")
        _add(contents, metadata, _pieces(folder, metadata))
    return contents


def _add(contents: Contents, metadata: dict[str, Any], pieces: dict[str, list[_Piece]]) -> None:
    nesting = inert.fields(metadata.get("planner_data"))
    for name, entry in inert.fields(metadata["state_dict_metadata"]).items():
        keys = tuple(map(str, nesting.get(name, [name])))
        described = inert.fields(entry)
        found = pieces.get(name, [])
        if "size" in described:
            properties = described["properties"]
            dtype = inert.lookup(properties, "dtype") or properties.state[0]
            shape = inert.as_shape(described["size"])
            contents.tensors.append(StoredTensor(keys, shape, dtype.name, partial(_blocks, found)))
            continue
        # Anything but a tensor is saved whole, and may have tensors inside.
        for piece in found:
            with files.blaming(piece.path.name), piece.path.open("rb") as file:
                data = io.BytesIO(_window(file, piece).read())
                contents.include(torch_save.read(data, keys))


def _pieces(folder: Location, metadata: dict[str, Any]) -> dict[str, list[_Piece]]:
    pieces: dict[str, list[_Piece]] = {}
    ends: dict[str, int] = {}
    for index, info in inert.fields(metadata["storage_data"]).items():
        which = inert.fields(index)
        where = inert.fields(info)
        if transforms := where.get("transform_descriptors"):
            raise Unreadable(
                f"it was saved through {', '.join(transforms)}, which is not supported"
            )
        name = where["relative_path"]
        offset = where["offset"]
        length = where["length"]
        start = inert.as_shape(which.get("offset") or ())
        pieces.setdefault(which["fqn"], []).append(_Piece(folder / name, offset, length, start))
        ends[name] = max(ends.get(name, 0), offset + length)
    for name, end in ends.items():
        if not (folder / name).is_file():
            raise Unreadable(f"the shard {name} is missing")
        with (folder / name).open("rb") as file:
            if safetensors.recognises(file.read(_HEAD)):
                raise Unreadable("its shards are in the safetensors format, which is not supported")
            arrays.require_size(arrays.size_of(file), end, f"the shard {name}")
    return pieces


def _blocks(pieces: list[_Piece]) -> Iterator[Block]:
    for piece in pieces:
        with files.blaming(piece.path.name), piece.path.open("rb") as file:
            part = torch_save.read(_window(file, piece))
            for block in (block for tensor in part.tensors for block in tensor.blocks()):
                fits = len(block.start) == len(piece.start)
                yield arrays.moved(block, piece.start) if fits else block
            for check in part.checks:
                check()


def _window(file: IO[bytes], piece: _Piece) -> IO[bytes]:
    part = window(file, piece.offset, piece.length)
    if part.read(len(torch_save.ZIP_MAGIC)) != torch_save.ZIP_MAGIC:
        raise Unreadable(f"no torch.save record starts at byte {piece.offset:,}")
    part.seek(0)
    return part
