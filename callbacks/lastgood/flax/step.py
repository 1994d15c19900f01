"""A wrapped step: the user's function runs untouched, and the host picks a state to keep."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import jax
from flax import nnx

from lastgood.flax import pytree
from lastgood.flax.arguments import CallInputs, Placement, StepSignature
from lastgood.flax.batch import JaxBatch
from lastgood.flax.capture import copy_at_risk, scale_update
from lastgood.flax.check import StateLayout
from lastgood.flax.judge import JaxJudge, Outcome
from lastgood.flax.leaves import Leaf, any_deleted, shape_of
from lastgood.flax.pytree import KeyPath, PyTree
from lastgood.flax.rerun import JaxAttempt, JaxWindow
from lastgood.flax.results import (
    StepResults,
    UnguardedArguments,
    copy_of,
    find_loss,
    is_guessed,
    with_values_kept,
)
from lastgood.flax.roles import LeafRoles, StepOptions
from lastgood.runtime.verdict import StepPlan

# Donation shows only in what a call deletes. The first call may get NumPy arrays or other
# dtypes, which cannot be donated, so it takes a few to be sure.
_CALLS_IN_DOUBT = 3

log = logging.getLogger("lastgood")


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
    """One call of the user's function. It has no `outputs` if it has raised."""

    inputs: CallInputs
    outputs: CallOutputs | None
    attempt: JaxAttempt


