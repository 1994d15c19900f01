"""Says where in the user's code an ATen operation runs, or which line it is the derivative of."""

import re
import sys
from collections import Counter
from types import CodeType, FrameType
from typing import Any

import torch

from lastgood.diagnosis import frames
from lastgood.diagnosis.causes import Place
from lastgood.diagnosis.frames import Frame
from lastgood.torch import private

_APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__


class Places:
    """Follows one replay.

    Args:
        modules: Each module's path, by its id.
        entry: The code that starts the step. Frames further out are not part of it.
    """

    def __init__(self, modules: dict[int, str], entry: CodeType) -> None:
        self.optimizer: str | None = None
        self._modules = modules
        self._entry = entry
        self._forward: dict[int, tuple[Place, Any]] = {}
        self._runs: Counter[Any] = Counter()

    def here(self, primitive: str) -> tuple[Place, Any]:
        """The place, and a key that is the same each time that a loop passes through it."""
        stack, node = self._stack(), private.running_node()
        place, key = self._in(stack, primitive)
        # In a backward pass, the user's frames are those of a hook or of a recomputed block.
        custom = isinstance(node, torch.autograd.function.FunctionCtx)
        if node is None or (place.frame and (not custom or "Checkpoint" in node.name())):
            self._runs[key] += 1
            place = place._replace(iteration=self._runs[key] - 1)
            self._note_forward(stack, place, key)
            hook = node is not None and not torch.is_grad_enabled()
            return place._replace(derivative=hook), key
        place, key = self._forward.get(private.number_of(node), (Place(primitive), None))
        name = re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
        forward = name if custom else re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
        place = place._replace(primitive=primitive, forward=forward, derivative=True)
        return place._replace(function=name) if custom else place, (key, primitive)

    def in_loop(self, place: Place, key: Any) -> Place:
        """Call once the replay is over: `place`, with no iteration unless it is in a loop."""
        runs = self._runs[key[0] if place.forward else key]
        # A library function may run a primitive twice, and an optimizer runs it for each weight.
        looping = runs > (1 if place.function is None else 3) and place.frame is not None
        return place if looping else place._replace(iteration=None, history=())

    def _note_forward(self, stack: list[FrameType], place: Place, key: Any) -> None:
        """A graph node is made just ahead of its operation, or of a custom function's body."""
        number = private.newest_node_number()
        if number in self._forward:
            return
        inside = [i for i, frame in enumerate(stack) if frame.f_code is _APPLY]
        if inside and not torch.is_grad_enabled():
            place = self._in(stack[inside[-1] :], place.primitive)[0]._replace(
                iteration=place.iteration
            )
        self._forward[number] = place, key

    def _stack(self) -> list[FrameType]:
        stack = []
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code not in (self._entry, private.BACKWARD_ENTRY):
            stack.append(frame)
            frame = frame.f_back
        return stack

    def _in(self, stack: list[FrameType], primitive: str) -> tuple[Place, Any]:
        listed = [Frame(frame.f_code, frame.f_lasti) for frame in stack]
        user = frames.users(listed)
        calls = (i for i, frame in enumerate(listed) if frame.code is private.MODULE_CALL)
        called = [(i, stack[i].f_locals["self"]) for i in calls]
        path = next((self._modules[id(m)] for _, m in called if id(m) in self._modules), None)
        function = None
        if called and (user is None or called[0][0] < user):
            function = type(called[0][1]).__name__
        elif self.optimizer and (user is None or listed[user].callee == "step"):
            function = self.optimizer
        place = Place(
            primitive, None if user is None else listed[user], function, module=path or None
        )
        return place, (tuple(listed), path, primitive)
