"""Arguments that a step changes, but that the guard was not given as state."""

import logging
from typing import Any

import jax

from lastgood.flax import pytree
from lastgood.flax.arguments import CallInputs, Slot, StepSignature
from lastgood.flax.capture import copy_at_risk
from lastgood.flax.check import suspects_in
from lastgood.flax.leaves import Leaf, is_array, is_deleted
from lastgood.flax.pytree import KeyPath, PyTree
from lastgood.flax.results import StepResults
from lastgood.flax.roles import find_roles

log = logging.getLogger("lastgood")


class UnguardedArguments:
    """Puts them back after a rejected step, so that one bad batch costs one step.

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
