"""A folder behind an fsspec URL. Only whole objects are written, and none is ever renamed."""

import inspect
import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

from lastgood.storage import layout
from lastgood.storage.folder import Folder


@dataclass(frozen=True)
class RemoteFolder(Folder):
    """A folder in an object store, or on any other filesystem of fsspec's."""

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def entries(self) -> dict[str, bool]:
        with suppress(FileNotFoundError), self._at("") as (system, path):
            found = system.ls(path, detail=True)
            paths = ((entry["name"].rstrip("/"), entry["type"] == "directory") for entry in found)
            return {
                name.rpartition("/")[2]: folder
                for name, folder in paths
                if name.strip("/") != path.strip("/")
            }
        return {}

    def walk(self) -> list[str]:
        with self._at("") as (system, path):
            return [name.partition(path.strip("/") + "/")[2] for name in system.find(path)]

    def size(self, name: str) -> int | None:
        with suppress(FileNotFoundError), self._at(name) as (system, path):
            return int(system.size(path))
        return None

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        with self._at(name) as (system, path), system.open(path, "rb") as file:
            yield file

    def read(self, name: str) -> bytes:
        """With one request. An open file fails if the object is replaced, as a live lease is."""
        with self._at(name) as (system, path):
            return bytes(system.cat_file(path))

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        # Buffered, since an fsspec file that is closed by an error still uploads what it has.
        buffer = io.BytesIO()
        yield buffer
        with self._at(name, writing=True) as (system, path):
            system.pipe_file(path, buffer.getvalue())

    def create(self, name: str, content: bytes) -> bool:
        try:
            with self._at(name, writing=True) as (system, path):
                if not _has_conditional_writes():
                    raise OSError("this fsspec has no conditional writes")
                system.pipe_file(path, content, mode="create")
        except FileExistsError:
            return False
        except OSError:
            # Not every store has conditional writes. One that is down fails again here.
            if self.size(name) is not None:
                return False
            self.write(name, content)
        return True

    def upload(self, name: str, source: Path) -> None:
        with self._at(name, writing=True) as (system, path):
            system.put_file(str(source), path)
        if self.size(name) != source.stat().st_size:
            raise OSError(f"{self / name} arrived incomplete")

    def append(self, name: str, lines: bytes, durable: bool) -> None:
        self.write(name, (b"" if self.size(name) is None else self.read(name)) + lines)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), self._at(name) as (system, path):
            system.rm_file(path)

    def prune(self) -> None:
        """Only a store with real folders, such as SFTP, is left with empty ones."""
        for name, is_folder in self.entries().items():
            if is_folder:
                (self / name).prune()
        with suppress(OSError), self._at("") as (system, path):
            if system.isdir(path):
                system.rmdir(path)

    def make(self) -> None:
        """In an object store, only an object makes a folder exist."""
        self.write(layout.FOLDER_MARK, b"")

    @contextmanager
    def fetched(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="lastgood-") as temp:
            for name in self.walk():
                target = Path(temp, name)
                target.parent.mkdir(parents=True, exist_ok=True)
                with self.open(name) as source, open(target, "wb") as file:
                    shutil.copyfileobj(source, file, 2**23)
            yield Path(temp)

    @contextmanager
    def _at(self, name: str, writing: bool = False) -> Iterator[tuple[Any, str]]:
        """The filesystem and the path. Each client library has errors of its own."""
        import fsspec  # half of this package's import time, which a local run need not pay

        try:
            system, path = fsspec.url_to_fs(f"{self.url}/{name}".rstrip("/"))
            # Another process may have written since the client last listed this folder.
            system.invalidate_cache()
            # Making a folder in a bucket store would make the bucket, if its name were mistyped.
            if writing and not system.async_impl:
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
            yield system, path
        except (ImportError, OSError):
            raise
        except Exception as error:
            raise OSError(f"{self.url}: {error}") from error


def _has_conditional_writes() -> bool:
    """Before fsspec 2024.12, a filesystem may take `mode="create"` and overwrite all the same."""
    import fsspec

    return "mode" in inspect.signature(fsspec.AbstractFileSystem.pipe_file).parameters
