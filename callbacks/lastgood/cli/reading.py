"""What `status` and `report` share: finding the run, reading it, and failing in one line."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from lastgood.cli import terminal
from lastgood.core import display
from lastgood.core.errors import NewerFormat
from lastgood.report import inventory, summary
from lastgood.report.inventory import Depth
from lastgood.report.summary import Summary
from lastgood.storage import runs
from lastgood.storage.folder import Folder, LocalFolder

_UNREADABLE = 2


class Refusal(Exception):
    """A cause that is worded for the user already."""


def read_run(run: Folder) -> Summary:
    """Quick: of the checkpoints, it reads only the manifests."""
    known = summary.with_signs_of_life(summary.read(run, inventory.take(run, "none")))
    if known.state == "open" and known.alive is False:
        # It may have ended in good order between the two looks.
        return summary.with_signs_of_life(summary.read(run, inventory.take(run, "none")))
    return known


def verified(known: Summary, depth: Depth) -> Summary:
    with terminal.progress("verifying checkpoints") as show:
        return replace(known, checkpoints=inventory.take(known.run, depth, show))


def fail(error: Exception, folder: str, as_json: bool) -> int:
    """Prints the cause, and gives the exit status."""
    cause = cause_of(error, folder)
    if as_json:
        terminal.say_json({"error": cause})
    terminal.complain(cause)
    return _UNREADABLE


def cause_of(error: Exception, folder: str) -> str:
    folder = display.url_without_credentials(folder)
    if isinstance(error, Refusal | NewerFormat):
        cause = str(error)
    elif isinstance(error, MemoryError):
        cause = f"{folder} cannot be read: that needs more memory than there is"
    elif isinstance(error, OSError):
        cause = f"{error.filename or folder} cannot be read: {error.strerror or error}"
    else:
        cause = f"{folder} cannot be read: {error}"
    return " ".join(cause.splitlines())


def locate(text: str) -> Folder:
    if not text:
        raise Refusal("the path is empty")
    root = runs.locate(text)
    if root.path:
        root = LocalFolder(Path(os.path.abspath(root.path)))
        if root.path.is_file():
            raise Refusal(f"{root} is a file, not a run's folder. `lastgood scan` checks a file.")
        if not root.path.exists():
            raise Refusal(f"{root} does not exist")
    return root


def own_run(root: Folder) -> Folder | None:
    """The newest of a `dirpath`, or of the default one in a Trainer's folder."""
    if run := runs.newest(root):
        return run
    return runs.newest(root / "lastgood") if "lastgood" in root.subfolders() else None


def refuse(root: Folder) -> NoReturn:
    if not root.entries():
        raise Refusal(f"{root} is empty" + ("" if root.path else ", or does not exist"))
    raise Refusal(f"{root} holds no run. Name the guard's dirpath, once it has made a step.")
