"""The structure of a state, and the check of leaves that have it."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from lastgood.detection.finite import FiniteChecker, Suspect
from lastgood.flax import pytree
from lastgood.flax.checks import kernels
from lastgood.flax.checks.kernels import Squares
from lastgood.flax.checks.on_host import HostCheck
from lastgood.flax.checks.update_records import UpdateRecords
from lastgood.flax.leaves import (
    Leaf,
    is_deleted,
    is_float,
    is_global,
    local_suspects,
    pick,
    require_untraced,
    shape_of,
    sharding_of,
)
from lastgood.flax.pytree import PyTree


class StateLayout:
    """A state's structure, and its leaves' names and shapes.

    Attributes:
        records: Where its optimizers record the bad gradients that they hide.
        checked: The positions of the leaves that are checked.
        allowed_signs: For each of those, the signs of its allowed infinities, if it has any.
        marker: The position of the largest of them, by whose array a state is known again.
        host_check: A quicker check, if the state is small enough for one.
    """

    def __init__(self, tree: PyTree, checker: FiniteChecker) -> None:
        found = pytree.named(tree)
        self.structure = jax.tree.structure(tree)
        self.names = [name for name, _ in found]
        self.shapes = [shape_of(leaf) for _, leaf in found]
        self.records = UpdateRecords(self.names, checker.ignores)
        self.has_several_optimizers = pytree.has_several_optimizers(tree)
        self._checker = checker
        self.plan_check([leaf for _, leaf in found])

    def plan_check(self, leaves: Sequence[Leaf]) -> None:
        """Picks the leaves to check, and puts their allowed infinities on the device."""
        self.checked: list[int] = []
        self.allowed_signs: list[jax.Array | None] = []
        for i, leaf in enumerate(leaves):
            # A step may turn a Python 0 into a float array.
            if (is_float(leaf) or type(leaf) is int) and not self._checker.ignores(self.names[i]):
                signs = self._checker.allowed_signs(self.names[i], self.shapes[i])
                self.checked.append(i)
                self.allowed_signs.append(None if signs is None else _beside(signs, leaf))
        self.marker = max(self.checked, key=lambda i: math.prod(self.shapes[i]), default=None)
        self._exact: frozenset[int] = frozenset()
        plain = all(signs is None for signs in self.allowed_signs)
        self.host_check = HostCheck.if_small(leaves, self.checked) if plain else None

    def arrays(self, leaves: Sequence[Leaf]) -> list[Any]:
        """The checked leaves that a step can have computed from its data."""
        return [leaves[i] for i in self.checked if type(leaves[i]) is not int]

    def squares(
        self, leaves: Sequence[Leaf], loss: Leaf = None, exact: kernels.Exact = True
    ) -> Squares:
        """On the device: `kernels.squares` of the checked leaves."""
        chosen = pick(leaves, self.checked)
        if int in map(type, chosen):
            chosen = [0.0 if type(leaf) is int else leaf for leaf in chosen]
        return kernels.squares(chosen, self.allowed_signs, loss, exact)

    def read(
        self, leaves: Sequence[Leaf], loss: Leaf, more: Sequence[Leaf] = ()
    ) -> tuple[Squares, Sequence[Leaf]]:
        """`squares` on the host, and `more` with them, for one wait in all."""
        found = self.host_check.squares(leaves, loss) if self.host_check else None
        if found is not None:
            return found, more and jax.device_get(more)
        squares = self.squares(leaves, loss, self._exact)
        require_untraced([squares])
        squares, more = jax.device_get((squares, more)) if more else (np.asarray(squares), more)
        doubtful = np.flatnonzero(np.isinf(squares[: len(self.checked)])).tolist()
        if self._exact.issuperset(doubtful):
            return squares, more
        squares = np.asarray(self.squares(leaves, loss))
        # A mask of finfo.min overflows at every step, and is not worth a second look at each.
        if not np.isnan(squares).any():
            self._exact = self._exact.union(doubtful)
        return squares, more

    def suspects(self, leaves: Sequence[Leaf], squares: Squares | None = None) -> list[Suspect]:
        flags = np.isnan(np.asarray(self.squares(leaves) if squares is None else squares))
        flagged = (i for i, flag in zip(self.checked, flags, strict=False) if flag)
        return [part for i in flagged for part in local_suspects(self.names[i], leaves[i])]

    def find_mismatch(self, other: "StateLayout") -> str | None:
        """The first way in which `other` lacks one of these leaves, or changes its shape."""
        theirs = dict(zip(other.names, other.shapes, strict=True))
        for name, shape in zip(self.names, self.shapes, strict=True):
            if name not in theirs:
                return f"it has no leaf {name}"
            if theirs[name] != shape:
                return f"{name} has shape {theirs[name]}, not {shape}"
        return None


def _beside(signs: np.ndarray, leaf: Leaf) -> jax.Array:
    return jax.device_put(signs, None if isinstance(leaf, jax.core.Tracer) else sharding_of(leaf))


def suspects_in(tree: PyTree) -> list[Suspect]:
    """The leaves of any tree that hold NaN or Inf, such as what a user is about to save."""
    found = [(n, leaf) for n, leaf in pytree.named(tree) if is_float(leaf) and not is_deleted(leaf)]
    # One process may be saving alone, so a global array is checked by its local shards.
    arrays = [[s.data for s in a.addressable_shards] if is_global(a) else [a] for _, a in found]
    each = iter(kernels.flags([array for own in arrays for array in own]))
    flags = [max([next(each) for _ in own], default=False) for own in arrays]
    return [
        s for entry, flag in zip(found, flags, strict=True) if flag for s in local_suspects(*entry)
    ]
