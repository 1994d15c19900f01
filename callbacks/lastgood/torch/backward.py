"""Shows the guard each backward pass of a hand-written step.

A NaN loss can have finite gradients, and a step function returns its loss only after the update.
PyTorch has no hook for the start of a backward pass, so `torch.autograd.backward` is patched
while any step runs. A listener hears only of the passes in its own thread.
"""

import threading
from collections import deque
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


def is_cached(loss: Tensor) -> bool:
    """Whether the loss is a detached number with a hook that does the real backward pass.

    Such a loss is the sum of chunks that have each gone into backward already.
    """
    nodes = deque([loss.grad_fn] if loss.grad_fn else ())
    leaf = None if nodes else loss
    while nodes and leaf is None:
        node = nodes.popleft()
        leaf = getattr(node, "variable", None)
        nodes.extend({before for before, _ in node.next_functions if before} - {*nodes})
    is_number = leaf is not None and leaf.ndim == 0 and not isinstance(leaf, torch.nn.Parameter)
    return is_number and not nodes and _compat.has_gradient_hook(leaf)


@torch.compiler.disable
def _on_backward(
    original: Callable[..., None], tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
) -> None:
    def run() -> None:
        original(tensors, grad_tensors, *args, **kwargs)

    # The inside of a larger pass, as in activation checkpointing or a cached loss, has no loss.
    is_whole = grad_tensors is None and _compat.running_node() is None
    listener = _listeners.get(threading.get_ident()) if is_whole else None
    if listener is None:
        run()
    else:
        roots = tensors if isinstance(tensors, list | tuple) else [tensors]
        listener([root for root in roots if isinstance(root, Tensor)], run)
