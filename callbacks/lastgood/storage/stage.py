"""A checkpoint on its way into a run's folder, or out of it.

On a filesystem it is written to a hidden folder, which is then renamed. An object store, mounted or
not, has no rename, so there a mark says that the folder is unfinished until the manifest has come.
"""

import hashlib
import tempfile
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


class Stage:
    """The staging area of one checkpoint: a hidden folder, which a rename publishes.

    One process calls `begin`. Each writes to `path` and calls `seal`. One calls `publish`.
    """

    def __init__(self, target: Folder) -> None:
        self._target = target

    @property
    def path(self) -> Path:
        return _hidden_twin(self._target)

    def begin(self) -> None:
        self.abort()
        atomic.make_folder(self.path)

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

    def publish(self, manifest: bytes, files: Files) -> None:
        staged = LocalFolder(self.path)
        if absent := [name for name in files if staged.size(name) is None]:
            raise OSError(f"{staged / absent[0]} is missing: do all processes share that folder?")
        staged.write(MANIFEST, manifest)
        place = Path(self._target.address)
        try:
            Owned(self.path).move_to(place)
        except OSError as error:
            # gcsfuse can be set to rename folders of up to so many files.
            if not atomic.is_unsupported(error):
                raise
            target = LocalFolder(place, renames=False)
            target.write(UNFINISHED, b"")
            for name in files:
                target.upload(name, self.path / name)
            _UploadStage(target).publish(manifest, files)
            self.abort()

    def abort(self) -> None:
        """Removes what there is of a checkpoint that was never published."""
        Owned(self.path).remove()

    def close(self) -> None:
        """Frees what this process used on the way."""

    def _make_durable(self, name: str, path: Path) -> None:
        # Orbax syncs its arrays, but neither its metadata nor its renames.
        atomic.sync(path)


class _UploadStage(Stage):
    """For an object store: a temp folder, from which each process uploads its own files."""

    def __init__(self, target: Folder) -> None:
        super().__init__(target)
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
        discard_unfinished(self._target)

    def close(self) -> None:
        self._temp.remove()

    def _make_durable(self, name: str, path: Path) -> None:
        if path.is_file():
            self._target.upload(name, path)


def stage_for(folder: Folder) -> Stage:
    return _UploadStage(folder) if folder.is_bucket else Stage(folder)


def retire(folder: Folder, listed: Collection[str]) -> None:
    """Removes a published checkpoint's own files. A crash leaves debris, and not damage.

    Only files that a walk finds are deleted, so none is reached through a link.
    """
    if folder.path and not folder.is_bucket:
        # A rename needs no room on a full disk. A mounted bucket may have none.
        with suppress(OSError):
            owned.move(folder.path / MANIFEST, folder.path / RETIRED)
            atomic.sync(folder.path)
    if folder.size(RETIRED) is None:
        folder.write(RETIRED, folder.read(MANIFEST))
    present = set(folder.walk())
    files = OwnedFiles(folder, listed)
    files.remove(*(name for name in (UNFINISHED, MANIFEST, *listed) if name in present))
    # The mark stays beside somebody else's files, or the folder would look damaged.
    if folder.path:
        files.prune()
    alone = list(folder.entries()) if folder.path else folder.walk()
    if alone == [RETIRED]:
        _remove_last_mark(folder, RETIRED)


def is_in_passing(folder: Folder) -> bool:
    """Whether an empty checkpoint folder is being made or removed, and has not lost its files."""
    return folder.path is None or _hidden_twin(folder).exists()


def clear_staged(folder: Folder) -> None:
    """Removes what a crash left under the hidden name of this checkpoint."""
    if folder.path:
        if not folder.entries():
            OwnedFiles(folder).prune()
        Owned(_hidden_twin(folder)).remove()


def discard_temporary(temp: Folder) -> None:
    """Removes a file or folder that has one of the guard's hidden names."""
    assert layout.is_hidden(temp.name)
    temp.fence()
    if temp.path:
        Owned(temp.path).remove()
        return
    names = temp.walk()
    files = OwnedFiles(temp, names)
    files.remove(*names)
    files.prune()


def discard_unfinished(folder: Folder) -> None:
    """Removes what a failure or a crash left of an upload."""
    names = folder.walk()
    if UNFINISHED in names:
        # A manifest can arrive although its upload seemed to fail. It then commits the files.
        if MANIFEST not in names:
            OwnedFiles(folder, names).remove(*set(names) - {UNFINISHED})
        _remove_last_mark(folder, UNFINISHED)


def _remove_last_mark(folder: Folder, mark: str) -> None:
    """The folder goes too, if that leaves it empty."""
    files = OwnedFiles(folder)
    with _in_passing(folder):
        files.remove(mark)
        files.prune()


def _hidden_twin(folder: Folder) -> Path:
    return Path(folder.address).with_name(layout.staged_checkpoint(folder.name))


@contextmanager
def _in_passing(folder: Folder) -> Iterator[None]:
    """A block in which the folder may be empty for a moment, as it never is behind a URL."""
    if folder.path:
        folder.fence()
        atomic.make_folder(_hidden_twin(folder))
    yield
    if folder.path:
        Owned(_hidden_twin(folder)).remove()


def describe(file: BinaryIO, advance: Callable[[int], None] | None = None) -> FileDigest:
    digest = hashlib.sha256()
    size = 0
    while chunk := file.read(2**22):
        digest.update(chunk)
        size += len(chunk)
        if advance:
            advance(len(chunk))
    return {"bytes": size, "sha256": digest.hexdigest()}
