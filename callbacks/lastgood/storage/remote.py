"""A folder behind an fsspec URL. Only whole objects are written, and none is ever renamed."""

import errno
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self
from urllib.parse import unquote

from lastgood.core import display
from lastgood.storage import layout
from lastgood.storage.folder import Folder

_CONFLICT_PAUSES_S = (0.1, 0.4, 1.5)


@dataclass(frozen=True, repr=False)
class RemoteFolder(Folder):
    """A folder in an object store, or on any other filesystem of fsspec's."""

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
            return [name.partition(path.strip("/") + "/")[2] for name in system.find(path)]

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
            names = self.walk()
            # Lists, since fsspec takes a single path for a pattern.
            with self.client("") as (system, path):
                system.get([f"{path}/{n}" for n in names], [f"{temp}/{n}" for n in names])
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


def _lacks_conditional_writes(error: Exception) -> bool:
    """Whether the store, or its client, has said so. No other failure may end in an overwrite."""
    refused = TypeError | ValueError | NotImplementedError
    if isinstance(error, refused) or isinstance(error.__cause__, refused):
        return True
    return getattr(error, "errno", None) in (errno.ENOSYS, errno.ENOTSUP)
