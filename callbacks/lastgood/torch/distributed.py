"""The processes of `torch.distributed`, as a team."""

import os
import time
from collections import Counter
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from lastgood.runtime.distributed import Communicator
from lastgood.torch import _compat

T = TypeVar("T")

_teams: "WeakKeyDictionary[Any, Communicator]" = WeakKeyDictionary()


def current() -> Communicator:
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return Communicator()
    if dist.group.WORLD not in _teams:
        _teams[dist.group.WORLD] = _Gloo()
    return _teams[dist.group.WORLD]


class _Gloo(Communicator):
    """A group of its own on the CPU, so that it cannot get between the model's collectives."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._group = dist.new_group(backend="gloo")
        self._meetings: Counter[str] = Counter()
        self.neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", min(self.size, 8)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Communicator, ()

    def sum(self, values: list[float]) -> list[float]:
        vector = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(vector, group=self._group)
        return vector.tolist()

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def convene(self, name: str, seconds: float) -> bool:
        self._meetings[name] += 1
        key, deadline = f"lastgood/{name}/{self._meetings[name]}", time.monotonic() + seconds
        try:
            store = _compat.default_store()
            arrived = store.add(key, 1)
            while arrived < self.size and not store.check([f"{key}/met"]):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.02)
            # The first to decide does so for all, so that none goes on alone at the last moment.
            return store.compare_set(f"{key}/met", "", str(arrived >= self.size)) == b"True"
        except (RuntimeError, ValueError):
            return False  # the group, or the process that holds its store, is gone
