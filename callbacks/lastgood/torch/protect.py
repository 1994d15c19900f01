"""Finds corruption in what a user is about to save."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lastgood.run.coordinator import Coordinator
from lastgood.run.rules import Rules, Suspect
from lastgood.torch.copies import mapped
from lastgood.torch.scan import Scanner, tensors_in


def suspects_in(content: Any, rules: Rules) -> list[Suspect]:
    # Fabric's `save`, and `torch.save(model)`, take the objects themselves.
    content = mapped(content, nn.Module | Optimizer, lambda owner: owner.state_dict())
    return Scanner(rules)(tensors_in(content)).suspects


def protect(save: Callable[..., Any], run: Coordinator) -> Callable[..., Any]:
    if not callable(save):
        raise TypeError(f"`protect` takes a save function, such as torch.save, not {save!r}.")

    @functools.wraps(save)
    def protected(*args: Any, **kwargs: Any) -> Any:
        found = [s for value in (*args, *kwargs.values()) for s in suspects_in(value, run.rules)]
        if bad := run.rules.judge_saved(found):
            run.refuse(bad, f"the checkpoint from {getattr(save, '__name__', 'the saver')}")
            return False
        return save(*args, **kwargs)

    return protected
