"""Checkpoints as `torch.save` files."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lastgood.storage import owned
from lastgood.torch import tree
from lastgood.torch.checkpoint import plain_classes


def write(checkpoint: object, path: Path) -> list[str]:
    """Writes a file atomically. Returns the classes in it that a resume would refuse."""
    with owned.replacing(path) as file:
        torch.save(_portable(checkpoint), file)
    return plain_classes.refused(unsafe_classes(path))


def to_bytes(value: object) -> tuple[bytes, list[str]]:
    """`value` as the content of a file, and the classes that `weights_only=True` would refuse."""
    buffer = io.BytesIO()
    torch.save(_portable(value), buffer)
    return buffer.getvalue(), unsafe_classes(buffer.getvalue())


def read(source: Path | bytes) -> Any:
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    with plain_classes.admitting(unsafe_classes(source)):
        return torch.load(file, map_location="cpu", weights_only=True)


def unsafe_classes(source: Path | bytes) -> list[str]:
    """The full names in a file that `weights_only=True` would refuse."""
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    return torch.serialization.get_unsafe_globals_in_checkpoint(file)


def _portable(value: object) -> object:
    """A schedule that calls `np.cos` leaves NumPy scalars in the optimizer's state."""
    return tree.map_leaves(
        value,
        lambda leaf: isinstance(leaf, np.generic),
        lambda _, scalar: scalar.item(),
        plain_objects=False,
    )
