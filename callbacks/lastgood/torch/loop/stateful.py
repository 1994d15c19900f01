"""Reads and loads the state of one of a loop's objects, whatever its kind."""

import copy
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lastgood.torch import _compat, tree
from lastgood.torch.checkpoint import files, plain_classes
from lastgood.torch.optimizers import shards_its_state
from lastgood.torch.tree import KeyPath


def is_scheduler(value: object) -> bool:
    if isinstance(value, nn.Module | Optimizer):
        return False
    named = "schedul" in type(value).__name__.lower()
    return hasattr(value, "state_dict") and (named or hasattr(value, "optimizer"))


def state_of(value: Any) -> Any:
    if shards_its_state(value):
        return _compat.gathered_state_dict(value)
    if isinstance(value, torch.Generator):
        return value.get_state()
    state = value.state_dict() if hasattr(value, "state_dict") else dict(value)
    if isinstance(value, nn.Module):
        sums = {key: getattr(metric, name) for key, (metric, name) in sums_in(value).items()}
        state.update(tree.map_leaves(sums, tree.is_tensor, lambda _, tensor: tensor.detach()))
    return state


def sums_in(module: nn.Module) -> dict[str, tuple[Any, str]]:
    """What its torchmetrics have gathered, by the keys that a state dict may have for it."""
    return {
        f"{path}.{name}" if path else name: (metric, name)
        for path, metric in module.named_modules(remove_duplicate=False)
        for name in _compat.metric_states(metric) or ()
    }


def without_sums(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    rest = copy.copy(state)  # with its `_metadata`
    for key in sums_in(module):
        rest.pop(key, None)
    return rest


def load(value: Any, state: Any) -> None:
    if isinstance(value, torch.Generator):
        value.set_state(state)
    elif isinstance(value, nn.Module):
        value.load_state_dict(without_sums(value, state))
        for key, (metric, name) in sums_in(value).items():
            if key in state:
                setattr(metric, name, _copied_to(metric.device, state[key]))
                _compat.mark_updated(metric)
    elif hasattr(value, "load_state_dict"):
        value.load_state_dict(state)
    else:
        _load_dict(value, state)


def _copied_to(device: torch.device, state: Any) -> Any:
    return tree.map_leaves(state, tree.is_tensor, lambda _, tensor: tensor.to(device, copy=True))


def _load_dict(live: dict[Any, Any], state: dict[Any, Any]) -> None:
    """A tensor keeps its device. A weight stays the same object, since an optimizer holds it."""
    tensors = dict(tree.leaves(live, tree.is_tensor, plain_objects=False))

    def placed(path: KeyPath, saved: torch.Tensor) -> torch.Tensor:
        own = tensors.get(path)
        if own is None or own.is_meta or saved.is_meta:
            return saved
        if own.requires_grad and own.is_leaf and own.shape == saved.shape:
            own.detach().copy_(saved.detach())
            return own
        return saved.to(own.device)

    for key, item in tree.map_leaves(state, tree.is_tensor, placed, plain_objects=False).items():
        live[key] = item  # a `Counter` would add them in its `update`


def require_storable(name: str, value: object) -> None:
    stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    if not (stateful or isinstance(value, dict | torch.Generator)):
        raise TypeError(
            f"`extra[{name!r}]` is a {type(value).__name__}, which cannot be resumed in place. It "
            "needs `state_dict` and `load_state_dict`; keep plain values in a dict."
        )
    # Asking a loader for its state would start it.
    if isinstance(value, dict) or is_scheduler(value):
        try:
            _, unsafe_classes = files.to_bytes(state_of(value))
            refused = ", ".join(plain_classes.refused(unsafe_classes))
        except Exception as error:
            refused = f"something that cannot be saved ({error})"
        if refused:
            raise TypeError(
                f"`extra[{name!r}]` holds {refused}, so its checkpoints would not open under "
                "weights_only=True. Keep its state to tensors and plain values."
            )
