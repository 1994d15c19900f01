"""Files of JSON lines that are only ever appended to."""

import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from lastgood.core.errors import check_format
from lastgood.store.folder import Folder

T = TypeVar("T")

_SEGMENT = 2**18  # bytes. To append to an object is to write it again, so none grows past this.

log = logging.getLogger("lastgood")


class Lines:
    """`stem.suffix`, and in an object store `stem.2.suffix` and so on after it."""

    def __init__(self, name: str, version: int) -> None:
        self._stem, self._suffix = name.split(".")
        self._version = version

    def append(self, run: Folder, records: Sequence[dict[str, Any]], durable: bool) -> None:
        number = max(self._segments(run), default=1)
        if run.path is None and (run.size(self._file(number)) or 0) > _SEGMENT:
            number += 1
        lines = (json.dumps({"format": self._version, **record}) + "\n" for record in records)
        run.append(self._file(number), "".join(lines).encode(), durable)

    def read(self, run: Folder, build: Callable[[dict[str, Any]], T]) -> Iterator[T]:
        for name in map(self._file, sorted(self._segments(run))):
            for number, line in enumerate(run.read(name).splitlines(), 1):
                try:
                    record = dict(json.loads(line))
                    check_format(record.get("format"), self._version, run / name)
                    yield build(record)
                except (KeyError, TypeError, ValueError):
                    log.warning("Line %d of %s is damaged, and was left out.", number, run / name)

    def _file(self, number: int) -> str:
        return f"{self._stem}{f'.{number}' * (number > 1)}.{self._suffix}"

    def _segments(self, run: Folder) -> list[int]:
        matches = (
            re.fullmatch(rf"{self._stem}(?:\.(\d+))?\.{self._suffix}", n) for n in run.entries()
        )
        return [int(match[1] or 1) for match in matches if match]
