"""All that this package uses of the internals of JAX, Orbax and NumPyro.

That is whatever they do not document, whether or not its name begins with an underscore: above
all, the names and parameters of JAX's primitives.
"""

import fnmatch
import inspect
import logging
import re
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import chain, repeat
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax
import orbax.checkpoint as ocp
from etils import epath
from jax._src import callback, debugging, dispatch, distributed
from jax._src.core import jaxprs_in_params
from jax._src.mesh import empty_concrete_mesh, get_concrete_mesh
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Mesh, PartitionSpec
from orbax.checkpoint._src.futures import future as orbax_future

from lastgood.runtime.patching import PatchPoint

# What `protect` patches, for good.
SAVE = PatchPoint("Saver", "save*")
SHOULD_SAVE = PatchPoint("Saver", "should_save")
# While a step is traced for a rerun.
COMPILED_CALL = PatchPoint("Compiled", "__call__")
# In a step that is run with care: the ways from a compiled program to a Python callback.
PURE_CALLBACK = PatchPoint("jax._src.callback", "pure_callback_impl")
IO_CALLBACK = PatchPoint("jax._src.callback", "io_callback_impl")
DEBUG_CALLBACK = PatchPoint("debug_callback_p", "impl")
CALLBACK_OWNERS = {
    PURE_CALLBACK: callback,
    IO_CALLBACK: callback,
    DEBUG_CALLBACK: debugging.debug_callback_p,
}

# Jaxprs.

AnyJaxpr = Jaxpr | ClosedJaxpr

# The parameter that holds the body, for the primitives that only call one.
_CALL_BODIES = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


class WhileLoop(NamedTuple):
    """A `while` equation, with its operands."""

    test: AnyJaxpr
    body: AnyJaxpr
    test_constants: list[Any]
    body_constants: list[Any]
    carry: list[Any]


class ScanLoop(NamedTuple):
    """A `scan` equation, with its operands."""

    body: AnyJaxpr
    constants: list[Any]
    carry: list[Any]
    scanned: list[Any]
    indices: range


def called_body(equation: JaxprEqn) -> AnyJaxpr | None:
    """The body of an equation that only calls one."""
    key = _CALL_BODIES.get(equation.primitive.name)
    return equation.params[key] if key else None


def is_draw(equation: JaxprEqn) -> bool:
    """Whether it is a whole sampler of `jax.random`, such as `_normal`, or draws bare bits."""
    name = equation.params.get("name", "") if called_body(equation) is not None else ""
    is_sampler = name.startswith("_") and (name == "_shuffle" or hasattr(jax.random, name[1:]))
    inner = inner_equations(equation) if is_sampler else [equation]
    return any(own.primitive.name in ("random_bits", "random_gamma") for own in inner)


def cond_branches(equation: JaxprEqn) -> Sequence[AnyJaxpr] | None:
    return equation.params["branches"] if equation.primitive.name == "cond" else None


def as_while(equation: JaxprEqn, operands: list[Any]) -> WhileLoop | None:
    if equation.primitive.name != "while":
        return None
    params = equation.params
    parts = _split(operands, params["cond_nconsts"], params["body_nconsts"])
    return WhileLoop(params["cond_jaxpr"], params["body_jaxpr"], *parts)


def is_batched(loop: WhileLoop) -> bool:
    """Whether it is under `vmap`, where each row stops by itself."""
    return bool(open_jaxpr(loop.test)[0].outvars[0].aval.shape)  # type: ignore[attr-defined]


def as_scan(equation: JaxprEqn, operands: list[Any]) -> ScanLoop | None:
    if equation.primitive.name != "scan":
        return None
    params = equation.params
    if "num_consts" in params:  # before JAX 0.11
        counts = params["num_consts"], params["num_carry"]
    else:
        constants, carried, _ = params["ft_in"].unpack()
        counts = len(constants), len(carried)
    indices = range(params["length"])[:: -1 if params["reverse"] else 1]
    return ScanLoop(params["jaxpr"], *_split(operands, *counts), indices)


def _split(items: list[Any], first: int, second: int) -> tuple[list[Any], list[Any], list[Any]]:
    return items[:first], items[first : first + second], items[first + second :]


def open_jaxpr(body: AnyJaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """A jaxpr and its constants, whether or not it is a closed one."""
    closed: Any = body
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())


def bind(equation: JaxprEqn, arrays: Sequence[Any]) -> list[Any]:
    """Runs one equation's primitive on these operands."""
    with equation.ctx.manager:
        return bind_primitive(equation.primitive, arrays, equation.params)


