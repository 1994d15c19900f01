"""The runs in a `dirpath`, and the two public ways to read the newest."""

import logging
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lastgood.core import display
from lastgood.core.errors import DamagedCheckpoint
from lastgood.core.incident import Incident
from lastgood.storage import checkpoint, journal, layout, passed
from lastgood.storage.checkpoint import Checkpoint
from lastgood.storage.folder import Folder, LocalFolder, RemoteFolder
from lastgood.storage.lock import Lock
from lastgood.storage.owned import Owned

_MUCH_LONGER = 10  # times the steps of a newer run

# This process's background saves, and the folder that each is for.
saving: "weakref.WeakKeyDictionary[threading.Thread, Folder]" = weakref.WeakKeyDictionary()

log = logging.getLogger("lastgood")


class ResumePoint(NamedTuple):
    """A checkpoint that verifies, and the name of the file in it that the framework opens."""

    checkpoint: Checkpoint
    entry: str

    @property
    def path(self) -> str:
        return (self.checkpoint.folder / self.entry).address


def latest(dirpath: str | os.PathLike[str]) -> str | None:
    """The path of the newest resume point that verifies, in the newest run that has any.

    That may be a checkpoint of Lightning's or Hugging Face's Trainer that the guard has passed.

    Args:
        dirpath: A guard's `dirpath`, or the folder of one run under any name.

    Returns:
        None if there has never been a checkpoint.

    Raises:
        RuntimeError: All of that run's checkpoints are damaged.
        OSError: The storage does not answer.

    Example:
        >>> import lastgood
        >>> from lastgood.flax import Guard
        >>> with Guard("runs/a") as guard:
        ...     step = guard.wrap(lambda weight, loss: (weight, loss))
        ...     for loss in (0.5, float("nan")):
        ...         _ = step(1.0, loss)
        >>> lastgood.latest("runs/a")
        '.../checkpoint-...-step-2/state'
    """
    root = locate(dirpath)
    for thread, folder in list(saving.items()):
        if folder == root and thread is not threading.current_thread():
            thread.join()
    found = resume_point(resume_candidates(root))
    return found.path if found else None


def incidents(dirpath: str | os.PathLike[str]) -> list[Incident]:
    """The incidents of the newest run in a folder, oldest first.

    Args:
        dirpath: A guard's `dirpath`, or the folder of one run under any name.

    Returns:
        An empty list if there is no run.

    Raises:
        OSError: The storage does not answer.

    Example:
        >>> import lastgood
        >>> from lastgood.flax import Guard
        >>> with Guard("runs/a") as guard:
        ...     step = guard.wrap(lambda weight, loss: (weight, loss))
        ...     for loss in (0.5, float("nan")):
        ...         _ = step(1.0, loss)
        >>> [(incident.step, incident.action) for incident in lastgood.incidents("runs/a")]
        [(1, 'skip')]
    """
    run = newest(locate(dirpath))
    return journal.read(run) if run else []


def locate(dirpath: object) -> Folder:
    """Absolute, because Orbax needs that, and the working directory may change."""
    # A path object for a URL, such as etils' or upath's, gives the URL only as its text.
    text = dirpath
    if isinstance(dirpath, os.PathLike):
        text = str(dirpath) if "://" in str(dirpath) else os.fspath(dirpath)
    if not isinstance(text, str):
        raise TypeError(display.line(f"`dirpath` must be the path of a folder, not {dirpath!r}."))
    text = text.removeprefix("file://")
    if not text:
        raise ValueError("`dirpath` is empty. Name a folder for the run.")
    if re.match(r"[a-zA-Z][\w+.:-]+://", text):
        return RemoteFolder(text.rstrip("/"))
    if mangled := re.match(r"(s3|gs|gcs|az|abfs):/|(\w\w+):/[^/]+@", text):
        scheme = mangled[1] or mangled[2]
        raise ValueError(f"`dirpath` is a {scheme}:// URL that Path has mangled. Pass it as a str.")
    return LocalFolder(Path(text).expanduser().absolute())


def claim(root: Folder) -> tuple[Folder, Lock]:
    """Makes sure that a run can write to `root`, and is the only one to do so.

    Returns `root` as that run must use it, and the lock.
    """
    if layout.RUN.fullmatch(root.name):
        raise ValueError(f"`dirpath` is the folder of one run, {root}. Pass its parent.")
    try:
        root.fence.check = None  # that of an earlier claim
        if isinstance(root, LocalFolder):
            root.make()
            root = replace(root, renames=_renames_folders(root.path))
        return root, Lock(root)
    except OSError as error:
        is_file = root.path and root.path.is_file()
        cause = "it is a file, not a folder" if is_file else error.strerror or error
        kind = type(error) if root.path else OSError
        raise kind(f"lastgood cannot write checkpoints to {root}: {cause}.") from error


