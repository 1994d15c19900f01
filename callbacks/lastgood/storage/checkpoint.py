"""A checkpoint: a folder of files that a manifest, written last, commits."""

import hashlib
import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO, TypeVar, cast

from lastgood.core.errors import DamagedCheckpoint, check_format
from lastgood.storage import layout, owned, stage
from lastgood.storage.folder import Folder
from lastgood.storage.layout import MANIFEST, RETIRED, UNFINISHED
from lastgood.storage.owned import OwnedFiles
from lastgood.storage.schema import FORMAT, Manifest
from lastgood.storage.stage import Files

T = TypeVar("T")

_RETRY_PAUSES_S = (0.05, 0.25, 1.0)
_LASTING = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)


@dataclass(frozen=True, order=True)
class Checkpoint:
    """A checkpoint in a run's folder.

    `number` counts commits. It orders resume points, which steps cannot do after a rollback.
    """

    number: int
    step: int
    folder: Folder = field(compare=False)

    def manifest(self, name: str = MANIFEST) -> Manifest:
        file = self.folder / name
        content = self._read(name, lambda opened: opened.read())
        try:
            manifest = dict(json.loads(content))
            checksum = manifest.pop("sha256", None)
            is_sound = checksum == _digest(manifest)
            # A later format may have another checksum. This one's shows a flipped digit, though.
            if is_sound or checksum != _digest(manifest | {"format": FORMAT}):
                check_format(manifest.get("format"), FORMAT, file)
        except (RecursionError, TypeError, ValueError) as error:
            raise DamagedCheckpoint(f"{file} cannot be read: {error}") from error
        if not is_sound:
            raise DamagedCheckpoint(f"{file} does not match its checksum")
        return cast(Manifest, manifest)

    def verify(
        self, share: slice = slice(None), advance: Callable[[int], None] | None = None
    ) -> str:
        """Checks its files, or a share of them, and names the one that the framework opens.

        `advance` is given the size of each piece that is read.
        """
        manifest = self.manifest()
        for name, expected in list(manifest["files"].items())[share]:
            if self._read(name, lambda file: stage.describe(file, advance)) != expected:
                raise DamagedCheckpoint(f"{self.folder / name} does not match its checksum")
        return str(manifest["entry"])

    def remove(self, manifest_name: str = MANIFEST) -> None:
        """Deletes the files that the manifest lists, and no others. Of a link, only the link."""
        if self.folder.path and self.folder.is_link:
            owned.remove_link(self.folder.path)
        else:
            stage.retire(self.folder, self.manifest(manifest_name)["files"])

    def _read(self, name: str, read: Callable[[BinaryIO], T]) -> T:
        """Storage that fails to answer says nothing about the checkpoint, and raises `OSError`."""
        file = self.folder / name
        # The client of an object store makes its own retries.
        pauses = list(_RETRY_PAUSES_S if self.folder.path else ())
        while True:
            try:
                with self.folder.open(name) as opened:
                    return read(opened)
            except OSError as error:
                cause = error.strerror or error
                if isinstance(error, _LASTING if self.folder.path else FileNotFoundError):
                    raise DamagedCheckpoint(f"{file} cannot be read: {cause}") from error
                if not pauses:
                    raise OSError(
                        f"{file} cannot be reached: {cause}. If it is lost for good, remove its "
                        "folder, and the checkpoint before it is used."
                    ) from error
            time.sleep(pauses.pop(0))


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
    return sorted((found for found in _folders(run) if _is_committed(found)), reverse=True)


def last_number(run: Folder) -> int:
    return max((checkpoint.number for checkpoint in _folders(run)), default=0)


def clear_debris(run: Folder) -> None:
    """Finishes what a crash left half written or half deleted."""
    for name in run.entries():
        with suppress(OSError):
            if hidden := layout.STAGED_CHECKPOINT.fullmatch(name):
                stage.clear_staged(run / hidden[1])
            elif layout.TEMP_FILE.fullmatch(name):
                stage.discard_temporary(run / name)
    for checkpoint in _folders(run):
        folder = checkpoint.folder
        with suppress(DamagedCheckpoint, OSError):
            names = folder.entries()
            if RETIRED in names:
                checkpoint.remove(MANIFEST if MANIFEST in names else RETIRED)
            elif UNFINISHED in names and not folder.is_link:
                if not _is_committed(checkpoint):
                    OwnedFiles(folder).remove(MANIFEST)
                stage.discard_unfinished(folder)


def _is_committed(checkpoint: Checkpoint) -> bool:
    try:
        names = checkpoint.folder.entries()
    except PermissionError:
        return True  # and `verify` says what is wrong with it
    if not names:
        return not stage.is_in_passing(checkpoint.folder)
    if RETIRED in names:
        return False
    if UNFINISHED in names:
        # On a mounted bucket, a kill can leave the manifest empty.
        try:
            checkpoint.manifest()
        except DamagedCheckpoint:
            return False
    return True


def _folders(run: Folder) -> list[Checkpoint]:
    matches = map(layout.CHECKPOINT.fullmatch, run.subfolders())
    return [Checkpoint(int(m[1]), int(m[2]), run / m[0]) for m in matches if m]


def _digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
