"""Files of JSON lines that are only ever appended to."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from lastgood.core.errors import check_format
from lastgood.storage.folder import Folder

T = TypeVar("T")

_SEGMENT = 2**18  # bytes. To append to an object is to write it again, so none grows past this.
_TAIL = 2**20  # bytes: more than the longest line

log = logging.getLogger("lastgood")


class Damage(NamedTuple):
    """A line that cannot be read. A `torn` one is still being written, or a crash cut it short."""

    file: str
    line: int
    torn: bool

    def __str__(self) -> str:
        state = "unfinished" if self.torn else "damaged"
        return f"Line {self.line} of {self.file} is {state}, and was left out."


OnDamage = Callable[[Damage], None]


class Lines:
    """One such file: `stem.suffix`, and in an object store `stem.2.suffix` and so on after it."""

    def __init__(self, name: str, version: int) -> None:
        self._stem, self._suffix = name.split(".")
        self._version = version

    def append(self, run: Folder, records: Sequence[Mapping[str, Any]], durable: bool) -> None:
        number = max(self._segments(run), default=1)
        if run.path is None and (run.size(self._file(number)) or 0) > _SEGMENT:
            number += 1
        lines = (json.dumps({"format": self._version, **record}) + "\n" for record in records)
        run.append(self._file(number), "".join(lines).encode(), durable)

    def read(
        self, run: Folder, build: Callable[[dict[str, Any]], T], on_damage: OnDamage | None = None
    ) -> Iterator[T]:
        """Without `on_damage`, a line that cannot be read is logged."""
        for name in map(self._file, sorted(self._segments(run))):
            for number, line in enumerate(run.read(name).splitlines(keepends=True), 1):
                try:
                    yield build(self._record(line, run / name))
                except (KeyError, TypeError, ValueError):
                    if on_damage:
                        on_damage(Damage(str(run / name), number, not line.endswith(b"\n")))
                    else:
                        log.warning(
                            "Line %d of %s is damaged, and was left out.", number, run / name
                        )

    def tail(self, run: Folder, build: Callable[[dict[str, Any]], T]) -> Iterator[T]:
        """The last few sound lines, newest first, at a cost that does not grow with the file."""
        for name in map(self._file, sorted(self._segments(run))[-1:]):
            with run.open(name) as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL))
                lines = file.read().splitlines()
            for line in reversed(lines):
                with suppress(KeyError, TypeError, ValueError):
                    yield build(self._record(line, run / name))

    def _record(self, line: bytes, file: Folder) -> dict[str, Any]:
        record = dict(json.loads(line))
        check_format(record.get("format"), self._version, file)
        return record

    def _file(self, number: int) -> str:
        return f"{self._stem}{f'.{number}' * (number > 1)}.{self._suffix}"

    def _segments(self, run: Folder) -> list[int]:
        matches = (
            re.fullmatch(rf"{self._stem}(?:\.(\d+))?\.{self._suffix}", n) for n in run.entries()
        )
        return [int(match[1] or 1) for match in matches if match]
