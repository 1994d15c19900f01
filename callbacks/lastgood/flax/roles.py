"""Which leaves of a state are weights, random streams and loss scales, and the keywords for it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import zip_longest
from typing import Any, NamedTuple

import jax
from flax import nnx
from flax.training.dynamic_scale import DynamicScale

from lastgood.core import arguments
from lastgood.core.loss_argument import Loss, check_loss_argument
from lastgood.detection.loss_scale import MIN_USEFUL_SCALE
from lastgood.flax import _compat, pytree
from lastgood.flax.hook.record import find_records
from lastgood.flax.leaves import Leaf, is_float, is_stream
from lastgood.flax.pytree import PyTree

Params = str | Iterable[str] | Callable[[PyTree], PyTree] | None
Selector = Callable[[PyTree], PyTree] | tuple[str, ...] | None


class StepOptions(NamedTuple):
    """Where a step's loss is, which leaves are weights, and which move on after a rejection."""

    loss: Loss
    params: Selector
    advance: tuple[str, ...]


def validate_step_options(loss: Loss, params: Params, advance: object) -> StepOptions:
    check_loss_argument(loss)
    selector = (
        params if params is None or callable(params) else arguments.patterns("params", params)
    )
    return StepOptions(loss, selector, arguments.patterns("advance", advance))


def can_fall(scale: Leaf, minimum: float | None) -> Any:
    """Whether an overflow at this scale is still the scaler's own business."""
    return (scale >= MIN_USEFUL_SCALE) & (scale > (minimum or 0))


class LossScale(NamedTuple):
    """The positions of a `DynamicScale`'s two leaves, and the least scale that it may take."""

    scale: int
    finite_steps: int
    minimum: float

    def overflowed(self, old: Sequence[Leaf], new: Sequence[Leaf]) -> Any:
        return (new[self.finite_steps] == 0) & (new[self.scale] <= old[self.scale])

    def collapsed(self, old: Sequence[Leaf], new: Sequence[Leaf]) -> Any:
        """Whether the step overflowed with no room left to fall."""
        return self.overflowed(old, new) & (can_fall(old[self.scale], self.minimum) ^ True)


class LeafRoles(NamedTuple):
    """Positions among the state's leaves. The `advancing` ones move on after a rejected step."""

    weights: list[int]
    advancing: list[int]
    loss_scales: list[LossScale]


def find_roles(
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
