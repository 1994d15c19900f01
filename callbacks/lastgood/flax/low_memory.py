"""A wrapped step for `low_memory=True`, which keeps no second copy of the state on the device."""

import logging
import math
from contextlib import ExitStack
from functools import partial
from operator import is_
from typing import Any

import jax

from lastgood.core.errors import CannotRerun
from lastgood.flax.arguments import CallInputs
from lastgood.flax.batch import JaxBatch
from lastgood.flax.capture import copy_at_risk, from_host, scale_update, to_host
from lastgood.flax.leaves import Leaf, pick, replaced
from lastgood.flax.rerun import JaxAttempt, JaxWindow
from lastgood.flax.step import Call, CallOutputs, WrappedStep
from lastgood.runtime.verdict import StepPlan

_MAX_REPLAYED = 50  # steps between copies on the host
_ROUNDING = 1e-5  # of a sum of squares, which another program may add up in another order

log = logging.getLogger("lastgood")


class LowMemoryStep(WrappedStep):
    """Keeps a copy on the host, and undoes a bad step by making the steps since then again.

    A state that is not the last step's own result, as after a skip, a change by the user or a step
    of another function, is copied anew. So is every state while the step size is backed off.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._max_replayed = _MAX_REPLAYED
        self._host_copy: list[object] = []
        self._calls_since: list[tuple[JaxWindow, JaxBatch]] = []
        self._last_result: list[Leaf] = []

    def _keep_old_leaves(self, plan: StepPlan) -> None:
        state = self._state
        given = state.leaves
        follows = len(self._last_result) == len(given) and all(map(is_, self._last_result, given))
        is_due = len(self._calls_since) >= self._max_replayed or plan.lr_scale != 1
        if is_due or not (follows and self._may_donate):
            self._host_copy = []  # first, so that there are never two
            self._calls_since = []
            self._last_result = []
            if self._may_donate:
                self._host_copy = [to_host(leaf) for leaf in given]
        compared = state.layout.records.compared
        copies = copy_at_risk(pick(given, compared)) if compared else []
        state.leaves = replaced(copy_at_risk(given, donated=False), compared, copies)

    def _call(self, inputs: CallInputs, plan: StepPlan, held_signals: ExitStack) -> Call:
        call = super()._call(inputs, plan, held_signals)
        if not self._host_copy:
            return call
        recover = partial(self._recover, list(self._calls_since), call.outputs)
        self._calls_since.append((call.attempt.window, call.attempt.batch))
        self._last_result = call.attempt.leaves
        return call._replace(attempt=call.attempt._replace(recover=recover))

    def _backed_off(self, outputs: CallOutputs, weights: list[int], scale: float) -> list[Leaf]:
        if self._state.intact or outputs.layout is not self._state.layout or not self._host_copy:
            return super()._backed_off(outputs, weights, scale)
        new = list(outputs.leaves)
        for i in weights:
            (new[i],) = scale_update([from_host(self._host_copy[i])], [new[i]], [0], scale)
        return new

    def _recover(
        self,
        earlier: list[tuple[JaxWindow, JaxBatch]],
        outputs: CallOutputs | None,
        attempt: JaxAttempt,
    ) -> None:
        """Brings back the leaves from before `attempt`, if it can show that it has."""
        state = self._state
        self._last_result = []
        # The device has no room for the bad state as well, so that goes first.
        advancing = attempt.leaves and pick(attempt.leaves, attempt.roles.advancing)
        needed = set(
            map(id, jax.tree.leaves((outputs and outputs.others, advancing, state.leaves)))
        )
        for leaf in (*attempt.leaves, *(outputs.leaves if outputs else ())):
            if isinstance(leaf, jax.Array) and id(leaf) not in needed:
                leaf.delete()
        leaves = [from_host(copy) for copy in self._host_copy]
        try:
            for window, batch in earlier:
                with window.rerun() as step:
                    leaves, _ = step(leaves, batch.with_substitutes({}, copied=True))
            if earlier and not self._are_the_last_accepted(leaves):
                raise CannotRerun("they gave another state than the first time")
        except Exception as error:
            self._max_replayed = 0
            log.warning(
                "The last steps could not be run again to undo this one: %s. From now on the "
                "state is copied to the host at every step.",
                error if isinstance(error, CannotRerun) else repr(error),
            )
        else:
            state.leaves = leaves

    def _are_the_last_accepted(self, leaves: list[Leaf]) -> bool:
        layout = self._state.layout
        known = self._state.last_squares()
        found = zip(layout.checked, layout.squares(leaves).tolist(), strict=True)
        return all(math.isclose(sum_, known.get(i, sum_), rel_tol=_ROUNDING) for i, sum_ in found)
