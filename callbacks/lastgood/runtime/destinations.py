"""Tells the paths that a user's saver writes from those that it only reads or records.

One that it writes must be a hidden twin's, for the save to be atomic. Any other must be the real
one. Only a call can show which it is, so until then names and order decide.
"""

import inspect
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lastgood.storage import twin

# In the names of parameters. A `filename` may lie in any other one's folder.
_DESTINATION = re.compile(
    r"(.*_)?(save|out|output|dest|destination|dst|target|ckpt|checkpoint)_?(path|dir|directory|"
    r"folder|file)?|f|file|file_?path|path|dir|dirpath|directory|folder|to|where"
)
_SOURCE = re.compile(
    r"(?!.*(save|out))(.*_)?"
    r"(data(set)?|base(?!_?(path|dir|folder))|pretrained|source|src|input|config|tag)"
    r"(_.*|path|dir|file)?"
)
_STAMPED = 1000  # files in a folder, that show whether it has been written to
_SEARCHED_BYTES = 2**24  # at the start of a file, where all common formats keep their text

# Whether a saver's code writes to its parameter of that name, where a call has shown it.
_shown: dict[tuple[object, str], bool] = {}

log = logging.getLogger("lastgood")


class Destinations:
    """For one call of `save`.

    Args:
        paths: Its arguments that may be local paths, by their positions or keywords.
    """

    def __init__(self, save: Callable[..., Any], paths: Mapping[Any, Path]) -> None:
        parameters: dict[Any, str] = {}
        with suppress(TypeError, ValueError):  # a built-in function may have no signature
            parameters = dict(enumerate(inspect.signature(save).parameters))
        self._paths = paths
        self._names = {key: parameters.get(key, str(key)) for key in paths}
        self._code = getattr(save, "__code__", (type(save), *parameters.values()))
        self._stamps: dict[Any, set[tuple[Path, int, int]]] = {}

    def choose(self) -> list[Any]:
        """The keys of those that it is taken to write.

        They are the ones that are named so, or else the first and any file beside that. So is
        another with the same suffix, and a folder that has a file of its name.
        """
        names = self._names
        shown = {key: _shown.get((self._code, name)) for key, name in names.items()}
        possible = {
            key: path
            for key, path in self._paths.items()
            if shown[key] or (shown[key] is None and not _SOURCE.fullmatch(names[key]))
        }
        named = [path for key, path in possible.items() if _DESTINATION.fullmatch(names[key])]
        sure = named or [path for path in possible.values() if _is_surely_path(path)][:1]
        suffixes = {path.suffix for path in sure} - {""}
        folders = set() if named else {path.parent for path in sure}
        files = [path for path in sure if not path.is_absolute() and path.suffix]
        return [
            key
            for key, path in possible.items()
            if shown[key]
            or path in sure
            or path.suffix in suffixes
            or (path.suffix and path.parent in folders)
            or any(os.path.isfile(path / file) for file in files)
        ]

    def watch(self, keys: Iterable[Any]) -> None:
        """Call ahead of the saver, with the paths that it is given as they are."""
        self._stamps = {key: self._stamps_of(key) for key in keys}

    def learn(self, twins: Mapping[Any, twin.Twin]) -> None:
        """Call after the saver. Reports a wrong choice, which the next call does not repeat."""
        changes = {key: staged.changes() for key, staged in twins.items()}
        written = [file for files in changes.values() for file in files]
        for key, before in self._stamps.items():
            changed = [file for file, _, _ in self._stamps_of(key) - before]
            written += changed
            if changed and before and not _shown.get((self._code, self._names[key])):
                log.warning(
                    "The saver has written to %s in place, which is not atomic. Its next calls "
                    "are. For the first one to be, end the name of `%s` with `_out`.",
                    self._paths[key],
                    self._names[key],
                )
            if changed:
                _shown[self._code, self._names[key]] = True
        for key, staged in twins.items():
            if not changes[key] and (file := _file_naming(staged, written)):
                _shown[self._code, self._names[key]] = False
                log.warning(
                    "%s was taken for a destination, so %s holds the path of a hidden copy in its "
                    "place. The saver's next calls get the real one. For the first one to get it, "
                    "begin the name of `%s` with `source_`.",
                    self._paths[key],
                    file.name,
                    self._names[key],
                )

    def _stamps_of(self, key: Any) -> set[tuple[Path, int, int]]:
        """Those of its files, but for any that belong to another path within it."""
        top = self._paths[key].absolute()
        others = {path.absolute() for path in self._paths.values()} - {top, *top.parents}
        stamps = set()
        with suppress(OSError):
            for file in twin.contents(top, _STAMPED) or ():
                if file.is_file() and others.isdisjoint((file, *file.parents)):
                    status = file.stat()
                    stamps.add((file, status.st_size, status.st_mtime_ns))
        return stamps


def _is_surely_path(path: Path) -> bool:
    """A bare word may be a label."""
    return bool(path.suffix) or len(path.parts) > 1 or path.exists()


def _file_naming(staged: twin.Twin, files: Iterable[Path]) -> Path | None:
    hidden = os.fsencode(staged.path.parent.name)
    for file in filter(Path.is_file, files):
        with suppress(OSError), file.open("rb") as content:
            if hidden in content.read(_SEARCHED_BYTES):
                return file
    return None
