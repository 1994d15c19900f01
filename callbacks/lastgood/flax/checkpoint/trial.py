"""The leaves of a trial checkpoint, and their comparison with what comes back."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from lastgood.core.errors import CannotResume
from lastgood.flax import extra, host_copy
from lastgood.flax._compat import without_mesh
from lastgood.flax.host_copy import HostArray
from lastgood.flax.leaves import Leaf, dtype_of, is_array, shape_of

_KEPT_BYTES = 2**24  # of an abridged state's smallest leaves
_KEPT_OF_A_KIND = 2**26  # bytes, up to which one more stays if none like it has


def abridged(leaves: Sequence[Leaf]) -> list[Leaf]:
    """With None for the large leaves. That bounds the device memory of reading them back too."""
    kept = list(leaves)
    kinds = set()
    total = 0
    for i in sorted(range(len(leaves)), key=lambda i: _nbytes(leaves[i])):
        leaf = leaves[i]
        total += _nbytes(leaf)
        kind = dtype_of(leaf), getattr(leaf, "sharding", None)
        if total > _KEPT_BYTES and (kind in kinds or _nbytes(leaf) > _KEPT_OF_A_KIND):
            kept[i] = None
        kinds.add(kind)
    return kept


def require_same(names: Sequence[str], written: Sequence[Leaf], read: Sequence[Leaf]) -> None:
    for name, one, other in zip(names, written, read, strict=True):
        if one is other:
            _require_constant(name, one)
        elif _content(one) != _content(other):
            raise CannotResume(
                f"{name} does not come back as it was saved. Keep it as an ordinary array, in "
                "storage that returns what it is given."
            )


def _require_constant(name: str, leaf: Leaf) -> None:
    """A leaf that is not stored comes from the program again, as a function or a setting may."""
    if dtype_of(leaf) is not None or callable(leaf):
        return
    has_arrays = any(map(is_array, jax.tree.leaves(getattr(leaf, "__dict__", None))))
    if has_arrays or extra.is_stateful(leaf):
        raise CannotResume(
            f"{name} is a {type(leaf).__name__}, which JAX does not look into. Register its class "
            "as a pytree, or give it to the Guard in `extra`."
        )


def _content(leaf: Leaf) -> object:
    """Its type and this process's bytes of it."""
    with without_mesh():
        copy = host_copy.to_host(leaf)
    parts = copy.parts.values() if isinstance(copy, HostArray) else [copy]
    return str(dtype_of(leaf)), shape_of(leaf), [np.asarray(part).tobytes() for part in parts]


def _nbytes(leaf: Leaf) -> int:
    """Of all its shards, so that every process abridges alike."""
    return math.prod(shape_of(leaf)) * leaf.dtype.itemsize if is_array(leaf) else 0
