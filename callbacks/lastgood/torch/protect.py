"""Finds corruption in what a user is about to save."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lastgood.detection.finite import FiniteChecker, Suspect
from lastgood.runtime.controller import Controller
from lastgood.runtime.incidents import merged_tensors
from lastgood.torch import dtensor
from lastgood.torch.checks.exact import ExactCheck, tensors_in
from lastgood.torch.undo.copies import mapped

# Any other saver may be called on one rank alone, where a collective would hang.
_COLLECTIVE = ("lightning.fabric", "lightning_fabric")


def suspects_in(content: Any, rules: FiniteChecker) -> list[Suspect]:
    return ExactCheck(rules)(tensors_in(_opened(content))).suspects


def _opened(content: Any) -> Any:
    """Fabric's `save`, and `torch.save(model)`, take the objects themselves."""
    return mapped(content, nn.Module | Optimizer, lambda owner: owner.state_dict())


def protect(save: Callable[..., Any], run: Controller) -> Callable[..., Any]:
    if not callable(save):
        raise TypeError(f"`protect` takes a save function, such as torch.save, not {save!r}.")

    @functools.wraps(save)
    def protected(*args: Any, **kwargs: Any) -> Any:
        given = [_opened(value) for value in (*args, *kwargs.values())]
        bad = run.rules.judge_saved(s for value in given for s in suspects_in(value, run.rules))
        sharded = any(dtensor.is_sharded(tensor) for _, tensor in tensors_in(given))
        if str(getattr(save, "__module__", "")).startswith(_COLLECTIVE):
            bad = merged_tensors(run.team.gather(bad))
        elif sharded and save is not torch.save:
            bad = run.shared_verdict(bad)
        if bad:
            run.refuse(bad, f"the checkpoint from {getattr(save, '__name__', 'the saver')}")
            return False
        return save(*args, **kwargs)

    return protected
