"""Files from `torch.save`, and so from Lightning: the zip format and the one before it."""

import io
import struct
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any

from lastgood.scan.readers import arrays, inert
from lastgood.scan.readers.contents import Contents, Keys, Unreadable
from lastgood.scan.readers.handles import window
from lastgood.scan.readers.pickled import Storage, tensors_in
from lastgood.storage.schema import LIGHTNING_STATE_KEY

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")

_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
}
_NOT_STATE = ("loops", "hyper_parameters", "datamodule_hyper_parameters")
_STEPS = ("global_step", "global_steps", "step", "iteration", "iter_num")

_LOCAL_HEADER = struct.Struct("<26xHH")
_PIECE = 2**22  # bytes
_ENCRYPTED = 0x1  # among a member's flags
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)


def read(file: IO[bytes], prefix: Keys = ()) -> Contents:
    file.seek(0)
    zipped = file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
    root, checks = _zipped(file) if zipped else (_legacy(file), [])
    top = inert.fields(root)
    lightning = "pytorch-lightning_version" in top
    if lightning or "state_dict" in top:
        root = {key: value for key, value in top.items() if key not in _NOT_STATE}
    notes = inert.lookup(root, "callbacks", LIGHTNING_STATE_KEY) or top.get("lastgood")
    return Contents(
        "lightning" if lightning else "torch",
        list(tensors_in(root, prefix)),
        _step({".".join(prefix): root} if prefix else top),
        inert.lookup(notes, "guard"),
        checks,
    )


def _step(top: dict[Any, Any]) -> int | None:
    return next((top[key] for key in _STEPS if type(top.get(key)) is int), None)


def _zipped(file: IO[bytes]) -> tuple[Any, list[Callable[[], None]]]:
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        raise Unreadable("it is truncated or damaged: the zip file's index is missing") from error
    infos = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "data.pkl" not in infos:
        raise Unreadable("it is a zip file, but not one from torch.save, and so is not supported")
    members: dict[str, _Member] = {}

    def member(name: str) -> _Member:
        if name not in infos:
            raise Unreadable(f"it is damaged: the zip file has no {name}")
        if name not in members:
            members[name] = _Member(file, archive, infos[name])
        return members[name]

    def load(part: str) -> Any:
        storages: dict[tuple[str, str], Storage] = {}

        def storage(saved: Any) -> Storage:
            _, kind, key, _, count = saved
            found = Storage(_dtype(kind), count, byteorder, member(f"{part}/{key}").read)
            return storages.setdefault((key, found.dtype), found)

        return inert.load(io.BytesIO(member(f"{part}.pkl").whole()), storage)

    byteorder = ">" if "byteorder" in infos and member("byteorder").whole() == b"big" else "<"
    root = load("data")
    # Frozen TorchScript keeps its weights here.
    if "constants.pkl" in infos and (constants := load("constants")):
        root = {"module": root, "constants": constants}
    return root, [member.verify for member in members.values()]


def _legacy(file: IO[bytes]) -> Any:
    """Five pickles, and then each storage behind a count of its elements."""
    sizes: dict[str, int] = {}
    starts: dict[str, int] = {}
    storages: dict[tuple[object, ...], Storage] = {}
    read = arrays.reader(file)

    def storage(saved: Any) -> Any:
        if saved[0] == "module":
            return saved[1]
        _, kind, key, _, count, view = saved
        dtype = _dtype(kind)
        sizes.setdefault(key, count * arrays.itemsize(dtype))
        skip = view[1] * arrays.itemsize(dtype) if view else 0
        length = view[2] if view else count
        found = Storage(dtype, length, "<", lambda at, n: read(starts[key] + skip + at, n))
        return storages.setdefault((key, dtype, view), found)

    file.seek(0)
    *_, root, keys = (inert.load(file, storage) for _ in range(5))
    end = file.tell()
    for key in keys:
        starts[key] = end + 8
        end = starts[key] + sizes[key]
    arrays.require_size(arrays.size_of(file), end)
    return root


def _dtype(kind: Any) -> str:
    name = kind.name.removesuffix("Storage")
    return _STORAGES.get(name, name.lower())


class _Member:
    """One file in a zip archive, with random access and a checksum that costs no second read."""

    def __init__(self, file: IO[bytes], archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> None:
        self._info = info
        self._summed = self._crc = 0
        if info.flag_bits & _ENCRYPTED or info.compress_type not in _METHODS:
            raise Unreadable("its zip file's encryption or compression is not supported")
        if info.compress_type == zipfile.ZIP_STORED:
            # zipfile seeks by reading, which is quadratic for many views of one flat storage.
            header = arrays.reader(file)(info.header_offset, _LOCAL_HEADER.size)
            start = info.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
            self._read = arrays.reader(window(file, start, info.file_size))
        else:
            self._read = arrays.reader(archive.open(info))

    def read(self, offset: int, length: int) -> bytes:
        data = self._read(offset, length)
        if offset == self._summed:
            self._crc = zlib.crc32(data, self._crc)
            self._summed += length
        return data

    def whole(self) -> bytes:
        data = self.read(0, self._info.file_size)
        self.verify()
        return data

    def verify(self) -> None:
        # torch can be told to write no checksums, and then writes zeros.
        if not self._info.CRC:
            return
        while left := self._info.file_size - self._summed:
            self.read(self._summed, min(left, _PIECE))
        if self._crc != self._info.CRC:
            raise Unreadable(f"it is damaged: {self._info.filename} does not match its checksum")
