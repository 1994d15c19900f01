"""The record of one call of a wrapped step."""

from typing import Any, NamedTuple

from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.leaves import Leaf
from lastgood.flax.pytree import PyTree
from lastgood.runtime.verdict import StepPlan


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
    unguarded_values: PyTree = None


class CallOutputs(NamedTuple):
    """What a call returned.

    Attributes:
        results: `returned`, as a list.
        states: The new value of each of the step's states.
        others: The `results` that are not state.
        layout, leaves: Those of the guard's whole state, with the new `states` in it.
    """

    returned: Any
    results: list[Any]
    states: list[PyTree]
    others: list[Any]
    layout: StateLayout
    leaves: list[Leaf]
    loss: Leaf


class Call(NamedTuple):
    """One call of the user's function.

    Attributes:
        reusable: The guard's own copy of the old state, which is spare once the step is accepted.
    """

    inputs: CallInputs
    outputs: CallOutputs
    plan: StepPlan
    reusable: list[Leaf]
