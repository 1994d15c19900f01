"""A step whose verdict is read only once the next one is under way, so the device never waits."""

import math
from collections.abc import Callable
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import jax

from lastgood.core.errors import CannotRerun
from lastgood.flax import pytree
from lastgood.flax.arguments import CallInputs
from lastgood.flax.capture import copy_at_risk, old_if_bad
from lastgood.flax.check import DeviceCheck, limits_of, looks_bad
from lastgood.flax.judge import LateVerdict, Outcome
from lastgood.flax.leaves import Leaf, any_deleted, array_positions, pick, replaced
from lastgood.flax.results import with_values_kept
from lastgood.flax.step import Call, WrappedStep

_CALLS_IN_TIME = 2  # the first calls may still change the state's types


class _PendingStep(NamedTuple):
    """A step whose verdict is still on the device.

    Attributes:
        before, edited: The leaves that it began with, and those of them that the loop had replaced.
        undone: The positions at which the loop was given the old leaves, if it `looks_bad`.
        cursor, sources: Where the loop was in its data, and the states of its `extra`.
    """

    call: Call
    before: list[Leaf]
    edited: set[int]
    undone: list[int]
    looks_bad: jax.Array
    check: DeviceCheck
    cursor: tuple[int, int]
    sources: dict[str, Any]


