"""Keeps a second live run out of a folder. A dead run's claim never stands."""

import errno
import gc
import logging
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path

from lastgood.core.errors import FolderInUse
from lastgood.storage import layout
from lastgood.storage.folder import Folder
from lastgood.storage.lease import Lease

log = logging.getLogger("lastgood")

# The operating system's locks are per process, so they cannot tell two guards in one apart.
_held: "weakref.WeakValueDictionary[tuple[int, str], Lock]" = weakref.WeakValueDictionary()


class Lock:
    """A folder's lock, held from its making until `release`, process exit or collection."""

    def __init__(self, root: Folder) -> None:
        self._key = key_of(root)
        if self._key in _held:
            gc.collect()
        if self._key in _held:
            raise FolderInUse(root, "another guard in this process, which has not been closed")
        self._lease = None if root.path else Lease(root, layout.LOCK)
        end = self._lease.end if self._lease else _lock_file(root, Path(str(root), layout.LOCK))
        self._release = weakref.finalize(self, end)
        _held[self._key] = self

    @property
    def lost(self) -> bool:
        """Whether another run took this one for dead, as after a long loss of the network."""
        return bool(self._lease and self._lease.lost)

    def release(self) -> None:
        if self._release.alive:
            del _held[self._key]
            self._release()


def key_of(root: Folder) -> tuple[int, str]:
    """The same for every path to one folder, within one process."""
    return os.getpid(), os.path.realpath(root.path) if root.path else str(root)


def _lock_file(root: Folder, path: Path) -> Callable[[], None]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        _lock(descriptor)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            os.close(descriptor)
            raise FolderInUse(root, "another live run") from None
        log.warning("%s cannot be locked (%s), so keep other runs out of it.", root, error.strerror)
    return lambda: os.close(descriptor)


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        # Not flock, which a data loader's workers would inherit, and hold after a kill.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
