"""The parts of a rank's state that differ from rank 0's, such as its buffers and its counters."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

from torch import nn

from lastgood.runtime.distributed import Communicator
from lastgood.storage.schema import OwnParts
from lastgood.torch import _compat, digest, dtensor, tree
from lastgood.torch.checkpoint.host_copy import HostCopy
from lastgood.torch.tree import KeyPath


def differing(parts: Mapping[KeyPath, Any], comm: Communicator) -> OwnParts:
    """Host copies of those `parts` that rank 0 has otherwise. All ranks make this call."""
    if comm.world_size == 1:
        return []
    whole = {path: part for path, part in parts.items() if not _has_shards(part)}
    digests = comm.on_each_rank(
        lambda: {path: digest.of_state(part) for path, part in whole.items()}
    )
    first = comm.on_rank_zero(lambda: digests)
    own = [[list(path), part] for path, part in whole.items() if digests[path] != first.get(path)]
    return comm.on_each_rank(HostCopy(own).get)


def put_into(checkpoint: Any, own: OwnParts) -> None:
    for (*keys, last), part in own:
        reduce(getitem, keys, checkpoint)[last] = part


def differing_buffers(module: nn.Module, comm: Communicator) -> OwnParts:
    """`differing`, for the buffers that are in a module's state dict."""
    buffers: dict[KeyPath, Any] = {
        (f"{prefix}.{key}".removeprefix("."),): buffer
        for prefix, owner in (module.named_modules() if comm.world_size > 1 else ())
        for key, buffer in _compat.own_buffers(owner).items()
        if buffer is not None and _compat.is_persistent(owner, key)
    }
    return differing(buffers, comm)


def put_into_module(module: nn.Module, own: OwnParts) -> None:
    for (name,), value in own:
        path, _, key = name.rpartition(".")
        live = getattr(module.get_submodule(path), key)
        if live.shape == value.shape:
            live.detach().copy_(value)
        else:
            live.data = value.to(live.device)


def _has_shards(part: object) -> bool:
    """Any other subclass of a tensor may be a shard too, as FSDP's are."""
    tensors = (tensor for _, tensor in tree.leaves(part, tree.is_tensor))
    return any(dtensor.is_sharded(t) or hasattr(t, "local_shards") for t in tensors)
