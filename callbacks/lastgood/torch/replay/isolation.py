"""Keeps one rank's rerun from involving the other ranks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lastgood.runtime.patching import Patches
from lastgood.torch import _compat
from lastgood.torch._compat import OpOverload, TorchDispatchMode
from lastgood.torch.state import TensorIndex


def binds_ranks(index: TensorIndex) -> bool:
    """Whether the forward pass itself needs every rank."""
    modules = (module for root in index.state.modules.values() for module in root.modules())
    return index.is_sharded or any(isinstance(module, nn.SyncBatchNorm) for module in modules)


@contextmanager
def without_collectives(wrappers: Sequence[nn.Module]) -> Iterator[None]:
    """A block in which DDP runs the bare model, and any other collective raises and cannot hang."""
    with Patches() as patches, ExitStack() as stack:
        for root in wrappers:
            for module in root.modules():
                if isinstance(module, DistributedDataParallel):
                    stack.enter_context(module.no_sync())
                    patches.wrap(module, _compat.DDP_FORWARD, partial(_call_bare, module.module))
        stack.enter_context(_RefuseCollectives())
        yield


def _call_bare(model: nn.Module, ddp_forward: object, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


class _RefuseCollectives(TorchDispatchMode):
    """Raises at any collective."""

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _compat.is_collective(op):
            raise RuntimeError(f"the step calls {op}, which one rank cannot replay by itself")
        return op(*args, **kwargs or {})
