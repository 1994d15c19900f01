"""A lock for an object store, which has none: an object that its holder keeps rewriting."""

import json
import logging
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from lastgood.core.errors import FolderInUse
from lastgood.storage import layout
from lastgood.storage.folder import Folder

FORMAT = 1
BEAT = 8.0  # seconds between renewals
_MISSED = 2.5  # beats of silence, after which the holder is dead
_STALE = 600.0  # seconds: more than any two clocks differ

log = logging.getLogger("lastgood")


class Lease:
    """The claim on a folder in an object store. `lost` is set if another run has taken it."""

    def __init__(self, root: Folder, name: str) -> None:
        self.lost = False
        self._root = root
        self._name = name
        self._holder = {
            "token": secrets.token_hex(8),
            "space": _process_space(),
            "pid": os.getpid(),
        }
        self._ended = threading.Event()
        self._take()
        if not self._is_ours(self._read()):
            raise FolderInUse(root, "another run, which started at the same moment")
        self._thread = threading.Thread(target=self._keep, name="lastgood-lease", daemon=True)
        self._thread.start()

    def end(self) -> None:
        self._ended.set()
        if os.getpid() == self._holder["pid"] and self._thread is not threading.current_thread():
            self._thread.join(BEAT)
            with suppress(OSError):
                if self._is_ours(self._read()):
                    self._root.delete(self._name)

    def _take(self) -> None:
        """Makes the lease with a conditional write.

        That cannot replace a dead run's lease, so the right to do so is an object too, named after
        it. If its maker has died in turn, so is the right to take that one's place.
        """
        root = self._root
        chain = [self._name]
        dead: list[dict[str, Any]] = []
        while not root.create(chain[-1], self._record()):
            holder = self._read(chain[-1])
            if not holder:
                time.sleep(BEAT / 16)  # on a mount, it is empty while it is being written
                holder = self._read(chain[-1])
            if self._is_ours(holder):
                break  # the client has repeated a request that had arrived
            self._await_death(holder)
            if root.size(chain[-1]) is not None:
                dead.append(holder)
                chain.append(layout.lock_takeover(str(holder.get("token", len(chain)))))
        if not dead:
            return
        try:
            # A quicker run may have taken over, and given up that right again.
            if self._read() in (dead[0], {}):
                self._renew()
        finally:
            for name in chain[1:]:
                root.delete(name)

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
            if not now and self._root.size(self._name) is None:
                return
            if now != first:
                raise FolderInUse(self._root, f"another live run, on {(now or first).get('host')}")

    def _keep(self) -> None:
        while not self._ended.wait(BEAT):
            with suppress(OSError):
                found = self._read()
                if found and not self._is_ours(found):
                    self.lost = True
                    log.error("Another run has taken over %s. This one saves no more.", self._root)
                    return
                self._renew()

    def _renew(self) -> None:
        self._root.write(self._name, self._record())

    def _record(self) -> bytes:
        beat = {"format": FORMAT, "host": socket.gethostname(), "time": time.time()}
        return json.dumps(beat | self._holder).encode()

    def _read(self, name: str | None = None) -> dict[str, Any]:
        try:
            return dict(json.loads(self._root.read(name or self._name)))
        except (FileNotFoundError, TypeError, ValueError):
            return {}

    def _is_ours(self, found: dict[str, Any]) -> bool:
        return found.get("token") == self._holder["token"]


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
