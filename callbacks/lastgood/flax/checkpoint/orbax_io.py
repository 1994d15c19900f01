"""Writes a state's leaves as an ordinary Orbax checkpoint, and reads them back as they were."""

from collections.abc import Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Literal

import jax
import numpy as np
import orbax.checkpoint as ocp

from lastgood.flax import _compat, pytree
from lastgood.flax.checkpoint import before_hook, per_process
from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.host_copy import HostArray, from_host, to_host, values_for
from lastgood.flax.leaves import Leaf, dtype_of, is_global, is_key, shape_of, sharding_of
from lastgood.flax.pytree import PyTree
from lastgood.flax.state import JaxState, Snapshot
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.protocols import PreparedSave
from lastgood.storage import layout
from lastgood.storage.schema import FlaxNotes, StoredLeaf


def prepare_save(
    state: JaxState, comm: Communicator, background: bool, snapshot: Snapshot | None
) -> tuple[PreparedSave, dict[str, StoredLeaf]]:
    """The save, and the description of each leaf that `read` needs."""
    names = state.layout.names
    described = {
        name: _describe(leaf, state.first_dtypes.get(name))
        for name, leaf in zip(names, state.leaves, strict=True)
        if _is_stored(leaf)
    }
    leaves = [leaf if _is_stored(leaf) else None for leaf in state.leaves]
    several = comm.world_size > 1
    # Orbax's processes wait for each other on the devices, which only the main thread may do.
    copies = _copy_to_host(leaves, snapshot) if background and not several else None
    leaves = copies or leaves
    local: per_process.LocalLeaves = {}
    if several:
        leaves, local = per_process.split(names, leaves, comm)
        for name in local:
            described[name]["local"] = True
    tree = _as_container(state.tree(leaves))

    def write(folder: Path) -> None:
        with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as orbax:
            orbax.save(folder / layout.FLAX_ENTRY, args=ocp.args.StandardSave(tree))
        per_process.write(folder, local, comm.rank)

    owner = _writer_rank if several else None
    return PreparedSave(layout.FLAX_ENTRY, write, copies is not None, owner), described


def read(entry: Path, state_layout: StateLayout, like: list[Leaf], notes: FlaxNotes) -> list[Leaf]:
    """The stored leaves, each placed as its counterpart in `like` is."""
    saved = notes["leaves"]
    positions = before_hook.positions_as_stored(state_layout, saved)
    stored = {name: i for name, i in pytree.named(positions) if _is_stored(like[i])}
    problem = _find_mismatch({name: like[i] for name, i in stored.items()}, saved)
    if problem:
        raise ValueError(
            f"The checkpoint {entry} does not fit the state passed to `restore`: {problem}. "
            "Build the state as that run did, or use another `dirpath`."
        )
    targets = {i: _target(like[i], saved[name]) for name, i in stored.items()}
    target = _as_container(jax.tree.map(targets.get, positions))
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as orbax:
        tree = orbax.restore(entry, args=ocp.args.StandardRestore(target))
    loaded = dict(zip(stored, jax.tree.leaves(tree), strict=True))
    loaded |= per_process.read(entry.parent, loaded, processes=len(notes["used"]))
    placed = {i: _place(loaded[name], like[i], saved[name]) for name, i in stored.items()}
    return [placed.get(i, leaf) for i, leaf in enumerate(like)]


def _copy_to_host(leaves: Sequence[Leaf], snapshot: Snapshot | None) -> list[Leaf] | None:
    """As arrays that Orbax does not copy again. None if JAX has no CPU backend."""
    try:
        host = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None

    def copy(leaf: Leaf, in_snapshot: object) -> Leaf:
        if not isinstance(leaf, jax.Array):
            return to_host(leaf)
        shared = values_for(leaf, in_snapshot)
        if shared is not None:
            return jax.device_put(shared, host)
        moved = jax.device_put(leaf, host, may_alias=False)
        # Of a replicated array, that may still be one of its own buffers.
        return moved.copy() if len(leaf.sharding.device_set) > 1 else moved

    copies = chain(snapshot[1] if snapshot else (), repeat(None))
    return jax.block_until_ready([*map(copy, leaves, copies)])


def _writer_rank(name: str) -> int:
    local = layout.FLAX_LOCAL_LEAVES.fullmatch(name)
    return int(local[1]) if local else _compat.orbax_writer_rank(name)


def _as_container(tree: PyTree) -> PyTree:
    """Orbax takes no bare array."""
    return {"state": tree} if jax.tree_util.all_leaves([tree]) else tree


def _is_stored(leaf: Leaf) -> bool:
    """Orbax takes neither functions nor empty arrays. They come from the live state."""
    return dtype_of(leaf) is not None and 0 not in shape_of(leaf)


def _describe(leaf: Leaf, first_dtype: str | None) -> StoredLeaf:
    kind: Literal["numpy", "python"] = (
        "numpy" if isinstance(leaf, np.ndarray | np.generic) else "python"
    )
    return {
        "kind": "jax" if isinstance(leaf, jax.Array) else kind,
        "shape": list(shape_of(leaf)),
        "dtype": str(dtype_of(leaf)),
        "weak": not is_key(leaf) and bool(getattr(leaf, "weak_type", False)),
        "first_dtype": first_dtype,
    }


def _find_mismatch(live: dict[str, Leaf], saved: dict[str, StoredLeaf]) -> str | None:
    for name, leaf in live.items():
        if name not in saved:
            return f"it has no leaf {name}"
        shape = tuple(saved[name]["shape"])
        if shape != shape_of(leaf):
            return f"{name} was saved with shape {shape}, and now has {shape_of(leaf)}"
        # Orbax would cast in silence. A step may change a dtype, as from a Python int to int32.
        dtype = saved[name]["dtype"]
        if str(dtype_of(leaf)) not in (dtype, saved[name]["first_dtype"]):
            return f"{name} was saved as {dtype}, and now is {dtype_of(leaf)}"
    return next((f"the state has no leaf {name}" for name in saved if name not in live), None)


def _target(leaf: Leaf, saved: StoredLeaf) -> Leaf:
    """What tells Orbax how to restore one leaf."""
    if saved["kind"] == "python":
        return np.zeros((), saved["dtype"]).item()
    if saved["kind"] == "numpy":
        return np.empty(saved["shape"], saved["dtype"])
    if saved.get("local"):
        return np.empty_like(per_process.values(leaf), None if is_key(leaf) else saved["dtype"])
    sharding = sharding_of(leaf) or jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    if is_key(leaf):
        # Orbax stores a key as its data, and an older one cannot cast that to the key's type.
        data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
        return jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=sharding)
    return jax.ShapeDtypeStruct(tuple(saved["shape"]), np.dtype(saved["dtype"]), sharding=sharding)


def _place(loaded: Leaf, live: Leaf, saved: StoredLeaf) -> Leaf:
    """Orbax pins every array and drops weak types, and either would recompile the step."""
    sharding = sharding_of(live)
    if saved["kind"] == "jax" and saved.get("local"):
        impl = jax.random.key_impl(live) if is_key(live) else None
        return from_host(HostArray({...: loaded}, loaded.shape, sharding, saved["weak"], impl))
    if saved["kind"] != "jax" or is_global(loaded) or (sharding is not None and not saved["weak"]):
        return loaded
    return from_host(to_host(loaded)._replace(sharding=sharding, weak=saved["weak"]))
