"""The communicator for the processes of `jax.distributed`."""

import functools
import pickle
from collections import Counter
from typing import TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from lastgood.flax import _compat
from lastgood.runtime.distributed import Communicator

T = TypeVar("T")


def current() -> Communicator:
    return _shared_communicator() if jax.process_count() > 1 else Communicator()


@functools.cache
def _shared_communicator() -> Communicator:
    return _JaxCommunicator()


class _JaxCommunicator(Communicator):
    """Collectives on the devices, and barriers through JAX's coordination service."""

    def __init__(self) -> None:
        self.rank = jax.process_index()
        self.world_size = jax.process_count()
        self.local_world_size = max(min(self.world_size, 8 // jax.local_device_count()), 1)
        self._barriers: Counter[str] = Counter()

    def all_reduce(self, values: list[float]) -> list[float]:
        # As bytes, since JAX would round them to single precision.
        rows = _gather(np.array(values, np.float64).view(np.uint8))
        return rows.view(np.float64).sum(0).tolist()

    def all_gather(self, value: T) -> list[T]:
        content = pickle.dumps(value)
        longest = int(_gather(np.array([len(content)], np.int32)).max())
        # Each new length compiles the collective again.
        padded = content.ljust(max(1 << longest.bit_length(), 256), b"\0")
        return [pickle.loads(row.tobytes()) for row in _gather(np.frombuffer(padded, np.uint8))]

    def barrier(self, name: str, timeout_s: float) -> bool:
        self._barriers[name] += 1
        try:
            _compat.barrier(f"lastgood-{name}-{self._barriers[name]}", timeout_s)
        except RuntimeError:
            return False
        return True


def _gather(vector: np.ndarray) -> np.ndarray:
    with _compat.without_mesh():
        return np.array(process_allgather(vector))