def newest(root: Folder) -> Folder | None:
    return next(_newest_first(root), None)


def every(root: Folder) -> list[Folder]:
    """The runs in `root`, oldest first."""
    return [root / name for _, name in sorted(_numbered(root))]


def checkpoints_of(run: Folder) -> list[Checkpoint]:
    """The guard's own and the trainer's that it has passed, newest first. Its own wins a tie."""
    found = [*checkpoint.committed(run), *passed.checkpoints(run)]
    return sorted(found, key=lambda stored: (stored.number, stored.step), reverse=True)


def last_number(run: Folder) -> int:
    """That of the last checkpoint that the guard is known to have begun."""
    return max([checkpoint.last_number(run), *(save["after"] for save in passed.read(run))])


def resume_candidates(root: Folder) -> list[Checkpoint]:
    """The checkpoints of the newest run that has any, newest first."""
    found = _newest_first(root)
    empty = []
    for run in found:
        checkpoints = checkpoints_of(run)
        if not checkpoints:
            empty.append(run)
            continue
        if empty:
            log.warning("%s has no checkpoint, so the run before it is used: %s.", empty[0], run)
        _warn_of_longer_run(checkpoints[0], next(found, None))
        return checkpoints
    _warn_of_renamed_runs(root)
    return []


def choose(root: Folder, resumed: str) -> tuple[Folder, bool]:
    """The folder for a run that is starting, and whether that is the run named `resumed`.

    The caller makes a new run's folder, once the run is under way.
    """
    later: list[Folder] = []
    for run in _newest_first(root):
        # A link, or a copy under another name, may be another experiment's or a backup.
        is_ours = run != root and not run.is_link
        if is_ours:
            checkpoint.clear_debris(run)
        if is_ours and run.name == resumed:
            for abandoned in later:
                abandoned.write(layout.ABANDONED, b"")
            return run, True
        if not is_ours or checkpoints_of(run):
            break
        later.append(run)
    return new(root, bool(resumed)), False


def new(root: Folder, resumes: bool = False) -> Folder:
    """The folder for a new run. With `resumes`, it begins at a checkpoint of some other run."""
    old = newest(root)
    if old and old != root and all(name.startswith(".") for name in old.entries()):
        return old
    if old:
        log.warning(
            "%s already holds a run, and this one does not %s it. A new run starts beside it, "
            "and lastgood.latest reads the new one. The old one stays in %s.",
            root,
            "write to" if resumes else "resume",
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


def _renames_folders(folder: Path) -> bool:
    """Tries it, and raises if nothing can be written in `folder` at all."""
    with Owned.temporary(folder) as before, Owned.temporary(folder) as after:
        before.path.mkdir()
        (before.path / "probe").write_bytes(b"lastgood")
        try:
            before.move_to(after.path)
        except OSError:
            return False
        return True


def _newest_first(root: Folder) -> Iterator[Folder]:
    """The runs in `root`, and then `root` itself if it is a run's folder."""
    for run in reversed(every(root)):
        if run.size(layout.ABANDONED) is None:
            yield run
    if _is_run(root):
        yield root


def _is_run(folder: Folder) -> bool:
    names = folder.entries()
    if layout.RUN.fullmatch(folder.name):
        return bool(names)
    return any(
        name in (layout.JOURNAL, layout.HISTORY) or layout.CHECKPOINT.fullmatch(name)
        for name in names
    )


def _warn_of_longer_run(newest: Checkpoint, older: Folder | None) -> None:
    """A start that forgot to resume may have lived long enough to save."""
    for hidden in checkpoint.committed(older)[:1] if older else ():
        if hidden.step > _MUCH_LONGER * max(newest.step, 1):
            log.warning(
                "The newest run is at step %d, and hides one that reached step %d: %s. To resume "
                "that one, move the newer run's folder away.",
                newest.step,
                hidden.step,
                older,
            )


def _warn_of_renamed_runs(root: Folder) -> None:
    """It may have been renamed in order to start afresh, so it is not resumed unasked."""
    for name in root.subfolders():
        with suppress(OSError):
            if checkpoint.committed(root / name):
                log.warning(
                    "%s has no run to resume, but %s is a run's folder under another name. To "
                    "resume it, pass that folder as `dirpath`.",
                    root,
                    root / name,
                )


def _numbered(root: Folder) -> list[tuple[int, str]]:
    matches = map(layout.RUN.fullmatch, root.subfolders())
    return [(int(match[1]), match[0]) for match in matches if match]
