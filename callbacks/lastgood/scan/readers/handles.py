"""Any number of files behind one descriptor, for a checkpoint of many shards."""

import io
from contextlib import AbstractContextManager
from typing import IO, Any, cast

from lastgood.scan.location import Location


class SharedHandle(AbstractContextManager["SharedHandle"]):
    """Keeps only the file open that was used last. The others keep their positions."""

    def __init__(self) -> None:
        self._owner: _SharedFile | None = None
        self._file: IO[bytes] = io.BytesIO()

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def open(self, path: Location) -> IO[bytes]:
        return cast(Any, _SharedFile(self, path))

    def lend_to(self, owner: "_SharedFile") -> IO[bytes]:
        if owner is not self._owner:
            if self._owner:
                self._owner.position = self._file.tell()
            self._owner = None
            self._file.close()
            self._file = owner.path.open("rb")
            self._file.seek(owner.position)
            self._owner = owner
        return self._file


class _SharedFile:
    """A file that borrows the handle for each call."""

    def __init__(self, handle: SharedHandle, path: Location) -> None:
        self.path = path
        self.position = 0
        self._handle = handle

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._handle.lend_to(self).seek(offset, whence)

    def tell(self) -> int:
        return self._handle.lend_to(self).tell()

    def read(self, size: int = -1) -> bytes:
        return self._handle.lend_to(self).read(size)

    def readline(self) -> bytes:
        return self._handle.lend_to(self).readline()
