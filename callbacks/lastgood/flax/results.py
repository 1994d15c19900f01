"""Where a step's new states are among its results, and how others take their place."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import SequenceKey

from lastgood.flax import pytree
from lastgood.flax.arguments import CallInputs, Slot, StepSignature
from lastgood.flax.capture import copy_at_risk
from lastgood.flax.check import suspects_in
from lastgood.flax.leaves import (
    Leaf,
    abstract,
    as_suspect,
    is_array,
    is_deleted,
    is_float,
    is_key,
    shape_of,
)
from lastgood.flax.pytree import KeyPath, PyTree
from lastgood.flax.roles import find_roles

log = logging.getLogger("lastgood")


class StepResults:
    """What one step returns, as its first call shows.

    A path leads into the list of its results. A declared state is where `state_outnums` says. Any
    other is the result that has its names and shapes.

    Attributes:
        states: The path of each state that is returned, by its index. NNX objects need not be.
        lookalikes: For other arguments, the path of a result that may be their new value.
        settled: False until a call has shown all this beyond doubt.
    """

    def __init__(self, signature: StepSignature) -> None:
        self.states: dict[int, KeyPath] = {}
        self.lookalikes: dict[Slot, KeyPath] = {}
        self._as_values: dict[int, Any] = {}  # the structure of NNX states returned as plain ones
        self.settled = False
        self._signature = signature
        self._packing: Any = None  # what packs a list of results, or None for a lone one
        self._blank: list[Any] = []

    def find(
        self,
        returned: Any,
        arguments: dict[Slot, Any],
        before: Sequence[PyTree],
        whole: bool,
    ) -> None:
        """`before` has the states' old values. `whole` says that they are the guard's state."""
        slots = self._signature.slots
        states = [arguments[slot] for slot in slots]
        several = isinstance(returned, tuple | list)
        # A state that is itself a tuple may be all that the step returns.
        if several and len(states) == 1 and _same_container(states[0], returned):
            several = False
        self._packing = getattr(returned, "_make", type(returned)) if several else None
        results = self.unpack(returned)
        self.states = self._declared(results, states, whole)
        self._as_values = {}
        self.settled = self._find_undeclared(results, states, before)

        taken = list(self.states.values())
        self.lookalikes = {}
        for slot, value in arguments.items():
            plain = slot not in slots and not pytree.nnx_objects(value)
            if plain and _may_be_state(value) and any(map(is_float, jax.tree.leaves(value))):
                for path in _matches(results, value, taken)[:1]:
                    self.lookalikes[slot] = path
                    taken.append(path)
        blank = pytree.replace(results, dict.fromkeys(self.states.values()))
        self._blank = jax.tree.map(abstract, blank, is_leaf=pytree.is_nnx)

    def unpack(self, returned: Any) -> list[Any]:
        return list(returned) if self._packing else [returned]

    def others(self, results: list[Any]) -> list[Any]:
        """The results that are no state."""
        paths = list(self.states.values())
        holders = {path[0].idx for path in paths}
        if any(path[1:] for path in paths):
            results = pytree.replace(results, dict.fromkeys(paths))
            holders = {i for i in holders if not jax.tree.leaves(results[i])}
        return [result for i, result in enumerate(results) if i not in holders]

    def new_states(self, results: list[Any], given: list[PyTree]) -> list[PyTree]:
        """Each of the `given` states after the call, with its own kinds of node."""
        states = list(given)
        for index, path in self.states.items():
            states[index] = pytree.at(results, path)
            if index in self._as_values:
                structure = jax.tree.structure(pytree.plain(given[index]))
                states[index] = structure.unflatten(jax.tree.leaves(states[index]))
        return states

    def pack(self, results: list[Any], states: list[PyTree], more: Mapping[KeyPath, PyTree]) -> Any:
        """What the step would return with these states, and with `more` at other paths."""
        new = {path: states[index] for index, path in self.states.items()}
        for index, structure in self._as_values.items():
            leaves = jax.tree.leaves(pytree.plain(states[index]))
            new[self.states[index]] = structure.unflatten(leaves)
        results = pytree.replace(results, {**new, **more})
        return self._packing(results) if self._packing else results[0]

    def blank(self) -> list[Any]:
        """Results for a call that gave none: NaN for each float, and None for each state."""
        return list(jax.tree.map(filled, self._blank, is_leaf=pytree.is_nnx))

    def _declared(
        self, results: list[Any], states: list[PyTree], whole: bool
    ) -> dict[int, KeyPath]:
        found = {}
        plain_count = sum(not pytree.nnx_objects(state) for state in states)
        for index, slot in enumerate(self._signature.slots):
            if (position := self._signature.declared.get(slot)) is None:
                continue
            present = position < len(results)
            if pytree.nnx_objects(states[index]):
                if present and pytree.nnx_objects(results[position]):
                    found[index] = (SequenceKey(position),)
            elif whole and len(self._signature.declared) >= plain_count:
                if not present:
                    raise ValueError(
                        f"The step returns {len(results)} result(s), so the state cannot be at "
                        f"position {position}. Say where it is with `state_outnums=`."
                    )
                found[index] = (SequenceKey(position),)
        return found

    def _find_undeclared(
        self, results: list[Any], states: list[PyTree], before: Sequence[PyTree]
    ) -> bool:
        """Adds to `states`, and says whether the values left no doubt."""
        certain = True
        objects = [i for i, state in enumerate(states) if pytree.nnx_objects(state)]
        now = pytree.plain(states)
        if len(pytree.nodes(now, nnx.Intermediate)) > len(pytree.nodes(before, nnx.Intermediate)):
            raise ValueError(
                "The step leaves what it has sown in the model, so a checkpoint would not fit a "
                "new one. Take that out within the step, with nnx.pop(model, nnx.Intermediate), "
                "and return it."
            )
        in_place = any(_distance(now[i], before[i]) for i in objects)
        ranked = []
        for index, slot in enumerate(self._signature.slots):
            declared = (SequenceKey(self._signature.declared.get(slot, -1)),)
            if index in self.states or not (declared[0].idx >= 0 or _may_be_state(now[index])):
                continue
            rivals = sum(pytree.outline(other) == pytree.outline(now[index]) for other in now) > 1
            for path in _matches(results, now[index], self.states.values()):
                result = pytree.plain(pytree.at(results, path))
                if index in objects and in_place and _distance(result, now[index]) != 0:
                    continue  # such as the gradients
                # Of two states of one shape, the result is the new value of the nearer one.
                distance = _distance(result, before[index]) if rivals else 0.0
                certain &= math.isfinite(distance)
                size = len(jax.tree.leaves(result))
                rank = -size, distance if math.isfinite(distance) else 0.0, path != declared
                ranked.append((rank, index, path))
        for _, index, path in sorted(ranked, key=lambda entry: entry[0]):
            if index not in self.states and not _overlaps(path, self.states.values()):
                self.states[index] = path
                if index in objects and not pytree.nnx_objects(pytree.at(results, path)):
                    self._as_values[index] = jax.tree.structure(pytree.at(results, path))

        if not (self.states or objects):
            raise ValueError(
                "None of the step's results has the shape of a state that it was given. Say where "
                "the state is with `state_argnums=` and `state_outnums=`."
            )
        if any(map(is_deleted, jax.tree.leaves([now[i] for i in objects if i not in self.states]))):
            raise ValueError(
                "The step donates an NNX object, and neither changes it in place nor returns all "
                "of its state. Use nnx.jit, or return nnx.state(...) of it."
            )
        return certain


def _matches(results: list[Any], like: PyTree, taken: Iterable[KeyPath]) -> list[KeyPath]:
    wanted = pytree.outline(like)
    taken = list(taken)
    return [
        path
        for path, node in pytree.subtrees(results)
        if path and not _overlaps(path, taken) and pytree.outline(pytree.plain(node)) == wanted
    ]


def _overlaps(path: KeyPath, others: Iterable[KeyPath]) -> bool:
    return any(path[: len(other)] == other[: len(path)] for other in others)


def _may_be_state(value: PyTree) -> bool:
    """A lone number looks like any other, such as the loss."""
    leaves = [leaf for leaf in jax.tree.leaves(value) if is_array(leaf)]
    lone = len(leaves) == 1 and leaves[0] is value
    return bool(leaves) and not (lone and not shape_of(value) and not is_key(value))


def _distance(left: PyTree, right: PyTree) -> float:
    """The sum of the absolute differences of their floats. NaN if that cannot be told."""
    if pytree.outline(left) != pytree.outline(right):
        return math.nan
    total = 0.0
    for a, b in zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=False):
        if a is b or not is_float(a) or is_deleted(a) or is_deleted(b):
            continue
        if isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
            return math.nan
        x, y = (as_suspect("", leaf).values for leaf in (a, b))
        differs = (x != y) & ~(np.isnan(x) & np.isnan(y))
        total += float(np.abs(x[differs] - y[differs]).sum())
    return total


def _same_container(state: Any, result: Any) -> bool:
    if type(state) is not type(result) or len(state) != len(result):
        return False
    return bool(jax.tree.structure(state) == jax.tree.structure(result))


def filled(leaf: Leaf) -> Leaf:
    """A value of that type for a step that gave none: NaN, or else 0."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        make = partial(jnp.full, fill_value=jnp.nan) if is_float(leaf) else jnp.zeros
        return make(leaf.shape, dtype=leaf.dtype)
    return math.nan if is_float(leaf) else leaf


