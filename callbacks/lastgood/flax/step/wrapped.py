"""A wrapped step: the user's function runs untouched, and the host picks a state to keep."""

import logging
import operator
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import jax

from lastgood.flax import pytree
from lastgood.flax.batch import JaxBatch
from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.leaves import Leaf, shape_of
from lastgood.flax.pytree import KeyPath, PyTree
from lastgood.flax.roles import LeafRoles
from lastgood.flax.step import unguarded
from lastgood.flax.step.attempt import JaxAttempt, StepResult
from lastgood.flax.step.backup import DeviceCopy
from lastgood.flax.step.call import Call, CallInputs, CallOutputs
from lastgood.flax.step.losses import find_loss, is_guessed
from lastgood.flax.step.options import StepOptions
from lastgood.flax.step.placement import Placement
from lastgood.flax.step.results import StepResults
from lastgood.flax.step.signature import StepSignature
from lastgood.flax.step.step_guard import JaxStepGuard
from lastgood.runtime.verdict import StepPlan

log = logging.getLogger("lastgood")


class WrappedStep:
    """One function given to `Guard.wrap`. Each call is one attempt."""

    judges_in_time = True

    def __init__(
        self,
        fn: Callable[..., Any],
        signature: StepSignature,
        options: StepOptions,
        guard: JaxStepGuard,
        backup: DeviceCopy,
    ) -> None:
        self._fn = fn
        self._name = guard.name_step(fn)
        self._signature = signature
        self._options = options
        self._guard = guard
        self._state = guard.state
        self._backup = backup
        self._placement = Placement(guard.state, signature)
        self._results = StepResults(signature)
        self._unguarded = unguarded.UnguardedArguments(signature, self._results)
        self._calls = 0
        guard.unseen.idle_steps += 1
        self._loss_is_guessed = False
        self._roles = LeafRoles([], [], [])
        self._known_roles: dict[str, tuple[StateLayout, LeafRoles]] = {}

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        guard = self._guard
        with ExitStack() as held_signals:
            inputs, plan, given = self._begin(self._inputs(args, kwargs))
            try:
                call = self._call(inputs, plan, given, held_signals)
                new = self._backup.scale_update(call, self._roles)
                attempt = self._attempt(inputs, new, call.outputs.others)
                step = StepResult(attempt, call.outputs.layout, new, call.outputs.loss)
                reading = guard.read(step)
            except BaseException as error:
                self._backup.after_step(given)
                self._refill_objects(inputs)
                held_signals.enter_context(guard.run.signals)
                if not guard.reject_error(error, self._attempt(inputs, [], None)):
                    raise
                result = self._result_of_error(inputs)
            else:
                healthy = guard.judge(step, reading)
                if healthy:
                    guard.spare_buffers = call.reusable
                result = self._result(call, healthy)
            if not self._calls:
                self._unguarded.note_returned(result)
                guard.unseen.idle_steps -= 1
            self._calls += 1
            guard.checkpoint_boundary()
        return result

    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallInputs:
        unseen = self._guard.unseen
        if unseen:
            unseen.take_back()
        if not self._calls:
            self._placement.find(args, kwargs)
        elif self._calls == 1:
            self._unguarded.find_carried(self._signature.arguments(args, kwargs))
        inputs = self._placement.follow(self._signature.split(args, kwargs))
        if unseen:
            unseen.note_call(self._placement.positions())
        return inputs

    def _begin(self, inputs: CallInputs) -> tuple[CallInputs, StepPlan, list[Leaf]]:
        """Makes the call's state the live one, and returns its leaves with the step's plan."""
        state = self._state
        placement = self._placement
        known = state.leaves
        plan = self._guard.begin(placement.merge(inputs.states), first_call=not self._calls)
        if self.judges_in_time:
            self._guard.loop_work.before_step(any(map(operator.is_not, known, state.leaves)))
        layout, self._roles = self._known_roles.get(placement.label, (None, self._roles))
        if layout is not state.layout:
            names = [self._signature.name(slot) for slot in self._signature.slots]
            self._roles = self._guard.find_roles(self._options, placement.split, names)
            self._known_roles[placement.label] = state.layout, self._roles
        if self._calls == 1:
            state.layout.plan_check(state.leaves)  # a Python 0 has become an array by now
        if inputs.unguarded:
            inputs = inputs._replace(unguarded_values=unguarded.copy_of(inputs.unguarded))
        return inputs, plan, state.leaves

    def _call(
        self, inputs: CallInputs, plan: StepPlan, given: list[Leaf], held_signals: ExitStack
    ) -> Call:
        """Calls the user's function. From when it returns, `held_signals` holds the signals."""
        reusable = self._backup.before_step(given, plan.lr_scale)
        returned = self._fn(*inputs.args, **inputs.kwargs)
        held_signals.enter_context(self._guard.run.signals)
        self._backup.after_step(given)
        outputs = self._read_outputs(inputs, self._state.leaves, returned)
        if not self._calls:
            self._review_first_call(given, outputs)
        return Call(inputs, outputs, plan, reusable)

    def _review_first_call(self, given: list[Leaf], outputs: CallOutputs) -> None:
        self._loss_is_guessed = is_guessed(self._options.loss, outputs.others)
        if self._loss_is_guessed:
            log.info("The number that %s returns is taken for its loss (`loss=`).", self._name)
        unchanged = all(new is old for new, old in zip(outputs.leaves, given, strict=False))
        if unchanged and not self._results.states:
            log.warning(
                "%s neither changes its NNX objects nor returns their state, so the guard sees no "
                "update to check. Wrap the function that makes the update, and use nnx.jit.",
                self._name,
            )

    def _attempt(self, inputs: CallInputs, new: list[Leaf], others: Any) -> JaxAttempt:
        """`new` and `others` are what the call gave, if it returned."""
        batch = inputs.batch
        return JaxAttempt(
            self._name + self._placement.label,
            self._roles,
            JaxBatch(lambda: batch),
            partial(self._run_again, inputs),
            self._loss_is_guessed,
            inputs.states,
            self._calls > 0,
            self._backup.recovery(inputs, new, others, self._roles, self._redo),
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
        loss = find_loss(self._options.loss, results, others)
        return CallOutputs(returned, results, states, others, layout, leaves, loss)

    def _flatten_new_state(self, tree: PyTree) -> tuple[StateLayout, list[Leaf]]:
        """The new state may have more leaves than the old, as when a None has become an array."""
        old = self._state.layout
        leaves, structure = jax.tree.flatten(tree)
        if structure == old.structure and (self._calls or [*map(shape_of, leaves)] == old.shapes):
            return old, leaves
        layout = StateLayout(tree, self._guard.checker)
        problem = old.find_mismatch(layout)
        if problem:
            raise ValueError(
                f"What the step returns does not fit its state: {problem}. Say where the state is "
                "with `state_argnums=` and `state_outnums=`."
            )
        return layout, leaves

    def _result(self, call: Call, healthy: bool) -> Any:
        """What the call returned, with the live leaves as its state."""
        outputs = call.outputs
        self._placement.hand_out(self._results.states, outputs.states)
        if self._state.leaves is outputs.leaves:
            return outputs.returned
        replaced = {} if healthy else self._put_back(call.inputs, outputs.results)
        states = self._with_live_leaves(outputs.states)
        return self._results.pack(outputs.results, states, replaced)

    def _result_of_error(self, inputs: CallInputs) -> Any:
        """The live state, with NaN for every other number."""
        results = self._results.blank()
        replaced = self._put_back(inputs, results)
        states = self._with_live_leaves(inputs.states)
        self._placement.hand_out(self._results.states, states)
        return self._results.pack(results, states, replaced)

    def _put_back(self, inputs: CallInputs, results: list[Any]) -> dict[KeyPath, PyTree]:
        self._state.fill_objects()
        self._refill_objects(inputs)
        replaced = {} if self._calls else self._unguarded.probably_carried(inputs)
        return replaced | self._unguarded.put_back(inputs, results)

    def _refill_objects(self, inputs: CallInputs) -> None:
        if self._signature.has_nnx and self._state.intact:
            self._with_live_leaves(inputs.states)

    def _with_live_leaves(self, states: list[PyTree]) -> list[PyTree]:
        """`states` with the live leaves in them. NNX objects are updated in place."""
        live = self._placement.split(self._state.tree())
        return pytree.fill(states, live) if self._signature.has_nnx else live

    def _run_again(
        self, inputs: CallInputs, leaves: list[Leaf], batch: PyTree
    ) -> tuple[list[Leaf], Leaf]:
        """Makes a call again on other leaves and another batch, with NNX objects cloned."""
        states = self._placement.split(self._state.tree(leaves))
        others: list[PyTree] = []
        if self._signature.has_nnx:
            states, others = unguarded.clones_of(inputs, states)
        elif inputs.unguarded:
            others = unguarded.copy_of(inputs.unguarded_values)
        inputs = self._signature.join(inputs._replace(states=states, unguarded=others, batch=batch))
        outputs = self._read_outputs(inputs, leaves, self._fn(*inputs.args, **inputs.kwargs))
        return outputs.leaves, outputs.loss

    def _redo(self, inputs: CallInputs, leaves: list[Leaf]) -> list[Leaf]:
        new, _ = self._run_again(inputs, leaves, inputs.batch)
        return new
