"""All that this package uses of the internals of PyTorch and of the libraries on top of it.

That is whatever they do not document, whether or not its name begins with an underscore.
"""

import io
import pickle
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import repeat
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch._dynamo.eval_frame import skip_code
from torch._ops import OpOverload
from torch.amp import GradScaler
from torch.autograd.graph import Node
from torch.distributed.algorithms.join import JoinHook
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from lastgood.runtime.guarded_method import GuardedMethod
from lastgood.runtime.patching import MethodWrapper, Patches, PatchPoint, require_patch_points

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store
    from torch.distributed.tensor import DTensor

__all__ = ["OpOverload", "TorchDispatchMode", "TreeSpec", "WeakIdKeyDictionary"]

# What is patched.

OPTIMIZER_STEP = PatchPoint("Optimizer", "step")
ACCELERATED_STEP = PatchPoint("AcceleratedOptimizer", "step")
AUTOMATIC_NAMING = PatchPoint("ProjectConfiguration", "automatic_checkpoint_naming")
TOTAL_LIMIT = PatchPoint("ProjectConfiguration", "total_limit")
SCALER_UPDATE = PatchPoint("GradScaler", "update")
LOADER_ITERATOR = PatchPoint("DataLoader", "_get_iterator")
AUTOGRAD_BACKWARD = PatchPoint("torch.autograd", "backward")
DDP_FORWARD = PatchPoint("DistributedDataParallel", "forward")
DDP_JOIN_HOOK = PatchPoint("DistributedDataParallel", "join_hook")
UNSAVED_ATTRIBUTES = PatchPoint("BaseAlgorithm", "_excluded_save_params")
JOIN_MAIN_HOOK = PatchPoint("JoinHook", "main_hook")

require_patch_points(
    globals(),
    (Optimizer, GradScaler, DataLoader, torch.autograd, DistributedDataParallel, JoinHook),
)

# All wrappers share this code, which `torch.compile` would compile anew for each of them.
skip_code(MethodWrapper.__call__.__code__)

# Tensors.

_version_of = attrgetter("_version")

# For the types that need a wider norm: float16 overflows at 65,504, and bfloat16 has three digits.
NORM_DTYPES = {torch.float16: torch.float32, torch.bfloat16: torch.float32}

set_grad_mode: Callable[[bool], None] = torch._C._set_grad_enabled  # a tenth of `no_grad`'s cost


def foreach_norm(tensors: list[Tensor], order: float = 2) -> list[Tensor]:
    """The norms of tensors of one type, in at least float32, from one kernel on an accelerator."""
    return list(torch._foreach_norm(tensors, order, dtype=NORM_DTYPES.get(tensors[0].dtype)))


def foreach_clone(tensors: list[Tensor]) -> Sequence[Tensor]:
    """A copy of each tensor, from one kernel on an accelerator."""
    if hasattr(torch, "_foreach_clone"):
        return torch._foreach_clone(tensors)
    copies = [torch.empty_like(tensor) for tensor in tensors]
    torch._foreach_copy_(copies, tensors)
    return copies


def flattened(tensors: list[Tensor]) -> Tensor:
    """Their elements in one vector, with one call."""
    return torch._C._nn.flatten_dense_tensors(tensors)


def versions(values: Sequence[object]) -> list[int | None]:
    """How often each tensor has been changed in place, other than through `data`.

    One that was made in inference mode has no count.
    """
    try:
        return [*map(getattr, values, repeat("_version"), repeat(None))]
    except RuntimeError:
        return [
            v._version if isinstance(v, Tensor) and not v.is_inference() else None for v in values
        ]


def write_marks(values: Sequence[object]) -> object:
    """Differs once one of the tensors is replaced, or changed other than through `data`."""
    return [*map(id, values)], versions(values)


def total_version(weights: Sequence[Tensor]) -> int:
    return sum(map(_version_of, weights))


def sparse_values(sparse: Tensor) -> Tensor:
    """A view of a sparse tensor's values, also where it is not coalesced."""
    return sparse._values() if sparse.is_sparse else sparse.values()


