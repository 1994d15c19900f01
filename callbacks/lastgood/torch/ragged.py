"""Nested tensors and packed sequences, as the lists of samples that they hold."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn


def is_ragged(value: object) -> bool:
    return isinstance(value, rnn.PackedSequence) or (isinstance(value, Tensor) and value.is_nested)


def values(ragged: Any) -> Tensor:
    """The one tensor that holds all of its numbers."""
    return ragged.data if isinstance(ragged, rnn.PackedSequence) else ragged.values()


def samples(ragged: Any) -> list[Tensor]:
    if isinstance(ragged, rnn.PackedSequence):
        return rnn.unpack_sequence(ragged)
    return list(ragged.detach().unbind())


def like(ragged: Any, items: Sequence[Tensor]) -> Any:
    """One of the same kind that holds copies of `items`."""
    if isinstance(ragged, rnn.PackedSequence):
        return rnn.pack_sequence(list(items), enforce_sorted=False)
    return torch.nested.nested_tensor(list(items), layout=ragged.layout)
