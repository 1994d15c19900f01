"""The content of a trial checkpoint, and its comparison with what comes back."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lastgood.core.errors import CannotResume
from lastgood.torch import dtensor, raw, tree
from lastgood.torch.checkpoint import files, plain_classes
from lastgood.torch.tree import KeyPath

T = TypeVar("T")

KEPT_BYTES = 2**24  # of an abridged state's smallest tensors
_SMALL = 2**16  # bytes of a tensor that always stays. Ranks differ in those, and must abridge alike
_ATOMS = (bool, int, float, complex, str, bytes, type(None))


def abridged(content: T) -> T:
    """`content` with meta tensors, which have a shape and no values, for its large ones.

    The smallest of each unusual kind stays, since those are the likeliest not to load.
    """
    found = [tensor for _, tensor in tree.leaves(content, tree.is_tensor, plain_objects=False)]
    kinds: set[object] = {(Tensor, torch.strided, False), (nn.Parameter, torch.strided, False)}
    large = set()
    total = 0
    for tensor in sorted(found, key=_nbytes):
        if _nbytes(tensor) <= _SMALL:
            continue
        total += _nbytes(tensor)
        kind = type(tensor), tensor.layout, tensor.is_quantized
        if total > KEPT_BYTES and kind in kinds and not tensor.is_quantized:
            large.add(id(tensor))
        kinds.add(kind)

    def abridge(path: KeyPath, tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            return torch.empty(0, device="meta")  # its layer's turn is still to come
        if id(tensor) not in large:
            return tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    return tree.map_leaves(content, tree.is_tensor, abridge, plain_objects=False)


def without_meta_tensors(content: Any) -> Any:
    """With None for each, since `torch.distributed.checkpoint` takes none."""
    return tree.map_leaves(
        content, tree.is_tensor, lambda _, t: None if t.is_meta else t, plain_objects=False
    )


@contextmanager
def loading(*paths: Path, unused: object = None) -> Iterator[None]:
    """A block that loads these files, and says what to change if it refuses a class in them.

    Args:
        unused: A part of their content that a resume does not load.
    """
    try:
        yield
    except pickle.UnpicklingError as refusal:
        harmless = files.to_bytes(unused)[1]
        names = {name for path in paths for name in files.unsafe_classes(path)}
        refused = plain_classes.refused(names - set(harmless))
        cause = ", ".join(refused) or f"something ({str(refusal).partition('error: ')[2][:200]})"
        raise CannotResume(
            f"Its checkpoints hold {cause}, which is not loaded since that could run code. Keep "
            "the state to tensors, arrays and plain values, or allow the class with "
            "torch.serialization.add_safe_globals ahead of training."
        ) from refusal


def require_same(written: Any, read: Any, path: KeyPath = ()) -> None:
    """Tensors are compared bit for bit. Of an object that is no container, only the type is."""
    if isinstance(written, Mapping) and isinstance(read, Mapping):
        for key, value in written.items():
            if isinstance(key, (*_ATOMS, tuple)):
                _require(key in read, (*path, key))
                require_same(value, read[key], (*path, key))
    elif isinstance(written, list | tuple) and isinstance(read, list | tuple):
        _require(len(written) == len(read), path)
        for index, pair in enumerate(zip(written, read, strict=True)):
            require_same(*pair, (*path, index))
    else:
        _require(_is_same(written, read), path)


def _is_same(written: Any, read: Any) -> bool:
    if isinstance(written, np.generic):
        written = written.item()
    if isinstance(written, Tensor):
        return isinstance(read, Tensor) and _is_same_tensor(written, read)
    if isinstance(written, np.ndarray):
        alike = isinstance(read, np.ndarray) and written.shape == read.shape
        return alike and (written.dtype.hasobject or written.tobytes() == read.tobytes())
    if type(written) in _ATOMS:
        return repr(written) == repr(read)
    return type(written) is type(read)


def _is_same_tensor(written: Tensor, read: Tensor) -> bool:
    # `load_state_dict` takes no nested tensor, since it compares their shapes.
    if written.is_nested or (written.shape, written.dtype) != (read.shape, read.dtype):
        return False
    pair = [dtensor.local(tensor).detach() for tensor in (written, read)]
    if written.is_meta or read.is_meta or not all(map(raw.is_plain, pair)):
        return True
    return raw.equal(*pair)


def _require(holds: bool, path: KeyPath) -> None:
    if not holds:
        raise CannotResume(
            f"{tree.dotted(path)} does not come back as it was saved. Keep it as a plain tensor "
            "or value, in storage that returns what it is given."
        )


def _nbytes(tensor: Tensor) -> int:
    """Of all its shards, so that every rank abridges alike."""
    return 0 if nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.dtype.itemsize
