"""Writes that survive a crash: a sibling temp file, fsync, rename, fsync of the folder."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

from lastgood.storage import layout

# How a mount says that it lacks an operation. EMFILE is gcsfuse's answer to renaming a folder, and
# EBUSY a container's to replacing a file that is mounted by itself.
_UNSUPPORTED = {
    *(errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.EPERM),
    *(errno.EXDEV, errno.EMFILE, errno.EBUSY),
}


def is_unsupported(error: OSError) -> bool:
    return error.errno in _UNSUPPORTED


def sync(path: Path) -> None:
    """Makes a file's content, or a folder's entries, durable."""
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def sync_descriptor(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not is_unsupported(error):
            raise


def make_folder(path: Path) -> None:
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in missing:
        sync(folder.parent)


def rename(source: Path, target: Path) -> None:
    os.replace(source, target)
    sync(target.parent)


def move_file(source: Path, target: Path) -> None:
    """Renames a file. A mounted bucket that cannot gets a copy, which it shows only once whole."""
    try:
        rename(source, target)
    except OSError as error:
        if not is_unsupported(error):
            raise
        copy_file(source, target)
        with suppress(OSError):
            source.unlink()


def copy_file(source: Path, target: Path) -> None:
    with open(source, "rb") as original, writing_in_place(target) as file:
        shutil.copyfileobj(original, file, 2**23)


def renames_folders(folder: Path) -> bool:
    """Tries it, and raises if nothing can be written in `folder` at all."""
    before = folder / layout.new_temp_file()
    after = folder / layout.new_temp_file()
    try:
        before.mkdir()
        (before / "probe").write_bytes(b"lastgood")
        try:
            os.replace(before, after)
        except OSError:
            return False
        return True
    finally:
        shutil.rmtree(before, ignore_errors=True)
        shutil.rmtree(after, ignore_errors=True)


@contextmanager
def writing_in_place(path: Path, mode: str = "wb") -> Iterator[BinaryIO]:
    """A file that is durable when the block ends."""
    with open(path, mode) as file:
        yield cast(BinaryIO, file)
        file.flush()
        sync_descriptor(file.fileno())


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` whole, or not at all."""
    # Not mkstemp, whose mode 600 would hide the file from the user's group.
    temp = path.with_name(layout.new_temp_file())
    try:
        with writing_in_place(temp, "xb") as file:
            yield file
        move_file(temp, path)
    except BaseException:
        with suppress(OSError):
            temp.unlink()
        raise
