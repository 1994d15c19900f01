"""A state as one plain pytree with named leaves, whatever NNX objects it holds."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from operator import eq
from typing import Any, TypeVar

import jax
from flax import nnx
from jax.tree_util import SequenceKey

from lastgood.flax.leaves import Leaf, pick, replaced, shape_of
from lastgood.flax.nnx_state import state_of

PyTree = Any
KeyPath = tuple[Any, ...]
Outline = tuple[tuple[str, tuple[int, ...]], ...]
T = TypeVar("T")


def is_nnx(node: object) -> bool:
    return isinstance(node, nnx.Pytree)


def nnx_objects(state: PyTree) -> list[nnx.Pytree]:
    return nodes(state, nnx.Pytree)


def nnx_objects_by_path(state: PyTree, prefix: KeyPath = ()) -> dict[KeyPath, nnx.Pytree]:
    return {prefix + path: node for path, node in subtrees(state) if is_nnx(node)}


def nodes(tree: PyTree, kind: type[T]) -> list[T]:
    """The outermost nodes of that type."""
    found = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in found if isinstance(node, kind)]


def join(states: Sequence[PyTree]) -> PyTree:
    return states[0] if len(states) == 1 else tuple(states)


def plain(state: PyTree) -> PyTree:
    """Flatten the result at once: it shares its Variables with the objects."""
    return jax.tree.map(lambda n: state_of(n) if is_nnx(n) else n, state, is_leaf=is_nnx)


def fill(state: PyTree, tree: PyTree) -> PyTree:
    """The inverse of `plain`. The NNX objects of `state` are updated in place."""

    def put(node: PyTree, value: PyTree) -> PyTree:
        if not is_nnx(node):
            return value
        nnx.update(node, value)
        return node

    return jax.tree.map(put, state, tree, is_leaf=is_nnx)


def named(tree: PyTree) -> list[tuple[str, Leaf]]:
    """Leaves under dotted names, such as `params.Dense_0.kernel`.

    Keys with dots in them can make two alike. The second is then `name#2`, and so on.
    """
    seen: Counter[str] = Counter()
    found = []
    for name, leaf in _dotted(tree):
        seen[name] += 1
        found.append((name if seen[name] == 1 else f"{name}#{seen[name]}", leaf))
    return found


def shared_keys(left: str, right: str, from_end: bool = False) -> int:
    """How many keys two dotted names have in common, at their start or at their end."""
    ours, theirs = (name.split(".")[:: -1 if from_end else 1] for name in (left, right))
    return sum(takewhile(bool, map(eq, ours, theirs)))


def has_clashing_names(tree: PyTree) -> bool:
    names = [name for name, _ in _dotted(tree)]
    return len(set(names)) < len(names)


def _dotted(tree: PyTree) -> list[tuple[str, Leaf]]:
    found = []
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_variable):
        inner = jax.tree.leaves_with_path(node) if _is_variable(node) else [((), node)]
        # The first key inside a Variable is always "value".
        found += [(name_of((*path, *rest[1:])), leaf) for rest, leaf in inner]
    return found


def outline(tree: PyTree) -> Outline:
    """The names and shapes of the leaves, by which two trees are of one kind."""
    return tuple((name, shape_of(leaf)) for name, leaf in named(tree))


def subtrees(tree: PyTree) -> list[tuple[KeyPath, PyTree]]:
    """Every node with its path, each ahead of its children. An NNX object or Variable has none."""
    found = []

    def visit(path: KeyPath, node: PyTree) -> bool:
        found.append((tuple(path), node))
        return is_nnx(node) or _is_variable(node)

    jax.tree.leaves_with_path(tree, is_leaf=visit, is_leaf_takes_path=True)
    return found


def at(tree: PyTree, path: KeyPath) -> PyTree:
    for key in path:
        if isinstance(key, SequenceKey) and isinstance(tree, list | tuple | nnx.State):
            tree = tree[key.idx]
        else:
            tree = children(tree)[key]
    return tree


def child(node: Any, key: Any) -> Any:
    """That of an NNX object or of its state, by a key in one of NNX's own paths."""
    return node[key] if isinstance(node, Mapping) or isinstance(key, int) else getattr(node, key)


def children(node: PyTree) -> dict[Any, PyTree]:
    """A node's children, under their keys."""
    found = jax.tree.leaves_with_path(node, lambda path, _: bool(path), is_leaf_takes_path=True)
    return {path[0]: below for path, below in found}


def fields(node: PyTree) -> dict[str, PyTree]:
    """A node's children, under their names."""
    return {name_of((key,)): below for key, below in children(node).items()}


def replace(tree: PyTree, new: Mapping[KeyPath, PyTree]) -> PyTree:
    """`tree` with other subtrees at these paths. Whatever is not on the way there stays itself."""
    on_the_way = {path[:length] for path in new for length in range(len(path))}
    return jax.tree.map_with_path(
        lambda path, node: new.get(tuple(path), node),
        tree,
        is_leaf=lambda path, _: tuple(path) not in on_the_way,
        is_leaf_takes_path=True,
    )


def partition(
    tree: PyTree, is_traced: Callable[[Leaf], bool] = lambda leaf: isinstance(leaf, jax.Array)
) -> tuple[list[Leaf], Callable[[Sequence[Leaf]], PyTree]]:
    """The leaves that are to be traced, and a function that puts others in their place."""
    leaves, structure = jax.tree.flatten(tree)
    positions = [i for i, leaf in enumerate(leaves) if is_traced(leaf)]
    return pick(leaves, positions), lambda new: structure.unflatten(
        replaced(leaves, positions, new)
    )


def has_several_optimizers(tree: PyTree) -> bool:
    """Whether a state holds two of one kind of Optax state, as that of a GAN does.

    The sum of the losses of a game is no measure of either player.
    """

    def is_optax(node: object) -> bool:
        return type(node).__module__.startswith("optax.")

    nodes = filter(is_optax, jax.tree.leaves(tree, is_leaf=is_optax))
    kinds = Counter(type(node) for node in nodes if any(map(shape_of, jax.tree.leaves(node))))
    return any(count > 1 for count in kinds.values())


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def name_of(path: KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "state"
