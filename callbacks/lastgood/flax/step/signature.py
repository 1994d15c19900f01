"""Which of a step's arguments are state, and which are its batch."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from lastgood.core import arguments
from lastgood.flax.step.call import CallInputs

Slot = int | str  # a position, or the name of a keyword argument


class StepSignature:
    """A step's arguments, as declared and as its first calls show them.

    Attributes:
        declared: For each of `state_argnums`, its position among the results.
        slots: The arguments that hold the state.
        unguarded: Those that the step changes, but that `restore` was not given. They are put back
            after a rejected step, but neither checked nor saved.
    """

    def __init__(self, fn: Callable[..., Any], argnums: object, outnums: object) -> None:
        declared = _numbers("state_argnums", argnums)
        returned = _numbers("state_outnums", outnums)
        if returned == (0,):
            returned = tuple(range(len(declared)))
        if len(returned) != len(declared):
            raise ValueError(
                f"`state_outnums={outnums!r}` needs one position for each of "
                f"`state_argnums={argnums!r}`."
            )
        self.declared: dict[Slot, int] = dict(zip(declared, returned, strict=True))
        self._names = _positional_names(fn)
        self._by_position: dict[Slot, str] = {i: name for name, i in self._names.items()}
        self.slots: list[Slot] = list(declared)
        self.unguarded: list[Slot] = []
        self.has_nnx = False

    def arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[Slot, Any]:
        """A call's arguments by their slots. Raises `TypeError` if a declared state is missing."""
        given = self._given(args, kwargs)
        if missing := [slot for slot in self.declared if slot not in given]:
            raise TypeError(
                f"The step was called with no argument {missing[0]} (`state_argnums=`)."
            )
        return given

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallInputs:
        given = self._given(args, kwargs)
        states = [given.pop(slot) for slot in self.slots]
        unguarded = [given.pop(slot) for slot in self.unguarded]
        batch = {self.name(slot): value for slot, value in given.items()}
        return CallInputs(args, kwargs, states, unguarded, batch)

    def join(self, inputs: CallInputs) -> CallInputs:
        """The inverse of `split`: `args` and `kwargs` in their old form, with the new values."""
        slots = [*self.slots, *self.unguarded]
        new = dict(zip(slots, [*inputs.states, *inputs.unguarded], strict=True))
        for slot in self._given(inputs.args, inputs.kwargs):
            if slot not in new:
                new[slot] = inputs.batch[self.name(slot)]
        args = tuple(new[position] for position in range(len(inputs.args)))
        kwargs = {name: new[self._names.get(name, name)] for name in inputs.kwargs}
        return inputs._replace(args=args, kwargs=kwargs)

    def name(self, slot: Slot) -> str:
        return self._by_position.get(slot) or (slot if isinstance(slot, str) else f"arg{slot}")

    def _given(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[Slot, Any]:
        given: dict[Slot, Any] = dict(enumerate(args))
        for name, value in kwargs.items():
            given[self._names.get(name, name)] = value
        return given


def _numbers(keyword: str, value: object) -> tuple[int, ...]:
    listed = value if isinstance(value, tuple | list | range) else [value]
    numbers = tuple(arguments.count(keyword, number) for number in listed)
    if not numbers or len(set(numbers)) < len(numbers):
        raise ValueError(f"`{keyword}` needs one or more different positions, not {value!r}.")
    return numbers


def _positional_names(fn: Callable[..., Any]) -> dict[str, int]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return {}
    return {p.name: i for i, p in enumerate(parameters) if p.kind is p.POSITIONAL_OR_KEYWORD}
