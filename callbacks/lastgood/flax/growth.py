"""A state that has gained or lost leaves in its run, as when a None has become an array.

The program gives `restore` the state as it was at the start, so a checkpoint says what it became.
"""

from contextlib import suppress
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from lastgood.flax import pytree
from lastgood.flax.codec import Codec
from lastgood.flax.leaves import Leaf, dtype_of, shape_of, sharding_of
from lastgood.flax.pytree import Outline, PyTree
from lastgood.storage.schema import FlaxNotes, StoredLeaf

_KEY_KINDS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}


def note_growth(notes: FlaxNotes, start: Outline, tree: PyTree, codec: Codec) -> None:
    """Adds the form of `tree` to the notes on its leaves, if that is not the one at the `start`."""
    named = pytree.named(tree)
    replicated = "replicas" in notes
    if tuple((name, shape_of(leaf)[replicated:]) for name, leaf in named) == start:
        return
    known = {*notes["leaves"], *(name for name, _ in start)}
    form = jax.tree.structure(tree).unflatten(0 if name in known else leaf for name, leaf in named)
    with suppress(TypeError):  # a new leaf that only the program can give
        notes["grown"] = {"start": [*map(list, start)], "form": codec.encode("", form)}


def grown(tree: PyTree, notes: FlaxNotes, codec: Codec) -> PyTree:
    """What has become of `tree`, with blank new leaves. It stays if it is not the run's start."""
    if "grown" not in notes:
        return tree
    if notes["grown"]["start"] != [[name, list(shape)] for name, shape in pytree.outline(tree)]:
        return tree
    form = codec.decode(notes["grown"]["form"], tree)
    given = dict(pytree.named(tree))

    def leaf_for(name: str, as_stored: Leaf) -> Leaf:
        if name not in notes["leaves"]:
            return given.get(name, as_stored)
        saved = notes["leaves"][name]
        shape = tuple(saved["shape"]["replicas" in notes :])
        if name in given and shape_of(given[name]) == shape and dtype_of(given[name]) is not None:
            return given[name]
        return _blank(saved, shape, _sharding_for(name, shape, given))

    return jax.tree.structure(form).unflatten(leaf_for(*entry) for entry in pytree.named(form))


def add_variables(node: nnx.Pytree, state: PyTree) -> None:
    """Gives an NNX object those of a state's Variables that it lacks, or has None for."""
    own = dict(nnx.to_flat_state(nnx.state(node)))
    stored: Any = nnx.to_flat_state(state)
    for path, variable in stored:
        if path not in own:
            try:
                holder: Any = reduce(pytree.child, path[:-1], node)
                if isinstance(path[-1], int) and path[-1] == len(holder):
                    holder.append(variable)
                else:
                    setattr(holder, path[-1], nnx.data(variable))
            except (AttributeError, LookupError, TypeError):
                raise ValueError(
                    f"The checkpoint has {'.'.join(map(str, path))}, in a part that the run has "
                    f"added to its {type(node).__name__}. Add that part ahead of `restore`."
                ) from None


def _blank(saved: StoredLeaf, shape: tuple[int, ...], sharding: Leaf) -> Leaf:
    if kind := _KEY_KINDS.get(saved["dtype"]):
        keys = jnp.broadcast_to(jax.random.key(0, impl=kind), shape)
        return keys if saved.get("local") else jax.device_put(keys, sharding)
    if saved["kind"] != "jax" or saved.get("local"):
        return np.zeros(shape, saved["dtype"])
    return jax.ShapeDtypeStruct(shape, np.dtype(saved["dtype"]), sharding=sharding)


def _sharding_for(name: str, shape: tuple[int, ...], given: dict[str, Leaf]) -> Leaf:
    """That of the leaf with its shape and the most of its ending, as an average has its weight's.

    With no such leaf it is replicated over the state's mesh, if there is one.
    """
    if alike := [own for own, leaf in given.items() if shape and shape_of(leaf) == shape]:
        nearest = max(alike, key=lambda own: pytree.shared_keys(own, name, from_end=True))
        return sharding_of(given[nearest])
    meshes = (s.mesh for s in map(sharding_of, given.values()) if isinstance(s, jax.NamedSharding))
    return next((jax.NamedSharding(mesh, jax.P()) for mesh in meshes), None)
