"""`nnx.state`, taken anew only when an object's attributes have been bound to other Variables.

A state shares its Variables with its object, so it stays true while they are updated in place. To
see that costs a fraction of taking it, which a guard would otherwise do twice in each step.
"""

import functools
import weakref
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from flax import nnx


class _Known(NamedTuple):
    """It goes when the `owner` does. The `state` keeps alive what the `bindings` have ids of."""

    owner: weakref.ref[nnx.Pytree]
    bindings: list[Hashable]
    state: Any


_known: dict[int, _Known] = {}  # by the id of the object


def state_of(node: nnx.Pytree) -> Any:
    """Do not change the result."""
    key = id(node)
    try:
        bindings = _bindings(node)
        if key in _known and _known[key].bindings == bindings:
            return _known[key].state
    except (TypeError, ValueError):  # a static attribute may be what JAX cannot sort or compare
        return nnx.state(node)
    state = nnx.state(node)
    _known.pop(key, None)
    shared = {found for found in bindings if type(found) is int}
    if shared.issuperset(map(id, jax.tree.leaves(state, _is_whole))):
        owner = weakref.ref(node, functools.partial(_known.pop, key))
        _known[key] = _Known(owner, bindings, state)
    return state


def forget() -> None:
    """Call as a run ends, or a layer that is replaced after it would stay on the device."""
    _known.clear()


def _bindings(root: nnx.Pytree) -> list[Hashable]:
    """The form of each object's attributes, and the id of each object and Variable in them."""
    found: list[Hashable] = []
    objects, seen = [root], {id(root)}
    for node in objects:
        attributes = vars(node)
        leaves, structure = jax.tree.flatten([*attributes.values()], _is_whole)
        found += (*attributes, structure)
        for leaf in leaves:
            kind = _kind_of(leaf.__class__)
            found.append(kind and id(leaf))
            if kind == "object" and id(leaf) not in seen:
                seen.add(id(leaf))
                objects.append(leaf)
    return found


def _is_whole(value: Any) -> bool:
    return _kind_of(value.__class__) is not None


@functools.lru_cache(maxsize=1024)
def _kind_of(kind: Any) -> Literal["object", "data"] | None:
    if issubclass(kind, nnx.Pytree):
        return "object"
    return "data" if issubclass(kind, nnx.Variable | jax.Array | np.ndarray) else None
