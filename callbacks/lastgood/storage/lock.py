"""Keeps a second live run out of a folder. A dead run's claim never stands."""

import gc
import json
import logging
import os
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lastgood.core.errors import FolderInUse, LeaseLost
from lastgood.storage import atomic, layout
from lastgood.storage.folder import Fence, Folder
from lastgood.storage.layout import LOCK
from lastgood.storage.owned import OwnedFiles
from lastgood.storage.schema import FORMAT

# A lease's times.
BEAT = 8.0  # seconds between renewals
_MISSED = 2.5  # beats of silence, after which the holder is dead
_OVERDUE = 2.0  # beats of its own silence, after which the holder may be about to be taken for dead
_STALE = 600.0  # seconds: more than any two clocks differ

_GLANCE = 0.2  # seconds: far longer than `holder_of` keeps a lock that it has found free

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
            lease = Lease(replace(root, fence=Fence()))
        except OSError as error:
            if not (root.path and atomic.is_unsupported(error)):
                raise
            log.warning(_NO_LOCK, root, error.strerror)
            return lambda: None
        root.fence.check = lease.require
        return lease.end


class Holder(NamedTuple):
    """Whether a live process has a folder's lock, and for a lease when it was last renewed."""

    alive: bool | None
    renewed: float | None = None


def holder_of(root: Folder) -> Holder:
    """For a reader, which changes nothing. `alive` is None where it cannot be told."""
    if key_of(root) in _held:
        return Holder(True)
    try:
        content = root.read(LOCK)
        if root.path and not content.startswith(b"{"):
            return Holder(_is_locked(root.path / LOCK))
        lease = json.loads(content)
        age = time.time() - lease["time"]
    except FileNotFoundError:
        return Holder(False)
    except (ImportError, KeyError, OSError, TypeError, ValueError):
        return Holder(None)
    if _is_gone(lease) or age > _MISSED * BEAT:
        return Holder(False, lease["time"])
    return Holder(True if age > -_MISSED * BEAT else None, lease["time"])  # or the clocks differ