class LateStep(WrappedStep):
    """A wrapped step for `late=True`. The device keeps the old state if the new one looks bad.

    The host judges that step in the usual way, during the next. Only if it goes on from another
    state than the device did, as after a rollback, is the next step made again.
    """

    _calls_in_time: float = _CALLS_IN_TIME

    def _end(self, call: Call) -> Any:
        error = call.attempt.error
        is_interrupted = error and not isinstance(error, Exception)
        judge = self._judge
        if judge.pending and not (is_interrupted and judge.pending.has_copy):
            stands = judge.catch_up(partial(self._take_back, call.inputs))
            if is_interrupted and not stands:
                raise error  # type: ignore[misc]
            if not stands:
                self._repeat(call)
                return self._finish(call)
        in_time = self._calls < self._calls_in_time or self._unguarded.any_carried
        in_time |= judge.run.deaths.has_suspects or judge.undo.low_memory
        in_time |= judge.loop_work.awaits_verdict
        if error or in_time or call.attempt.layout is not self._state.layout:
            return self._finish(call)
        if call.spared and not self._may_lose_result(call):
            return self._finish(call)
        return self._leave_pending(call)

    def _may_lose_result(self, call: Call) -> bool:
        """Whether the next step may donate it, since the hook has checked it and nothing is due."""
        run = self._judge.run
        is_needed = run.collapses.is_due or run.due.is_anything_due(steps_ahead=1)
        return not is_needed and self._judge.with_check_planned(call.attempt).checked is not None

    def _settle(self, pending: _PendingStep, take_back: Callable[[], None]) -> bool:
        judge = self._judge
        inputs = pending.call.inputs
        with judge.run.signals, judge.cursor.at(pending.cursor):
            try:
                outcome, stands = self._judge_pending(pending)
                if not stands:
                    take_back()
                    self._refill_objects(inputs)
                    if outcome != "kept":
                        self._put_back(inputs, None)
                # A loop that works ahead has by now put its work for the next step into the state.
                is_ahead = judge.loop_work.works_ahead and not judge.run.state.last_incident
                judge.end_step(pending.sources, self._state.intact and not is_ahead)
            except BaseException:
                take_back()
                raise
        return stands

    def _judge_pending(self, pending: _PendingStep) -> tuple[Outcome, bool]:
        """What the loop has changed since stays changed, but for weights that are rolled back."""
        state = self._state
        attempt = pending.call.attempt
        try:
            is_flagged, check = jax.device_get((pending.looks_bad, pending.check))
        except (RuntimeError, ValueError):
            is_flagged, check = True, None  # the step has raised there, as `judge` will find
        undone = pending.undone if is_flagged else []
        chosen = replaced(attempt.leaves, undone, pick(pending.before, undone))
        layout, live, edited = state.layout, state.leaves, state.edited
        state.layout, state.leaves, state.edited = attempt.layout, pending.before, pending.edited
        if not any_deleted(attempt.leaves):
            outcome = self._judge.judge(attempt, None if is_flagged else check)
        elif is_flagged or self._judge.run.state.monitor.collapsed:
            outcome = self._judge.judge_remade(attempt)
        else:
            state.leaves = attempt.leaves
            self._judge.accept(attempt, check.squares, probes=False)
            outcome = "kept"
        is_whole = outcome == "kept" or (
            outcome == "rejected" and not (pending.call.inputs.unguarded or any_deleted(live))
        )
        stands = is_whole and all(map(is_, state.leaves, chosen))
        if not stands:
            incident = self._judge.run.state.last_incident
            if incident and incident.action == "rollback":
                edited = {
                    i for i in edited if not state.is_trained(layout.names[i], layout.shapes[i])
                }
            settled = layout.arrange(state.layout, state.leaves, live)
            live = replaced(settled, [*edited], pick(live, [*edited]))
        state.layout, state.leaves, state.edited = layout, live, edited
        return outcome, stands

    def _take_back(self, inputs: CallInputs) -> None:
        """Gives the NNX objects of a call the values that it is to begin with."""
        self._refill_objects(inputs)
        pytree.fill(inputs.unguarded, inputs.unguarded_values)

    def _leave_pending(self, call: Call) -> Any:
        """Starts the check, and hands out the leaves that the device chooses by it."""
        judge = self._judge
        state = self._state
        attempt = call.attempt = judge.with_check_planned(call.attempt)
        old, new = state.leaves, attempt.leaves
        reader = state.stats_reader(state.layout, attempt.checked)
        check = state.layout.check(
            old, new, attempt.loss, attempt.roles.loss_scales, reader.checked
        )
        bad = looks_bad(reader, check, limits_of(call.plan))
        arrays = sorted(set(array_positions(new)).difference(call.spared))
        undone = sorted(set(arrays).difference(attempt.roles.advancing))
        position = judge.cursor.position, judge.extra.capture()
        pending = _PendingStep(call, old, state.edited, undone, bad, check, *position)
        judge.pending = LateVerdict(partial(self._settle, pending), has_copy=not call.spared)
        # These arrays are new ones, so the next step cannot donate those that are yet to be judged.
        state.leaves = old_if_bad(bad, replaced(new, undone, pick(old, undone)), new, arrays)
        state.edited = set()
        if call.spared:
            state.redo.leads_to(state.leaves)
        return self._hand_out(call, "kept")

    def _repeat(self, call: Call) -> None:
        """Makes a call again from the live leaves. Its Python has had its effect the first time."""
        state = self._state
        inputs = with_values_kept(call.inputs)
        state.redo.clear()
        call.attempt = call.attempt._replace(
            recover=None, checked=None, layout=state.layout, loss=None
        )
        attempt = call.attempt._replace(leaves=[], error=None)
        try:
            with attempt.window.rerun():
                batch = attempt.batch.with_substitutes({}, copied=True)
                clones, outputs = self._call_again(inputs, copy_at_risk(state.leaves), batch)
        except CannotRerun as why:
            return self._leave_out(call, str(why))
        except Exception as error:
            if call.outputs:  # it may have donated its batch, or an array in its closure
                return self._leave_out(call, f"running it again has raised {error!r:.200}")
            call.inputs, call.attempt = inputs, attempt._replace(error=error)
            return None
        if self._signature.has_nnx:
            pytree.fill(inputs.unguarded, pytree.plain(clones.unguarded))
            # The loop goes on with its own objects, which are yet to get these leaves.
            pairs = zip(outputs.states, clones.states, inputs.states, strict=True)
            outputs = outputs._replace(
                states=[own if new is clone else new for new, clone, own in pairs]
            )
        attempt = self._with_outputs(attempt, outputs, self._judge.run.plan())
        call.inputs, call.outputs = inputs, outputs
        call.attempt = attempt._replace(leaves=list(attempt.leaves))
        return None

    def _leave_out(self, call: Call, why: str) -> None:
        """For a call that began from a state that has not stood, and that cannot be made again."""
        self._calls_in_time = math.inf
        self._judge.run.journal.record_warning(
            f"the update of the next step is left out, since that began from another state and "
            f"{why}. From now on each verdict is read at once"
        )
        attempt = call.attempt
        advancing = attempt.leaves and attempt.roles.advancing
        leaves = replaced(self._state.leaves, advancing, pick(attempt.leaves, advancing))
        call.attempt = attempt._replace(leaves=leaves)
