"""The walk over what a PyTorch step can reach, with the entries for tensors that it finds."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.distributions import Distribution
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.quasirandom import SobolEngine
from torch.utils.data import DataLoader, Dataset

from lastgood.runtime.capture import SAMPLED, Entry, RandomStream, Values
from lastgood.runtime.walk import Roots, Walk, kind_of
from lastgood.torch import _compat, digest, raw, rng
from lastgood.torch.capture.copies import TensorCopy

# Their other objects are machinery, such as loops, loggers and process groups.
_FRAMEWORKS = frozenset(["torch", "lightning", "pytorch_lightning", "lightning_fabric", "datasets"])
_STATEFUL = (nn.Module, Optimizer, LRScheduler, GradScaler)
_STATEFUL_IN_LIGHTNING = frozenset(["Callback", "LightningDataModule"])
_SMALL = 2**20  # bytes of a tensor whose copy may stay on its device


class TensorValues(Values):
    """The values in a tensor that is no part of the guarded state."""

    __slots__ = ()

    def digest(self) -> int:
        return digest.of_each([self.owner])[0] or 0

    def mark(self) -> int:
        tensor = self.owner.detach()
        # Rows, since to flatten it may be to copy it.
        sample = tensor[:: len(tensor) // SAMPLED + 1] if tensor.ndim else tensor
        return hash((*_compat.versions([self.owner]), *digest.of_each([sample])))

    def copy(self) -> TensorCopy:
        return TensorCopy(self.owner, "device" if self.nbytes <= _SMALL else "host")

    def equals(self, copy: TensorCopy) -> bool:
        return not copy.is_stale()

    def put(self, copy: TensorCopy) -> None:
        copy.restore()


class TorchWalk(Walk):
    """It leaves out the guarded weights, buffers and moments, which have entries of their own.

    Args:
        guarded: Their ids, and those of the optimizers' `state`.

    Attributes:
        leaves: The other tensors that gather gradients.
    """

    def __init__(self, roots: Roots, shared: Container[int], guarded: Container[int]) -> None:
        self.leaves: list[Tensor] = []
        self._guarded = guarded
        super().__init__(roots, shared)

    def enter(self, name: str, value: Any) -> None:
        if id(value) in self._guarded:
            return
        if issubclass(type(value), DistributedDataParallel):
            self.visit(name, value.module)  # its own attributes go with its reducer's, in C++
        elif issubclass(type(value), DataLoader):
            for generator in rng.generators_of([value]):
                self.visit(f"{name}.generator", generator)
            if self.is_data_set(data := vars(value).get("dataset")):
                self.visit(f"{name}.dataset", data)
        else:
            super().enter(name, value)

    def leaf_entry(self, name: str, value: Any) -> Entry | None:
        kind = type(value)
        if issubclass(kind, torch.Generator):
            return RandomStream(name, value, value.get_state, value.set_state)
        if not issubclass(kind, Tensor):
            return super().leaf_entry(name, value)
        if nn.parameter.is_lazy(value) or not value.is_leaf or value.is_inference():
            return None
        if value.requires_grad:
            self.leaves.append(value)
        # FSDP and offloading free the memory of a tensor that lives on.
        has_values = raw.is_dense(value.detach()) and value.untyped_storage().nbytes() > 0
        return TensorValues(name, value) if has_values else None

    def is_data_set(self, value: object) -> bool:
        return issubclass(type(value), Dataset) and kind_of(type(value)).is_users

    def is_opaque(self, value: object) -> bool:
        kind = type(value)
        if issubclass(kind, (*_STATEFUL, SobolEngine, Distribution)):
            return False
        if issubclass(kind, (Tensor, Dataset)):
            return True
        known = kind_of(kind)
        is_machinery = not (known.is_users or known.packages.isdisjoint(_FRAMEWORKS))
        if is_machinery and not issubclass(kind, (dict, list, tuple)):
            return _STATEFUL_IN_LIGHTNING.isdisjoint(base.__name__ for base in kind.__mro__)
        return super().is_opaque(value)

    def is_fenced(self, value: object) -> bool:
        return not issubclass(type(value), (*_STATEFUL, Tensor)) and super().is_fenced(value)