class WrappedStep:
    """One function given to `Guard.wrap`. Each call is one attempt."""

    def __init__(
        self,
        fn: Callable[..., Any],
        signature: StepSignature,
        options: StepOptions,
        judge: JaxJudge,
    ) -> None:
        self._fn = fn
        self._name = judge.name_step(fn)
        self._signature = signature
        self._options = options
        self._judge = judge
        self._state = judge.state
        self._placement = Placement(judge.state, signature)
        self._results = StepResults(signature)
        self._unguarded = UnguardedArguments(signature, self._results)
        self._calls = 0
        self._donates = False
        self._loss_is_guessed = False
        self._roles: dict[str, tuple[StateLayout, LeafRoles]] = {}  # by the placement's label
        judge.unseen.idle_steps += 1

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs, plan = self._begin(args, kwargs)
        self._judge.loop_work.before_step(bool(self._state.edited))
        with ExitStack() as held_signals:
            return self._finish(self._call(inputs, plan, held_signals))

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[CallInputs, StepPlan]:
        """Makes the call's state the live one."""
        state = self._state
        placement = self._placement
        unseen = self._judge.unseen
        if unseen:
            unseen.take_back()
        if not self._calls:
            placement.find(args, kwargs)
        elif self._calls == 1:
            self._unguarded.find_carried(self._signature.arguments(args, kwargs))
        inputs = placement.follow(self._signature.split(args, kwargs))
        if unseen:
            unseen.note_call(placement.positions())
        plan = self._judge.begin(placement.merge(inputs.states), first_call=not self._calls)
        if self._calls == 1:
            state.layout.plan_check(state.leaves)  # a Python 0 has become an array by now
        return with_values_kept(inputs), plan

    def _call(self, inputs: CallInputs, plan: StepPlan, held_signals: ExitStack) -> Call:
        """Calls the user's function. From when that ends, `held_signals` holds the signals."""
        state = self._state
        given = state.leaves
        roles = self._find_roles()
        self._keep_old_leaves(plan)
        window = JaxWindow(state, self._fn, partial(self._step_again, inputs), inputs.batch)
        attempt = JaxAttempt(
            self._name + self._placement.label,
            roles,
            window,
            JaxBatch(inputs.batch.copy),
            inputs.states,
            state.layout,
            leaves=[],
            has_returned=self._calls > 0,
        )
        try:
            try:
                returned = self._fn(*inputs.args, **inputs.kwargs)
            finally:
                held_signals.enter_context(self._judge.run.signals)
                self._donates = self._donates or any_deleted(given)
                state.after_call()
            outputs = self._read_outputs(inputs, state.leaves, returned)
            if not self._calls:
                self._review_first_call(given, outputs)
            return Call(inputs, outputs, self._with_outputs(attempt, outputs, plan))
        except BaseException as error:
            return Call(inputs, None, attempt._replace(error=error))

    def _finish(self, call: Call) -> Any:
        """Judges a call and ends its step. Returns what the loop is to go on with."""
        try:
            outcome = self._judge.judge(call.attempt)
        except BaseException:
            self._refill_objects(call.inputs)
            raise
        result = self._hand_out(call, outcome)
        self._judge.end_step()
        return result

    def _find_roles(self) -> LeafRoles:
        label = self._placement.label
        if label not in self._roles or self._roles[label][0] is not self._state.layout:
            names = [self._signature.name(slot) for slot in self._signature.slots]
            found = self._judge.find_roles(self._options, self._placement.split, names)
            self._roles[label] = self._state.layout, found
        return self._roles[label][1]

    @property
    def _may_donate(self) -> bool:
        return self._donates or self._calls < _CALLS_IN_DOUBT

    def _keep_old_leaves(self, plan: StepPlan) -> None:
        """Makes the live leaves outlast the call."""
        self._state.leaves = copy_at_risk(self._state.leaves, self._may_donate)

    def _with_outputs(
        self, attempt: JaxAttempt, outputs: CallOutputs, plan: StepPlan
    ) -> JaxAttempt:
        leaves = outputs.leaves
        if plan.lr_scale != 1 and attempt.roles.weights:
            leaves = self._backed_off(outputs, attempt.roles.weights, plan.lr_scale)
        return attempt._replace(
            layout=outputs.layout,
            leaves=leaves,
            loss=outputs.loss,
            loss_is_guessed=self._loss_is_guessed,
        )

    def _backed_off(self, outputs: CallOutputs, weights: list[int], scale: float) -> list[Leaf]:
        """The new leaves, with the weights moved only `scale` of the way."""
        state = self._state
        if not state.intact:
            return outputs.leaves
        layout = outputs.layout
        if layout is not state.layout:
            weights = [layout.names.index(state.layout.names[i]) for i in weights]
        old = layout.arrange(state.layout, state.leaves, outputs.leaves)
        return scale_update(old, outputs.leaves, weights, scale)

    def _review_first_call(self, given: list[Leaf], outputs: CallOutputs) -> None:
        self._loss_is_guessed = is_guessed(self._options.loss, outputs.others)
        if self._loss_is_guessed:
            log.info("The number that %s returns is taken for its loss (`loss=`).", self._name)
        if all(map(is_, outputs.leaves, given)) and not self._results.states:
            log.warning(
                "%s neither changes its NNX objects nor returns their state, so the guard sees no "
                "update to check. Wrap the function that makes the update, and use nnx.jit.",
                self._name,
            )

    def _read_outputs(self, inputs: CallInputs, old: list[Leaf], returned: Any) -> CallOutputs:
        found = self._results
        placement = self._placement
        if not found.settled:
            arguments = self._signature.arguments(inputs.args, inputs.kwargs)
            before = placement.split(self._state.tree(old))
            found.find(returned, arguments, before, whole=placement.paths is None)
        results = found.unpack(returned)
        states = found.new_states(results, inputs.states)
        layout, leaves = self._flatten_new_state(placement.merge(states, old))
        others = found.others(results)
        loss = find_loss(self._options.loss, results, others, self._state.checker)
        return CallOutputs(returned, results, states, others, layout, leaves, loss)

    def _flatten_new_state(self, tree: PyTree) -> tuple[StateLayout, list[Leaf]]:
        """The new state may have more leaves than the old, as when a None has become an array."""
        old = self._state.layout
        leaves, structure = jax.tree.flatten(tree)
        if structure == old.structure and (self._calls or [*map(shape_of, leaves)] == old.shapes):
            return old, leaves
        layout = StateLayout(tree, self._state.checker)
        if problem := old.find_mismatch(layout):
            raise ValueError(
                f"What the step returns does not fit its state: {problem}. Say where the state is "
                "with `state_argnums=` and `state_outnums=`."
            )
        return layout, leaves

    def _hand_out(self, call: Call, outcome: Outcome) -> Any:
        """What the call returned, with the live leaves as its state.

        After an error, every other number is NaN.
        """
        inputs = call.inputs
        outputs = None if outcome == "raised" else call.outputs
        if outputs and self._state.leaves is outputs.leaves:
            result, states = outputs.returned, outputs.states
        else:
            results = outputs.results if outputs else self._results.blank()
            carried = {} if outcome == "kept" else self._put_back(inputs, results)
            states = self._with_live_leaves((outputs or inputs).states)
            result = self._results.pack(results, states, carried)
        self._placement.hand_out(self._results.states, states)
        if not self._calls:
            self._unguarded.note_returned(result)
            self._judge.unseen.idle_steps -= 1
        self._calls += 1
        return result

    def _put_back(self, inputs: CallInputs, results: list[Any] | None) -> dict[KeyPath, PyTree]:
        """Refills all NNX objects, and gives what should replace carried arguments in `results`."""
        self._state.fill_objects()
        self._refill_objects(inputs)
        carried = {} if self._calls else self._unguarded.probably_carried(inputs)
        return carried | self._unguarded.put_back(inputs, results)

    def _refill_objects(self, inputs: CallInputs) -> None:
        if self._signature.has_nnx and self._state.intact:
            self._with_live_leaves(inputs.states)

    def _with_live_leaves(self, states: list[PyTree]) -> list[PyTree]:
        """`states` with the live leaves in them. NNX objects are updated in place."""
        live = self._placement.split(self._state.tree())
        return pytree.fill(states, live) if self._signature.has_nnx else live

    def _call_again(
        self, inputs: CallInputs, leaves: list[Leaf], batch: PyTree
    ) -> tuple[CallInputs, CallOutputs]:
        """Within a rerun: the call on other leaves and another batch, with NNX objects cloned."""
        states = self._placement.split(self._state.tree(leaves))
        others = copy_of(inputs.unguarded_values)
        if self._signature.has_nnx:
            clones = nnx.clone((inputs.states, inputs.unguarded))
            states, others = pytree.fill(clones, (states, others))
        inputs = self._signature.join(inputs._replace(states=states, unguarded=others, batch=batch))
        return inputs, self._read_outputs(inputs, leaves, self._fn(*inputs.args, **inputs.kwargs))

    def _step_again(
        self, inputs: CallInputs, leaves: list[Leaf], batch: PyTree
    ) -> tuple[list[Leaf], Leaf]:
        _, outputs = self._call_again(inputs, leaves, batch)
        return outputs.leaves, outputs.loss
