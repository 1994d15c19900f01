"""A checkpoint: a folder of files that a manifest, written last, commits."""

import hashlib
import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from lastgood.core.errors import DamagedCheckpoint, check_format
from lastgood.storage import layout
from lastgood.storage.folder import Folder
from lastgood.storage.layout import MANIFEST, RETIRED, UNFINISHED
from lastgood.storage.schema import FORMAT, Manifest
from lastgood.storage.stage import Files, describe, stage_for


@dataclass(frozen=True, order=True)
class Checkpoint:
    """A checkpoint in a run's folder.

    `number` counts commits. It orders resume points, which steps cannot do after a rollback.
    """

    number: int
    step: int
    folder: Folder = field(compare=False)

    def manifest(self, name: str = MANIFEST) -> Manifest:
        try:
            manifest = dict(json.loads(self.folder.read(name)))
            check_format(manifest.get("format"), FORMAT, self.folder / name)
        except (OSError, TypeError, ValueError) as error:
            raise self._problem(name, error) from error
        if manifest.pop("sha256", None) != _digest(manifest):
            raise DamagedCheckpoint(f"{self.folder / name} does not match its checksum")
        return cast(Manifest, manifest)

    def verify(
        self, share: slice = slice(None), advance: Callable[[int], None] | None = None
    ) -> str:
        """Checks its files, or a share of them, and names the one that the framework opens.

        `advance` is given the size of each piece that is read.
        """
        manifest = self.manifest()
        for name, expected in list(manifest["files"].items())[share]:
            try:
                with self.folder.open(name) as file:
                    found = describe(file, advance)
            except OSError as error:
                raise self._problem(name, error) from error
            if found != expected:
                raise DamagedCheckpoint(f"{self.folder / name} does not match its checksum")
        return str(manifest["entry"])

    def remove(self) -> None:
        """Deletes the files that the manifest lists, and no others."""
        stage_for(self.folder).retire(self.manifest()["files"])

    def _problem(self, name: str, error: Exception) -> Exception:
        # A network that is down says nothing about the checkpoint, and must not cost its steps.
        lost = isinstance(error, FileNotFoundError) or not isinstance(error, OSError)
        if self.folder.path is None and not lost:
            return OSError(f"{self.folder / name} cannot be reached: {error}")
        cause = getattr(error, "strerror", None) or error
        return DamagedCheckpoint(f"{self.folder / name} cannot be read: {cause}")


def named(run: Folder, number: int, step: int) -> Checkpoint:
    return Checkpoint(number, step, run / layout.checkpoint(number, step))


def manifest_for(step: int, reason: str, entry: str, files: Files) -> bytes:
    manifest: Manifest = {
        "format": FORMAT,
        "step": step,
        "reason": reason,
        "time": time.time(),
        "entry": entry,
        "files": files,
    }
    return json.dumps(manifest | {"sha256": _digest(manifest)}, indent=1).encode()


def committed(run: Folder) -> list[Checkpoint]:
    """A run's checkpoints, sound or not, newest first."""
    return sorted((found for found in _folders(run) if _is_committed(found.folder)), reverse=True)


def last_number(run: Folder) -> int:
    return max((checkpoint.number for checkpoint in _folders(run)), default=0)


def clear_debris(run: Folder) -> None:
    """Finishes what a crash left half written or half deleted."""
    for name in run.entries():
        with suppress(OSError):
            if hidden := layout.STAGED_CHECKPOINT.fullmatch(name):
                stage_for(run / hidden[1]).abort()
            elif layout.TEMP_FILE.fullmatch(name):
                run.delete(name)
    for checkpoint in _folders(run):
        with suppress(DamagedCheckpoint, OSError):
            names = checkpoint.folder.entries()
            if RETIRED in names:
                stage_for(checkpoint.folder).retire(checkpoint.manifest(RETIRED)["files"])
            elif UNFINISHED in names:
                stage_for(checkpoint.folder).abort()


def _is_committed(folder: Folder) -> bool:
    try:
        names = folder.entries()
    except PermissionError:
        return True  # and `verify` says what is wrong with it
    if not names and folder.path is None:
        return False
    return RETIRED not in names and (MANIFEST in names or UNFINISHED not in names)


def _folders(run: Folder) -> list[Checkpoint]:
    matches = (
        layout.CHECKPOINT.fullmatch(name) for name, is_folder in run.entries().items() if is_folder
    )
    return [Checkpoint(int(m[1]), int(m[2]), run / m[0]) for m in matches if m]


def _digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
