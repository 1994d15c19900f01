"""The runs in a `dirpath`, and the two public ways to read the newest."""

import logging
import os
import re
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from lastgood.core.errors import DamagedCheckpoint
from lastgood.core.incident import Incident
from lastgood.storage import checkpoint, journal, layout
from lastgood.storage.checkpoint import Checkpoint
from lastgood.storage.folder import Folder, LocalFolder
from lastgood.storage.lock import Lock
from lastgood.storage.remote import RemoteFolder

# This process's background saves, and the folder that each is for.
saving: "weakref.WeakKeyDictionary[threading.Thread, Folder]" = weakref.WeakKeyDictionary()

log = logging.getLogger("lastgood")


class ResumePoint(NamedTuple):
    """A checkpoint that verifies, and the name of the file in it that the framework opens."""

    checkpoint: Checkpoint
    entry: str

    @property
    def path(self) -> str:
        return str(self.checkpoint.folder / self.entry)


def latest(dirpath: str | os.PathLike[str]) -> str | None:
    """The path of the newest resume point that verifies, in the newest run in `dirpath`.

    Returns None if that run has never had one. Raises `RuntimeError` if all are damaged.
    """
    root = locate(dirpath)
    for thread, folder in list(saving.items()):
        if folder == root and thread is not threading.current_thread():
            thread.join()
    run = newest(root)
    found = resume_point(checkpoint.committed(run)) if run else None
    return found.path if found else None


def incidents(dirpath: str | os.PathLike[str]) -> list[Incident]:
    """The incidents of the newest run in `dirpath`, oldest first."""
    run = newest(locate(dirpath))
    return journal.read(run) if run else []


def locate(dirpath: object) -> Folder:
    """Absolute, because Orbax needs that, and the working directory may change."""
    # A path object for a URL, such as etils' or upath's, gives the URL only as its text.
    url = isinstance(dirpath, os.PathLike) and "://" in str(dirpath)
    text = (
        str(dirpath) if url else os.fspath(dirpath) if isinstance(dirpath, str | os.PathLike) else 0
    )
    if not isinstance(text, str):
        raise TypeError(f"`dirpath` must be the path of a folder, not {dirpath!r}.")
    text = text.removeprefix("file://")
    if not text:
        raise ValueError("`dirpath` is empty. Name a folder for the run.")
    if re.match(r"[a-zA-Z][\w+.:-]+://", text):
        return RemoteFolder(text.rstrip("/"))
    if re.match(r"(s3|gs|gcs|az|abfs):/", text):
        raise ValueError(f"`dirpath` is {text!r}, a URL that Path has mangled. Pass it as a str.")
    return LocalFolder(Path(text).expanduser().absolute())


def claim(root: Folder) -> Lock:
    """Makes sure that a run can write to `root`, and is the only one to do so."""
    if layout.RUN.fullmatch(root.name):
        raise ValueError(f"`dirpath` is the folder of one run, {root}. Pass its parent.")
    try:
        if root.path:
            root.make()
            with tempfile.TemporaryFile(dir=root.path, buffering=0) as probe:
                probe.write(b"lastgood")
        return Lock(root)
    except OSError as error:
        is_file = root.path and root.path.is_file()
        cause = "it is a file, not a folder" if is_file else error.strerror or error
        kind = type(error) if root.path else OSError
        raise kind(f"lastgood cannot write checkpoints to {root}: {cause}.") from error


def newest(root: Folder) -> Folder | None:
    if layout.RUN.fullmatch(root.name) and root.entries():
        return root
    numbered = _numbered(root)
    return root / max(numbered)[1] if numbered else None


def every(root: Folder) -> list[Folder]:
    """The runs in `root`, oldest first."""
    return [root / name for _, name in sorted(_numbered(root))]


def new(root: Folder) -> Folder:
    """The folder for a run that starts afresh. The caller makes it, once the run is under way."""
    old = newest(root)
    if old and all(name.startswith(".") for name in old.entries()):
        return old
    if old:
        log.warning(
            "%s already holds a run, and this one does not resume it. A new run starts beside it, "
            "and lastgood.latest reads the new one. The old one stays in %s.",
            root,
            old,
        )
    number = 1 + max((number for number, _ in _numbered(root)), default=0)
    return root / layout.new_run(number)


def resume_point(
    candidates: list[Checkpoint], verify: Callable[[Checkpoint], str] = Checkpoint.verify
) -> ResumePoint | None:
    """The first of `candidates` that is sound."""
    problems = []
    for candidate in candidates:
        try:
            entry = verify(candidate)
        except DamagedCheckpoint as problem:
            problems.append(str(problem))
            continue
        for text in problems:
            log.warning("A checkpoint is damaged: %s. Falling back to %s.", text, candidate.folder)
        return ResumePoint(candidate, entry)
    if problems:
        raise DamagedCheckpoint(
            "Every checkpoint of the run is damaged:\n  " + "\n  ".join(problems) + "\n"
            "Put them back from a backup, or use another folder to start afresh."
        )
    return None


def _numbered(root: Folder) -> list[tuple[int, str]]:
    matches = (
        layout.RUN.fullmatch(name) for name, is_folder in root.entries().items() if is_folder
    )
    return [(int(match[1]), match[0]) for match in matches if match]
