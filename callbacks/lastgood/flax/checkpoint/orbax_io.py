"""A state as an ordinary Orbax checkpoint, with the guard's notes in a file beside it."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from lastgood.core.errors import check_format
from lastgood.flax.checkpoint import per_process
from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.leaves import (
    HostArray,
    dtype_of,
    from_host,
    is_global,
    is_key,
    shape_of,
    sharding_of,
    to_host,
)
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.protocols import PreparedSave

FORMAT = 1
_ENTRY = "state"
_NOTES = "guard.json"


def draft(
    layout: StateLayout,
    leaves: Sequence[Any],
    first_dtypes: dict[str, str],
    notes: dict[str, Any],
    team: Communicator,
    detach: bool,
) -> PreparedSave:
    described = {
        name: _describe(leaf) | {"first_dtype": first_dtypes.get(name)}
        for name, leaf in zip(layout.names, leaves, strict=True)
        if _is_stored(leaf)
    }
    stored = [leaf if _is_stored(leaf) else None for leaf in leaves]
    # Orbax's processes wait for each other on the devices, which only the main thread may do.
    copies = _copied(stored) if detach and team.size == 1 else None
    stored = copies or stored
    own: dict[str, Any] = {}
    if team.size > 1:
        stored, own = per_process.gathered(layout.names, stored, team)
        described |= {name: described[name] | {"local": True} for name in own}
    content = json.dumps({"format": FORMAT, "leaves": described, **notes}).encode()

    def write(folder: Path) -> None:
        with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as orbax:
            orbax.save(folder / _ENTRY, args=ocp.args.StandardSave(_tree(layout, stored)))
        if team.leads:
            (folder / _NOTES).write_bytes(content)
        per_process.write(folder, own, team.rank)

    return PreparedSave(_ENTRY, write, copies is not None, _owner if team.size > 1 else None)


def _copied(leaves: Sequence[Any]) -> list[Any] | None:
    """On the host, as arrays that Orbax does not copy again. None if JAX has no CPU backend."""
    try:
        host = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None

    def copy(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return to_host(leaf)
        return jax.device_put(leaf, host, may_alias=False)

    return jax.block_until_ready([copy(leaf) for leaf in leaves])


def _owner(name: str) -> int:
    match = re.search(r"(?:process_|^local-)(\d+)", name)
    return int(match[1]) if match else 0


def read(
    entry: Path, layout: StateLayout, template: Sequence[Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The stored leaves, placed as those of `template` are, and the notes."""
    if not (entry.parent / _NOTES).exists():
        raise ValueError(f"{entry} was not written by lastgood.flax.Guard. Use another `dirpath`.")
    notes = json.loads((entry.parent / _NOTES).read_bytes())
    check_format(notes.get("format"), FORMAT, entry.parent / _NOTES)
    pairs = list(zip(layout.names, template, strict=True))
    saved = notes["leaves"]
    if problem := _misfit({name: leaf for name, leaf in pairs if _is_stored(leaf)}, saved):
        raise ValueError(
            f"The checkpoint {entry} does not fit the state passed to `restore`: {problem}. "
            "Build the state as that run did, or use another `dirpath`."
        )
    targets = [_target(leaf, saved[name]) if name in saved else None for name, leaf in pairs]
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as orbax:
        tree = orbax.restore(entry, args=ocp.args.StandardRestore(_tree(layout, targets)))
    loaded = dict(zip((n for n, _ in pairs if n in saved), jax.tree.leaves(tree), strict=True))
    loaded |= per_process.read(entry.parent, loaded, len(notes["used"]))
    leaves = [_placed(loaded[name], t, saved[name]) if name in saved else t for name, t in pairs]
    return leaves, notes


def _tree(layout: StateLayout, leaves: Sequence[Any]) -> Any:
    """Orbax takes no bare array."""
    tree = layout.structure.unflatten(leaves)
    return {"state": tree} if jax.tree_util.treedef_is_leaf(layout.structure) else tree


def _is_stored(leaf: Any) -> bool:
    """Orbax takes neither functions nor empty arrays. They come from the template."""
    return dtype_of(leaf) is not None and 0 not in shape_of(leaf)


def _describe(leaf: Any) -> dict[str, Any]:
    kind = "numpy" if isinstance(leaf, np.ndarray | np.generic) else "python"
    return {
        "kind": "jax" if isinstance(leaf, jax.Array) else kind,
        "shape": list(shape_of(leaf)),
        "dtype": str(dtype_of(leaf)),
        "weak": not is_key(leaf) and bool(getattr(leaf, "weak_type", False)),
    }


def _misfit(template: dict[str, Any], saved: dict[str, Any]) -> str | None:
    for name, leaf in template.items():
        if name not in saved:
            return f"it has no leaf {name}"
        shape, dtype = tuple(saved[name]["shape"]), saved[name]["dtype"]
        if shape != shape_of(leaf):
            return f"{name} was saved with shape {shape}, and now has {shape_of(leaf)}"
        # Orbax would cast in silence. A step may change a dtype, as from a Python int to int32.
        if str(dtype_of(leaf)) not in (dtype, saved[name]["first_dtype"]):
            return f"{name} was saved as {dtype}, and now is {dtype_of(leaf)}"
    return next((f"the state has no leaf {name}" for name in saved if name not in template), None)


def _target(leaf: Any, saved: dict[str, Any]) -> Any:
    if saved["kind"] == "python":
        return np.zeros((), saved["dtype"]).item()
    if saved["kind"] == "numpy":
        return np.empty(saved["shape"], saved["dtype"])
    if saved.get("local"):
        return np.empty_like(per_process.values(leaf), None if is_key(leaf) else saved["dtype"])
    sharding = sharding_of(leaf) or jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    dtype = leaf.dtype if is_key(leaf) else np.dtype(saved["dtype"])
    return jax.ShapeDtypeStruct(tuple(saved["shape"]), dtype, sharding=sharding)


def _placed(loaded: Any, template: Any, saved: dict[str, Any]) -> Any:
    """Orbax pins every array and drops weak types, and either would recompile the step."""
    sharding = sharding_of(template)
    if saved["kind"] == "jax" and saved.get("local"):
        impl = jax.random.key_impl(template) if is_key(template) else None
        return from_host(HostArray({...: loaded}, loaded.shape, sharding, saved["weak"], impl))
    if saved["kind"] != "jax" or is_global(loaded) or (sharding is not None and not saved["weak"]):
        return loaded
    return from_host(to_host(loaded)._replace(sharding=sharding, weak=saved["weak"]))
