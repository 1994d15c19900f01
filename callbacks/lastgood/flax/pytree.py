"""A state as one plain pytree with named leaves, whatever NNX objects it holds."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx


def is_nnx(node: Any) -> bool:
    return isinstance(node, nnx.Pytree)


def nnx_objects(state: Any) -> list[Any]:
    return [node for node in jax.tree.leaves(state, is_leaf=is_nnx) if is_nnx(node)]


def join(states: Sequence[Any]) -> Any:
    return states[0] if len(states) == 1 else tuple(states)


def plain(state: Any) -> Any:
    """Flatten the result at once: it shares its Variables with the objects."""
    return jax.tree.map(lambda n: nnx.state(n) if is_nnx(n) else n, state, is_leaf=is_nnx)


def fill(state: Any, tree: Any) -> Any:
    """The inverse of `plain`. The NNX objects of `state` are updated in place."""

    def put(node: Any, value: Any) -> Any:
        if not is_nnx(node):
            return value
        nnx.update(node, value)
        return node

    return jax.tree.map(put, state, tree, is_leaf=is_nnx)


def named(tree: Any) -> list[tuple[str, Any]]:
    """Leaves under dotted names, such as `params.Dense_0.kernel`."""
    found = []
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_variable):
        inner = jax.tree.leaves_with_path(node) if _is_variable(node) else [((), node)]
        # The first key inside a Variable is always "value".
        found += [(_name((*path, *rest[1:])), leaf) for rest, leaf in inner]
    return found


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "state"
