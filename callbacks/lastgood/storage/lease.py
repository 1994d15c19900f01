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
        self._await_vacancy()
        self._renew()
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

    def _await_vacancy(self) -> None:
        first = self._read()
        if not first or time.time() - first.get("time", 0) > _STALE or _is_gone(first):
            return
        log.warning("%s is claimed. Watching whether that run still lives.", self._root)
        deadline = time.monotonic() + _MISSED * BEAT
        while time.monotonic() < deadline:
            time.sleep(BEAT / 8)
            now = self._read()
            if not now:
                return
            if now != first:
                raise FolderInUse(self._root, f"another live run, on {now.get('host')}")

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
        beat = {"format": FORMAT, "host": socket.gethostname(), "time": time.time()}
        self._root.write(self._name, json.dumps(beat | self._holder).encode())

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._root.read(self._name)))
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
