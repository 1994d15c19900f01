"""Finds corruption in what a user is about to save."""

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from lastgood.detection.finite import FiniteChecker, Suspect
from lastgood.torch import tree
from lastgood.torch.checks.exact import ExactCheck
from lastgood.torch.tree import NamedTensor


def suspects_in(content: object, checker: FiniteChecker) -> list[Suspect]:
    return ExactCheck(checker).check(saved_tensors(content)).suspects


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


def saved_tensors(content: object) -> list[NamedTensor]:
    """Fabric's `save`, and `torch.save(model)`, take modules and optimizers themselves."""
    found = []
    for path, leaf in tree.leaves(content, _is_tensor_or_owner):
        state = leaf if tree.is_tensor(leaf) else leaf.state_dict()
        found += tree.named_tensors(state, tree.dotted(path))
    return found


def _is_tensor_or_owner(value: object) -> bool:
    return isinstance(value, torch.Tensor | nn.Module | Optimizer)
