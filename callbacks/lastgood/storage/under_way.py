"""The record of the step that a process has come to, which outlives that process.

It has a line of JSON for each recent start that did not end in good order. The last line is the
live process's, and is written over in place after every step, with no wait for the disk.
"""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from lastgood.storage import layout, owned
from lastgood.storage.folder import Folder, LocalFolder
from lastgood.storage.schema import FORMAT

_KEYS = ("step", "before", "rollbacks", "diverging", "fatal_nan", "survived")  # as in `Progress`
# Of one length whatever the numbers, so that it can be written over.
_LINE = ('{"format": %d' + "".join(f', "{key}": %12d' for key in _KEYS) + "}\n").encode()


class Progress(NamedTuple):
    """How far one process has come.

    Attributes:
        step: The attempt that is under way, or next.
        before: The attempt ahead of that, or -1 if this process has made none.
        rollbacks: The run's count so far.
        diverging: The run looks as if it were.
        fatal_nan: There is cause to think that NaN can end this run's processes.
        survived: What ended it was an error that left all ranks and their devices at work.
    """

    step: int
    before: int = -1
    rollbacks: int = 0
    diverging: bool = False
    fatal_nan: bool = False
    survived: bool = False


class UnderWay:
    """The record in one `dirpath`. Its methods raise `OSError`.

    A bucket takes no write in place. There the live record is in the machine's temp folder, and is
    uploaded if the process lives to close it.
    """

    def __init__(self, root: Folder) -> None:
        self._root = root
        self._file: FileIO | None = None
        self._offset = 0
        self._place, self._name = root, layout.UNDER_WAY
        if root.is_bucket:
            key = hashlib.sha256(ascii((str(root), str(Path.home()))).encode()).hexdigest()
            self._place = LocalFolder(Path(tempfile.gettempdir()))
            self._name = f"lastgood-{key[:16]}{layout.UNDER_WAY}"

    def read(self) -> list[Progress]:
        """Oldest first. A line that is torn, or of a later format, is left out."""
        content = b""
        for folder, name in ((self._place, self._name), (self._root, layout.UNDER_WAY)):
            with suppress(FileNotFoundError):
                content = content or folder.read(name)
        found = []
        for line in content.splitlines():
            with suppress(KeyError, OverflowError, TypeError, ValueError):
                record = json.loads(line)
                step, before, rollbacks, *flags = (int(record[key]) for key in _KEYS)
                if record["format"] == FORMAT:
                    found.append(Progress(step, before, rollbacks, *map(bool, flags)))
        return found

    def open(self, earlier: Sequence[Progress]) -> None:
        """Starts the record anew with these lines, behind which `write` puts its own."""
        assert self._place.path is not None
        content = _lines(earlier)
        self._place.write(self._name, content)
        self._file = FileIO(self._place.path / self._name, "r+")
        self._offset = len(content)

    def write(self, own: Progress) -> None:
        if self._file:
            self._file.seek(self._offset)
            self._file.write(_LINE % (FORMAT, *own))

    def close(self, kept: Sequence[Progress]) -> None:
        """Leaves these lines, and no file if there are none."""
        if self._file:
            self._file.close()
            self._file = None
        if kept:
            self._root.write(layout.UNDER_WAY, _lines(kept))
        else:
            owned.OwnedFiles(self._root).remove(layout.UNDER_WAY)
        if self._place is not self._root:
            owned.OwnedFiles(self._place, [self._name]).remove(self._name)


def _lines(records: Sequence[Progress]) -> bytes:
    return b"".join(_LINE % (FORMAT, *record) for record in records)