class UnguardedArguments:
    """Arguments that a step changes, but that are no state. A rejected step's changes are undone.

    They are NNX objects, and arguments that the loop carries: it passes in what the call before
    returned, as with an optimizer's state that `state_argnums` leaves out.
    """

    def __init__(self, signature: StepSignature, results: StepResults) -> None:
        self._signature = signature
        self._results = results
        self._returned: dict[Slot, list[Leaf]] = {}

    @property
    def any_carried(self) -> bool:
        return any(slot in self._results.lookalikes for slot in self._signature.unguarded)

    def note_returned(self, returned: Any) -> None:
        """Takes what the first call gives the loop."""
        results = self._results.unpack(returned)
        for slot, path in self._results.lookalikes.items():
            self._returned[slot] = jax.tree.leaves(pytree.at(results, path))

    def find_carried(self, arguments: dict[Slot, Any]) -> None:
        """Takes the arguments of the second call."""
        for slot, returned in self._returned.items():
            pairs = zip(returned, jax.tree.leaves(arguments.get(slot)), strict=False)
            if any(is_array(leaf) and leaf is given for leaf, given in pairs):
                self._signature.unguarded.append(slot)
                log.warning(
                    "The step returns a new `%s`, and the loop passes it back in, but it is no "
                    "part of the guard's state. A rejected step leaves it as it was, but it is "
                    "neither checked, saved nor rolled back. To guard it, pass it to `restore`, "
                    "and add its position to `state_argnums=`.",
                    self._signature.name(slot),
                )
        self._returned = {}

    def put_back(self, inputs: CallInputs, results: list[Any] | None) -> dict[KeyPath, PyTree]:
        """Refills the NNX objects, and gives what should replace the carried ones in `results`.

        Random streams move on.
        """
        lookalikes = self._results.lookalikes
        replaced = {}
        given = zip(self._signature.unguarded, inputs.unguarded, strict=True)
        for index, (slot, value) in enumerate(given):
            old = inputs.unguarded_values[index]
            if slot not in lookalikes:
                pytree.fill(value, _with_new_streams(old, pytree.plain(value)))
            elif results is not None:
                path = lookalikes[slot]
                replaced[path] = _with_new_streams(old, pytree.at(results, path))
        return replaced

    def probably_carried(self, inputs: CallInputs) -> dict[KeyPath, PyTree]:
        """For a first call that is rejected. A lone array is more likely to be a model's output."""
        found = {}
        for slot, path in self._results.lookalikes.items():
            value = inputs.batch[self._signature.name(slot)]
            gone = any(map(is_deleted, jax.tree.leaves(value)))
            if not (is_array(value) or gone or suspects_in(value)):
                found[path] = value
        return found


def copy_of(values: list[PyTree]) -> list[PyTree]:
    """Their plain values, safe from a step that donates them."""
    if not values:
        return []
    leaves, structure = jax.tree.flatten(pytree.plain(values))
    return list(structure.unflatten(copy_at_risk(leaves)))


def with_values_kept(inputs: CallInputs) -> CallInputs:
    """`inputs`, with a copy of what its unguarded arguments hold now."""
    return (
        inputs._replace(unguarded_values=copy_of(inputs.unguarded)) if inputs.unguarded else inputs
    )


def _with_new_streams(old: PyTree, new: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(old)
    latest = jax.tree.leaves(new)
    for i in find_roles(old, lambda tree: []).advancing:
        if not is_deleted(latest[i]):
            leaves[i] = latest[i]
    return structure.unflatten(leaves)
