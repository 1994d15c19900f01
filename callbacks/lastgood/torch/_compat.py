"""Every private attribute of PyTorch, torchmetrics and Fabric that this package touches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

SCALER_STATE = ("_scale", "_growth_tracker")
METRIC_COUNTERS = ("_update_count", "_computed")
MODULE_CALL = nn.Module._call_impl.__code__
BACKWARD_ENTRY = torch.autograd.graph._engine_run_backward.__code__
DispatchMode = TorchDispatchMode
set_grad_mode = torch._C._set_grad_enabled  # a tenth of the cost of `torch.no_grad`
flatten, unflatten = tree_flatten, tree_unflatten


def norms(tensors: list[Tensor], order: float = 2) -> list[Tensor]:
    """Fused on an accelerator."""
    return list(torch._foreach_norm(tensors, order))


def clones(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Fused on an accelerator."""
    if hasattr(torch, "_foreach_clone"):
        return torch._foreach_clone(tensors)
    copies = [torch.empty_like(tensor) for tensor in tensors]
    torch._foreach_copy_(copies, tensors)
    return copies


def versions(values: Sequence[Any]) -> list[int | None]:
    """How often each tensor has been changed in place, other than through `data`."""
    return [getattr(value, "_version", None) for value in values]


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def flattened(tensors: Sequence[Tensor]) -> Tensor:
    """A copy of tensors of any shapes, end to end."""
    return torch._C._nn.flatten_dense_tensors(list(tensors))


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def metric_states(module: nn.Module) -> list[str] | None:
    """The attributes in which a torchmetrics `Metric` accumulates. None for any other module."""
    attributes = vars(module)
    return list(attributes["_defaults"]) if "_update_count" in attributes else None


def scale_of(scaler: Any) -> Tensor | None:
    """A copy on the device, where `get_scale` would wait for it. None before the first use."""
    scale: Tensor | None = scaler._scale
    return None if scale is None else scale.clone()


def mark_stepped(optimizer: Any) -> None:
    """Keeps a scheduler from warning that it was stepped before its optimizer."""
    optimizer._opt_called = True


def bare_model(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of Fabric, DDP and `torch.compile`, with no prefix to names."""
    model = getattr(model, "_original_module", model)
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    return getattr(model, "_orig_mod", model)


def fabric_scaler(optimizer: Any) -> Any:
    strategy = getattr(optimizer, "_strategy", None)
    return getattr(getattr(strategy, "precision", None), "scaler", None)


def mark_updated(metric: Any) -> None:
    metric._update_count = max(metric._update_count, 1)


def forget_unscaling(scaler: Any) -> None:
    scaler._per_optimizer_states.clear()


def running_node() -> Any:
    """The autograd node whose backward is running, if any."""
    return torch._C._current_autograd_node()


def number_of(node: Any) -> int:
    return node._sequence_nr()


def newest_node_number() -> int:
    return torch._C._autograd._get_sequence_nr() - 1


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def local_tensor(sharded: Any) -> Tensor:
    """The shard itself, where `to_local` gives a new view of it."""
    return sharded._local_tensor


def shard_offset(sharded: Any) -> tuple[int, ...]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset as place

    return tuple(place(sharded.shape, sharded.device_mesh, sharded.placements)[1])


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an ATen operation changes in place."""
    declared = op._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    names = [a.name for a in declared if a.alias_info and a.alias_info.is_write]
    if op._schema.name.endswith("batch_norm") and not names:
        names = ["running_mean", "running_var"]  # their schema does not own up to it
    return [given.get(name) for name in names]


def stored_values(sparse: Tensor) -> Tensor:
    """A view of a sparse tensor's values, also where it is not coalesced."""
    return sparse._values() if sparse.is_sparse else sparse.values()
