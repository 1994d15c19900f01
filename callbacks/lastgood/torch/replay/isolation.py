"""Keeps one rank's rerun from involving the other ranks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lastgood.runtime.patching import Patches
from lastgood.torch import _compat
from lastgood.torch.replay.ops import OpCall, OpMode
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


class _RefuseCollectives(OpMode):
    """Raises at any collective."""

    def handle(self, call: OpCall) -> Any:
        if _compat.is_collective(call.op):
            raise RuntimeError(f"the step calls {call.op}, which one rank cannot replay by itself")
        return call.run()
