"""A wrapped step: the user's function runs untouched, and the host picks a state to keep."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import jax
from flax import nnx

from lastgood.flax import pytree
from lastgood.flax.arguments import CallInputs, Placement, StepSignature
from lastgood.flax.batch import JaxBatch
from lastgood.flax.check import StateLayout
from lastgood.flax.cover import Cover, StepCovers
from lastgood.flax.judge import JaxJudge, Outcome
from lastgood.flax.leaves import Leaf, any_deleted, is_deleted, shape_of
from lastgood.flax.loss import StepLoss, Totals
from lastgood.flax.pytree import KeyPath, PyTree
from lastgood.flax.rerun import JaxAttempt, JaxWindow
from lastgood.flax.results import StepResults, UnguardedArguments, copy_of, with_values_kept
from lastgood.flax.roles import LeafRoles, StepOptions
from lastgood.flax.transfers import transfers_allowed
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


@dataclass(slots=True)
class Call:
    """One call of the user's function. It has no `outputs` until it has returned.

    Attributes:
        given: The leaves that it is given.
        spared: The positions of those that it may donate, and of which there is no copy.
        totals: Those of the loss's metric, ahead of the call.
        step: The run's count of attempts, as the call begins.
    """

    inputs: CallInputs
    attempt: JaxAttempt
    plan: StepPlan
    given: list[Leaf]
    cover: Cover
    spared: list[int]
    totals: Totals
    step: int
    outputs: CallOutputs | None = None


class WrappedStep:
    """One function given to `Guard.wrap`. Each call is one attempt."""

    _loss: StepLoss  # from its first call on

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
        self._donated_batch: list[str] = []  # the names of such arguments
        self._obstacle: str | None = None  # to a rerun
        self._objects: list[PyTree] = []  # the latest states, if they hold NNX objects to clone
        self._known: dict[str, tuple[LeafRoles, StepCovers]] = {}  # by the placement's label
        judge.unseen.idle_steps += 1

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with transfers_allowed():
            call = self._prepare(*self._begin((*self._signature.bound, *args), kwargs))
        has_copy = self._donates or self._calls < _CALLS_IN_DOUBT
        try:
            return self._make(call)
        except Exception as error:
            may_repeat = self._state.intact and not (call.spared or self._obstacle)
            may_repeat &= has_copy and call.step == self._judge.run.state.step
            if not (may_repeat and self._judge.undo.gives_way(error)):
                raise
        with transfers_allowed():
            call = self._prepare(self._inputs_again(call), call.plan)
        return self._make(call)

    def _inputs_again(self, call: Call) -> CallInputs:
        """For a call that has run out of memory beside the copy, which it may now be given."""
        state = self._state
        pairs = zip(call.given, state.leaves, strict=True)
        state.leaves = [copy if is_deleted(own) else own for own, copy in pairs]
        call.attempt.window.starts[0].restore()
        inputs = call.inputs
        pytree.fill(inputs.unguarded, inputs.unguarded_values)
        states = self._with_live_leaves(inputs.states)
        return self._signature.join(inputs._replace(states=states, batch=call.attempt.batch.get()))

    def _make(self, call: Call) -> Any:
        signals = self._judge.run.signals
        with ExitStack() as held_signals:
            if call.spared and self._state.redo:
                held_signals.enter_context(signals)  # or a last save would have to redo those steps
            try:
                try:
                    returned = self._call(call)
                finally:
                    held_signals.enter_context(signals)
                    self._note_donation(call)
                    self._state.after_call()
                with transfers_allowed():
                    self._take_results(call, returned)
            except BaseException as error:
                call.attempt = call.attempt._replace(error=error)
            with transfers_allowed():
                self._log(call)
                return self._end(call)

    def _call(self, call: Call) -> Any:
        inputs, window = call.inputs, call.attempt.window
        args = inputs.args[len(self._signature.bound) :]
        if not window.care:
            return self._fn(*args, **inputs.kwargs)
        with window.taking_care():
            returned = self._fn(*args, **inputs.kwargs)
            jax.block_until_ready(pytree.plain((returned, inputs.states)))
            jax.effects_barrier()
        return returned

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
        tree = placement.merge(inputs.states)
        if not self._calls:
            self._loss = self._judge.find_loss(self._name, self._options, inputs.changed)
            if self._judge.adopt_replicas(tree):
                tree = state.tree()
                inputs = self._signature.join(inputs._replace(states=placement.split(tree)))
        plan = self._judge.begin(tree, first_call=not self._calls)
        if self._calls == 1:
            state.layout.plan_check(state.leaves)  # a Python 0 has become an array by now
        self._judge.loop_work.before_step(is_judged=not self._judge.pending)
        return with_values_kept(inputs), plan

    def _prepare(self, inputs: CallInputs, plan: StepPlan) -> Call:
        """Sees to it that the live leaves and the batch outlast the call."""
        state = self._state
        judge = self._judge
        given = state.leaves
        batch = inputs.batch
        if donated := [name for name in self._donated_batch if name in batch]:
            batch = batch | dict(zip(donated, copy_of([batch[n] for n in donated]), strict=True))
        roles, covers = self._find_roles()
        cover = covers.none if self._obstacle else covers.for_call(batch)
        may_donate = self._donates or self._calls < _CALLS_IN_DOUBT
        spared = judge.undo.keep(cover, roles, may_donate, plan.lr_scale != 1)
        judge.loop_work.keep_rest(spared, judge.undo.has_room)
        if self._signature.has_nnx:
            self._objects = inputs.states
        again = partial(self._step_again, self._signature.without_states(inputs))
        attempt = JaxAttempt(
            self._name + self._placement.label,
            roles,
            JaxWindow(state, self._signature.fn, again, batch),
            JaxBatch(batch.copy),
            inputs.states,
            state.layout,
            leaves=[],
            checked=cover.checked,
            has_returned=self._calls > 0,
        )
        attempt.window.care = judge.run.deaths.care()
        totals = self._loss.totals(inputs.changed)
        return Call(inputs, attempt, plan, given, cover, spared, totals, judge.run.state.step)

    def _note_donation(self, call: Call) -> None:
        window = call.attempt.window
        self._donates = self._donates or any_deleted(call.given)
        if self._calls < _CALLS_IN_DOUBT:
            batch = call.inputs.batch
            self._donated_batch = [n for n in batch if any_deleted(jax.tree.leaves(batch[n]))]
            with suppress(Exception):  # the walk may have met any object
                self._obstacle = self._obstacle or window.find_obstacle(call.inputs.changed)
        window.obstacle = self._obstacle

    def _take_results(self, call: Call, returned: Any) -> None:
        is_first = not self._calls
        outputs = self._read_outputs(
            call.inputs, self._state.leaves, returned, call.totals, is_first
        )
        if is_first and outputs.loss is None:
            self._judge.note_no_loss(self._name, self._options)
        if is_first and all(map(is_, outputs.leaves, call.given)) and not self._results.states:
            log.warning(
                "%s neither changes its NNX objects nor returns their state, so the guard sees no "
                "update to check. Wrap the function that makes the update, and use nnx.jit.",
                self._name,
            )
        attempt = self._with_outputs(call.attempt, outputs, call.plan)
        if not is_first and outputs.layout is self._state.layout:
            self._find_roles()[1].trace_if_new(attempt)
        call.outputs, call.attempt = outputs, attempt

    def _log(self, call: Call) -> None:
        """Notes the way to bring back the leaves that it has donated, and that were not copied."""
        if not self._donates:
            self._state.redo.close()
            call.attempt, call.spared = call.attempt._replace(donates=False), []
        elif call.spared:
            others = call.outputs and call.outputs.others
            call.attempt = self._judge.undo.log(call.attempt, call.cover, others)

    def _end(self, call: Call) -> Any:
        return self._finish(call)

    def _finish(self, call: Call) -> Any:
        """Judges a call and ends its step. Returns what the loop is to go on with."""
        try:
            outcome = self._judge.judge(self._judge.with_check_planned(call.attempt))
        except BaseException:
            self._refill_objects(call.inputs)
            raise
        if outcome == "raised" and call.attempt.error and not self._results.settled:
            # Nothing shows what the call would have returned. A resume goes on after it.
            self._refill_objects(call.inputs)
            self._judge.end_step()
            raise call.attempt.error
        result = self._hand_out(call, outcome)
        self._judge.end_step()
        return result

    def _find_roles(self) -> tuple[LeafRoles, StepCovers]:
        label = self._placement.label
        state = self._state
        if label not in self._known or self._known[label][1].layout is not state.layout:
            names = [self._signature.name(slot) for slot in self._signature.slots]
            roles = self._judge.find_roles(self._options, self._placement.split, names)
            taken = self._placement.positions()
            self._known[label] = roles, StepCovers(self._signature.fn, state, taken, roles.weights)
        return self._known[label]

    def _with_outputs(
        self, attempt: JaxAttempt, outputs: CallOutputs, plan: StepPlan
    ) -> JaxAttempt:
        leaves = outputs.leaves
        is_alike = outputs.layout is attempt.layout
        if plan.lr_scale != 1 and (weights := attempt.roles.weights):
            leaves = self._judge.undo.backed_off(outputs.layout, leaves, weights, plan.lr_scale)
        return attempt._replace(
            layout=outputs.layout,
            leaves=leaves,
            loss=outputs.loss,
            checked=attempt.checked if leaves is outputs.leaves and is_alike else None,
            loss_is_guessed=self._loss.is_guessed,
        )

    def _read_outputs(
        self,
        inputs: CallInputs,
        old: list[Leaf],
        returned: Any,
        totals: Totals,
        is_first: bool = False,
    ) -> CallOutputs:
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
        changed = [*states, *inputs.unguarded]
        if is_first:
            self._loss.review(others, totals, changed)
        loss = self._loss.read(results, others, totals, changed)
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
        if self._objects:
            self._objects = states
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
            clones = nnx.clone((self._objects, inputs.unguarded))
            states, others = pytree.fill(clones, (states, others))
        inputs = self._signature.join(inputs._replace(states=states, unguarded=others, batch=batch))
        totals = self._loss.totals(inputs.changed)
        returned = self._signature.fn(*inputs.args, **inputs.kwargs)
        return inputs, self._read_outputs(inputs, leaves, returned, totals)

    def _step_again(
        self, inputs: CallInputs, leaves: list[Leaf], batch: PyTree
    ) -> tuple[list[Leaf], Leaf]:
        _, outputs = self._call_again(inputs, leaves, batch)
        return outputs.leaves, outputs.loss
