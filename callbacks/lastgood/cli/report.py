"""`lastgood report DIR`"""

import os
from argparse import Namespace
from pathlib import Path

from lastgood.cli import reading, terminal
from lastgood.cli.reading import Refusal
from lastgood.report import publish
from lastgood.storage import layout, runs
from lastgood.storage.folder import Folder, LocalFolder


def run(arguments: Namespace) -> int:
    try:
        root = reading.locate(arguments.folder)
        summary = reading.read_run(reading.own_run(root) or reading.refuse(root))
        summary = reading.verified(summary, "newest")
        folder, name = (
            _place(arguments.output) if arguments.output else (summary.run, layout.REPORT)
        )
        with terminal.progress("drawing the report") as show:
            content, summary = publish.page(summary)
            show(0.9)
            _write(folder, name, content)
    # Each of fsspec's filesystems has errors of its own.
    except Exception as error:
        return reading.fail(error, arguments.folder, arguments.json)
    path = str(folder / name)
    if arguments.json:
        terminal.say_json({"path": path, "run": str(summary.run), "problems": summary.problems})
    else:
        for problem in summary.problems:
            terminal.complain(problem)
        terminal.say(path)
    return 0


def _place(text: str) -> tuple[Folder, str]:
    target = runs.locate(text)
    if text.endswith(("/", os.sep)) or (target.path and target.path.is_dir()):
        return target, layout.REPORT
    if target.path is None:
        return runs.locate(target.address.rpartition("/")[0]), target.name
    # The atomic rename would take the place of a device or a link, and not write through it.
    if target.path.exists() and not target.path.is_file():
        raise Refusal(f"{target} is not a regular file. Choose another place with -o.")
    path = Path(os.path.realpath(target.path)) if target.path.is_symlink() else target.path
    return LocalFolder(path.parent), path.name


def _write(folder: Folder, name: str, content: bytes) -> None:
    try:
        folder.write(name, content)
    except OSError as error:
        cause = error.strerror or error
        raise Refusal(
            f"{folder / name} cannot be written: {cause}. Choose another place with -o."
        ) from error
