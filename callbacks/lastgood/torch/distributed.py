"""The communicator for the processes of `torch.distributed`."""

import os
import time
from collections import Counter
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist

from lastgood.runtime.distributed import Communicator
from lastgood.torch import _compat

T = TypeVar("T")

_by_world: "WeakKeyDictionary[Any, Communicator]" = WeakKeyDictionary()


def current() -> Communicator:
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return Communicator()
    if dist.group.WORLD not in _by_world:
        _by_world[dist.group.WORLD] = _GlooCommunicator()
    return _by_world[dist.group.WORLD]


class _GlooCommunicator(Communicator):
    """A group of its own on the CPU, so that it cannot get between the model's collectives."""

    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self.local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", min(self.world_size, 8)))
        # Weakly, so that `destroy_process_group` ends its threads. One that frees a tensor while
        # Python exits aborts the process.
        self._group = ref(dist.new_group(backend="gloo"))
        self._barriers: Counter[str] = Counter()

    def __reduce__(self) -> tuple[Any, ...]:
        return Communicator, ()

    def all_reduce(self, values: list[float]) -> list[float]:
        if self.world_size == 1:
            return values
        vector = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(vector, group=self._group())
        return vector.tolist()

    def all_gather(self, value: T) -> list[T]:
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=self._group())
        return values

    def is_first_to(self, name: str) -> bool:
        return _compat.default_store().add(f"lastgood/first/{name}", 1) == 1

    def barrier(self, name: str, timeout_s: float) -> bool:
        if self.world_size == 1:
            return True
        self._barriers[name] += 1
        key = f"lastgood/{name}/{self._barriers[name]}"
        deadline = time.monotonic() + timeout_s
        try:
            store = _compat.default_store()
            is_last = store.add(key, 1) >= self.world_size
            while not (is_last or store.check([f"{key}/met"]) or time.monotonic() > deadline):
                time.sleep(0.02)
            # The first to decide does so for all, so that none goes on alone at the last moment.
            return store.compare_set(f"{key}/met", "", str(is_last)) == b"True"
        except (RuntimeError, ValueError):
            return False  # the group, or the process that holds its store, is gone
