"""The one digest, which shows whether values are the same at two times or on two ranks.

Each word is multiplied by a fixed odd number that depends on its place, and the products are summed
in 64 bits. A plain sum would miss swapped rows. It is exact, and so alike on every device.
"""

import functools
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lastgood.torch import dtensor, raw, tree

_ROW = 2**16  # words that share one set of multipliers
_ROWS_AT_ONCE = 2**7  # since their products take memory

_VALUES = (Tensor, np.ndarray, np.generic, int, float, str, bytes)


def of_bytes(content: Tensor) -> Tensor:
    """For a vector of bytes. The result is on its device, and nothing waits for it."""
    if content.storage_offset() % 4:
        content = content.clone()
    whole = len(content) - len(content) % (4 * _ROW)
    rest = content[whole:]
    rest = torch.cat([rest, rest.new_zeros(4 - len(rest) % 4)]).view(torch.int32)
    rows = content[:whole].view(torch.int32).view(-1, _ROW)
    sums = [_weighted_sums(part) for part in (*rows.split(_ROWS_AT_ONCE), rest[None])]
    # Each row's sum is a word in turn.
    return torch.cat([_weighted_sums(part[None]) for part in torch.cat(sums).split(_ROW)]).sum()


def of_each(tensors: Sequence[Tensor]) -> list[int | None]:
    """For this rank's shard of each, with one wait for a device. None for one with no bytes."""
    launched: defaultdict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for position, tensor in enumerate(tensors):
        with suppress(NotImplementedError, RuntimeError, TypeError, ValueError):
            values = raw.stored_values(dtensor.local(tensor).detach())
            if values.is_quantized:  # to read a view of its bytes would crash the process
                values = values.int_repr()
            if not values.is_meta:
                launched[values.device][position] = of_bytes(raw.as_bytes(values.resolve_conj()))
    found: dict[int, int] = {}
    for sums in launched.values():
        found.update(zip(sums, torch.stack([*sums.values()]).tolist(), strict=True))
    return [*map(found.get, range(len(tensors)))]


def of_tensors(tensors: Iterable[Tensor]) -> int:
    return zlib.crc32(repr(of_each(list(tensors))).encode())


def of_state(state: object) -> int:
    """For the numbers, strings and arrays in nested containers."""
    found = tree.leaves(state, lambda node: isinstance(node, _VALUES))
    total = of_tensors(leaf for _, leaf in found if isinstance(leaf, Tensor))
    for path, leaf in found:
        plain = leaf.tobytes() if isinstance(leaf, np.ndarray) else leaf
        total = zlib.crc32(repr((path, isinstance(leaf, Tensor) or plain)).encode(), total)
    return total


def _weighted_sums(rows: Tensor) -> Tensor:
    width = rows.shape[1]
    if rows.is_cpu and raw.is_plain(rows):
        # NumPy needs no copy. PyTorch's would leave holes in the heap between the snapshots.
        # Unlike `Tensor.numpy`, DLPack leaves the storage resizable.
        return torch.from_numpy(np.einsum("ij,j->i", np.from_dlpack(rows), _multipliers()[:width]))
    return (rows * _multipliers_on(rows.device)[:width]).sum(1)


@functools.cache
def _multipliers() -> NDArray[np.int64]:
    """NumPy promises that this generator's stream never changes."""
    return np.random.RandomState(0).randint(-(2**63), 2**63 - 1, _ROW, np.int64) | 1


@functools.cache
def _multipliers_on(device: torch.device) -> Tensor:
    return torch.from_numpy(_multipliers()).to(device)
