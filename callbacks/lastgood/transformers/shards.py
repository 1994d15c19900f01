"""Saves and loads a Trainer whose model FSDP2 has sharded.

If Accelerate has done that, the Trainer writes and loads the shards itself. If `from_pretrained`
has, the Trainer can do neither, so the state is gathered into an ordinary checkpoint.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lastgood.core import extras
from lastgood.core.errors import CannotResume
from lastgood.runtime.distributed import Communicator
from lastgood.torch import dtensor, tree
from lastgood.torch.checkpoint import files, sharded
from lastgood.torch.optimizers import weights_of
from lastgood.transformers import _compat


def gathered(optimizer: Optimizer, comm: Communicator) -> RemovableHandle:
    """A block in which the optimizer's state dict is whole on rank 0. All ranks enter it."""

    def gather(path: object, shard: Any) -> Tensor | None:
        whole = shard.full_tensor()
        return whole.cpu() if comm.is_rank_zero else None

    state = tree.map_leaves(optimizer.state_dict(), dtensor.is_sharded, gather)
    return optimizer.register_state_dict_post_hook(lambda *_: state)


@contextmanager
def left_without_state(optimizer: Optimizer) -> Iterator[None]:
    """A block for a sharded save, which makes a step to fill an optimizer that has no state yet."""
    was_empty = not optimizer.state
    try:
        yield
    finally:
        if was_empty:
            optimizer.state.clear()


def taking_whole_weights(model: nn.Module) -> RemovableHandle:
    """Has each rank take its part of the weights that the model loads."""

    def split(module: nn.Module, state: dict[str, Any], *rest: object) -> None:
        for name, live in module.state_dict().items():
            if name in state:
                state[name] = dtensor.part_of(state[name], live)

    return model.register_load_state_dict_pre_hook(split)


def taking_whole_moments(optimizer: Optimizer) -> RemovableHandle:
    """A block in which each rank takes its part of the state that the optimizer loads."""

    def split(own: Optimizer, saved: dict[str, Any]) -> None:
        weights = weights_of(own)
        for position, state in saved["state"].items():
            like = weights[position]
            for key, value in state.items():
                if key != "step" and isinstance(value, Tensor) and value.shape == like.shape:
                    state[key] = dtensor.part_of(value, like)

    return optimizer.register_load_state_dict_pre_hook(split)


@contextmanager
def loading_moments(model: nn.Module, optimizer: Optimizer, checkpoint: Path) -> Iterator[None]:
    """A block for Accelerate's load of sharded optimizer state, which older ones silently drop."""
    folder = checkpoint / f"{_compat.FSDP_OPTIMIZER}_0"
    if extras.release("accelerate") >= (1, 14) or not folder.is_dir():
        yield
        return
    from torch.distributed.checkpoint import load, state_dict  # slow to import

    optimizer.state.clear()  # or they would look for it under other names than they have saved
    yield
    optimizer.state.clear()
    optimizer.zero_grad()
    saved = {"optimizer": state_dict.get_optimizer_state_dict(model, optimizer)}
    load(saved, checkpoint_id=folder)
    state_dict.set_optimizer_state_dict(model, optimizer, saved["optimizer"])


def split_like(live: Any, whole: Any) -> Any:
    """A saved state dict, with each tensor sharded as it is in the `live` one."""
    like = dict(tree.leaves(live, dtensor.is_sharded))
    if not like:
        return whole
    return tree.map_leaves(whole, tree.is_tensor, lambda at, t: dtensor.part_of(t, like.get(at, t)))


def require_loadable(model: nn.Module, folder: Path) -> None:
    """Reads back what Accelerate has written for a trial, and compares this rank's weights."""
    for name in (_compat.FSDP_MODEL, _compat.FSDP_OPTIMIZER):
        if (folder / f"{name}.bin").exists():
            files.read(folder / f"{name}.bin")
        elif (folder / f"{name}_0").is_dir():
            sharded.require_safe(folder / f"{name}_0")
        else:
            raise CannotResume(f"Its checkpoints hold no {name}, which the Trainer would load.")
    shards = folder / f"{_compat.FSDP_MODEL}_0"
    if shards.is_dir() and not getattr(model, "peft_config", ()):
        sharded.require_same({"model": model.state_dict()}, shards)
