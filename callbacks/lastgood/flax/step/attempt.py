"""One attempt at a step, whether wrapped or in a compiled loop, as the step guard is told of it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lastgood.flax.batch import JaxBatch
from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.leaves import Leaf
from lastgood.flax.pytree import PyTree
from lastgood.flax.replay.runner import PureStep
from lastgood.flax.roles import LeafRoles


class JaxAttempt(NamedTuple):
    """What a step was given, and the way to make it again.

    Attributes:
        updater: The name under which its failures are counted.
        loss_is_guessed: Nothing says that the number taken for its loss is one.
        states: Its state as the user passed it, with any NNX objects.
        has_returned: An earlier call has shown what the step returns.
        recover: Brings the old leaves back, if the step has donated them.
    """

    updater: str
    roles: LeafRoles
    batch: JaxBatch
    run_again: PureStep
    loss_is_guessed: bool
    states: Sequence[PyTree]
    has_returned: bool = True
    recover: Callable[[], None] | None = None


class StepResult(NamedTuple):
    """What an attempt made of the live leaves. The state may have gained some."""

    attempt: JaxAttempt
    layout: StateLayout
    leaves: list[Leaf]
    loss: Leaf
