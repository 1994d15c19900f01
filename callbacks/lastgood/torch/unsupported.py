"""The set-ups that no PyTorch front end can guard, and the errors that say so."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lastgood.runtime.patching import Patches
from lastgood.torch import _compat

_ENGINES = ("DeepSpeed", "XLA")
_UNEVEN = (
    "lastgood cannot guard uneven inputs under DDP's join(): a rank that has run out of data "
    "takes no part in the verdict on a step. The run is saved at the last step that all ranks "
    "made. Give every rank as many batches, as DistributedSampler does."
)


def require_visible_update(parts: Iterable[object]) -> None:
    """Raises if a strategy, model or optimizer among `parts` is DeepSpeed's or XLA's."""
    for part in parts:
        for kind in type(part).__mro__:
            # DeepSpeed's fused optimizers also work by themselves, as any other does.
            if kind.__module__.startswith("deepspeed.ops"):
                continue
            is_engine = any(engine in kind.__name__ for engine in _ENGINES)
            if is_engine or kind.__module__.partition(".")[0] in ("deepspeed", "torch_xla"):
                _refuse(kind.__name__)
        weight = next(part.parameters(), None) if isinstance(part, nn.Module) else None
        if weight is not None and weight.device.type == "xla":
            _refuse("a model on an XLA device")


def refuse_uneven_inputs(
    wrappers: Iterable[nn.Module], patches: Patches, before_join: Callable[[], None]
) -> None:
    """Makes every rank raise once one has run out of data in a `join` block, where all would hang.

    `before_join` is called on all ranks as such a block begins.
    """

    def join_hook(ddp: nn.Module, make_hook: Callable[..., Any], **options: Any) -> Any:
        before_join()
        forward = partial(_compat.forward_until_a_rank_joins, ddp, _UNEVEN)
        patches.wrap(ddp, _compat.DDP_FORWARD, forward)
        hook = make_hook(**options)
        # It lasts only as long as the block, so its patch need not come off.
        Patches().wrap(hook, _compat.JOIN_MAIN_HOOK, partial(_out_of_data, ddp))
        return hook

    for root in wrappers:
        for module in root.modules():
            if isinstance(module, DistributedDataParallel):
                patches.wrap(module, _compat.DDP_JOIN_HOOK, partial(join_hook, module))


def _out_of_data(ddp: nn.Module, shadow_step: Callable[[], None]) -> NoReturn:
    _compat.announce_joined(ddp)
    raise RuntimeError(_UNEVEN)


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"lastgood cannot guard {what}, which makes the update out of its sight. Use another "
        "strategy, or train without lastgood."
    )
