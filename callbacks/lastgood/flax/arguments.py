"""Which of a step's arguments are its batch, and which parts of the guard's state the rest are."""

import inspect
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.tree_util import SequenceKey

from lastgood.core import arguments
from lastgood.flax import pytree
from lastgood.flax.check import StateLayout
from lastgood.flax.compiled import unbind
from lastgood.flax.inventory import JaxInventory
from lastgood.flax.leaves import Leaf, is_array
from lastgood.flax.pytree import KeyPath, PyTree

Slot = int | str  # a position, or the name of a keyword argument


log = logging.getLogger("lastgood")


class CallInputs(NamedTuple):
    """A call's arguments, and which of them are what.

    Attributes:
        unguarded: Those that the step changes, but that are no part of the state, such as metrics.
        batch: All other arguments, by name.
        unguarded_values: A plain copy of `unguarded` from before the call, once that is made.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    states: list[PyTree]
    unguarded: list[PyTree]
    batch: dict[str, Any]
    unguarded_values: list[PyTree]

    @property
    def changed(self) -> list[PyTree]:
        """All that the step may change."""
        return [*self.states, *self.unguarded]


class StepSignature:
    """A step's arguments, as declared and as its first calls show them.

    Args:
        restored: The NNX objects of the guard's state.

    Attributes:
        fn, bound: The step's function, and the arguments that a partial puts ahead of the loop's.
        declared: For each of `state_argnums`, its position among the results.
        slots: The arguments that hold the state.
        unguarded: Those that the step changes, but that `restore` was not given. They are put back
            after a rejected step, but neither checked nor saved.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        argnums: object,
        outnums: object,
        restored: Collection[object],
    ) -> None:
        self.fn, self.bound = unbind(step, restored)
        declared = _numbers("state_argnums", argnums)
        if declared == (0,):
            declared = (next((i for i, v in enumerate(self.bound) if pytree.nnx_objects(v)), 0),)
        returned = _numbers("state_outnums", outnums)
        if returned == (0,):
            returned = tuple(range(len(declared)))
        if len(returned) != len(declared):
            raise ValueError(
                f"`state_outnums={outnums!r}` needs one position for each of "
                f"`state_argnums={argnums!r}`."
            )
        self.declared: dict[Slot, int] = dict(zip(declared, returned, strict=True))
        self._names = {name: i for i, name in enumerate(positional_names(self.fn))}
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
        return CallInputs(args, kwargs, states, unguarded, batch, [])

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

    def without_states(self, inputs: CallInputs) -> CallInputs:
        """`inputs` in their form alone, which keeps no old state alive. Fill it with `join`."""
        args, kwargs = (None,) * len(inputs.args), dict.fromkeys(inputs.kwargs)
        return CallInputs(args, kwargs, [], inputs.unguarded, {}, inputs.unguarded_values)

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


