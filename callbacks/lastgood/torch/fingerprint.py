"""Checksums that show whether a state is the same at two times, or on two ranks."""

import zlib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from lastgood.torch import dtensor, tree
from lastgood.torch.undo import raw

_VALUES = (Tensor, np.ndarray, np.generic, int, float, str, bytes)


def of_state(state: object, exact: bool = False) -> int:
    """For the numbers, strings and arrays in nested containers.

    With `exact` it reads each tensor's bytes on the host, and so sees values that have moved too.
    """
    checksum = 0
    for path, leaf in tree.leaves(state, lambda node: isinstance(node, _VALUES)):
        if isinstance(leaf, np.ndarray):
            content = leaf.tobytes()
        elif exact and isinstance(leaf, Tensor) and raw.is_plain(leaf.detach()):
            content = b"" if leaf.is_meta else _bytes_of(leaf)
        else:
            content = repr(of_tensors([leaf]) if isinstance(leaf, Tensor) else leaf).encode()
        checksum = zlib.crc32(content, zlib.crc32(repr(path).encode(), checksum))
    return checksum


def of_tensors(tensors: Iterable[Tensor]) -> int:
    """It sums each tensor on its device, and reads only the sums."""
    sums: defaultdict[object, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        # A tensor that cannot be summed, such as a quantized one, is left out.
        with suppress(RuntimeError, TypeError, ValueError):
            values = dtensor.local(tensor).detach()
            if not values.is_meta:
                total = values.sum(dtype=torch.float32 if values.itemsize < 4 else None)
                sums[total.device, total.dtype].append(total)
    return zlib.crc32(repr([torch.stack(alike).tolist() for alike in sums.values()]).encode())


def _bytes_of(tensor: Tensor) -> bytes:
    """Unlike `Tensor.numpy`, DLPack leaves the storage resizable."""
    return np.from_dlpack(raw.as_bytes(tensor.detach()).cpu()).tobytes()
