"""Lets a new guard close an earlier one on its folder, as when a notebook cell is run twice."""

import logging
import threading
import weakref
from collections.abc import Callable

from lastgood.storage import lock
from lastgood.storage.folder import Folder

Close = weakref.WeakMethod[Callable[[], None]]

# The guards that hold a folder outside of any `with` block, each with the thread that locked it.
_holders: dict[object, tuple[int, Close]] = {}

log = logging.getLogger("lastgood")


def offer(root: Folder, close: Close | None) -> None:
    """Says how to close the guard that holds `root`. With None, a successor is refused."""
    if close is None:
        _holders.pop(lock.key_of(root), None)
    else:
        _holders[lock.key_of(root)] = threading.get_ident(), close


def close_holder(root: Folder) -> None:
    """A guard of another thread is left alone, since it may be in the middle of a step."""
    thread, reference = _holders.get(lock.key_of(root), (None, None))
    close = reference() if reference and thread == threading.get_ident() else None
    if close:
        log.warning("Closing an earlier guard of %s in this process, for the new one.", root)
        close()
