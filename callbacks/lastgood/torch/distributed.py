"""The communicator for the processes of `torch.distributed`."""

import itertools
import os
import time
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist

from lastgood.runtime.distributed import Communicator
from lastgood.torch import _compat

T = TypeVar("T")

_CONNECT_TIMEOUT = timedelta(seconds=60)  # from when all processes have come
_POLLS_PER_PROBE = 50
_PROBE_TAG = 1  # of a message that is never sent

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
        self._barriers: Counter[str] = Counter()
        self._group: Callable[[], Any] = lambda: None
        self.barrier("connect", _compat.default_timeout().total_seconds())
        try:
            group = dist.new_group(backend="gloo", timeout=_CONNECT_TIMEOUT)
            dist.all_reduce(torch.zeros(1, device="cpu"), group=group)
        except RuntimeError as error:
            raise RuntimeError(
                "lastgood's processes agree on each step over a gloo group, which could not "
                "connect. Set GLOO_SOCKET_IFNAME to a network interface by which all nodes reach "
                f"each other, such as that in NCCL_SOCKET_IFNAME. Gloo says: {error}"
            ) from error
        _compat.set_timeout(group, _compat.default_timeout())
        # Weakly, so that `destroy_process_group` ends its threads. One that frees a tensor while
        # Python exits aborts the process.
        self._group = ref(group)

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

    def gather(self, value: T) -> list[T]:
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size if self.is_rank_zero else []
        dist.gather_object(value, values or None, group=self._group())
        return values

    def is_first_to(self, name: str) -> bool:
        try:
            return _compat.default_store().add(f"lastgood/first/{name}", 1) == 1
        except (RuntimeError, ValueError):
            return self.rank == 1  # the store has gone with rank 0

    def barrier(self, name: str, timeout_s: float) -> bool:
        if self.world_size == 1:
            return True
        self._barriers[name] += 1
        key = f"lastgood/{name}/{self._barriers[name]}"
        deadline = time.monotonic() + timeout_s
        try:
            store = _compat.default_store()
            is_last = store.add(key, 1) >= self.world_size
            for poll in itertools.count(1):
                if is_last or store.check([f"{key}/met"]) or time.monotonic() > deadline:
                    break
                if poll % _POLLS_PER_PROBE == 0 and self._group() and self._neighbour_has_died():
                    break
                time.sleep(0.02)
            # The first to decide does so for all, so that none goes on alone at the last moment.
            return store.compare_set(f"{key}/met", "", str(is_last)) == b"True"
        except (RuntimeError, ValueError):
            return False  # the group, or the process that holds its store, is gone

    def _neighbour_has_died(self) -> bool:
        """Gloo refuses at once to listen to a process that has closed its connection."""
        neighbour = (self.rank + 1) % self.world_size
        try:
            dist.irecv(torch.zeros(1, device="cpu"), neighbour, self._group(), _PROBE_TAG)
        except RuntimeError:
            return True
        return False
