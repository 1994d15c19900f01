"""Stands between a hand-written loop and its own save functions."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from lastgood.runtime.user_saves import save_atomically
from lastgood.torch import accelerated, distributed, dtensor
from lastgood.torch.checks.exact import ExactCheck
from lastgood.torch.protect import saved_tensors
from lastgood.torch.step.step_guard import StepGuard

# Any other saver may be called on one rank alone, where a collective would hang.
_COLLECTIVE_SAVERS = ("lightning.fabric", "lightning_fabric")


def protect(
    save: Callable[..., Any], guard: StepGuard, note_own_save: Callable[[], None]
) -> Callable[..., Any]:
    if not callable(save):
        raise TypeError(f"`protect` takes a save function, such as torch.save, not {save!r}.")
    name = getattr(save, "__name__", "the saver")
    is_save_state = accelerated.is_save_state(save)
    is_fabrics = str(getattr(save, "__module__", "")).startswith(_COLLECTIVE_SAVERS)

    @functools.wraps(save)
    def protected(*args: Any, **kwargs: Any) -> Any:
        tensors = [named for value in (*args, *kwargs.values()) for named in saved_tensors(value)]
        # A saver that is given only a path finds the live state by itself.
        check = ExactCheck(guard.inventory.checker).check
        suspects = check(tensors).suspects if tensors else guard.inventory.suspects()
        together = is_fabrics or (is_save_state and accelerated.names_its_folders(save))
        if not together and save is not torch.save:
            takes_shards = any(dtensor.is_sharded(tensor) for _, tensor in tensors)
            together = takes_shards and guard.run.gate.all_ranks_come()
        if not guard.run.gate.allows(suspects, f"the checkpoint from {name}", together):
            return False
        note_own_save()
        if is_save_state:
            return accelerated.save_state_atomically(save, *args, **kwargs)
        comm = distributed.current()
        only_writes = (1, "f") if save is torch.save else ()
        return save_atomically(
            save, args, kwargs, comm, together, guard.inventory.total_nbytes, only_writes
        )

    return protected
