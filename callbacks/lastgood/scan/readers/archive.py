"""The members of a zip file, with random access and a checksum that costs no second read."""

import io
import struct
import zipfile
import zlib
from typing import IO, Any, cast

from lastgood.scan.readers import arrays
from lastgood.scan.readers.contents import Unreadable

_LOCAL_HEADER = struct.Struct("<26xHH")
_PIECE = 2**22  # bytes
_ENCRYPTED = 0x1  # among a member's flags
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)


class _Window(io.RawIOBase):
    """A stretch of a file, as a file of its own."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file = file
        self._start = start
        self._size = size
        self._at = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._at)
        self._file.seek(self._start + self._at)
        data = self._file.read(left if size < 0 else min(size, left))
        self._at += len(data)
        return data


def window(file: IO[bytes], start: int, size: int) -> IO[bytes]:
    """A stretch of a file, as a file."""
    return cast(Any, _Window(file, start, size))


class Member:
    """One file in the archive."""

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
