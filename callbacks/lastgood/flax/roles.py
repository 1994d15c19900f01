"""Which leaves of a state are weights, random streams and loss scales."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from flax.training.dynamic_scale import DynamicScale

from lastgood.detection.loss_scale import MIN_USEFUL_SCALE
from lastgood.flax import _compat, pytree
from lastgood.flax.leaves import Leaf, dtype_of, is_float, is_key, shape_of
from lastgood.flax.pytree import PyTree

Selector = Callable[[PyTree], PyTree] | tuple[str, ...] | None


class LossScale(NamedTuple):
    """The positions of a `DynamicScale`'s two leaves, and the least scale that it may take."""

    scale: int
    finite_steps: int
    minimum: float

    def collapsed(self, old: Sequence[Leaf], new: Sequence[Leaf]) -> Any:
        """Whether the step overflowed with no room left to fall. Also works on traced leaves."""
        before = old[self.scale]
        overflowed = (new[self.finite_steps] == 0) & (new[self.scale] <= before)
        return overflowed & ((before < MIN_USEFUL_SCALE) | (before <= self.minimum))


class LeafRoles(NamedTuple):
    """Positions among the state's leaves. The `advancing` ones move on after a rejected step."""

    weights: list[int]
    advancing: list[int]
    loss_scales: list[LossScale]


def find(tree: PyTree, several: bool, params: Selector, advance: tuple[str, ...]) -> LeafRoles:
    leaves, structure = jax.tree.flatten(tree)
    names = [name for name, _ in pytree.named(tree)]
    # With positions in place of arrays, a part of the state says which leaves it holds.
    positions = structure.unflatten(range(len(leaves)))

    if params is None:
        weights = [i for part in (positions if several else [positions]) for i in _weights(part)]
    elif callable(params):
        weights = jax.tree.leaves(params(positions))
    else:
        weights = _matching("params", params, names)
    weights = sorted({i for i in weights if is_float(leaves[i])})
    if params is not None and not weights:
        raise ValueError(f"`params={params!r}` selects no floating-point leaf of the state.")

    advancing = {i for i, leaf in enumerate(leaves) if _is_stream(names[i], leaf)}
    advancing.update(jax.tree.leaves(_nodes(positions, nnx.RngState)))
    advancing.update(_matching("advance", advance, names))
    scales = [
        LossScale(node.scale, node.fin_steps, float(node.minimum_scale or 0))
        for node in _nodes(positions, DynamicScale)
    ]
    return LeafRoles(weights, sorted(advancing), scales)


def _weights(state: PyTree) -> list[int]:
    if found := _nodes(state, nnx.Param):
        return jax.tree.leaves(found)
    if isinstance(state, Mapping):
        return jax.tree.leaves(state.get("params"))
    if type(state).__name__ == "SVIState":
        return jax.tree.leaves(_compat.svi_weights(state))
    return jax.tree.leaves(getattr(state, "params", None))


def _is_stream(name: str, leaf: Leaf) -> bool:
    """A legacy key is a plain uint32 array: two words, or four for the rbg generators."""
    if is_key(leaf):
        return True
    words = shape_of(leaf)[-1:] if dtype_of(leaf) == np.uint32 else ()
    return words == (2,) or (words == (4,) and any(w in name.lower() for w in ("key", "rng")))


def _nodes(tree: PyTree, kind: type) -> list[Any]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def _matching(keyword: str, patterns: Iterable[str], names: list[str]) -> list[int]:
    """A pattern selects the leaves that it matches, and those below a node that it matches."""
    found = []
    for pattern in patterns:
        hits = [i for i, name in enumerate(names) if fnmatchcase(f"{name}.", f"{pattern}.*")]
        if not hits:
            raise ValueError(
                f"`{keyword}=` has the pattern {pattern!r}, which matches no leaf of the state. "
                f"The leaves have names such as {', '.join(names[:3] + names[3:][-2:])}."
            )
        found += hits
    return found