def _is_locked(path: Path) -> bool:
    """`filelock` would need the right to write."""
    import fcntl  # Windows has none

    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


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
    path = os.path.realpath(str(root / LOCK))
    lock = filelock.FileLock(path, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(timeout=_GLANCE, poll_interval=_GLANCE / 10)
    except filelock.Timeout:
        raise FolderInUse(root, "another live run") from None
    except OSError as error:
        if error.filename:  # the file cannot be opened, which is no lack of locks
            raise
        log.warning(_NO_LOCK, root, error.strerror)
    return lock.release


class Lease:
    """A lock for an object store, which has none: an object that its holder keeps rewriting.

    `lost` is set once another run has taken it.

    A conditional write cannot replace a lease, so the right to do so is an object too, named after
    that lease. A run keeps the rights that it has used until it ends, and so a holder that was only
    asleep finds out that it has been replaced.
    """

    def __init__(self, root: Folder) -> None:
        self.lost = False
        self._root = root
        self._files = OwnedFiles(root)
        self._token = secrets.token_hex(8)
        self._holder = {"token": self._token, "space": _process_space(), "pid": os.getpid()}
        self._rights: list[str] = []
        self._renewed = _clocks()
        self._busy = threading.Lock()
        self._ended = threading.Event()
        self._take()
        if not self._is_ours(self._read()):
            self._files.remove(*self._rights)
            raise FolderInUse(root, "another run, which started at the same moment")
        self._thread = threading.Thread(target=self._keep, name="lastgood-lease", daemon=True)
        self._thread.start()

    def require(self) -> None:
        """Raises `LeaseLost` if another run has taken the folder, or `OSError` if none can tell."""
        if not (self.lost or self._ended.is_set()):
            with self._busy:
                self._check()
        if self.lost:
            raise LeaseLost(f"another run has taken over {self._root}")

    def end(self) -> None:
        self._ended.set()
        if os.getpid() == self._holder["pid"] and self._thread is not threading.current_thread():
            self._thread.join(BEAT)
            with suppress(OSError):
                self._check()
                if not self.lost:
                    self._files.remove(LOCK, *self._rights)

    def _take(self) -> None:
        """If the maker of a right has died in turn, there is a right to take that one's place."""
        chain = [LOCK]
        dead: list[dict[str, Any]] = []
        while not self._create(chain[-1]):
            holder = self._read(chain[-1])
            if not holder:
                time.sleep(BEAT / 16)  # on a mount, it is empty while it is being written
                holder = self._read(chain[-1])
            self._await_death(holder)
            if self._root.size(chain[-1]) is not None:
                dead.append(holder)
                chain.append(layout.lock_takeover(str(holder.get("token", len(chain)))))
        self._rights = chain[1:]
        self._renewed = _clocks()
        # The holder may have woken, or a quicker run may have come and gone.
        if dead and self._read() in (dead[0], {}):
            self._renew()

    def _await_death(self, holder: dict[str, Any]) -> None:
        """Returns if the lease is given up or stays as it is, and raises if it is renewed."""
        if not holder or time.time() - holder.get("time", 0) > _STALE or _is_gone(holder):
            return
        log.warning("%s is claimed. Watching whether that run still lives.", self._root)
        first = self._read()
        deadline = time.monotonic() + _MISSED * BEAT
        while time.monotonic() < deadline:
            time.sleep(BEAT / 8)
            now = self._read()
            if not now and self._root.size(LOCK) is None:
                return
            if now != first:
                raise FolderInUse(self._root, f"another live run, on {(now or first).get('host')}")

    def _keep(self) -> None:
        while not (self._ended.wait(BEAT) or self.lost):
            with suppress(OSError), self._busy:
                self._check()
                if not (self.lost or self._ended.is_set()):
                    self._renew()

    def _check(self) -> None:
        """Sets `lost`, unless the lease is still this run's and safe to write under."""
        if self.lost:
            return
        held = self._is_held()
        silence = max(now - then for now, then in zip(_clocks(), self._renewed, strict=True))
        if held and silence > _OVERDUE * BEAT:
            # It competes for its own lease, like any run that has taken it for dead.
            right = layout.lock_takeover(self._token)
            held = self._create(right)
            if held:
                held = self._is_held()
                if held:
                    self._renew()
                self._files.remove(right)
        if not held:
            self.lost = True
            log.error("Another run has taken over %s. This one writes no more there.", self._root)

    def _is_held(self) -> bool:
        """A lease that is gone is lost: a successor removes it when it ends."""
        found = self._read()
        if not found:
            return self._root.size(LOCK) is not None  # a write to a mount was cut short
        # The last write of a run that this one has replaced may have arrived late.
        return self._is_ours(found) or layout.lock_takeover(str(found.get("token"))) in self._rights

    def _create(self, name: str) -> bool:
        """The client may repeat a request that had arrived, and then meets its own object."""
        return self._root.create(name, self._record()) or self._is_ours(self._read(name))

    def _renew(self) -> None:
        began = _clocks()
        self._root.write(LOCK, self._record())
        self._renewed = began

    def _record(self) -> bytes:
        beat = {"format": FORMAT, "host": socket.gethostname(), "time": time.time()}
        return json.dumps(beat | self._holder).encode()

    def _read(self, name: str = LOCK) -> dict[str, Any]:
        try:
            return dict(json.loads(self._root.read(name)))
        except (FileNotFoundError, TypeError, ValueError):
            return {}

    def _is_ours(self, found: dict[str, Any]) -> bool:
        return found.get("token") == self._token


def _clocks() -> tuple[float, float]:
    """The first stands still while the machine is suspended, and the second can be set back."""
    return time.monotonic(), time.time()


def _process_space() -> str | None:
    """Equal for two processes only if each can see the other. Containers share host names."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink(
            "/proc/self/ns/pid"
        )
    except OSError:
        return None


def _is_gone(holder: dict[str, Any]) -> bool:
    visible = holder.get("space") and holder["space"] == _process_space()
    return bool(visible) and not Path("/proc", str(holder.get("pid"))).exists()
