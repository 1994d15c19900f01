"""Finds corruption in what a user is about to save."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from lastgood.detection.finite import FiniteChecker, Suspect
from lastgood.runtime.controller import Controller
from lastgood.runtime.protocols import SavingRanks
from lastgood.storage.user_files import save_atomically
from lastgood.torch import accelerated, dtensor, tree
from lastgood.torch.checks.exact import ExactCheck
from lastgood.torch.tree import NamedTensor

# Any other saver may be called on one rank alone, where a collective would hang.
_COLLECTIVE_SAVERS = ("lightning.fabric", "lightning_fabric")


def suspects_in(content: object, checker: FiniteChecker) -> list[Suspect]:
    return ExactCheck(checker).check(_saved_tensors(content)).suspects


def nan_suspects(content: object, scalars: bool) -> list[Suspect]:
    """The arrays in `content` that hold NaN, and with `scalars` the single numbers too."""
    found = []
    for path, leaf in tree.leaves(
        content, lambda v: isinstance(v, torch.Tensor | np.ndarray | float)
    ):
        if isinstance(leaf, torch.Tensor):
            found += ExactCheck(FiniteChecker()).check([(tree.dotted(path), leaf)]).suspects
        elif np.asarray(leaf).dtype.kind in "fc":
            found.append(Suspect(tree.dotted(path), str(np.asarray(leaf).dtype), np.asarray(leaf)))
    return [s for s in found if (scalars or s.values.ndim) and np.isnan(s.values).any()]


def protect(
    save: Callable[..., Any],
    controller: Controller,
    checker: FiniteChecker,
    live_suspects: Callable[[], list[Suspect]],
) -> Callable[..., Any]:
    if not callable(save):
        raise TypeError(f"`protect` takes a save function, such as torch.save, not {save!r}.")

    @functools.wraps(save)
    def protected(*args: Any, **kwargs: Any) -> Any:
        tensors = [named for value in (*args, *kwargs.values()) for named in _saved_tensors(value)]
        # A saver that is given only a path finds the live state by itself.
        suspects = ExactCheck(checker).check(tensors).suspects if tensors else live_suspects()
        target = f"the checkpoint from {getattr(save, '__name__', 'the saver')}"
        if controller.check_user_save(suspects, target, _saving_ranks(save, tensors)):
            return False
        if accelerated.is_save_state(save):
            return accelerated.save_state_atomically(save, *args, **kwargs)
        return save_atomically(save, args, kwargs, only_writes=save is torch.save)

    return protected


def _saving_ranks(save: Callable[..., Any], tensors: list[NamedTensor]) -> SavingRanks:
    if str(getattr(save, "__module__", "")).startswith(_COLLECTIVE_SAVERS):
        return "all"
    if accelerated.is_save_state(save) and accelerated.names_its_folders(save):
        return "all"
    sharded = any(dtensor.is_sharded(tensor) for _, tensor in tensors)
    return "probably all" if sharded and save is not torch.save else "this"


def _saved_tensors(content: object) -> list[NamedTensor]:
    """Fabric's `save`, and `torch.save(model)`, take modules and optimizers themselves."""
    found = []
    for path, leaf in tree.leaves(content, _is_tensor_or_owner):
        state = leaf if tree.is_tensor(leaf) else leaf.state_dict()
        found += tree.named_tensors(state, tree.dotted(path))
    return found


def _is_tensor_or_owner(value: object) -> bool:
    return isinstance(value, torch.Tensor | nn.Module | Optimizer)
