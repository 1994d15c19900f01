"""Single leaves of a state: their kinds, and their way to the host and back."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lastgood.run.rules import Suspect
from lastgood.run.shelf import Shelf, Shelved

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


def dtype_of(leaf: Any) -> Any:
    """None for a leaf that is no number, such as a function in an Equinox module."""
    if isinstance(leaf, _ARRAYS):
        return None if getattr(leaf.dtype, "kind", "") in ("O", "U", "S") else leaf.dtype
    return np.dtype(type(leaf)) if isinstance(leaf, bool | int | float) else None


def shape_of(leaf: Any) -> tuple[int, ...]:
    return tuple(leaf.shape) if isinstance(leaf, _ARRAYS) else ()


def is_float(leaf: Any) -> bool:
    # NumPy's own issubdtype does not count bfloat16.
    dtype = dtype_of(leaf)
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)


def is_key(leaf: Any) -> bool:
    dtype = dtype_of(leaf)
    return dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def is_deleted(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.is_deleted()


def suspect(name: str, leaf: Any) -> Suspect:
    values = np.asarray(leaf)
    return Suspect(name, str(values.dtype), values.astype("f4") if values.itemsize < 4 else values)


def sharding_of(leaf: Any) -> Any:
    """None for an array that JAX is free to move. Pinning it would recompile the step."""
    if isinstance(leaf, jax.Array) and not leaf.committed and len(leaf.sharding.device_set) == 1:
        return None
    return getattr(leaf, "sharding", None)


class HostArray(NamedTuple):
    values: np.ndarray[Any, Any] | Shelved
    sharding: Any
    weak: bool
    key_impl: Any


def to_host(leaf: Any, shelf: Shelf | None = None) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
    # np.array copies: on a CPU, asarray would share the buffer that a step may donate.
    if is_key(leaf):
        data = np.array(jax.random.key_data(leaf))
        return HostArray(data, sharding_of(leaf), False, jax.random.key_impl(leaf))
    # Through a copy, since an array on an accelerator keeps the host's view of it alive.
    values = shelf.put(np.asarray(leaf.copy())) if shelf else np.array(leaf)
    return HostArray(values, sharding_of(leaf), leaf.weak_type, None)


def from_host(leaf: Any) -> Any:
    if not isinstance(leaf, HostArray):
        return to_host(leaf)
    values: Any = leaf.values.get() if isinstance(leaf.values, Shelved) else leaf.values.copy()
    if leaf.key_impl is not None:
        values = jax.random.wrap_key_data(values, impl=leaf.key_impl)
    elif leaf.weak:
        # A weak type decides how a value promotes, and only a Python scalar can make one.
        values = jnp.full(values.shape, values.dtype.type(0).item()).at[...].set(values)
    return jax.device_put(values, leaf.sharding)