# Modules.

EXTRA_STATE = "_extra_state"  # ends the key of what `get_extra_state` gives


def own_modules(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def unwrap_model(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of Fabric, DDP and `torch.compile`, with no prefix to names."""
    model = getattr(model, "_original_module", model)
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, DistributedDataParallel):
        model = model.module
    return getattr(model, "_orig_mod", model)


def uncompiled_path(path: str) -> str:
    """A submodule's path, without the level that `torch.compile` adds."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


# Optimizers and loss scalers.

SCALER_STATE = ("_scale", "_growth_tracker")


def unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    """Fabric's and Accelerate's wrappers end in a call to the real optimizer's `step`."""
    if type(optimizer).__module__.startswith(("lightning", "accelerate")):
        return getattr(optimizer, "optimizer", optimizer)
    return optimizer


def gathered_state_dict(optimizer: Any) -> dict[str, Any]:
    """The whole state of a sharding optimizer on rank 0, and nothing elsewhere. A collective.

    The optimizer would keep that copy, and give it to a later `state_dict` of the user's.
    """
    earlier = getattr(optimizer, "_all_state_dicts", [])
    optimizer.consolidate_state_dict()
    try:
        return optimizer.state_dict() if optimizer.rank == 0 else {}
    finally:
        optimizer._all_state_dicts = earlier


def mark_stepped(optimizer: Optimizer) -> None:
    """Keeps a scheduler from warning that it was stepped before its optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def skips_overflow_itself(optimizer: Optimizer) -> bool:
    """Whether a GradScaler has left it to this fused optimizer to leave out a bad update."""
    return getattr(optimizer, "found_inf", None) is not None


def scale_of_gradients(optimizer: Optimizer) -> Tensor | None:
    """The factor that such an optimizer's gradients still have in them, if any."""
    return getattr(optimizer, "grad_scale", None)


@contextmanager
def skipping_if(optimizer: Optimizer, flag: Tensor) -> Iterator[None]:
    """A block in which a fused optimizer leaves out its update if `flag`, on its device, is 1."""
    optimizer.found_inf = flag  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del optimizer.found_inf  # type: ignore[attr-defined]


def loss_scale(scaler: GradScaler) -> Tensor | None:
    """A copy on the device, where `get_scale` would wait for it. None before the first use."""
    return None if scaler._scale is None else scaler._scale.clone()


def lower_loss_scale(scaler: GradScaler) -> None:
    """Does what the scaler's update does after an overflow."""
    if scaler._scale is not None and scaler._growth_tracker is not None:
        scaler._scale.mul_(scaler.get_backoff_factor())
        scaler._growth_tracker.zero_()


def has_unscaled(scaler: GradScaler) -> bool:
    """Whether the scaler has begun an optimizer's step since its last update."""
    return bool(scaler._per_optimizer_states)


def forget_unscaling(scaler: GradScaler) -> None:
    scaler._per_optimizer_states.clear()


def fabric_strategy(wrapper: object) -> object:
    """That of a model or an optimizer that Fabric has set up, and otherwise None."""
    return getattr(wrapper, "_strategy", None)


def fabric_scaler(optimizer: Optimizer) -> GradScaler | None:
    return getattr(getattr(fabric_strategy(optimizer), "precision", None), "scaler", None)


def map_scheduler_rates(scheduler: object, change: Callable[[Any], Any]) -> None:
    """Changes the lists of rates that a scheduler and its members keep. The last is timm's."""
    attributes = getattr(unwrap_scheduler(scheduler), "__dict__", {})
    for name in ("base_lrs", "max_lrs", "_last_lr", "base_values"):
        if isinstance(attributes.get(name), list):
            attributes[name] = [change(rate) for rate in attributes[name]]
    for member in attributes.get("_schedulers", ()):
        map_scheduler_rates(member, change)


# Data loaders.

_FINISHED = "_iterator_finished"  # a key in the state of torchdata's loader
_STARTS_ONCE = ("persistent_workers", "_initial_iter_for_state_dict")  # such loaders draw one seed


def unwrap_loader(loader: object) -> object:
    """The loader inside Fabric's or Accelerate's."""
    attributes = getattr(loader, "__dict__", {})
    return attributes.get("_dataloader", attributes.get("base_dataloader", loader))


def without_progress_bar(data: Any) -> Any:
    """What a tqdm bar goes through."""
    tqdm = getattr(sys.modules.get("tqdm"), "tqdm", ())
    return data.iterable if isinstance(data, tqdm) else data


def batches_held(loader: object) -> int:
    """How many batches a wrapper has taken from its loader and not handed on. Accelerate has 1."""
    return int(getattr(loader, "__dict__", {}).get("end_of_dataloader") is False)


def stay_in_pass(loader: object) -> None:
    """torchdata's loader would begin its next pass, if it was saved with nothing left to load."""
    state = getattr(unwrap_loader(loader), "next_iter_state", None)
    if state and state.get(_FINISHED):
        state[_FINISHED] = False
        count_pass(loader, is_whole=True)


def start_as_before(loader: object, is_first_pass: bool) -> None:
    """Call ahead of a resumed pass, so that the loader draws as many seeds as it did before.

    Persistent workers draw theirs once. Accelerate starts torchdata's loader in `prepare`.
    """
    inner: Any = unwrap_loader(loader)
    attributes = getattr(inner, "__dict__", {})
    loaded = attributes.get("next_iter_state")
    if loaded and loaded.get(_FINISHED):  # that is the pass before
        inner.next_iter_state = None
    elif is_first_pass and hasattr(loader, "dl_state_dict"):
        inner.state_dict()
    elif not (is_first_pass or loaded) and any(map(attributes.get, _STARTS_ONCE)):
        iter(inner)


def batches_in_flight(iterator: object) -> int:
    """How many batches a loader's iterator has asked its workers for, and not handed out."""
    return getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)


# Stable-Baselines3.


def keep_out_of_saves(owner: object) -> None:
    """It pickles each attribute by itself, so a loaded method would belong to a copy of `owner`."""
    if hasattr(owner, UNSAVED_ATTRIBUTES.attribute):
        Patches(lasting=True).wrap(owner, UNSAVED_ATTRIBUTES, partial(_with_guarded, owner))


def _with_guarded(owner: object, unsaved: Callable[[], list[str]]) -> list[str]:
    ours = GuardedMethod | MethodWrapper
    return [*unsaved(), *(name for name, value in vars(owner).items() if isinstance(value, ours))]


# Accelerate.

_STEP_COPIES = ("_optimizer_original_step_method", "_optimizer_patched_step_method")


def is_accelerated(value: object) -> bool:
    return isinstance(value, Optimizer) and hasattr(value, "accelerator_state")


def save_accumulation(accelerated: Any) -> Callable[[], None]:
    """Returns a function that puts back what `accumulate` reads, besides its own counter."""
    state = accelerated.gradient_state
    sync = state.sync_gradients
    loader = state.active_dataloader
    at_end = state.end_of_dataloader

    def restore() -> None:
        state._set_sync_gradients(sync)
        if loader is not None:
            loader.end_of_dataloader = at_end

    return restore


def end_accumulation(accelerated: Any) -> None:
    """Leaves a true value that is no bool, which `accumulate` replaces when it is next entered."""
    accelerated.gradient_state._set_sync_gradients(1)


def restart_accumulation(accelerated: Any, objects: Iterable[object]) -> None:
    """Has any Accelerator among `objects` count its micro-batches from `end_accumulation` on."""
    state = accelerated.gradient_state
    has_entered = isinstance(state.sync_gradients, bool)
    state._set_sync_gradients(bool(state.sync_gradients))
    for value in objects:
        if issubclass(type(value), sys.modules["accelerate"].Accelerator):
            accelerator: Any = value
            accelerator.step = 0
            if has_entered:
                accelerator._do_sync()


def count_pass(loader: Any, is_whole: bool) -> None:
    """Fabric's loader seeds its shuffling by the passes begun, and Accelerate's by those ended."""
    attributes = getattr(loader, "__dict__", ())
    if "_num_iter_calls" in attributes:
        loader._num_iter_calls += 1
    elif is_whole and "iteration" in attributes and hasattr(loader, "gradient_state"):
        loader.iteration += 1


def unwrap_scheduler(scheduler: Any) -> Any:
    return scheduler.scheduler if hasattr(scheduler, "step_with_optimizer") else scheduler


def mark_skipped(accelerated: Any, skipped: bool) -> None:
    """Sets what `step_was_skipped` gives. With no scaler, nothing else ever clears it."""
    if hasattr(accelerated, "_is_overflow"):
        accelerated._is_overflow = skipped


def step_through_patches(
    accelerated: Any, step: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Calls `step`, that of Accelerate's wrapper, so that it reaches the patches on its optimizer.

    With a scaler, the wrapper would overwrite them with copies that it took in `prepare`.
    """
    if accelerated.scaler is None:
        return step(*args, **kwargs)
    from accelerate.optimizer import patch_optimizer_step

    attributes = vars(accelerated)
    copies = {name: attributes[name] for name in _STEP_COPIES}
    patched = accelerated.optimizer.step
    current = (patched, patch_optimizer_step(accelerated, patched))
    attributes.update(zip(_STEP_COPIES, current, strict=True))
    try:
        return step(*args, **kwargs)
    finally:
        accelerated.optimizer.step = patched
        attributes.update(copies, _accelerate_step_called=False)


# torchmetrics.

METRIC_COUNTERS = ("_update_count", "_computed")


def metric_states(module: nn.Module) -> list[str] | None:
    """The attributes in which a torchmetrics `Metric` accumulates. None for any other module."""
    attributes = vars(module)
    return list(attributes["_defaults"]) if "_update_count" in attributes else None


def mark_updated(metric: nn.Module) -> None:
    attributes = vars(metric)
    attributes["_update_count"] = max(attributes["_update_count"], 1)


# Autograd. The code objects mark places in a call stack.

MODULE_CALL = nn.Module._call_impl.__code__
FUNCTION_APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__
BACKWARD_ENTRY = torch.autograd.graph._engine_run_backward.__code__


def has_gradient_hook(tensor: Any) -> bool:
    return bool(tensor._backward_hooks)


def running_node() -> Node | None:
    """The autograd node whose backward is running, if any."""
    return torch._C._current_autograd_node()


def is_custom_function(node: Node | None) -> bool:
    """Whether the node is the backward of a `torch.autograd.Function`."""
    return isinstance(node, torch.autograd.function.FunctionCtx)


def node_number(node: Node) -> int:
    return node._sequence_nr()


def newest_node_number() -> int:
    return torch._C._autograd._get_sequence_nr() - 1


# ATen operations.

_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "c10d_functional")

flatten_arguments = tree_flatten
unflatten_arguments = tree_unflatten
without_modes = _disable_current_modes  # gives a block whose operations no dispatch mode sees


def op_name(op: OpOverload) -> str:
    """The same for the in-place and the foreach form of an operation."""
    return op.overloadpacket.__name__.strip("_").removeprefix("foreach_")


def is_view(op: OpOverload) -> bool:
    return bool(op.is_view)


def is_collective(op: OpOverload) -> bool:
    return op.namespace in _COLLECTIVE_NAMESPACES


def sent_by(op: OpOverload, args: Sequence[Any]) -> list[Any]:
    """The arguments that a collective takes from this rank. Its others are not yet filled."""
    pairs = zip(op._schema.arguments, args, strict=False)
    return [value for argument, value in pairs if argument.name.startswith(("input", "tensor"))]


def storage_key(tensor: Tensor) -> StorageWeakRef:
    """Stands for a tensor's memory. A `weakref` to a storage may be cleared while that lives."""
    return StorageWeakRef(tensor.untyped_storage())


def written_by(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operation changes in place."""
    declared = op._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    names = [a.name for a in declared if a.alias_info and a.alias_info.is_write]
    if op._schema.name.endswith("batch_norm") and not names:
        names = ["running_mean", "running_var"]  # their schema does not declare it
    return [given.get(name) for name in names]


# torch.distributed.

_DCP_INDEX_CLASSES = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata\.\w+|filesystem\._StorageInfo|planner\.\w+)"
    r"|torch\.(Size|serialization\._get_layout|(b?float|u?int|complex)\d\w*|bool)"
    r"|pathlib\.(_local\.)?(Posix|Windows)Path"
)
_DCP_INDEX = ".metadata"


def local_tensor(sharded: "DTensor") -> Tensor:
    """The shard itself, where `to_local` gives a new view of it."""
    return sharded._local_tensor


def shard_offset(sharded: "DTensor") -> tuple[int, ...]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset as locate

    return tuple(locate(sharded.shape, sharded.device_mesh, sharded.placements)[1])


def default_store() -> "Store":
    return torch.distributed.distributed_c10d._get_default_store()


def set_timeout(group: Any, timeout: timedelta) -> None:
    """For a group's later collectives."""
    torch.distributed.distributed_c10d._set_pg_timeout(timeout, group)


def default_timeout() -> timedelta:
    """The one given to `init_process_group`. Gloo's default if the backend does not tell."""
    world: Any = torch.distributed.group.WORLD
    backends = (world._get_backend(device) for device in world._device_types)
    timeouts = (getattr(getattr(b, "options", None), "_timeout", None) for b in backends)
    return max(filter(None, timeouts), default=timedelta(minutes=30))


def forward_until_a_rank_joins(
    ddp: Any, message: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Makes DDP's forward pass, which raises with `message` once a rank has joined."""
    config = ddp._join_config
    if not config.enable or config.throw_on_early_termination:
        return forward(*args, **kwargs)
    ddp._join_config = config._replace(throw_on_early_termination=True)
    try:
        return forward(*args, **kwargs)
    except RuntimeError as error:
        *_, innermost = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
        if innermost.co_name == "notify_join_context":
            raise RuntimeError(message) from None
        raise
    finally:
        ddp._join_config = ddp._join_config._replace(throw_on_early_termination=False)


def announce_joined(ddp: Any) -> None:
    """The joined rank's part in `forward_until_a_rank_joins`."""
    torch.distributed.all_reduce(
        torch.ones(1, device=ddp.join_device), group=ddp.join_process_group
    )


def dcp_writer_rank(name: str) -> int:
    """The rank that writes a file of a `torch.distributed.checkpoint` folder."""
    match = re.search(r"/__(\d+)_\d+\.distcp$", name)
    return int(match[1]) if match else 0


def dcp_pickled_items(path: Path) -> Iterator[io.BytesIO]:
    """The folder's items that are not tensors. Its index is read without running foreign code."""
    if not (path / _DCP_INDEX).exists():
        return
    with open(path / _DCP_INDEX, "rb") as file:
        index = _DcpIndexUnpickler(file).load()
    for key, stored in index.storage_data.items():
        if not hasattr(index.state_dict_metadata[key.fqn], "chunks"):
            with open(path / stored.relative_path, "rb") as file:
                file.seek(stored.offset)
                yield io.BytesIO(file.read(stored.length))


class _DcpIndexUnpickler(pickle.Unpickler):
    """Allows only the classes that an index is made of."""

    def find_class(self, module: str, name: str) -> Any:
        if "." not in name and _DCP_INDEX_CLASSES.fullmatch(f"{module}.{name}"):
            found = super().find_class(module, name)
            # A module also has the names that it imports.
            if not module.startswith("torch.distributed") or found.__module__ == module:
                return found
        raise pickle.UnpicklingError(f"The checkpoint's index calls {module}.{name}.")
