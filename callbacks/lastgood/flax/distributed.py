"""The processes of `jax.distributed`, as a team."""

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
    return _processes() if jax.process_count() > 1 else Communicator()


@functools.cache
def _processes() -> Communicator:
    return _Processes()


class _Processes(Communicator):
    def __init__(self) -> None:
        self.rank, self.size = jax.process_index(), jax.process_count()
        self.neighbours = max(min(self.size, 8 // jax.local_device_count()), 1)
        self._meetings: Counter[str] = Counter()

    def sum(self, values: list[float]) -> list[float]:
        # As bytes, since JAX would round them to single precision.
        rows = _gathered(np.array(values, np.float64).view(np.uint8))
        return rows.view(np.float64).sum(0).tolist()

    def gather(self, value: T) -> list[T]:
        content = pickle.dumps(value)
        longest = int(_gathered(np.array([len(content)], np.int32)).max())
        # Each new length compiles the collective again.
        padded = content.ljust(max(1 << longest.bit_length(), 256), b"\0")
        return [pickle.loads(row.tobytes()) for row in _gathered(np.frombuffer(padded, np.uint8))]

    def convene(self, name: str, seconds: float) -> bool:
        self._meetings[name] += 1
        try:
            _compat.barrier(f"lastgood-{name}-{self._meetings[name]}", seconds)
        except RuntimeError:
            return False
        return True


def _gathered(vector: np.ndarray) -> np.ndarray:
    with jax.set_mesh(None):
        return np.array(process_allgather(vector))
