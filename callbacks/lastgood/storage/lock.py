"""Keeps a second live run out of a folder. A dead run's claim never stands."""

import errno
import gc
import logging
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from lastgood.core.errors import FolderInUse
from lastgood.storage import atomic, layout
from lastgood.storage.folder import Fence, Folder
from lastgood.storage.lease import Lease

_NO_LOCK = "%s cannot be locked (%s), so keep other runs out of it."

log = logging.getLogger("lastgood")

_descriptors: set[int] = set()  # of the lock files that this process has open
# Not every kind of lock can tell two guards in one process apart.
_held: "weakref.WeakValueDictionary[tuple[int, str], Lock]" = weakref.WeakValueDictionary()


class Lock:
    """A folder's lock, held from its making until `release`, process exit or collection.

    Where it is a lease, it closes the folder's fence once another run has taken this one for dead.
    """

    def __init__(self, root: Folder) -> None:
        self._key = key_of(root)
        if self._key in _held:
            gc.collect()
        if self._key in _held:
            raise FolderInUse(root, "another guard in this process, which has not been closed")
        self._release = weakref.finalize(self, self._take(root))
        _held[self._key] = self

    def release(self) -> None:
        if self._release.alive:
            del _held[self._key]
            self._release()

    def _take(self, root: Folder) -> Callable[[], None]:
        """Returns the function that gives the lock up."""
        if not root.is_bucket:
            return _lock_file(root, Path(str(root), layout.LOCK))
        # The locks of a mounted bucket, if it has any, hold only on one machine.
        try:
            lease = Lease(replace(root, fence=Fence()), layout.LOCK)
        except OSError as error:
            if not (root.path and atomic.is_unsupported(error)):
                raise
            log.warning(_NO_LOCK, root, error.strerror)
            return lambda: None
        root.fence.check = lease.require
        return lease.end


def key_of(root: Folder) -> tuple[int, str]:
    """The same for every path to one folder, within one process."""
    return os.getpid(), os.path.realpath(root.path) if root.path else root.address


def _lock_file(root: Folder, path: Path) -> Callable[[], None]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    _descriptors.add(descriptor)
    close = partial(_close, descriptor, os.getpid())
    try:
        _set_lock(descriptor, held=True)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            close()
            raise FolderInUse(root, "another live run") from None
        log.warning(_NO_LOCK, root, error.strerror)
    return close


def _close(descriptor: int, pid: int) -> None:
    if pid == os.getpid():
        # A child that was forked a moment ago may still have its copy open.
        with suppress(OSError):
            _set_lock(descriptor, held=False)
        _descriptors.discard(descriptor)
        os.close(descriptor)


def _set_lock(descriptor: int, held: bool) -> None:
    """The lock belongs to the open file, so it outlasts a backup that this process makes."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK if held else msvcrt.LK_UNLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if held else fcntl.LOCK_UN)


def _close_in_child() -> None:
    """A data loader's workers would otherwise hold the lock after the run was killed."""
    while _descriptors:
        os.close(_descriptors.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