def bind_primitive(
    primitive: Primitive, arrays: Sequence[Any], params: dict[str, Any]
) -> list[Any]:
    """`params` are in the form that an equation has."""
    found: Any = primitive.get_bind_params(params)
    # In older versions of JAX, a primitive takes its functions ahead of its operands.
    functions, keywords = found if isinstance(found, tuple) else ((), found)
    results = primitive.bind(*functions, *arrays, **keywords)
    return list(results) if primitive.multiple_results else [results]


def eval_jaxpr(closed: ClosedJaxpr, constants: Sequence[Any], arguments: Sequence[Any]) -> Any:
    return jax.core.eval_jaxpr(closed.jaxpr, constants, *arguments)


def without_dead_code(closed: ClosedJaxpr) -> ClosedJaxpr:
    needed, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars), instantiate=True)
    return ClosedJaxpr(needed, closed.consts)


def name_stack(equation: JaxprEqn) -> str:
    """The named scopes and transformations that an equation was traced in."""
    return str(equation.source_info.name_stack)


def traced_frames(equation: JaxprEqn) -> list[tuple[CodeType, int]]:
    """The code and instruction of each frame that an equation was traced in, innermost first."""
    recorded = equation.source_info.traceback
    return list(zip(*recorded.raw_frames(), strict=True)) if recorded else []


def callback_results(params: Mapping[str, Any]) -> Sequence[Any]:
    """The shape and dtype of each result of a callback that is called with these parameters."""
    results: Sequence[Any] = params["result_avals"]
    return results


def forget_failed_effects() -> None:
    """JAX would raise a callback's error again at each `effects_barrier`, and at exit."""
    dispatch.runtime_tokens.clear()


# Pytrees.


def static_data(node: object) -> Any:
    """What a node holds besides its children."""
    data = jax.tree.structure(node, lambda child: child is not node).node_data()
    return data and data[1]


def blank_node(kind: type, static: Any, children: int) -> Any:
    """A node of a registered class, with None for each child."""
    leaf: Any = jax.tree.structure(0)
    registry = jax.tree_util.default_registry
    structure = type(leaf).from_node_data_and_children(registry, (kind, static), [leaf] * children)
    return structure.unflatten([None] * children)


# Compiled functions.


def cached_partial_parts(fn: object) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    """The function and the arguments of an `nnx.cached_partial`."""
    if not (inspect.isfunction(fn) and fn.__code__.co_name == "cache_args_wrapper"):
        return None
    closure = inspect.getclosurevars(fn).nonlocals
    return closure["f"], closure["cached_args"]


def is_pmap(fn: object) -> bool:
    is_jaxs = inspect.isfunction(fn) and fn.__globals__["__name__"].startswith("jax.")
    return is_jaxs and "lower" in vars(fn)


def source_place(compiled: Any) -> tuple[str, int] | None:
    """The file and the first line of the function from which an executable was compiled."""
    with suppress(AttributeError, TypeError):  # one that was loaded from a file may not say
        source = compiled._executable._all_args_info.debug_info.func_src_info
        if found := re.fullmatch(r".+? at (.+):(\d+)", source):
            return found[1], int(found[2])
    return None


def locals_of(frame: FrameType) -> list[object]:
    """Before Python 3.13 a frame keeps what is read of it, which would hold an old state alive."""
    names = frame.f_locals
    values = list(names.values())
    is_a_copy = type(names) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_a_copy and sys.getrefcount(names) <= 3:  # the user has not kept it, from `locals()`
        names.clear()
    return values


# Mapped axes.

_UNNAMED_PMAP_AXES = ("_internal_pmap_axis_name", "<axis 0x")  # the second is JAX 0.8.0's


def named_device_axes() -> list[Hashable]:
    """The axes of the `pmap` or `shard_map` that is being traced, if a collective can name them."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return [
        axis for axis in axes if isinstance(axis, str) and not axis.startswith(_UNNAMED_PMAP_AXES)
    ]


def varying_axes(array: Any) -> frozenset[Hashable]:
    """The axes along which `shard_map` knows that the devices' values differ."""
    kind = jax.typeof(array)
    manual = getattr(kind, "manual_axis_type", None)  # since JAX 0.10
    return frozenset(manual.varying if manual else kind.vma)


def without_mesh() -> AbstractContextManager[object]:
    """A block in which `jax.set_mesh` has no effect. JAX 0.8.0 does not take None for that."""
    return jax.sharding.set_mesh(empty_concrete_mesh)


def shards_of(arrays: Sequence[Any]) -> Iterator[jax.Array]:
    """`addressable_shards` fails once one of them is deleted. Typed keys give none."""
    return chain.from_iterable(map(getattr, arrays, repeat("_arrays"), repeat(())))


def is_on_a_mesh(array: Any) -> bool:
    return not jax.typeof(array).sharding.mesh.empty


# Several processes.


