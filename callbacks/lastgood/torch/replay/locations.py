"""Says where in the user's code an ATen operation runs, or which line it is the derivative of."""

import inspect
import re
from collections import Counter, defaultdict
from types import FrameType
from typing import Any

import torch

from lastgood.diagnosis import frames
from lastgood.diagnosis.frames import Frame
from lastgood.diagnosis.provenance import OpLocation
from lastgood.torch import _compat
from lastgood.torch.window import TorchWindow

# Frames further out than these are no part of the step.
_ENTRIES = TorchWindow.run_calls.__code__, _compat.BACKWARD_ENTRY


class OpLocator:
    """Locates the operations of one rerun of a window."""

    def __init__(self, window: TorchWindow) -> None:
        self.optimizer: str | None = None
        self._modules = {
            id(module): _compat.uncompiled_path(path)
            for name, root in window.inventory.index().state.modules.items()
            for path, module in root.named_modules(prefix=name)
        }
        self._forward: dict[int, OpLocation] = {}
        self._runs: dict[Any, Counter[str]] = defaultdict(Counter)

    def locate(self, primitive: str) -> OpLocation:
        """Its `iteration` counts the runs so far, until `with_iteration` has settled it."""
        stack = self._stack()
        node = _compat.running_node()
        location = self._locate_in(stack, primitive)
        # In a backward pass, the user's frames are those of a hook or of a recomputed block.
        custom = _compat.is_custom_function(node)
        if node is None or (location.frame and (not custom or "Checkpoint" in node.name())):
            place, _ = location.key
            runs = self._runs[place]
            location = location._replace(iteration=runs[primitive])
            runs[primitive] += 1
            self._note_forward(stack, location)
            hook = node is not None and not torch.is_grad_enabled()
            return location._replace(derivative=hook)
        location = self._forward.get(_compat.node_number(node), OpLocation(primitive))
        if torch.is_grad_enabled():
            # A gradient penalty differentiates this backward pass in turn.
            self._forward.setdefault(_compat.newest_node_number(), location)
        name = re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
        forward = name if custom else re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
        location = location._replace(primitive=primitive, forward=forward, derivative=True)
        return location._replace(function=name) if custom else location

    def here(self, primitive: str) -> OpLocation:
        """The line that is running, even within a backward pass."""
        return self._locate_in(self._stack(), primitive)

    def with_iteration(self, location: OpLocation) -> OpLocation:
        """Call once the replay is over: `location`, with no iteration unless it is in a loop."""
        place, primitive = location.key or (None, "")
        runs = self._runs[place]
        # One call may run a primitive twice, so the rarest one counts the calls. In a single call,
        # many runs are the steps of a recurrent layer, or an optimizer's pass over the weights.
        steps = min(runs.values(), default=1)
        if steps == 1:
            steps = min((count for count in runs.values() if count > 3), default=1)
        updating = self.optimizer is not None and location.function == self.optimizer
        if location.iteration is None or updating or not 1 < steps <= runs[primitive]:
            return location._replace(iteration=None, history=())
        return location._replace(iteration=location.iteration * steps // runs[primitive])

    def _note_forward(self, stack: list[FrameType], location: OpLocation) -> None:
        """A graph node is made just ahead of its operation, or of a custom function's body."""
        number = _compat.newest_node_number()
        if number in self._forward:
            return
        inside = [i for i, frame in enumerate(stack) if frame.f_code is _compat.FUNCTION_APPLY]
        if inside and not torch.is_grad_enabled():
            outside = self._locate_in(stack[inside[-1] :], location.primitive)
            location = outside._replace(iteration=location.iteration, key=location.key)
        self._forward[number] = location

    def _stack(self) -> list[FrameType]:
        """It leaves out this frame and its caller's, which would hold the list in a cycle.

        Until the next collection, that would keep all of the step's activations alive.
        """
        stack = []
        frame: FrameType | None = inspect.currentframe()
        frame = frame and frame.f_back and frame.f_back.f_back
        while frame and frame.f_code not in _ENTRIES:
            stack.append(frame)
            frame = frame.f_back
        return stack

    def _locate_in(self, stack: list[FrameType], primitive: str) -> OpLocation:
        listed = [Frame(frame.f_code, frame.f_lasti) for frame in stack]
        user = frames.user_index(listed)
        calls = (i for i, frame in enumerate(listed) if frame.code is _compat.MODULE_CALL)
        called = [(i, stack[i].f_locals["self"]) for i in calls]
        path = next((self._modules[id(m)] for _, m in called if id(m) in self._modules), None)
        function = None
        if called and (user is None or called[0][0] < user):
            function = type(called[0][1]).__name__
        elif self.optimizer and (user is None or listed[user].callee == "step"):
            function = self.optimizer
        return OpLocation(
            primitive,
            None if user is None else listed[user],
            function,
            module=path or None,
            library=frames.library_frame(listed[:user]),
            key=((tuple(listed), path), primitive),
        )
