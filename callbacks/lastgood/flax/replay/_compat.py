"""The internals of JAX that only a replay uses, such as `shard_map`'s parameters."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
from jax._src.core import jaxprs_in_params
from jax._src.mesh import get_concrete_mesh
from jax.extend.core import Jaxpr, JaxprEqn
from jax.sharding import Mesh, PartitionSpec

from lastgood.flax._compat import bind_primitive

# These only tell the type system or the compiler where a value is.
_ANNOTATIONS = ("pvary", "pcast", "mesh_cast", "reshard", "sharding_constraint", "device_put")
_SHARDING_PARAMETERS = ("sharding", "out_sharding")
_DTYPE_PARAMETERS = ("dtype", "new_dtype", "preferred_element_type")
# Collectives that `vmap` cannot run, with the function that does the same there.
_INVARIANT: dict[str, Callable[..., Any]] = {
    "psum_invariant": lambda x, axes: jax.lax.psum(x, axes),
    "all_gather_invariant": lambda x, axis_name, all_gather_dimension, tiled, **_: (
        jax.lax.all_gather(x, axis_name, axis=all_gather_dimension, tiled=tiled)
    ),
}


class ShardMap(NamedTuple):
    """A `shard_map` equation, which is also what `pmap` makes. `axes` are the ones it maps."""

    body: Jaxpr
    mesh: Mesh
    axes: tuple[Hashable, ...]
    in_specs: Sequence[PartitionSpec]
    out_specs: Sequence[PartitionSpec]


def as_shard_map(equation: JaxprEqn) -> ShardMap | None:
    if equation.primitive.name != "shard_map":
        return None
    params = equation.params
    mesh = params["mesh"]
    mapped = params.get("newly_manual_axes") or params["manual_axes"]
    axes = tuple(axis for axis in mesh.axis_names if axis in mapped)
    return ShardMap(params["jaxpr"], mesh, axes, params["in_specs"], params["out_specs"])


def current_mesh() -> Mesh:
    """The one given to `jax.set_mesh`. JAX 0.8.0 has no `get_mesh`."""
    return get_concrete_mesh()


def pmap_operands(mapped: ShardMap) -> list[int]:
    """The positions of the operands whose first axis only counts the devices."""
    squeezed = {
        id(equation.invars[0])
        for equation in mapped.body.eqns
        if equation.primitive.name == "squeeze" and equation.params["dimensions"] == (0,)
    }
    pairs = enumerate(zip(mapped.body.invars, mapped.in_specs, strict=True))
    return [position for position, (var, spec) in pairs if id(var) in squeezed and any(spec)]


def is_collective(equation: JaxprEqn) -> bool:
    names = equation.params.get("axis_name", equation.params.get("axes", ()))
    named = any(not isinstance(n, int) for n in (names if isinstance(names, tuple) else [names]))
    return named and equation.primitive.name not in _ANNOTATIONS


def inner_equations(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    for jaxpr in jaxprs_in_params(equation.params):
        for inner in jaxpr.eqns:
            yield inner
            yield from inner_equations(inner)


def bind_on_one_device(
    equation: JaxprEqn, arrays: Sequence[Any], changed: Mapping[str, Any] = {}
) -> list[Any]:
    """Runs a primitive away from any mesh, with some parameters `changed`."""
    primitive = equation.primitive
    if primitive.name in _ANNOTATIONS:
        return list(arrays)
    if primitive.name in _INVARIANT:
        return [_INVARIANT[primitive.name](array, **equation.params) for array in arrays]
    params = {**equation.params, **changed}
    params |= {key: None for key in _SHARDING_PARAMETERS if key in params}
    return bind_primitive(primitive, arrays, params)


def result_dtypes(equation: JaxprEqn) -> dict[str, Any]:
    """The parameters that choose the dtype of a computed result."""
    if equation.primitive.name == "bitcast_convert_type":
        return {}
    return {key: equation.params[key] for key in _DTYPE_PARAMETERS if equation.params.get(key)}


@contextmanager
def quiet_callbacks() -> Iterator[None]:
    """JAX logs a long traceback each time that a callback raises, which a replay expects."""
    logger = logging.getLogger("jax._src.callback")
    disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = disabled


def whole_exponent(equation: JaxprEqn) -> int | None:
    return equation.params["y"] if equation.primitive.name == "integer_pow" else None
