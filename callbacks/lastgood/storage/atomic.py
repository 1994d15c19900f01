"""Makes files and folders durable, so that they survive a loss of power."""

import errno
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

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
    if sys.platform == "darwin":
        import fcntl

        # There, fsync leaves the data in the drive's cache. Not every filesystem has this call.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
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


def copy_file(source: Path, target: Path) -> None:
    with open(source, "rb") as original, writing_in_place(target) as file:
        shutil.copyfileobj(original, file, 2**23)


@contextmanager
def writing_in_place(path: Path, mode: str = "wb") -> Iterator[BinaryIO]:
    """A file that is durable when the block ends."""
    with open(path, mode) as file:
        yield cast(BinaryIO, file)
        file.flush()
        sync_descriptor(file.fileno())
