"""Records what a loop under `watch` passes to its model, so that a diagnosis can replay that."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lastgood.core.batch import Draw
from lastgood.runtime.patching import Patches
from lastgood.torch import _compat, rng, tree
from lastgood.torch.loop.wrapped import as_one_batch
from lastgood.torch.replay.finite_ops import varied
from lastgood.torch.rng import RngState
from lastgood.torch.window import RecordedCall, TorchWindow, is_rerunning

_MAX_CALLS = 256  # in one step; earlier ones are dropped

NO_REPLAY = "a loop under `watch` has no step function to replay; use `wrap` to find the origin"
_REFILLED = "the loop has overwritten the model's inputs since its forward pass"
_OUTSIDE = (
    "Diagnosis is limited: under `watch` only the model is replayed, and that is clean on its "
    "inputs. So look at the loss and the update, or use `wrap` to have them traced."
)
_COMPILED = "`watch` sees the inputs of a compiled model only if the Guard is given that model"

_compiled_hooks: set[int] = set()  # the ids of those that `torch.compile` has traced


class _ModelCall(NamedTuple):
    """One forward pass. `versions` counts the in-place changes of its `inputs` until then."""

    recorded: RecordedCall
    rng_state: RngState
    module: nn.Module
    training: bool
    inputs: list[Tensor]
    versions: list[int | None]


class ModelWindow(TorchWindow):
    """A step under `watch`, of which only the calls to the model can be made again."""

    if_clean = _OUTSIDE
    makes_backward_pass = False

    models: Sequence[nn.Module] = ()

    def quiet(self) -> contextlib.AbstractContextManager[object]:
        return torch.enable_grad()

    def differentiate(self, outputs: list[Tensor]) -> list[Tensor]:
        """The loss is not known, so the outputs get made-up gradients."""
        roots = [output for output in outputs if output.requires_grad]
        gradients = [(varied(root) / max(root.numel(), 1)).to(root) for root in roots]
        if roots:
            torch.autograd.backward(roots, gradients)
        weights = (weight for model in self.models for weight in model.parameters())
        return [weight.grad for weight in weights if weight.grad is not None]


def _run(
    forward: Callable[[Any], Any], device: torch.device, autocast: torch.dtype | None, batch: Any
) -> list[Tensor]:
    with torch.autocast(device.type, autocast, autocast is not None):
        outputs = forward(batch)
    found = tree.leaves(outputs, tree.is_tensor, plain_objects=False)
    return [tensor for _, tensor in found if tensor.is_floating_point()]


class ModelCalls:
    """The forward passes of one step, from a hook on each model.

    If a step never calls the model itself, the hooks move to its children.

    Args:
        models: As the loop calls them. With none, nothing is recorded.
        patches: The run's. The hooks come off with them, as at a halt.
        device: Gives the device that they are on.
        draw: Gives what the loop's present batch was made of.
        before_training_call: Is called ahead of each forward pass in training mode.
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        patches: Patches,
        device: Callable[[], torch.device],
        draw: Callable[[], Draw | None],
        before_training_call: Callable[[], None],
    ) -> None:
        self._before_training_call = before_training_call
        self._models = [module for model in models for module in _callable_parts(model)]
        self._patches = patches
        self._device = device
        self._draw = draw
        self._hook = _Hook(self._note)
        _compiled_hooks.discard(id(self._hook))
        self._handles: list[RemovableHandle] = []
        self._calls: deque[_ModelCall] = deque(maxlen=_MAX_CALLS)
        self._ever_called = False

    def start(self) -> None:
        if self._models and not self._handles:
            self._handles = [
                module.register_forward_pre_hook(self._hook, prepend=True, with_kwargs=True)
                for module in self._models
                if not isinstance(module, torch.jit.ScriptModule)
            ]
            self._patches.defer(self.stop)

    def stop(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._calls.clear()

    def move_into(self, window: ModelWindow) -> None:
        """Gives it the calls since the last step, or the reason why they cannot be made again."""
        # A validation pass in between may have left its gradients on.
        calls = [call for call in self._calls if call.training == call.module.training]
        self._calls.clear()
        if not calls and id(self._hook) in _compiled_hooks:
            window.obstacle = _COMPILED
        elif not calls:
            self._move_to_children()
        elif any(call.versions != _compat.versions(call.inputs) for call in calls):
            window.obstacle = _REFILLED
        else:
            window.obstacle = None
            window.models = self._models
            window.calls += [call.recorded for call in calls]
            window.rng_states += [call.rng_state for call in calls]
        self._ever_called |= bool(calls)

    def _note(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        recomputing = _compat.running_node() is not None
        if is_rerunning() or recomputing or not torch.is_grad_enabled():
            return
        if module.training:
            self._before_training_call()
        device = self._device()
        mixed = device.type != "meta" and torch.is_autocast_enabled(device.type)
        autocast = torch.get_autocast_dtype(device.type) if mixed else None
        forward, batch = as_one_batch(module, args, dict(kwargs))
        run = partial(_run, forward, device, autocast)
        recorded = RecordedCall(run, batch, None, tuple, self._draw(), list, None, autocast)
        given = (*args, *kwargs.values())
        inputs = [v for v in given if isinstance(v, Tensor) and not v.is_inference()]
        versions = _compat.versions(inputs)
        self._calls.append(
            _ModelCall(recorded, rng.capture(device), module, module.training, inputs, versions)
        )

    def _move_to_children(self) -> None:
        if self._handles and not self._ever_called:
            self._ever_called = True
            self.stop()
            children = (child for model in self._models for child in model.children())
            self._models = [part for child in children for part in _callable_parts(child)]
            self.start()


class _Hook:
    """A forward pre-hook that `torch.compile` passes over, and that a copy of the model lacks."""

    def __init__(self, note: Callable[..., None]) -> None:
        self._note = note

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            _note_compiled(id(self))
        else:
            self._note(module, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # This takes any arguments and does nothing, so a pickled model loads without lastgood.
        return partial, (contextlib.nullcontext.__exit__,)


@torch.compiler.assume_constant_result
def _note_compiled(hook: int) -> None:
    """This runs while the model is compiled, and leaves nothing in its graph."""
    _compiled_hooks.add(hook)


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    """The module, or for a mere container the outermost modules in it that have a `forward`."""
    if type(module).forward is not nn.Module.forward or "forward" in vars(module):
        return [module]
    return [part for child in module.children() for part in _callable_parts(child)]
