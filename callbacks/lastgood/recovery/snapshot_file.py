"""Spills a snapshot to disk when it is too large for host memory."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MEMORY_SHARE = 0.25  # of the job's memory on a machine, for the snapshots of all its processes
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class SnapshotFile:
    """The bytes of one snapshot, in a file with no name: not even a crash leaves it behind."""

    def __init__(self, folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def put(self, values: NDArray[Any]) -> "SpilledArray":
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        self._file.flush()
        return SpilledArray(self, offset, values.shape, values.dtype)

    def read_into(self, offset: int, values: NDArray[Any]) -> None:
        self._file.seek(offset)
        if self._file.readinto(values.reshape(-1).view(np.uint8).data) != values.nbytes:
            raise OSError("A snapshot's file is shorter than it was.")


@dataclass(frozen=True)
class SpilledArray:
    """An array in a `SnapshotFile`."""

    file: SnapshotFile
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def get(self) -> NDArray[Any]:
        values = np.empty(self.shape, self.dtype)
        self.file.read_into(self.offset, values)
        return values


def default_budget() -> int:
    """The bytes of host memory that the snapshots of this machine's processes may take."""
    limits = []
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _cgroup_limit_files():
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return int(_MEMORY_SHARE * min(limits, default=16 * 2**30))


def _cgroup_limit_files() -> Iterator[Path]:
    """Those of this process's cgroup and of each above it, where SLURM sets a job's limit."""
    lines = ["0::/", "0:memory:/"]
    with suppress(OSError):
        lines += _OWN_CGROUPS.read_text().splitlines()
    for line in lines:
        _, controllers, name = line.split(":", 2)
        own = PurePosixPath(name.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:
                yield _CGROUP_ROOT / group / "memory.max"
                yield _CGROUP_ROOT / group / "memory.high"
            elif "memory" in controllers.split(","):
                yield _CGROUP_ROOT / "memory" / group / "memory.limit_in_bytes"
