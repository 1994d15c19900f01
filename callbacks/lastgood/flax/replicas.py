"""A state that `restore` is given as one copy, and that the loop then replicates for `pmap`.

Checkpoints hold every replica, since their batch statistics or random keys may differ. A resume
hands out the first, and gives the others their own values back at the first step.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from lastgood.detection.finite import FiniteChecker
from lastgood.flax import _compat
from lastgood.flax.capture import from_host, local_bytes, to_host
from lastgood.flax.check import StateLayout
from lastgood.flax.leaves import Leaf, dtype_of, shape_of, sharding_of


class Replicas:
    """One guard's.

    Attributes:
        count: How many the loop has made of the state that `restore` was given. 0 if it made none.
    """

    def __init__(self, checker: FiniteChecker) -> None:
        self.count = 0
        self._checker = checker
        self._differing: dict[int, tuple[Leaf, Leaf]] = {}  # the first, and all, by position

    def adopt(self, one: StateLayout, layout: StateLayout, leaves: list[Leaf]) -> list[Leaf] | None:
        """The leaves for a first step. None unless they are those of `one`, replicated."""
        numbers = [i for i, leaf in enumerate(leaves) if dtype_of(leaf) is not None]
        counts = {layout.shapes[i][:1] for i in numbers}
        if one.names != layout.names or len(counts) != 1 or counts == {()}:
            return None
        if any(layout.shapes[i][1:] != one.shapes[i] for i in numbers):
            return None
        ((self.count,),) = counts
        allowed = self._checker.allowed_infinities or {}
        self._checker.allowed_infinities = {
            name: np.stack([signs] * self.count) for name, signs in allowed.items()
        }
        leaves = list(leaves)
        differing, self._differing = self._differing, {}
        for i, (first, every) in differing.items():
            is_as_restored = local_bytes(leaves[i]) == [local_bytes(first)[0] * self.count]
            if is_as_restored and shape_of(every) == shape_of(leaves[i]):
                leaves[i] = _placed_like(every, leaves[i])
        return leaves

    def first_of(self, stored: Sequence[Leaf], like: Sequence[Leaf]) -> list[Leaf]:
        """One replica of a checkpoint's leaves, placed as `like`. Load the guard's part first."""
        allowed = self._checker.allowed_infinities or {}
        self._checker.allowed_infinities = {name: signs[0] for name, signs in allowed.items()}
        leaves = list(stored)
        for i, every in enumerate(stored):
            if shape_of(every):
                with _compat.without_mesh():
                    first = every[0]
                leaves[i] = _placed_like(first, like[i])
                if local_bytes(every) != [local_bytes(first)[0] * len(every)]:
                    self._differing[i] = first, every
        return leaves


def replicated_on_host(leaves: Sequence[Leaf], count: int) -> list[Leaf]:
    """A target for restoring that many replicas, for which no one device may have room."""
    host = jax.local_devices(backend="cpu")[0]

    def replicated(leaf: Leaf) -> Leaf:
        zeros = jnp.zeros((count, *shape_of(leaf)), jax.typeof(leaf).dtype)
        return jax.device_put(zeros, host)

    with _compat.without_mesh(), jax.default_device(host):
        return [leaf if dtype_of(leaf) is None else replicated(leaf) for leaf in leaves]


def _placed_like(values: Leaf, like: Leaf) -> Leaf:
    if not isinstance(values, jax.Array):
        return values
    with _compat.without_mesh():
        return from_host(to_host(values)._replace(sharding=sharding_of(like)))
