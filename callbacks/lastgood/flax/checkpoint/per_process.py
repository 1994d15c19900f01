"""The leaves that each of several processes has by itself, such as the state under `pmap`.

Orbax refuses them as JAX arrays, and saves rank 0's as NumPy ones. Those that differ from rank 0's,
such as random keys, go into a file for each rank.
"""

import zlib
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from lastgood.flax.leaves import Leaf, is_global, is_key
from lastgood.runtime.distributed import Communicator
from lastgood.storage import layout

LocalLeaves = dict[str, np.ndarray | None]


def values(leaf: Leaf) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def split(
    names: Sequence[str], leaves: Sequence[Leaf], comm: Communicator
) -> tuple[list[Leaf], LocalLeaves]:
    """The leaves as Orbax takes them, and each local one: None where it equals rank 0's."""
    pairs = list(zip(names, leaves, strict=True))
    own = {name: values(leaf) for name, leaf in pairs if leaf is not None and not is_global(leaf)}
    sums = {name: zlib.crc32(array.tobytes()) for name, array in own.items()}
    first = comm.on_rank_zero(lambda: sums)
    stored = [own[n] if n in own and isinstance(leaf, jax.Array) else leaf for n, leaf in pairs]
    return stored, {name: None if sums[name] == first[name] else own[name] for name in own}


def write(folder: Path, own: LocalLeaves, rank: int) -> None:
    # As bytes, since NumPy's files know no bfloat16.
    differing = {n: np.frombuffer(a.tobytes(), np.uint8) for n, a in own.items() if a is not None}
    if differing:
        np.savez(folder / layout.flax_local_leaves(rank), **differing)  # type: ignore[arg-type]


def read(folder: Path, loaded: dict[str, Leaf], processes: int) -> dict[str, Leaf]:
    """This process's own values for some of the `loaded` leaves."""
    path = folder / layout.flax_local_leaves(jax.process_index())
    if processes != jax.process_count() or not path.exists():
        return {}
    found = {}
    with np.load(path) as file:
        for name, raw in file.items():
            like = np.asarray(loaded[name])
            own = raw.view(like.dtype).reshape(like.shape)
            found[name] = own if isinstance(loaded[name], np.ndarray | np.generic) else own.item()
    return found
