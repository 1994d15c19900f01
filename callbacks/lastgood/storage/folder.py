"""A folder, on a filesystem or in an object store."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

from lastgood.storage import atomic, owned


class Fence:
    """Is called ahead of each change to a folder, and raises if the run may no longer make one.

    A folder shares it with all those below it. A copy in another process is open.
    """

    def __init__(self) -> None:
        self.check: Callable[[], None] | None = None

    def __call__(self) -> None:
        if self.check:
            self.check()

    def __reduce__(self) -> tuple[type["Fence"], tuple[()]]:
        return Fence, ()


@dataclass(frozen=True)
class Folder(ABC):
    """What a run needs of a folder. Failures are `OSError`s, and a missing folder is empty.

    Its `str` is for messages, and has no credentials in it.
    """

    fence: Fence = field(default_factory=Fence, compare=False, repr=False, kw_only=True)

    @property
    def address(self) -> str:
        """The path or the whole URL, with which it can be opened."""
        return str(self)

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def path(self) -> Path | None:
        """None for an object store."""
        return None

    @property
    def is_bucket(self) -> bool:
        """Whether it is in an object store, mounted or not, where no folder can be renamed."""
        return True

    @property
    def is_link(self) -> bool:
        return False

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
    def write(self, name: str, content: bytes) -> None:
        """The file appears whole and durable, or not at all."""

    @abstractmethod
    def create(self, name: str, content: bytes) -> bool:
        """Writes a file unless it exists, and says whether it did. Of two at once, one wins."""

    @abstractmethod
    def upload(self, name: str, source: Path) -> None: ...

    @abstractmethod
    def append(self, name: str, lines: bytes, durable: bool) -> None: ...

    @abstractmethod
    def make(self) -> None: ...

    @abstractmethod
    def walk(self) -> list[str]:
        """Every file below it. Links are not followed."""

    @abstractmethod
    def fetched(self) -> AbstractContextManager[Path]:
        """The folder's content on a filesystem, for as long as the block lasts."""

    def client(self, name: str) -> AbstractContextManager[tuple[Any, str]]:
        """For a folder with no `path`: fsspec's filesystem, and the path of `name` on that."""
        raise NotImplementedError

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()


@dataclass(frozen=True)
class LocalFolder(Folder):
    """A folder on a mounted filesystem. Only a writer needs to know whether that `renames`."""

    location: Path
    renames: bool = field(default=True, compare=False)

    def __str__(self) -> str:
        return str(self.location)

    def __truediv__(self, name: str) -> Self:
        return replace(self, location=self.location / name)

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def path(self) -> Path:
        return self.location

    @property
    def is_bucket(self) -> bool:
        return not self.renames

    @property
    def is_link(self) -> bool:
        return self.location.is_symlink()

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

    def write(self, name: str, content: bytes) -> None:
        self.make()
        writing = owned.replacing if self.renames else atomic.writing_in_place
        with writing(self.location / name) as file:
            file.write(content)

    def create(self, name: str, content: bytes) -> bool:
        self.fence()
        try:
            with atomic.writing_in_place(self.location / name, "xb") as file:
                file.write(content)
        except FileExistsError:
            return False
        return True

    def upload(self, name: str, source: Path) -> None:
        self.fence()
        target = self.location / name
        atomic.make_folder(target.parent)
        atomic.copy_file(source, target)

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
                atomic.sync_descriptor(file.fileno())
                atomic.sync(self.location)

    def make(self) -> None:
        self.fence()
        atomic.make_folder(self.location)

    def walk(self) -> list[str]:
        return [
            Path(parent, name).relative_to(self.location).as_posix()
            for parent, _, names in os.walk(self.location)
            for name in names
        ]

    def fetched(self) -> AbstractContextManager[Path]:
        return nullcontext(self.location)
