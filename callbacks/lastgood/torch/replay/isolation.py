"""Lets one rank replay a step by itself, with gradients that no other rank's are averaged into."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lastgood.runtime.patching import Patches
from lastgood.torch import _compat

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional")


def is_collective(op: Any) -> bool:
    return op.namespace in _COLLECTIVES


def sent_by(op: Any, args: Sequence[Any]) -> list[Tensor]:
    """What a collective takes from this rank. Its other tensors are not yet filled."""
    named = zip(_compat.argument_names(op), args, strict=False)
    sent = [value for name, value in named if name.startswith(("input", "tensor"))]
    return [leaf for leaf in _compat.flatten(sent)[0] if isinstance(leaf, Tensor)]


@contextmanager
def alone(wrappers: Sequence[nn.Module]) -> Iterator[None]:
    """DDP runs the bare model, and any other collective raises where it would wait for ever."""
    patches = Patches()
    with ExitStack() as undo:
        undo.callback(patches.remove)
        for root in wrappers:
            for ddp in (m for m in root.modules() if isinstance(m, DistributedDataParallel)):
                undo.enter_context(ddp.no_sync())
                patches.wrap(ddp, "forward", lambda _, *a, bare=ddp.module, **k: bare(*a, **k))
        undo.enter_context(_NoCollectives())
        yield


class _NoCollectives(_compat.DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_collective(op):
            raise RuntimeError(f"the step calls {op}, which one rank cannot replay by itself")
        return op(*args, **kwargs or {})
