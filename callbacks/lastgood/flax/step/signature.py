"""Where a step's state is, among its arguments and among its results."""

import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx

from lastgood.core import arguments
from lastgood.flax import pytree
from lastgood.flax.step.call import CallInputs

Slot = int | str  # a position, or the name of a keyword argument

log = logging.getLogger("lastgood")


class StepSignature:
    """A step's state arguments and results, as declared and as its first call shows them.

    Attributes:
        slots: The arguments that hold the state.
        unguarded: NNX arguments that `restore` was not given. They are put back after a rejected
            step, but neither checked nor saved.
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
        self._outnums: dict[Slot, int] = dict(zip(declared, returned, strict=True))
        self._names = _positional_names(fn)
        self._by_position: dict[Slot, str] = {i: name for name, i in self._names.items()}
        self.slots: list[Slot] = list(declared)
        self.unguarded: list[Slot] = []
        self.has_nnx = False

    def find_nnx_arguments(
        self, args: Sequence[Any], kwargs: dict[str, Any], restored: list[nnx.Pytree]
    ) -> None:
        """Adds the NNX objects among the arguments: a step changes those in place."""
        given = self._given(args, kwargs)
        if missing := [slot for slot in self._outnums if slot not in given]:
            raise TypeError(
                f"The step was called with no argument {missing[0]} (`state_argnums=`)."
            )
        objects = {slot: pytree.nnx_objects(value) for slot, value in given.items()}
        self.slots = list(self._outnums) + [
            s for s in given if objects[s] and s not in self._outnums
        ]
        self.has_nnx = any(objects.values())
        self.unguarded = []

        order = {id(node): position for position, node in enumerate(restored)}
        known = [s for s in self.slots if objects[s] and id(objects[s][0]) in order]
        if not known:
            return
        self.unguarded = [s for s in self.slots if objects[s] and s not in known]
        ranked = iter(sorted(known, key=lambda slot: order[id(objects[slot][0])]))
        self.slots = [
            next(ranked) if s in known else s for s in self.slots if s not in self.unguarded
        ]
        for node in (node for slot in self.unguarded for node in objects[slot]):
            if not isinstance(node, nnx.Metric):
                log.warning(
                    "The step's %s was not passed to `restore`. It is neither checked nor saved.",
                    type(node).__name__,
                )

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallInputs:
        given = self._given(args, kwargs)
        states = [given.pop(slot) for slot in self.slots]
        unguarded = [given.pop(slot) for slot in self.unguarded]
        batch = {self._name(slot): value for slot, value in given.items()}
        return CallInputs(args, kwargs, states, unguarded, batch)

    def join(self, inputs: CallInputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The inverse of `split`: arguments in the form of the old ones, with the new values."""
        slots = [*self.slots, *self.unguarded]
        new = dict(zip(slots, [*inputs.states, *inputs.unguarded], strict=True))
        for slot in self._given(inputs.args, inputs.kwargs):
            if slot not in new:
                new[slot] = inputs.batch[self._name(slot)]
        args = tuple(new[position] for position in range(len(inputs.args)))
        return args, {name: new[self._names.get(name, name)] for name in inputs.kwargs}

    def find_returned_states(
        self, states: Sequence[Any], result: Any
    ) -> tuple[list[Any], dict[int, int]]:
        """The results as a list, and for each state that is among them, its position."""
        several = isinstance(result, tuple | list)
        # A state that is itself a tuple may be all that the step returns.
        if several and len(states) == 1 and _same_container(states[0], result):
            several = False
        results = list(result) if several else [result]
        positions = {}
        for index, (slot, state) in enumerate(zip(self.slots, states, strict=True)):
            position = self._outnums.get(slot)
            present = position is not None and position < len(results)
            if self.has_nnx and pytree.nnx_objects(state):
                if position is None or not present or not pytree.nnx_objects(results[position]):
                    continue
            elif position is None or not present:
                raise ValueError(
                    f"The step returns {len(results)} result(s), so the state cannot be at "
                    f"position {position}. Say where it is with `state_outnums=`."
                )
            positions[index] = position
        return results, positions

    def _name(self, slot: Slot) -> str:
        return self._by_position.get(slot) or (slot if isinstance(slot, str) else f"arg{slot}")

    def _given(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[Slot, Any]:
        given: dict[Slot, Any] = dict(enumerate(args))
        for name, value in kwargs.items():
            given[self._names.get(name, name)] = value
        return given


def _same_container(state: Any, result: Any) -> bool:
    if type(state) is not type(result) or len(state) != len(result):
        return False
    return bool(jax.tree.structure(state) == jax.tree.structure(result))


def repack(result: Any, results: list[Any]) -> Any:
    """`results` in a tuple, list or named tuple like `result`."""
    return getattr(result, "_make", type(result))(results)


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
