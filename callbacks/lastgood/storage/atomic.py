"""Writes that survive a crash: a sibling temp file, fsync, rename, fsync of the folder."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lastgood.storage import layout


def sync(path: Path) -> None:
    """Makes a file's content, or a folder's entries, durable."""
    folder = path.is_dir()
    if folder and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network filesystems cannot sync a folder.
        if not (folder and error.errno in (errno.EINVAL, errno.ENOTSUP)):
            raise
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in missing:
        sync(folder.parent)


def rename(source: Path, target: Path) -> None:
    os.replace(source, target)
    sync(target.parent)


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` whole, or not at all."""
    # Not mkstemp, whose mode 600 would hide the file from the user's group.
    temp = path.with_name(layout.new_temp_file())
    try:
        with open(temp, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        rename(temp, path)
    except BaseException:
        with suppress(OSError):
            temp.unlink()
        raise
