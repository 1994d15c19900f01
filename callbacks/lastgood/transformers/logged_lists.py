"""Leaves rejected steps out of the figures that a subclass gathers for its `log`, as TRL's do."""

from collections import defaultdict
from collections.abc import Iterator
from operator import is_
from typing import Any

from torch import Tensor
from transformers import Trainer

_MAX_TABLES = 16  # in a dict, such as one for training and one for evaluation


class LoggedLists:
    """Knows them as lists of numbers in a `defaultdict`, where an emptied one can be left out.

    The Trainer's code sees them whole until it logs.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._lengths: dict[tuple[int, object], int] = {}  # by the id of a table, and a key
        self._rejected: list[tuple[dict[Any, Any], object, int, list[Any]]] = []

    def begin_step(self) -> None:
        self._lengths = {(id(table), key): len(items) for table, key, items in self._lists()}

    def reject_step(self) -> None:
        for table, key, items in self._lists():
            start = self._lengths.get((id(table), key), 0)
            if items[start:] and all(map(_is_number, items[start:])):
                self._rejected.append((table, key, start, items[start:]))

    def leave_out_rejected(self) -> None:
        while self._rejected:
            table, key, start, added = self._rejected.pop()
            items = table.get(key, [])
            there = slice(start, start + len(added))
            if len(items) >= there.stop and all(map(is_, items[there], added)):
                del items[there]
                if not items:
                    del table[key]

    def _lists(self) -> Iterator[tuple[dict[Any, Any], object, list[Any]]]:
        trainer = self._trainer
        if type(trainer).log is Trainer.log:
            return
        dicts = [value for value in vars(trainer).values() if isinstance(value, dict)]
        inner = [value for own in dicts if len(own) <= _MAX_TABLES for value in own.values()]
        for table in (*dicts, *inner):
            if isinstance(table, defaultdict) and table.default_factory is list:
                yield from ((table, k, v) for k, v in table.items() if isinstance(v, list))


def _is_number(item: object) -> bool:
    return isinstance(item, int | float) or (isinstance(item, Tensor) and not item.ndim)
