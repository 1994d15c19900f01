"""A state as one plain pytree with named leaves, whatever NNX objects it holds."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
from flax import nnx

from lastgood.flax.leaves import Leaf

PyTree = Any
T = TypeVar("T")


def is_nnx(node: object) -> bool:
    return isinstance(node, nnx.Pytree)


def nnx_objects(state: PyTree) -> list[nnx.Pytree]:
    return nodes(state, nnx.Pytree)


def nodes(tree: PyTree, kind: type[T]) -> list[T]:
    """The outermost nodes of that type."""
    found = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in found if isinstance(node, kind)]


def join(states: Sequence[PyTree]) -> PyTree:
    return states[0] if len(states) == 1 else tuple(states)


def plain(state: PyTree) -> PyTree:
    """Flatten the result at once: it shares its Variables with the objects."""
    return jax.tree.map(lambda n: nnx.state(n) if is_nnx(n) else n, state, is_leaf=is_nnx)


def fill(state: PyTree, tree: PyTree) -> PyTree:
    """The inverse of `plain`. The NNX objects of `state` are updated in place."""

    def put(node: PyTree, value: PyTree) -> PyTree:
        if not is_nnx(node):
            return value
        nnx.update(node, value)
        return node

    return jax.tree.map(put, state, tree, is_leaf=is_nnx)


def named(tree: PyTree) -> list[tuple[str, Leaf]]:
    """Leaves under dotted names, such as `params.Dense_0.kernel`."""
    found = []
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_variable):
        inner = jax.tree.leaves_with_path(node) if _is_variable(node) else [((), node)]
        # The first key inside a Variable is always "value".
        found += [(name_of((*path, *rest[1:])), leaf) for rest, leaf in inner]
    return found


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def name_of(path: tuple[object, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "state"
