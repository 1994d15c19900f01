"""Shows the guard each backward pass of a hand-written step.

A NaN loss can have finite gradients, and a step function returns its loss only after the update.
PyTorch has no hook for the start of a backward pass, so while a step runs, `Tensor.backward`
reaches `torch.autograd.backward` through a stand-in. It acts only in that step's own thread.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Given a backward pass's losses, and a function that runs it.
Listener = Callable[[list[Tensor], Callable[[], None]], None]

_listeners: dict[int, Listener] = {}
_lock = threading.Lock()
_original = torch.autograd.backward


def listen(listener: Listener) -> None:
    global _original
    with _lock:
        if torch.autograd.backward is not _backward and not _listeners:
            _original, torch.autograd.backward = torch.autograd.backward, _backward
        _listeners[threading.get_ident()] = listener


def stop(listener: Listener) -> None:
    with _lock:
        for thread in [thread for thread, known in _listeners.items() if known == listener]:
            del _listeners[thread]
        if not _listeners and torch.autograd.backward is _backward:
            torch.autograd.backward = _original


@torch.compiler.disable
def _backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
    def run() -> None:
        _original(tensors, grad_tensors, *args, **kwargs)

    # With gradients given, this is the inside of a larger pass, as in activation checkpointing.
    listener = _listeners.get(threading.get_ident()) if grad_tensors is None else None
    if listener is None:
        run()
    else:
        roots = tensors if isinstance(tensors, list | tuple) else [tensors]
        listener([root for root in roots if isinstance(root, Tensor)], run)
