"""Any number of files behind one descriptor, and a stretch of a file as a file of its own."""

import io
from collections.abc import Callable
from contextlib import ExitStack
from typing import IO, cast

from lastgood.scan.location import Location
from lastgood.scan.readers import arrays


class OpenFiles(ExitStack):
    """What one checkpoint has open. It may have many shards, so only the last one used stays so."""

    def __init__(self) -> None:
        super().__init__()
        self._path: Location | None = None
        self._file: IO[bytes] = io.BytesIO()
        self.callback(lambda: self._file.close())

    def open(self, path: Location) -> IO[bytes]:
        size = arrays.size_of(self._switch_to(path))
        return cast(IO[bytes], _FileWindow(lambda: self._switch_to(path), 0, size))

    def _switch_to(self, path: Location) -> IO[bytes]:
        if path is not self._path:
            file = path.open("rb")
            self._file.close()
            self._path, self._file = path, file
        return self._file


def window(file: IO[bytes], start: int, size: int) -> IO[bytes]:
    return cast(IO[bytes], _FileWindow(lambda: file, start, size))


class _FileWindow(io.BufferedIOBase):
    """A stretch of the file that `lend` gives. Its position is its own, so others may share it."""

    def __init__(self, lend: Callable[[], IO[bytes]], start: int, size: int) -> None:
        self._lend = lend
        self._start = start
        self._size = size
        self._at = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._size - self._at)
        file = self._lend()
        file.seek(self._start + self._at)
        data = file.read(left if size is None or size < 0 else min(size, left))
        self._at += len(data)
        return data
