"""Reads and loads the state of one of a loop's objects, whatever its kind."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lastgood.torch import _compat, tree
from lastgood.torch.checkpoint import files, plain_classes
from lastgood.torch.optimizers import shards_its_state
from lastgood.torch.protect import nan_suspects
from lastgood.torch.tree import KeyPath

SUMS = "metric_sums"  # in the state of a module of torchmetrics, whose state dict leaves them out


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
    if is_metric(value):
        state[SUMS] = {path: _gathered(metric) for path, metric in _metrics_in(value).items()}
    return state


def is_metric(value: object) -> bool:
    """Whether it is one of torchmetrics, or a module that holds some and has no weights."""
    return isinstance(value, nn.Module) and not [*value.parameters()] and bool(_metrics_in(value))


def load(value: Any, state: Any) -> None:
    """The sums of a metric that `value` does not have, or not yet, are left out."""
    if isinstance(value, torch.Generator):
        value.set_state(state)
    elif isinstance(value, nn.Module) and SUMS in state:
        value.load_state_dict(state, strict=False)
        for path, metric in _metrics_in(value).items():
            for name, saved in state[SUMS].get(path, {}).items():
                setattr(metric, name, _copied_to(metric.device, saved))
                _compat.mark_updated(metric)
    elif hasattr(value, "load_state_dict"):
        value.load_state_dict(state)
    else:
        _load_dict(value, state)


def _metrics_in(module: nn.Module) -> dict[str, Any]:
    return {path: own for path, own in module.named_modules() if _compat.metric_states(own)}


def _gathered(metric: Any) -> dict[str, Any]:
    """Nothing if it holds NaN, which no checkpoint may, or would be loaded onto another device."""
    sums = {name: getattr(metric, name) for name in _compat.metric_states(metric) or ()}
    sums = tree.map_leaves(sums, tree.is_tensor, lambda _, tensor: tensor.detach())
    is_elsewhere = any(tensor.device != metric.device for _, tensor in tree.named_tensors(sums))
    return {} if is_elsewhere or nan_suspects(sums, scalars=True) else sums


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
    has_state = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    if not (has_state or isinstance(value, dict | torch.Generator)):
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
