"""Keeps a second live run out of a folder. A dead run's claim never stands."""

import gc
import logging
import os
import weakref
from collections.abc import Callable
from dataclasses import replace

from lastgood.core.errors import FolderInUse
from lastgood.storage import atomic, layout
from lastgood.storage.folder import Fence, Folder
from lastgood.storage.lease import Lease

_NO_LOCK = "%s cannot be locked (%s), so keep other runs out of it."

log = logging.getLogger("lastgood")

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
            return _lock_file(root)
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


def _lock_file(root: Folder) -> Callable[[], None]:
    """The lock belongs to the open file, so it outlasts a backup that this process makes.

    `filelock` closes that file in a forked child. A data loader's workers would otherwise hold the
    lock after the run was killed.
    """
    import filelock  # slow to import, and reading a run needs no lock

    # It refuses a link. Any thread may close the guard. A soft lock would outlast a killed run.
    path = os.path.realpath(str(root / layout.LOCK))
    lock = filelock.FileLock(path, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise FolderInUse(root, "another live run") from None
    except OSError as error:
        if error.filename:  # the file cannot be opened, which is no lack of locks
            raise
        log.warning(_NO_LOCK, root, error.strerror)
    return lock.release
