"""The user's own saves that the guard has let through, from which a run can be resumed too."""

import json
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from lastgood.core.errors import check_format
from lastgood.storage import layout
from lastgood.storage.checkpoint import Checkpoint
from lastgood.storage.folder import Folder, LocalFolder
from lastgood.storage.schema import FORMAT, Manifest, PassedFiles, PassedSave, PassedSaves
from lastgood.storage.stage import describe

REASON = "passed"
_KEPT = 4  # the user's own rotation may keep an older one, and drop the newest


@dataclass(frozen=True)
class PassedCheckpoint(Checkpoint):
    """A trainer's own checkpoint. `number` is that of the guard's last one before it."""

    record: Manifest = field(compare=False)

    def manifest(self, name: str = layout.MANIFEST) -> Manifest:
        return self.record


def describe_files(run: Folder, path: Path) -> PassedFiles:
    """The path counts from a local run's folder, so that both can be moved or copied together."""
    path = Path(os.path.realpath(path))
    files = {}
    for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
        with open(file, "rb") as opened:
            files[file.relative_to(path.parent).as_posix()] = describe(opened)
    shown = os.path.relpath(path, os.path.realpath(run.path)) if run.path else str(path)
    return {"path": Path(shown).as_posix(), "files": files}


def add(run: Folder, step: int, after: int, save: PassedSave) -> None:
    """`after` is the number of the guard's last checkpoint. Saves of abandoned steps drop out."""
    path = save.get("stored", {}).get("path")
    earlier = [
        old
        for old in read(run)
        if old["step"] < step and (path is None or old.get("stored", {}).get("path") != path)
    ]
    new = save | PassedSave(step=step, after=after, time=time.time())
    content: PassedSaves = {"format": FORMAT, "saves": [*earlier, new][-_KEPT:]}
    run.write(layout.PASSED, json.dumps(content).encode())


def read(run: Folder) -> list[PassedSave]:
    """Oldest first. The guard's own checkpoints do without this file, so damage is no error."""
    try:
        content: PassedSaves = json.loads(run.read(layout.PASSED))
        check_format(content["format"], FORMAT, run / layout.PASSED)
        return [save for save in content["saves"] if _is_whole(save)]
    except (AttributeError, FileNotFoundError, KeyError, TypeError, ValueError):
        return []


def _is_whole(save: PassedSave) -> bool:
    """Whether it has every key that its readers take for granted."""
    if stored := save.get("stored"):
        has_sizes = all("bytes" in file for file in stored["files"].values())
        has_content = has_sizes and "path" in stored
    else:
        has_content = "digest" in save and "notes" in save
    return has_content and "time" in save and save["step"] >= 0 <= save["after"]


def checkpoints(run: Folder) -> list[Checkpoint]:
    """Those that are still there."""
    found: list[Checkpoint] = []
    for save in read(run):
        if stored := save.get("stored"):
            base = os.path.realpath(run.path) if run.path else ""
            path = Path(os.path.normpath(os.path.join(base, stored["path"])))
            record: Manifest = {
                "format": FORMAT,
                "step": save["step"],
                "reason": REASON,
                "time": save["time"],
                "entry": path.name,
                "files": stored["files"],
            }
            if path.exists():
                folder = LocalFolder(path.parent)
                found.append(PassedCheckpoint(save["after"], save["step"], folder, record))
    return found
