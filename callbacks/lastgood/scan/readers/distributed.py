"""Folders from `torch.distributed.checkpoint`, which Lightning's and Fabric's sharded ones are.

`.metadata` says where each piece of each tensor lies, and a piece is a small `torch.save` file.
"""

import io
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import IO, Any, NamedTuple

from lastgood.scan.location import Location
from lastgood.scan.readers import arrays, files, inert, safetensors, torch_save
from lastgood.scan.readers.contents import Block, Contents, Keys, Shape, StoredTensor, Unreadable
from lastgood.scan.readers.handles import OpenFiles, window
from lastgood.storage import layout

_METADATA = re.compile(r"(__\d+)?\.metadata")
_HEAD = 16  # bytes


class _Piece(NamedTuple):
    """Where one shard of a tensor is stored."""

    name: str
    file: IO[bytes]
    offset: int
    length: int
    start: Shape

    def read(self, prefix: Keys = ()) -> Contents:
        part = window(self.file, self.offset, self.length)
        if part.read(len(torch_save.ZIP_MAGIC)) != torch_save.ZIP_MAGIC:
            raise Unreadable(f"no torch.save record starts at byte {self.offset:,}")
        return torch_save.read(part, prefix)


def recognises(folder: Location, names: Collection[str]) -> bool:
    """`names` are those of the files in it."""
    if any(name.endswith(".distcp") for name in names):
        return True
    if ".metadata" in names and (folder / ".metadata").is_file():
        # Other programs write a `.metadata` too.
        with suppress(OSError), (folder / ".metadata").open("rb") as file:
            return b"torch.distributed" in file.read(100)
    return False


def is_part(name: str) -> bool:
    return name.endswith(".distcp") or bool(_METADATA.fullmatch(name))


def read(folder: Location, opened: OpenFiles) -> Contents:
    indexes = sorted((path for path in folder.iterdir() if _METADATA.fullmatch(path.name)), key=str)
    if not indexes:
        raise Unreadable("it has no .metadata, so the save did not finish")
    contents = Contents("distributed")
    if (folder / layout.SHARDED_REST).exists():
        contents.include(files.read_part(folder / layout.SHARDED_REST, opened))
    for index in indexes:
        with files.blaming(index.name):
            metadata = inert.fields(inert.load(io.BytesIO(index.read_bytes())))
            if "state_dict_metadata" not in metadata:
                raise Unreadable("it does not describe a distributed checkpoint")
        _add(contents, metadata, _pieces(folder, metadata, opened))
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
            with files.blaming(piece.name):
                contents.include(piece.read(keys))


def _pieces(
    folder: Location, metadata: dict[str, Any], opened: OpenFiles
) -> dict[str, list[_Piece]]:
    pieces: dict[str, list[_Piece]] = {}
    shard = cache(partial(_shard, folder, opened))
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
        piece = _Piece(name, shard(name), offset, length, start)
        pieces.setdefault(which["fqn"], []).append(piece)
        ends[name] = max(ends.get(name, 0), offset + length)
    for name, end in ends.items():
        arrays.require_size(arrays.size_of(shard(name)), end, f"the shard {name}")
    return pieces


def _shard(folder: Location, opened: OpenFiles, name: str) -> IO[bytes]:
    if not (folder / name).is_file():
        raise Unreadable(f"the shard {name} is missing")
    file = opened.open(folder / name)
    if safetensors.recognises(file.read(_HEAD)):
        raise Unreadable("its shards are in the safetensors format, which is not supported")
    return file


def _blocks(pieces: list[_Piece]) -> Iterator[Block]:
    for piece in pieces:
        with files.blaming(piece.name):
            part = piece.read()
            for block in (block for tensor in part.tensors for block in tensor.blocks()):
                fits = len(block.start) == len(piece.start)
                yield arrays.moved(block, piece.start) if fits else block
            for check in part.checks:
                check()
