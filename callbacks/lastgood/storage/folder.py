"""A folder, on a filesystem or in an object store."""

import errno
import os
import tempfile
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, Self
from urllib.parse import unquote

from lastgood.core import display
from lastgood.storage import atomic, layout, owned

_CONFLICT_PAUSES_S = (0.1, 0.4, 1.5)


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

    def subfolders(self) -> list[str]:
        return [name for name, is_folder in self.entries().items() if is_folder]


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


@dataclass(frozen=True, repr=False)
class RemoteFolder(Folder):
    """A folder in an object store, or on any other filesystem of fsspec's.

    Only whole objects are written, and none is ever renamed.
    """

    url: str

    def __str__(self) -> str:
        return display.url_without_credentials(self.url)

    def __repr__(self) -> str:
        return f"RemoteFolder({self})"

    def __truediv__(self, name: str) -> Self:
        return replace(self, url=f"{self.url}/{name}")

    @property
    def address(self) -> str:
        return display.Address(self.url) if self._has_credentials() else self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def entries(self) -> dict[str, bool]:
        with suppress(FileNotFoundError), self.client("") as (system, path):
            found = system.ls(path, detail=True)
            paths = ((entry["name"].rstrip("/"), entry["type"] == "directory") for entry in found)
            return {
                name.rpartition("/")[2]: folder
                for name, folder in paths
                if name.strip("/") != path.strip("/")
            }
        return {}

    def walk(self) -> list[str]:
        with self.client("") as (system, path):
            return _files_below(system, path)

    def size(self, name: str) -> int | None:
        with suppress(FileNotFoundError), self.client(name) as (system, path):
            return int(system.size(path))
        return None

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        with self.client(name) as (system, path), system.open(path, "rb") as file:
            yield file

    def read(self, name: str) -> bytes:
        """With one request. An open file fails if the object is replaced, as a live lease is."""
        with self.client(name) as (system, path):
            return bytes(system.cat_file(path))

    def write(self, name: str, content: bytes) -> None:
        # With one request. An fsspec file that is closed by an error still uploads what it has.
        with self.client(name, writing=True) as (system, path):
            system.pipe_file(path, content)

    def create(self, name: str, content: bytes) -> bool:
        pauses = list(_CONFLICT_PAUSES_S)
        while True:
            try:
                with self.client(name, writing=True) as (system, path):
                    system.pipe_file(path, content, mode="create")
                return True
            except FileExistsError:
                return False
            except OSError as error:
                if self.size(name) is not None:
                    return False
                if _lacks_conditional_writes(error):
                    self.write(name, content)
                    return True
                # S3 answers so while another's write of that name is under way.
                if not pauses:
                    raise
            time.sleep(pauses.pop(0))

    def upload(self, name: str, source: Path) -> None:
        with self.client(name, writing=True) as (system, path):
            system.put_file(str(source), path)
        if self.size(name) != source.stat().st_size:
            raise OSError(f"{self / name} arrived incomplete")

    def append(self, name: str, lines: bytes, durable: bool) -> None:
        self.write(name, (b"" if self.size(name) is None else self.read(name)) + lines)

    def make(self) -> None:
        """In an object store, only an object makes a folder exist."""
        self.write(layout.FOLDER_MARK, b"")

    @contextmanager
    def fetched(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="lastgood-") as temp:
            with self.client("") as (system, path):
                download(system, path, temp)
            yield Path(temp)

    @contextmanager
    def client(self, name: str, writing: bool = False) -> Iterator[tuple[Any, str]]:
        """Each client library has errors of its own, which may quote the URL."""
        import fsspec  # half of this package's import time, which a local run need not pay

        if writing:
            self.fence()
        try:
            system, path = fsspec.url_to_fs(f"{self.url}/{name}".rstrip("/"))
            # Another process may have written since the client last listed this folder.
            system.invalidate_cache()
            # Making a folder in a bucket store would make the bucket, if its name were mistyped.
            if writing and not system.async_impl:
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
            yield system, path
        except Exception as error:
            if self._has_credentials():
                raise self._without_credentials(error) from None
            if isinstance(error, ImportError | OSError):
                raise
            raise OSError(f"{self}: {error}") from error

    def _has_credentials(self) -> bool:
        return str(self) != self.url

    def _without_credentials(self, error: Exception) -> Exception:
        """An error like `error`, with nothing behind it that a traceback would show."""
        text = "".join(traceback.format_exception_only(error)).strip().replace(self.url, str(self))
        for password in display.passwords_in(self.url):
            text = text.replace(password, "***").replace(unquote(password), "***")
        text = display.without_credentials(text)
        if isinstance(error, ImportError):
            return ImportError(text)
        if _lacks_conditional_writes(error):
            return OSError(errno.ENOSYS, text)
        kinds = (FileExistsError, FileNotFoundError, PermissionError)
        return next((kind for kind in kinds if isinstance(error, kind)), OSError)(text)


def download(system: Any, path: str, target: str) -> None:
    """Copies the files below `path`, on a filesystem of fsspec's, into a local folder."""
    # S3 lists the objects that some tools make to stand for folders.
    names = [name for name in _files_below(system, path) if name and not name.endswith("/")]
    # Lists, since fsspec takes a single path for a pattern.
    system.get([f"{path}/{name}" for name in names], [f"{target}/{name}" for name in names])


def _files_below(system: Any, path: str) -> list[str]:
    return [name.partition(path.strip("/") + "/")[2] for name in system.find(path)]


def _lacks_conditional_writes(error: Exception) -> bool:
    """Whether the store, or its client, has said so. No other failure may end in an overwrite."""
    refused = TypeError | ValueError | NotImplementedError
    if isinstance(error, refused) or isinstance(error.__cause__, refused):
        return True
    return getattr(error, "errno", None) in (errno.ENOSYS, errno.ENOTSUP)
