"""Files of JSON lines that are only ever appended to."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from lastgood.core.errors import NewerFormat, check_format
from lastgood.storage import atomic
from lastgood.storage.folder import Folder
from lastgood.storage.schema import FORMAT

T = TypeVar("T")

_SEGMENT = 2**18  # bytes. To append to an object is to write it again, so none grows past this.
_TAIL = 2**20  # bytes: more than the longest line
_UNREADABLE = (KeyError, OverflowError, RecursionError, TypeError, ValueError)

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

    def __init__(self, name: str) -> None:
        self._stem, self._suffix = name.split(".")

    def append(self, run: Folder, records: Sequence[Mapping[str, Any]], durable: bool) -> None:
        number = max(self._segments(run), default=1)
        if run.is_bucket and (run.size(self._file(number)) or 0) > _SEGMENT:
            number += 1
        lines = (json.dumps({"format": FORMAT, **record}) + "\n" for record in records)
        content = "".join(lines).encode()
        try:
            run.append(self._file(number), content, durable)
        except OSError as error:
            # Mountpoint for S3 writes a file only once.
            if not (run.path and atomic.is_unsupported(error)):
                raise
            run.write(self._file(max(self._segments(run), default=0) + 1), content)

    def read(
        self, run: Folder, build: Callable[[dict[str, Any]], T], on_damage: OnDamage | None = None
    ) -> Iterator[T]:
        """Without `on_damage`, a line that cannot be read is logged."""
        report = on_damage or _log_damage
        # A later format that this one follows is a flipped digit, since no release goes back.
        newer: list[tuple[Damage, NewerFormat]] = []
        for name in map(self._file, self._segments(run)):
            for number, line in enumerate(run.read(name).splitlines(keepends=True), 1):
                if not line.strip():
                    continue
                damage = Damage(str(run / name), number, not line.endswith(b"\n"))
                try:
                    built = build(self._record(line, run / name))
                except NewerFormat as error:
                    newer.append((damage, error))
                except _UNREADABLE:
                    report(damage)
                else:
                    while newer:
                        report(newer.pop(0)[0])
                    yield built
        if newer:
            raise newer[0][1]

    def tail(self, run: Folder, build: Callable[[dict[str, Any]], T]) -> Iterator[T]:
        """The last few sound lines, newest first, at a cost that does not grow with the file."""
        for name in map(self._file, self._segments(run)[-1:]):
            with run.open(name) as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL))
                lines = file.read().splitlines()
            for line in reversed(lines):
                with suppress(NewerFormat, *_UNREADABLE):
                    yield build(self._record(line, run / name))

    def _record(self, line: bytes, file: Folder) -> dict[str, Any]:
        record = dict(json.loads(line))
        check_format(record.get("format"), FORMAT, file)
        return record

    def _file(self, number: int) -> str:
        return f"{self._stem}{f'.{number}' * (number > 1)}.{self._suffix}"

    def _segments(self, run: Folder) -> list[int]:
        """Their numbers, in order."""
        pattern = re.compile(rf"{self._stem}(?:\.(\d+))?\.{self._suffix}")
        return sorted(int(m[1] or 1) for m in map(pattern.fullmatch, run.entries()) if m)


def _log_damage(damage: Damage) -> None:
    log.warning("Line %d of %s is damaged, and was left out.", damage.line, damage.file)
