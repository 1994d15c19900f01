"""A folder, on a filesystem or in an object store."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from lastgood.storage import atomic


class Folder(ABC):
    """What a run needs of a folder. Failures are `OSError`s, and a missing folder is empty."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def path(self) -> Path | None:
        """None for an object store."""
        return None

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    @abstractmethod
    def entries(self) -> dict[str, bool]:
        """The names in it, and whether each is a folder."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """None if there is no such file."""

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[BinaryIO]: ...

    @abstractmethod
    def writing(self, name: str) -> AbstractContextManager[BinaryIO]:
        """A file that appears whole and durable, or not at all."""

    @abstractmethod
    def append(self, name: str, lines: bytes, durable: bool) -> None: ...

    @abstractmethod
    def delete(self, name: str) -> None:
        """Deletes a file, if it is there."""

    @abstractmethod
    def make(self) -> None: ...

    @abstractmethod
    def fetched(self) -> AbstractContextManager[Path]:
        """The folder's content on a filesystem, for as long as the block lasts."""

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def write(self, name: str, content: bytes) -> None:
        with self.writing(name) as file:
            file.write(content)


@dataclass(frozen=True)
class LocalFolder(Folder):
    """A folder on a mounted filesystem."""

    location: Path

    def __str__(self) -> str:
        return str(self.location)

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.location / name)

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def path(self) -> Path:
        return self.location

    def entries(self) -> dict[str, bool]:
        try:
            with os.scandir(self.location) as found:
                return {entry.name: entry.is_dir() for entry in found}
        except FileNotFoundError:
            return {}

    def size(self, name: str) -> int | None:
        try:
            return (self.location / name).stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            return None

    def open(self, name: str) -> BinaryIO:
        return open(self.location / name, "rb")

    def writing(self, name: str) -> AbstractContextManager[BinaryIO]:
        self.make()
        return atomic.writing(self.location / name)

    def append(self, name: str, lines: bytes, durable: bool) -> None:
        self.make()
        with open(self.location / name, "a+b") as file:
            if file.tell():
                # A crash may have torn the last line, which must not take these with it.
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":
                    lines = b"\n" + lines
            file.write(lines)
            if durable:
                file.flush()
                os.fsync(file.fileno())
                atomic.sync(self.location)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            (self.location / name).unlink()

    def make(self) -> None:
        atomic.make_folder(self.location)

    @contextmanager
    def fetched(self) -> Iterator[Path]:
        yield self.location
