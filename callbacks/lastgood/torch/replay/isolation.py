"""Keeps a replay from changing the run, and from involving the other ranks."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lastgood.runtime.patching import Patches
from lastgood.torch import _compat, rng
from lastgood.torch._compat import OpOverload, TorchDispatchMode
from lastgood.torch.state import TensorIndex
from lastgood.torch.undo import saved_state
from lastgood.torch.undo.saved_state import SavedGroup, SavedGroupOptions, SavedStateDict

_CONTAINERS = (list, dict, set, deque)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState)


@contextmanager
def state_restored(
    index: TensorIndex, device: torch.device, generators: Sequence[torch.Generator]
) -> Iterator[None]:
    """A block that begins with no gradients. Its changes outside the optimizers are undone."""
    state = index.state
    rng_state = rng.capture(device, generators)
    saved = SavedGroup(
        *(
            SavedInstanceDict(module)
            for root in state.modules.values()
            for module in root.modules()
        ),
        saved_state.before_forward(index),
        *(SavedStateDict(scheduler, "device") for scheduler in state.schedulers),
        SavedGroupOptions(state.optimizers, "device"),
    )
    weights = [(weight, weight.grad, weight.requires_grad) for _, weight in index.weights()]
    for weight, _, _ in weights:
        weight.grad = None
    try:
        yield
    finally:
        saved.restore()
        for weight, gradient, trained in weights:
            weight.requires_grad_(trained).grad = gradient
        for scaler in state.scalers:
            _compat.forget_unscaling(scaler)
        rng.restore(rng_state, device, generators)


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


class SavedInstanceDict:
    """An object's Python attributes, such as a counter, a list of outputs or a random generator."""

    def __init__(self, owner: object) -> None:
        attributes = vars(owner)
        containers = [attributes, *(v for v in attributes.values() if type(v) in _CONTAINERS)]
        self._contents = [(container, copy.copy(container)) for container in containers]
        self._rewinds = [_rewind(v) for v in attributes.values() if isinstance(v, _GENERATORS)]

    def restore(self) -> None:
        for container, content in self._contents:
            container.clear()
            if isinstance(container, list | deque):
                container.extend(content)
            else:
                container.update(content)
        for rewind in self._rewinds:
            rewind()


def _rewind(generator: Any) -> Callable[[], object]:
    """A function that puts a generator back to its present state."""
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    return partial(generator.set_state, generator.get_state())
