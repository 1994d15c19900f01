"""A checkpoint on its way into a run's folder, or out of it.

On a filesystem it is written to a hidden folder, which is then renamed. An object store, mounted or
not, has no rename, so there a mark says that the folder is unfinished until the manifest has come.
"""

import hashlib
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lastgood.storage import atomic, layout, owned
from lastgood.storage.folder import Folder, LocalFolder
from lastgood.storage.layout import MANIFEST, RETIRED, UNFINISHED
from lastgood.storage.owned import Owned, OwnedFiles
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
    return _UploadStage(folder) if folder.is_bucket else _RenameStage(Path(str(folder)))


def is_in_passing(folder: Folder) -> bool:
    """Whether an empty checkpoint folder is being made or removed, and has not lost its files."""
    return folder.path is None or _hidden_twin(folder.path).exists()


def clear_staged(folder: Folder) -> None:
    """Removes what a crash left under the hidden name of this checkpoint."""
    if folder.path:
        if not folder.entries():
            OwnedFiles(folder).prune()
        Owned(_hidden_twin(folder.path)).remove()


def discard_temporary(temp: Folder) -> None:
    """Removes a file or folder that has one of the guard's hidden names."""
    assert layout.is_hidden(temp.name)
    temp.fence()
    if temp.path:
        Owned(temp.path).remove()
        return
    names = temp.walk()
    files = OwnedFiles(temp, names)
    for name in names:
        files.remove(name)
    files.prune()


def discard_unfinished(folder: Folder) -> None:
    """Removes what a crash left of an upload."""
    _UploadStage(folder).abort()


def _hidden_twin(target: Path) -> Path:
    return target.with_name(layout.staged_checkpoint(target.name))


@contextmanager
def _in_passing(folder: Folder) -> Iterator[None]:
    """A block in which the folder may be empty for a moment, as it never is behind a URL."""
    if folder.path:
        folder.fence()
        atomic.make_folder(_hidden_twin(folder.path))
    yield
    if folder.path:
        Owned(_hidden_twin(folder.path)).remove()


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
        return _hidden_twin(self._target)

    def begin(self) -> None:
        self.abort()
        atomic.make_folder(self.path)

    def publish(self, manifest: bytes, files: Files) -> None:
        staged = LocalFolder(self.path)
        if absent := [name for name in files if staged.size(name) is None]:
            raise OSError(f"{staged / absent[0]} is missing: do all processes share that folder?")
        staged.write(MANIFEST, manifest)
        try:
            Owned(self.path).move_to(self._target)
        except OSError as error:
            # gcsfuse can be set to rename folders of up to so many files.
            if not atomic.is_unsupported(error):
                raise
            target = LocalFolder(self._target, renames=False)
            target.write(UNFINISHED, b"")
            for name in files:
                target.upload(name, self.path / name)
            _UploadStage(target).publish(manifest, files)
            self.abort()

    def abort(self) -> None:
        Owned(self.path).remove()

    def retire(self, listed: Collection[str]) -> None:
        # A rename needs no room on a full disk. A mounted bucket may have none.
        with suppress(OSError):
            owned.move(self._target / MANIFEST, self._target / RETIRED)
            atomic.sync(self._target)
        _remove_retired(LocalFolder(self._target), listed)

    def _make_durable(self, name: str, path: Path) -> None:
        # Orbax syncs its arrays, but neither its metadata nor its renames.
        atomic.sync(path)


class _UploadStage(Stage):
    """In an object store."""

    def __init__(self, target: Folder) -> None:
        self._target = target
        self._temp = Owned.temporary(Path(tempfile.gettempdir()))

    @property
    def path(self) -> Path:
        self._temp.path.mkdir(mode=0o700, exist_ok=True)
        return self._temp.path

    def begin(self) -> None:
        with _in_passing(self._target):
            self._target.write(UNFINISHED, b"")

    def publish(self, manifest: bytes, files: Files) -> None:
        self._target.write(MANIFEST, manifest)
        with suppress(OSError):
            OwnedFiles(self._target).remove(UNFINISHED)

    def abort(self) -> None:
        names = self._target.walk()
        # A manifest can arrive although its upload seemed to fail. It then commits the files.
        if UNFINISHED in names:
            files = OwnedFiles(self._target, names)
            for name in () if MANIFEST in names else set(names) - {UNFINISHED}:
                files.remove(name)
            with _in_passing(self._target):
                files.remove(UNFINISHED)
                files.prune()

    def retire(self, listed: Collection[str]) -> None:
        _remove_retired(self._target, listed)

    def close(self) -> None:
        self._temp.remove()

    def _make_durable(self, name: str, path: Path) -> None:
        if path.is_file():
            self._target.upload(name, path)


def _remove_retired(folder: Folder, listed: Collection[str]) -> None:
    """Only files that a walk finds are deleted, so none is reached through a link."""
    if folder.size(RETIRED) is None:
        folder.write(RETIRED, folder.read(MANIFEST))
    present = set(folder.walk())
    files = OwnedFiles(folder, listed)
    for name in (UNFINISHED, MANIFEST, *listed):
        if name in present:
            files.remove(name)
    # The mark stays beside somebody else's files, or the folder would look damaged.
    if folder.path:
        files.prune()
    alone = list(folder.entries()) if folder.path else folder.walk()
    if alone == [RETIRED]:
        with _in_passing(folder):
            files.remove(RETIRED)
            files.prune()
