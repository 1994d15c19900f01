"""A checkpoint: a folder of files that a manifest, written last, commits."""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lastgood.core.errors import DamagedCheckpoint, check_format
from lastgood.store import atomic

FORMAT = 1
_MANIFEST = "manifest.json"
_RETIRED = "retired.json"
_NAME = re.compile(r"checkpoint-(\d+)-step-(\d+)")


@dataclass(frozen=True, order=True)
class Checkpoint:
    """`number` counts commits. It orders resume points, which steps cannot do after a rollback."""

    number: int
    step: int
    folder: Path

    def verify(self) -> Path:
        """Checks every file, and returns the one that the framework opens."""
        manifest = _read_manifest(self.folder / _MANIFEST)
        for name, expected in manifest["files"].items():
            try:
                found = _describe(self.folder / name)
            except OSError as error:
                raise DamagedCheckpoint(f"{self.folder / name}: {error.strerror}") from error
            if found != expected:
                raise DamagedCheckpoint(f"{self.folder / name} does not match its checksum")
        return self.folder / str(manifest["entry"])

    def remove(self) -> None:
        """Deletes the files that the manifest lists, and no others."""
        _read_manifest(self.folder / _MANIFEST)
        # Withdrawn first, so that a crash leaves debris and not a damaged checkpoint.
        atomic.rename(self.folder / _MANIFEST, self.folder / _RETIRED)
        _delete_retired(self.folder)


def committed(run: Path) -> list[Checkpoint]:
    """A run's checkpoints, sound or not, newest first."""
    found = [c for c in _folders(run) if not (c.folder / _RETIRED).exists()]
    return sorted(found, reverse=True)


def next_number(run: Path) -> int:
    return 1 + max((checkpoint.number for checkpoint in _folders(run)), default=0)


def commit(run: Path, number: int, step: int, reason: str, write: Callable[[Path], str]) -> Path:
    """Makes a checkpoint of the files that `write` puts in a folder.

    `write` returns the name of the one that the framework opens, and this returns its path.
    """
    folder = run / f"checkpoint-{number:06d}-step-{step}"
    staging = _staging(folder)
    shutil.rmtree(staging, ignore_errors=True)
    atomic.make_folder(staging)
    try:
        entry = write(staging)
        files = {}
        # Orbax syncs its arrays, but neither its metadata nor its renames.
        for path in sorted(staging.rglob("*")):
            atomic.sync(path)
            if path.is_file():
                files[path.relative_to(staging).as_posix()] = _describe(path)
        manifest = {
            "format": FORMAT,
            "step": step,
            "reason": reason,
            "time": time.time(),
            "entry": entry,
            "files": files,
        }
        with atomic.writing(staging / _MANIFEST) as file:
            file.write(json.dumps(manifest | {"sha256": _digest(manifest)}, indent=1).encode())
        atomic.rename(staging, folder)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    return folder / entry


def clear_debris(run: Path) -> None:
    """Finishes what a crash left half written or half deleted."""
    for staging in run.glob(".checkpoint-*-step-*.tmp"):
        shutil.rmtree(staging, ignore_errors=True)
    for checkpoint in _folders(run):
        with suppress(DamagedCheckpoint, OSError):
            if (checkpoint.folder / _RETIRED).exists():
                _delete_retired(checkpoint.folder)


def _staging(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.tmp")


def _folders(run: Path) -> list[Checkpoint]:
    matches = ((_NAME.fullmatch(path.name), path) for path in run.glob("checkpoint-*"))
    return [
        Checkpoint(int(match[1]), int(match[2]), path)
        for match, path in matches
        if match and path.is_dir()
    ]


def _delete_retired(folder: Path) -> None:
    listed = _read_manifest(folder / _RETIRED)["files"]
    for parent, _, names in os.walk(folder, topdown=False):
        for path in (Path(parent, name) for name in names):
            if path.relative_to(folder).as_posix() in listed:
                path.unlink()
        with suppress(OSError):
            os.rmdir(parent)
    # The mark stays beside somebody else's files, or the folder would look damaged.
    if os.listdir(folder) == [_RETIRED]:
        shutil.rmtree(folder.rename(_staging(folder)))


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = dict(json.loads(path.read_bytes()))
        check_format(manifest.get("format"), FORMAT, path)
    except (OSError, TypeError, ValueError) as error:
        raise DamagedCheckpoint(f"{path} cannot be read: {error}") from error
    if manifest.pop("sha256", None) != _digest(manifest):
        raise DamagedCheckpoint(f"{path} does not match its checksum")
    return manifest


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _describe(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        return {"bytes": os.fstat(file.fileno()).st_size, "sha256": digest}
