"""Which leaves of a state are weights, random streams and loss scales."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import zip_longest
from typing import NamedTuple

import jax
from flax import nnx
from flax.training.dynamic_scale import DynamicScale

from lastgood.flax import _compat, pytree
from lastgood.flax.hook.record import find_records
from lastgood.flax.leaves import is_float, is_stream
from lastgood.flax.loss_scale import LossScale
from lastgood.flax.pytree import PyTree

Selector = Callable[[PyTree], PyTree] | tuple[str, ...] | None


class LeafRoles(NamedTuple):
    """Positions among the state's leaves. The `advancing` ones move on after a rejected step."""

    weights: list[int]
    advancing: list[int]
    loss_scales: list[LossScale]


def find(
    tree: PyTree,
    split: Callable[[PyTree], list[PyTree]],
    params: Selector = None,
    advance: tuple[str, ...] = (),
    argument_names: Sequence[str] = (),
) -> LeafRoles:
    """`split` gives the parts of the state that a step takes as the arguments of those names."""
    leaves, structure = jax.tree.flatten(tree)
    names = [name for name, _ in pytree.named(tree)]
    # With positions in place of arrays, a part of the state says which leaves it holds.
    positions = structure.unflatten(range(len(leaves)))

    if params is None:
        parts = zip_longest(split(positions), argument_names)
        weights = [i for part, name in parts for i in _weights(part) or _weights({name: part})]
    elif callable(params):
        weights = jax.tree.leaves(params(pytree.join(split(positions))))
    else:
        weights = _matching("params", params, names)
    records = find_records(names)
    norms = {record.gradient_norm for record in records}
    weights = sorted({i for i in weights if is_float(leaves[i])} - norms)
    if params is not None and not weights:
        raise ValueError(f"`params={params!r}` selects no floating-point leaf of the state.")

    advancing = {i for i, leaf in enumerate(leaves) if is_stream(names[i], leaf)}
    advancing.update(jax.tree.leaves(pytree.nodes(positions, nnx.RngState)))
    advancing.update(_matching("advance", advance, names))
    advancing.update(position for record in records for position in record.counters)
    scales = [
        LossScale(int(node.scale), node.fin_steps, float(node.minimum_scale or 0))
        for node in pytree.nodes(positions, DynamicScale)
    ]
    return LeafRoles(weights, sorted(advancing), scales)


def _weights(state: PyTree) -> list[int]:
    if found := pytree.nodes(state, nnx.Param):
        return jax.tree.leaves(found)
    if isinstance(state, Mapping):
        return jax.tree.leaves(state.get("params"))
    if type(state).__name__ == "SVIState":
        return jax.tree.leaves(_compat.svi_weights(state))
    return jax.tree.leaves(getattr(state, "params", None))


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