def barrier(name: str, timeout_s: float) -> None:
    """Raises if a process is late, which a collective on the devices cannot do."""
    client: Any = distributed.global_state.client
    client.wait_at_barrier(name, int(1000 * timeout_s))


# Orbax.


class _QuietCheckpointer(ocp.Checkpointer):  # type: ignore[misc]
    """Leaves the process's count of Orbax's operations alone."""

    def synchronize_next_awaitable_signal_operation_id(self) -> None:
        pass


@contextmanager
def own_checkpointer() -> Iterator[ocp.Checkpointer]:
    """One that can work in a thread while the user's own Orbax saves in another.

    The parts of an asynchronous save wait for each other's signals, under the current count. If the
    guard moved that, or read the user's signals, either save could fail or hang.
    """
    namespace = getattr(orbax_future, "signals_namespace", nullcontext)  # only in newer releases
    with namespace("lastgood"), _QuietCheckpointer(ocp.StandardCheckpointHandler()) as checkpointer:
        yield checkpointer


def orbax_writer_rank(name: str) -> int:
    """The process that writes a file of an Orbax checkpoint."""
    match = re.search(r"process_(\d+)", name)
    return int(match[1]) if match else 0


def lone_unmerged_store(checkpoint: Path) -> Path | None:
    """The folder of its only process's arrays, if Orbax has not made an index of them."""
    stores = list(checkpoint.glob("ocdbt.process_*"))
    is_merged = (checkpoint / "manifest.ocdbt").exists()
    return stores[0] if len(stores) == 1 and not is_merged else None


def save_methods(saver: object) -> list[PatchPoint]:
    """All the ways in which one of Orbax's savers writes, and `save` of any other."""
    is_orbax = any(kind.__module__.startswith("orbax.") for kind in type(saver).__mro__)
    names = fnmatch.filter(dir(saver), SAVE.attribute) if is_orbax else ["save"]
    return [SAVE._replace(attribute=name) for name in names if callable(getattr(saver, name, None))]


def step_manager(saver: object) -> ocp.CheckpointManager | None:
    """The manager of a saver that saves by step. A v1 `training.Checkpointer` holds one."""
    manager = getattr(saver, "_manager", saver)
    is_orbax = manager is saver or hasattr(saver, SHOULD_SAVE.attribute)
    return manager if is_orbax and isinstance(manager, ocp.CheckpointManager) else None


def step_path(manager: ocp.CheckpointManager, step: int) -> epath.Path:
    return epath.Path(manager._step_name_format.find_step(manager.directory, step).path)


def is_orbax_checkpoint(path: epath.Path) -> bool:
    return bool((path / "_CHECKPOINT_METADATA").exists())


def is_legacy_save(save: object) -> bool:
    """Whether this is one of Flax's own `save_checkpoint` functions."""
    return getattr(getattr(save, "func", save), "__module__", "") == "flax.training.checkpoints"


def legacy_checkpoints(
    save: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[float, dict[epath.Path, float]]:
    """The step of a call to such a function, and that of each checkpoint in its folder."""
    call = inspect.signature(save).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    found = {}
    folder = epath.Path(given["ckpt_dir"])
    for path in folder.iterdir() if folder.exists() else ():
        with suppress(ValueError):
            if path.name.startswith(given["prefix"]):
                found[path] = float(path.name.removeprefix(given["prefix"]).removesuffix("_gda"))
    return float(given["step"]), found


def saves_together(manager: ocp.CheckpointManager) -> bool:
    """Whether every process takes part in a manager's saves."""
    return manager._options.multiprocessing_options.active_processes is None


def rankings(manager: ocp.CheckpointManager) -> list[Callable[[Any], Any]]:
    """The functions by which a manager ranks checkpoints on their metrics."""
    found = [manager._options.best_fn]
    policies = [manager._options.preservation_policy]
    while policies:
        policy = policies.pop()
        found.append(getattr(policy, "get_metric_fn", None))
        policies += getattr(policy, "policies", [])
    return [ranking for ranking in found if ranking]


# NumPyro.


def svi_weights(state: Any) -> Any:
    """The weights of an `SVIState`. NumPyro's own optimizers pack each ahead of its moments."""
    inner = state.optim_state[1]
    packed = getattr(inner, "packed_state", None)
    return [entry[0] for entry in packed] if packed else inner[0]


# Replays.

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


def keeps_values(equation: JaxprEqn) -> bool:
    """Whether its results are its operands, in another place or with axes of length 1."""
    name = equation.primitive.name
    if name in ("squeeze", "broadcast_in_dim"):
        operand, result = equation.invars[0].aval, equation.outvars[0].aval
        return bool(operand.size == result.size)  # type: ignore[attr-defined]
    return name in (*_ANNOTATIONS, "copy")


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
