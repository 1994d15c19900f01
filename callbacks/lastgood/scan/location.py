"""A path or a URL, behind the few methods of `pathlib.Path` that reading needs."""

import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any


@dataclass(frozen=True)
class RemotePath:
    """A path on a filesystem of fsspec's."""

    filesystem: Any
    key: str

    def __str__(self) -> str:
        return self.filesystem.unstrip_protocol(self.key)

    def __truediv__(self, name: str) -> "RemotePath":
        return replace(self, key=posixpath.join(self.key, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def parent(self) -> "RemotePath":
        return replace(self, key=posixpath.dirname(self.key))

    def resolve(self) -> "RemotePath":
        return self

    def exists(self) -> bool:
        return self.filesystem.exists(self.key)

    def is_dir(self) -> bool:
        return self.filesystem.isdir(self.key)

    def is_file(self) -> bool:
        return self.filesystem.isfile(self.key)

    def iterdir(self) -> Iterator["RemotePath"]:
        keys = {key.rstrip("/") for key in self.filesystem.ls(self.key, detail=False)}
        # An object store may list a folder's own marker.
        return (replace(self, key=key) for key in keys - {self.key})

    def open(self, mode: str) -> IO[bytes]:
        return self.filesystem.open(self.key, mode)

    def read_bytes(self) -> bytes:
        return self.filesystem.cat_file(self.key)


Location = Path | RemotePath


def locate(text: str) -> Location:
    text = text.removeprefix("file://")
    if not text:
        raise ValueError("the path is empty")
    if not re.match(r"[a-zA-Z][\w+.:-]+://", text):
        return Path(os.path.expanduser(text))

    import fsspec

    filesystem, key = fsspec.url_to_fs(text)
    return RemotePath(filesystem, key.rstrip("/"))


def absolute(path: Location) -> Location:
    """Gives `.` and `..` their names. Links keep theirs."""
    return Path(os.path.abspath(path)) if isinstance(path, Path) else path


def modified(path: Location) -> float:
    """When it was last written, or 0 if that is not known."""
    try:
        if isinstance(path, Path):
            return path.stat().st_mtime
        keys = path.filesystem.find(path.key)
        return max((path.filesystem.modified(key).timestamp() for key in keys), default=0.0)
    except (OSError, NotImplementedError):
        return 0.0
