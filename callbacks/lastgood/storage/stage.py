"""A checkpoint on its way into a run's folder, or out of it.

On a filesystem it is written to a hidden folder, which is then renamed. An object store has no
rename, so there a mark says that the folder is unfinished until the manifest has arrived.
"""

import hashlib
import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from lastgood.storage import atomic, layout
from lastgood.storage.folder import Folder, LocalFolder
from lastgood.storage.layout import MANIFEST, RETIRED, UNFINISHED
from lastgood.storage.remote import RemoteFolder
from lastgood.storage.schema import FileDigest

Files = dict[str, FileDigest]


class Stage(ABC):
    """The staging area of one checkpoint.

    One process calls `begin`. Each writes to `path` and calls `seal`. One calls `publish`.
    """

    @property
    @abstractmethod
    def path(self) -> Path: ...

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def publish(self, manifest: bytes, files: Files) -> None: ...

    @abstractmethod
    def abort(self) -> None:
        """Removes what there is of a checkpoint that was never published."""

    @abstractmethod
    def retire(self, listed: Collection[str]) -> None:
        """Removes a published checkpoint's own files. A crash leaves debris, and not damage."""

    def seal(self, own: Callable[[str], bool]) -> Files:
        """Makes this process's files durable, and describes them."""
        files = {}
        for path in sorted(self.path.rglob("*")):
            name = path.relative_to(self.path).as_posix()
            if own(name):
                self._make_durable(name, path)
                if path.is_file():
                    with open(path, "rb") as file:
                        files[name] = describe(file)
        return files

    def close(self) -> None:  # noqa: B027
        """Frees what this process used on the way."""

    @abstractmethod
    def _make_durable(self, name: str, path: Path) -> None: ...


def stage_for(folder: Folder) -> Stage:
    return (
        _UploadStage(folder)
        if isinstance(folder, RemoteFolder)
        else _RenameStage(Path(str(folder)))
    )


def describe(file: BinaryIO, advance: Callable[[int], None] | None = None) -> FileDigest:
    digest = hashlib.sha256()
    size = 0
    while chunk := file.read(2**22):
        digest.update(chunk)
        size += len(chunk)
        if advance:
            advance(len(chunk))
    return {"bytes": size, "sha256": digest.hexdigest()}


class _RenameStage(Stage):
    """On a filesystem."""

    def __init__(self, target: Path) -> None:
        self._target = target

    @property
    def path(self) -> Path:
        return self._target.with_name(layout.staged_checkpoint(self._target.name))

    def begin(self) -> None:
        self.abort()
        atomic.make_folder(self.path)

    def publish(self, manifest: bytes, files: Files) -> None:
        staged = LocalFolder(self.path)
        if absent := [name for name in files if staged.size(name) is None]:
            raise OSError(f"{staged / absent[0]} is missing: do all processes share that folder?")
        staged.write(MANIFEST, manifest)
        atomic.rename(self.path, self._target)

    def abort(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def retire(self, listed: Collection[str]) -> None:
        folder = self._target
        if (folder / MANIFEST).exists():
            atomic.rename(folder / MANIFEST, folder / RETIRED)
        for parent, _, names in os.walk(folder, topdown=False):
            for path in (Path(parent, name) for name in names):
                if path.relative_to(folder).as_posix() in listed:
                    path.unlink()
            with suppress(OSError):
                os.rmdir(parent)
        # The mark stays beside somebody else's files, or the folder would look damaged.
        if os.listdir(folder) == [RETIRED]:
            shutil.rmtree(folder.rename(self.path))

    def _make_durable(self, name: str, path: Path) -> None:
        # Orbax syncs its arrays, but neither its metadata nor its renames.
        atomic.sync(path)


class _UploadStage(Stage):
    """In an object store."""

    def __init__(self, target: RemoteFolder) -> None:
        self._target = target
        self._temp: tempfile.TemporaryDirectory[str] | None = None

    @property
    def path(self) -> Path:
        self._temp = self._temp or tempfile.TemporaryDirectory(prefix="lastgood-")
        return Path(self._temp.name)

    def begin(self) -> None:
        self._target.write(UNFINISHED, b"")

    def publish(self, manifest: bytes, files: Files) -> None:
        self._target.write(MANIFEST, manifest)
        with suppress(OSError):
            self._target.delete(UNFINISHED)

    def abort(self) -> None:
        names = self._target.walk()
        # A manifest can arrive although its upload seemed to fail. It then commits the files.
        if UNFINISHED in names:
            for name in () if MANIFEST in names else set(names) - {UNFINISHED}:
                self._target.delete(name)
            self._target.delete(UNFINISHED)
            self._target.prune()

    def retire(self, listed: Collection[str]) -> None:
        folder = self._target
        if folder.size(RETIRED) is None:
            folder.write(RETIRED, folder.read(MANIFEST))
        for name in (UNFINISHED, MANIFEST, *listed):
            folder.delete(name)
        if folder.walk() == [RETIRED]:
            folder.delete(RETIRED)
            folder.prune()

    def close(self) -> None:
        if self._temp:
            self._temp.cleanup()

    def _make_durable(self, name: str, path: Path) -> None:
        if path.is_file():
            self._target.upload(name, path)
