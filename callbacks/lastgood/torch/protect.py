"""Finds corruption in what a user is about to save."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lastgood.core.incident import BadTensor
from lastgood.run.coordinator import Coordinator
from lastgood.run.rules import Rules
from lastgood.torch.copies import mapped
from lastgood.torch.scan import Scanner, tensors_in


def corruption(content: Any, rules: Rules) -> tuple[BadTensor, ...]:
    # Fabric's `save`, and `torch.save(model)`, take the objects themselves.
    content = mapped(content, nn.Module | Optimizer, lambda owner: owner.state_dict())
    return rules.judge_saved(Scanner(rules)(tensors_in(content)).suspects)


def protect(save: Callable[..., Any], run: Coordinator) -> Callable[..., Any]:
    if not callable(save):
        raise TypeError(f"`protect` takes a save function, such as torch.save, not {save!r}.")

    @functools.wraps(save)
    def protected(*args: Any, **kwargs: Any) -> Any:
        bad = tuple(b for value in (*args, *kwargs.values()) for b in corruption(value, run.rules))
        if bad:
            run.refuse(bad, f"the checkpoint from {getattr(save, '__name__', 'the saver')}")
            return False
        return save(*args, **kwargs)

    return protected
