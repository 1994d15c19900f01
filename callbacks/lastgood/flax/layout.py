"""The structure of a state, and the check of leaves that have it."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from lastgood.flax import kernels, trees
from lastgood.flax.leaves import is_deleted, is_float, shape_of, sharding_of, suspect
from lastgood.run.rules import Rules, Suspect


class Layout:
    def __init__(self, tree: Any, rules: Rules) -> None:
        found = trees.named(tree)
        self.structure = jax.tree.structure(tree)
        self.names = [name for name, _ in found]
        self.shapes = [shape_of(leaf) for _, leaf in found]
        self._rules = rules
        self.check_as(leaf for _, leaf in found)

    def check_as(self, leaves: Iterable[Any]) -> None:
        """Picks the leaves to check, and puts their exempt elements on the device."""
        self.checked: list[int] = []
        self.exempt: list[jax.Array | None] = []
        for i, leaf in enumerate(leaves):
            # A step may turn a Python 0 into a float array.
            if (is_float(leaf) or type(leaf) is int) and not self._rules.ignores(self.names[i]):
                signs = self._rules.exempt(self.names[i], self.shapes[i])
                self.checked.append(i)
                self.exempt.append(None if signs is None else _beside(signs, leaf))

    def squares(self, leaves: Sequence[Any], loss: Any = None) -> Any:
        """On the device: `kernels.squares` of the checked leaves."""
        chosen = [0.0 if type(leaves[i]) is int else leaves[i] for i in self.checked]
        return kernels.squares(chosen, self.exempt, loss)

    def suspects(self, leaves: Sequence[Any], squares: Any = None) -> list[Suspect]:
        flags = np.isnan(np.asarray(self.squares(leaves) if squares is None else squares))
        flagged = (i for i, flag in zip(self.checked, flags, strict=False) if flag)
        return [suspect(self.names[i], leaves[i]) for i in flagged]

    def misfit(self, other: "Layout") -> str | None:
        """The first way in which `other` lacks one of these leaves, or changes its shape."""
        theirs = dict(zip(other.names, other.shapes, strict=True))
        for name, shape in zip(self.names, self.shapes, strict=True):
            if name not in theirs:
                return f"it has no leaf {name}"
            if theirs[name] != shape:
                return f"{name} has shape {theirs[name]}, not {shape}"
        return None


def _beside(signs: Any, leaf: Any) -> jax.Array:
    return jax.device_put(signs, None if isinstance(leaf, jax.core.Tracer) else sharding_of(leaf))


def loose_suspects(tree: Any) -> list[Suspect]:
    """The leaves of any tree that hold NaN or Inf: a batch, or what a user is about to save."""
    found = [(n, leaf) for n, leaf in trees.named(tree) if is_float(leaf) and not is_deleted(leaf)]
    flags = kernels.flags([leaf for _, leaf in found])
    return [suspect(*entry) for entry, flag in zip(found, flags, strict=True) if flag]
