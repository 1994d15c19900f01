"""Shows the guard each backward pass of a hand-written step.

A NaN loss can have finite gradients, and a step function returns its loss only after the update.
PyTorch has no hook for the start of a backward pass, so `torch.autograd.backward` is patched
while any step runs. A listener hears only of the passes in its own thread.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lastgood.runtime.patching import Patches
from lastgood.torch import _compat

# Given a backward pass's losses, and a function that runs it.
Listener = Callable[[list[Tensor], Callable[[], None]], None]

_listeners: dict[int, Listener] = {}  # by thread
_lock = threading.Lock()
_patches = Patches()


def listen(listener: Listener) -> None:
    with _lock:
        _listeners[threading.get_ident()] = listener
        _patches.wrap(torch.autograd, _compat.AUTOGRAD_BACKWARD, _on_backward)


def stop(listener: Listener) -> None:
    if not _listeners:
        return
    with _lock:
        for thread in [thread for thread, known in _listeners.items() if known == listener]:
            del _listeners[thread]
        if not _listeners:
            _patches.remove()


@torch.compiler.disable
def _on_backward(
    original: Callable[..., None], tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
) -> None:
    def run() -> None:
        original(tensors, grad_tensors, *args, **kwargs)

    # With gradients given, this is the inside of a larger pass, as in activation checkpointing.
    listener = _listeners.get(threading.get_ident()) if grad_tensors is None else None
    if listener is None:
        run()
    else:
        roots = tensors if isinstance(tensors, list | tuple) else [tensors]
        listener([root for root in roots if isinstance(root, Tensor)], run)
