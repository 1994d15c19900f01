"""Checkpoints as `torch.save` files."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lastgood.storage import atomic
from lastgood.torch import tree


def write(checkpoint: object, path: Path) -> list[str]:
    """Writes a file atomically. Returns the classes in it that `weights_only=True` would refuse."""
    with atomic.writing(path) as file:
        torch.save(_portable(checkpoint), file)
    return torch.serialization.get_unsafe_globals_in_checkpoint(path)


def to_bytes(value: object) -> tuple[bytes, list[str]]:
    """`value` as the content of a file, and the classes that `weights_only=True` would refuse."""
    buffer = io.BytesIO()
    torch.save(_portable(value), buffer)
    buffer.seek(0)
    return buffer.getvalue(), torch.serialization.get_unsafe_globals_in_checkpoint(buffer)


def read(source: Path | bytes) -> Any:
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    return torch.load(file, map_location="cpu", weights_only=True)


def _portable(value: object) -> object:
    """A schedule that calls `np.cos` leaves NumPy scalars in the optimizer's state."""
    return tree.map_leaves(
        value,
        lambda leaf: isinstance(leaf, np.generic),
        lambda _, scalar: scalar.item(),
        plain_objects=False,
    )