def positional_names(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


class _Part(NamedTuple):
    """A subtree of the guard's state, and the positions of its leaves."""

    path: KeyPath
    positions: list[int]


class Placement:
    """Maps a step's states into the guard's one state, of which they may be all or only some parts.

    An argument is the part whose arrays it holds. So two networks of one shape are told apart,
    even if one function steps both, and a view of an NNX object is that object.

    Attributes:
        paths: For each of the step's states, where it is. None if they are the whole state.
    """

    def __init__(self, state: JaxInventory, signature: StepSignature) -> None:
        self.paths: list[KeyPath] | None = None
        self._state = state
        self._signature = signature
        self._candidates: list[list[_Part]] = []  # for each state, the parts that have its shape
        self._layout: StateLayout | None = None  # for which they were found

    @property
    def label(self) -> str:
        return "" if self.paths is None else f" on {pytree.name_of(self.paths[0])}"

    def find(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """At a first call: tells the signature which arguments are state."""
        signature = self._signature
        given = signature.arguments(args, kwargs)
        objects = [slot for slot, value in given.items() if pytree.nnx_objects(value)]
        needed = list(dict.fromkeys([*signature.declared, *objects]))
        signature.slots = needed
        signature.unguarded = []
        signature.has_nnx = bool(objects)
        self.paths = None
        if not self._state.leaves:
            return

        parts = self._parts_by_outline()
        held = self._held()
        outlines = {slot: pytree.outline(pytree.plain(given[slot])) for slot in (*needed, *given)}
        chosen: dict[Slot, _Part] = {}
        # A lone number, such as the loop's index, looks like any other, and so chooses last.
        for slot in sorted(outlines, key=lambda slot: outlines[slot] == pytree.outline(0)):
            free = _free(parts.get(outlines[slot], []), list(chosen.values()))
            part = self._holding(given[slot], free, held)
            if part is None and slot in needed and slot not in objects and len(free) == 1:
                part = free[0]
            if part:
                chosen[slot] = part
        chosen = {slot: chosen[slot] for slot in outlines if slot in chosen}
        positions = [i for part in chosen.values() for i in part.positions]
        if [*signature.declared] == [0] and 0 not in chosen and len(positions) == len(held):
            signature.declared = {}  # the other arguments hold all of the state
        if not chosen or any(slot not in (*chosen, *objects) for slot in signature.declared):
            return

        signature.slots = list(chosen)
        signature.unguarded = [slot for slot in objects if slot not in chosen]
        for node in pytree.nnx_objects([given[slot] for slot in signature.unguarded]):
            if not isinstance(node, nnx.Metric):
                log.warning(
                    "The step's %s was not passed to `restore`. It is neither checked nor saved.",
                    type(node).__name__,
                )
        own = pytree.plain(pytree.join([given[slot] for slot in chosen]))
        in_order = positions == [*range(len(held))]
        if not (in_order and pytree.outline(own) == pytree.outline(self._state.tree())):
            self.paths = [part.path for part in chosen.values()]
            self._layout = None

    def follow(self, inputs: CallInputs) -> CallInputs:
        """Places a call's states anew, and gives them what a rollback has changed meanwhile.

        A rollback takes back every part, but a step can return only its own.
        """
        state = self._state
        if self.paths is None:
            return inputs
        if self._layout is not state.layout:
            self._find_candidates()
        held = self._held()
        chosen: list[_Part] = []
        for value, candidates, path in zip(
            inputs.states, self._candidates, self.paths, strict=True
        ):
            free = _free(candidates, chosen) or candidates
            last = next((part for part in free if part.path == path), free[0])
            chosen.append(self._holding(value, [last, *free], held) or last)
        self.paths = [part.path for part in chosen]

        states = []
        for value, part in zip(inputs.states, chosen, strict=True):
            leaves, structure = jax.tree.flatten(value)
            if not pytree.nnx_objects(value) and len(leaves) == len(part.positions):
                pairs = zip(leaves, part.positions, strict=True)
                live = [state.leaves[i] if leaf is held[i] else leaf for leaf, i in pairs]
                value = structure.unflatten(live)
            states.append(value)
        return self._signature.join(inputs._replace(states=states))

    def merge(self, states: list[PyTree], rest: list[Leaf] | None = None) -> PyTree:
        """The whole state as a plain tree. Its other parts are `rest`'s, or the live ones."""
        if self._signature.has_nnx:
            states = pytree.plain(states)
        if self.paths is None:
            return pytree.join(states)
        state = self._state
        whole = state.with_objects(state.tree()) if rest is None else state.tree(rest)
        return pytree.replace(whole, dict(zip(self.paths, states, strict=True)))

    def split(self, tree: PyTree) -> list[PyTree]:
        """The step's parts of a whole state."""
        if self.paths is None:
            return [tree] if len(self._signature.slots) == 1 else list(tree)
        return [pytree.at(tree, path) for path in self.paths]

    def positions(self) -> list[int]:
        """Those of the step's leaves in the whole state."""
        state = self._state
        every = range(len(state.leaves))
        return [*every] if self.paths is None else jax.tree.leaves(self.split(state.tree(every)))

    def hand_out(self, indices: Collection[int], states: list[PyTree]) -> None:
        """Notes that the loop is given the live leaves of these of the step's `states`."""
        state = self._state
        if indices and state.objects:
            # Under jax.jit a step returns new NNX objects, or their states. The loop goes on with
            # those.
            several = [(SequenceKey(index),) for index in range(len(states))]
            paths = self.paths or (several if len(states) > 1 else [()])
            for index in indices:
                path = paths[index]
                others = {at: node for at, node in state.objects.items() if at[: len(path)] != path}
                state.objects = others | pytree.nnx_objects_by_path(states[index], path)
        if self.paths is None or len(state.held) != len(state.leaves):
            state.held = state.leaves
        else:
            live = self.split(state.tree())
            returned = {self.paths[index]: live[index] for index in indices}
            state.held = jax.tree.leaves(pytree.replace(state.tree(state.held), returned))

    def _find_candidates(self) -> None:
        parts = self._parts_by_outline()
        self._candidates = [parts[pytree.outline(node)] for node in self.split(self._state.tree())]
        self._layout = self._state.layout

    def _parts_by_outline(self) -> dict[pytree.Outline, list[_Part]]:
        state = self._state
        tree = state.tree()
        positions = state.tree(range(len(state.leaves)))
        found: dict[pytree.Outline, list[_Part]] = {}
        for path, node in pytree.subtrees(tree):
            part = _Part(path, jax.tree.leaves(pytree.at(positions, path)))
            found.setdefault(pytree.outline(node), []).append(part)
        return found

    def _held(self) -> list[Leaf]:
        state = self._state
        held = state.held if len(state.held) == len(state.leaves) else state.leaves
        return jax.tree.leaves(state.with_objects(state.tree(held))) if state.objects else held

    def _holding(self, value: PyTree, parts: list[_Part], held: list[Leaf]) -> _Part | None:
        """The part that shares most arrays with `value`, if one shares any."""
        leaves = jax.tree.leaves(pytree.plain(value)) if parts else []
        live = self._state.leaves

        def shared(part: _Part) -> int:
            pairs = zip(leaves, part.positions, strict=False)
            return sum(is_array(leaf) and (leaf is held[i] or leaf is live[i]) for leaf, i in pairs)

        best = max(parts, key=shared, default=None)
        return best if best and shared(best) else None


def _free(parts: list[_Part], taken: list[_Part]) -> list[_Part]:
    used = {position for part in taken for position in part.positions}
    return [part for part in parts if part.positions and used.isdisjoint(part.positions)]
