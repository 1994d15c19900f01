"""The record of one call of a wrapped step."""

from typing import Any, NamedTuple

from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.leaves import Leaf
from lastgood.flax.pytree import PyTree
from lastgood.runtime.protocols import StepPlan


class CallInputs(NamedTuple):
    """A call's arguments, and which of them are what.

    Attributes:
        unguarded: NNX objects that are no part of the state, such as metrics.
        batch: All other arguments, by name.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    states: list[PyTree]
    unguarded: list[PyTree]
    batch: dict[str, Any]


class CallOutputs(NamedTuple):
    """What a call returned.

    Attributes:
        results: `returned`, as a list.
        positions: Where among the `results` each of the new `states` is, if it is.
        others: The `results` that are not state.
        layout, leaves: Those of the new `states`.
    """

    returned: Any
    results: list[Any]
    positions: dict[int, int]
    states: list[PyTree]
    others: list[Any]
    layout: StateLayout
    leaves: list[Leaf]
    loss: Leaf


class Call(NamedTuple):
    """One call of the user's function.

    Attributes:
        unguarded_before: What the unguarded objects held before it.
        reusable: The guard's own copy of the old state, which is spare once the step is accepted.
    """

    inputs: CallInputs
    outputs: CallOutputs
    plan: StepPlan
    unguarded_before: PyTree
    reusable: list[Leaf]
