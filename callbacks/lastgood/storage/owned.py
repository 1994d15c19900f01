"""The only code that removes or replaces files, and it does so only to the guard's own.

A path is the guard's own if the guard has made it, or if a manifest that verifies lists it. A file
of the user's is replaced only by the successor that the user has asked for, once that is durable.
"""

import ctypes
import errno
import itertools
import os
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol, Self, TypeVar

from lastgood.storage import atomic, layout

AnyPath = TypeVar("AnyPath", bound=Any)  # a `Path`, or one of etils', which may be in a bucket

# The arguments of `renameat2` on Linux, and of `renamex_np` on macOS.
_AT_FDCWD = -100
_EXCHANGE = 2


class Owned:
    """A file or folder on a filesystem that the guard has made. A `with` block ends by removing it.

    Raises:
        ValueError: Something is there already, and not under one of the guard's hidden names.
    """

    def __init__(self, path: Path) -> None:
        if os.path.lexists(path) and not any(map(layout.is_hidden, path.parts)):
            raise ValueError(f"{path} was not made by lastgood.")
        self.path = path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __truediv__(self, name: str | Path) -> "Owned":
        return Owned(self.path / name)

    @classmethod
    def temporary(cls, folder: Path) -> Self:
        """An unused hidden name in `folder`."""
        return cls(folder / layout.new_temp_file())

    def remove(self) -> None:
        """As far as that can be done. Of a link, only the link goes."""
        with suppress(OSError):
            if self.path.is_dir() and not self.path.is_symlink():
                shutil.rmtree(self.path, ignore_errors=True)
            else:
                self.path.unlink()

    def move_to(self, target: Path) -> None:
        """Durably. A mounted bucket that cannot rename a file gets a copy, shown once whole."""
        try:
            os.replace(self.path, target)
        except OSError as error:
            if self.path.is_dir() or not atomic.is_unsupported(error):
                raise
            atomic.copy_file(self.path, target)
            self.remove()
        atomic.sync(target.parent)

    def swap_with(self, target: Path) -> bool:
        """Trades places with the folder that this one succeeds, at one stroke, if it can."""
        if os.name != "posix":
            return False
        libc = ctypes.CDLL(None)
        new, old = os.fsencode(self.path), os.fsencode(target)
        try:
            if sys.platform == "darwin":
                failed = libc.renamex_np(new, old, _EXCHANGE)
            else:
                failed = libc.renameat2(_AT_FDCWD, new, _AT_FDCWD, old, _EXCHANGE)
        except AttributeError:
            return False
        if not failed:
            atomic.sync(target.parent)
        return not failed

    def take_in(self, superseded: Path) -> None:
        """Makes this the place of what the user's own saver or rotation would have deleted.

        Call it once the successor is durable. A crash then leaves debris, and no half of a folder.
        """
        try:
            os.replace(superseded, self.path)
        except FileNotFoundError:
            pass
        except OSError as error:
            if not atomic.is_unsupported(error):
                raise
            self.path = superseded  # it cannot be moved, and so is removed where it is


class Store(Protocol):
    """What `OwnedFiles` needs of a `Folder`."""

    @property
    def path(self) -> Path | None: ...

    @property
    def fence(self) -> Any: ...

    def client(self, name: str) -> AbstractContextManager[tuple[Any, str]]: ...


class OwnedFiles:
    """The guard's files in a folder or a store: its own marks, and those that are `listed`."""

    def __init__(self, folder: Store, listed: Collection[str] = ()) -> None:
        self._folder = folder
        self._listed = listed

    def remove(self, *names: str) -> None:
        """Deletes those of them that are there, in this order."""
        folder = self._folder
        for name in names:
            if not (name in self._listed or layout.is_mark(name)):
                raise ValueError(f"{name} in {folder} was not made by lastgood.")
            folder.fence()
            with suppress(FileNotFoundError):
                if folder.path:
                    (folder.path / name).unlink()
                else:
                    with folder.client(name) as (system, path):
                        system.rm_file(path)

    def prune(self) -> None:
        """Removes the empty folders below it, and then itself if it is empty."""
        folder = self._folder
        folder.fence()
        if folder.path:
            for parent, _, _ in os.walk(folder.path, topdown=False):
                with suppress(OSError):
                    os.rmdir(parent)
            return
        # Only a store with real folders, such as SFTP, is left with empty ones.
        with suppress(OSError), folder.client("") as (system, path):
            for parent, _, _ in list(system.walk(path, topdown=False)):
                with suppress(OSError):
                    if system.isdir(parent) and not system.ls(parent):
                        system.rmdir(parent)


def remove_link(link: Path) -> None:
    """Takes a link out of a folder of the guard's. What it leads to stays."""
    if link.is_symlink():
        link.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` whole, or not at all."""
    # Not mkstemp, whose mode 600 would hide the file from the user's group.
    with Owned.temporary(path.parent) as temp:
        with atomic.writing_in_place(temp.path, "xb") as file:
            yield file
        temp.move_to(path)


def move(path: AnyPath, target: AnyPath) -> None:
    """Moves a file or folder of the user's to where there is none."""
    if target.exists():
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target))
    path.rename(target)


def move_aside(path: AnyPath, folder: AnyPath) -> AnyPath:
    """Moves something of the user's into `folder`, under an unused name, and says where it is."""
    folder.mkdir(exist_ok=True)
    names = (path.name + f".{number}" * (number > 1) for number in itertools.count(1))
    target: AnyPath = next(folder / name for name in names if not (folder / name).exists())
    move(path, target)
    return target
