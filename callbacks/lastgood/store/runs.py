"""The runs in a `dirpath`, and the two public ways to read the newest."""

import logging
import os
import re
import secrets
import tempfile
from pathlib import Path

from lastgood.core.errors import DamagedCheckpoint
from lastgood.core.incident import Incident
from lastgood.store import atomic, checkpoint, journal

# The random part tells a checkpoint's own run from the first run in some other folder.
_NAME = re.compile(r"run-(\d+)-[0-9a-f]{8}")

log = logging.getLogger("lastgood")


def latest(dirpath: str | os.PathLike[str]) -> str | None:
    """The path of the newest resume point that verifies, in the newest run in `dirpath`.

    Returns None if that run has never had one. Raises `RuntimeError` if all are damaged.
    """
    run = newest(locate(dirpath))
    entry = run and resume_point(run)
    return str(entry) if entry else None


def incidents(dirpath: str | os.PathLike[str]) -> list[Incident]:
    """The incidents of the newest run in `dirpath`, oldest first."""
    run = newest(locate(dirpath))
    return journal.read(run) if run else []


def locate(dirpath: object) -> Path:
    """Absolute, because Orbax needs that, and the working directory may change."""
    text = os.fspath(dirpath) if isinstance(dirpath, str | os.PathLike) else None
    if not isinstance(text, str):
        raise TypeError(f"`dirpath` must be the path of a folder, not {dirpath!r}.")
    text = text.removeprefix("file://")
    if not text:
        raise ValueError("`dirpath` is empty. Name a folder for the run.")
    if re.match(r"[a-zA-Z][\w+.:-]+://", text):
        raise ValueError(f"`dirpath` must be a local or mounted folder, not the URL {text!r}.")
    return Path(text).expanduser().absolute()


def writable(dirpath: object) -> Path:
    """`locate`, for a folder that a run is about to write to."""
    root = locate(dirpath)
    if _NAME.fullmatch(root.name):
        raise ValueError(f"`dirpath` is the folder of one run. Pass its parent, {root.parent}.")
    try:
        atomic.make_folder(root)
        with tempfile.TemporaryFile(dir=root, buffering=0) as probe:
            probe.write(b"lastgood")
    except OSError as error:
        cause = "it is a file, not a folder" if root.is_file() else error.strerror or error
        raise type(error)(f"lastgood cannot write checkpoints to {root}: {cause}.") from error
    return root


def newest(root: Path) -> Path | None:
    if _NAME.fullmatch(root.name) and root.is_dir():
        return root
    return max(_numbered(root), default=(0, None))[1]


def new(root: Path) -> Path:
    """The folder for a run that starts afresh. The caller makes it, once the run is under way."""
    old = newest(root)
    if old and not any(old.iterdir()):
        return old
    if old:
        log.warning(
            "%s already holds a run, and this one does not resume it. A new run starts beside it, "
            "and lastgood.latest reads the new one. The old one stays in %s.",
            root,
            old,
        )
    number = 1 + max((number for number, _ in _numbered(root)), default=0)
    return root / f"run-{number:04d}-{secrets.token_hex(4)}"


def resume_point(run: Path) -> Path | None:
    problems = []
    for candidate in checkpoint.committed(run):
        try:
            entry = candidate.verify()
        except DamagedCheckpoint as problem:
            problems.append(str(problem))
            continue
        for text in problems:
            log.warning("A checkpoint is damaged: %s. Falling back to %s.", text, entry)
        return entry
    if problems:
        raise DamagedCheckpoint(
            f"Every checkpoint in {run} is damaged:\n  " + "\n  ".join(problems) + "\n"
            "Put them back from a backup, or use another folder to start afresh."
        )
    return None


def _numbered(root: Path) -> list[tuple[int, Path]]:
    try:
        paths = list(root.iterdir())
    except FileNotFoundError:
        return []
    matches = ((_NAME.fullmatch(path.name), path) for path in paths)
    return [(int(match[1]), path) for match, path in matches if match and path.is_dir()]
