"""A step whose verdict is read only once the next one is under way, so the device never waits."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from lastgood.flax.batch import JaxBatch
from lastgood.flax.checks import kernels
from lastgood.flax.checks.kernels import Squares
from lastgood.flax.extra import LoopPosition
from lastgood.flax.leaves import Leaf
from lastgood.flax.replay import raised
from lastgood.flax.step import device_verdict
from lastgood.flax.step.attempt import JaxAttempt
from lastgood.flax.step.backup import DeviceCopy
from lastgood.flax.step.call import Call, CallInputs
from lastgood.flax.step.options import StepOptions
from lastgood.flax.step.signature import StepSignature
from lastgood.flax.step.step_guard import JaxStepGuard
from lastgood.flax.step.wrapped import WrappedStep

_CALLS_IN_TIME = 2  # the first calls may still change the state's types


class PendingStep(NamedTuple):
    """A step whose verdict is still on the device.

    Attributes:
        before, after: The leaves that it began with, and those that it returned.
        position: Where the loop was in its data.
    """

    step: "LateStep"
    call: Call
    attempt: JaxAttempt
    before: list[Leaf]
    after: list[Leaf]
    looks_bad: jax.Array
    squares: Squares
    position: LoopPosition


@dataclass
class LateVerdicts:
    """The one pending step of a guard, whichever of its functions made it."""

    pending: PendingStep | None = None

    def catch_up(self) -> None:
        pending = self.pending
        if pending:
            self.pending = None
            pending.step.finish(pending)


class LateStep(WrappedStep):
    """A wrapped step for `late=True`. The device keeps the old state if the new one looks bad.

    The host then makes that step again in the usual way, and the one after it too.
    """

    judges_in_time = False

    def __init__(
        self,
        fn: Callable[..., Any],
        signature: StepSignature,
        options: StepOptions,
        guard: JaxStepGuard,
        verdicts: LateVerdicts,
    ) -> None:
        super().__init__(fn, signature, options, guard, DeviceCopy(guard))
        self._verdicts = verdicts

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state = self._state
        earlier = self._verdicts.pending
        if self._calls < _CALLS_IN_TIME or self._unguarded.any_carried:
            if earlier is None:
                return super().__call__(args, kwargs)
            inputs = self._inputs(args, kwargs)
            return self._call_in_time(inputs, self._leaves_of(inputs), earlier)

        with ExitStack() as held_signals:
            inputs, plan, given = self._begin(self._inputs(args, kwargs))
            try:
                pending = self._launch_verdict(self._call(inputs, plan, given, held_signals))
            except BaseException as error:
                self._backup.after_step(given)
                self._refill_objects(inputs)
                if not raised.is_worth_testing(error, JaxBatch(lambda: inputs.batch)):
                    raise
                pending = None
            before = state.leaves
            self._verdicts.pending = None
            if pending and (earlier is None or self._accept_if_healthy(earlier)):
                state.leaves = pending.after
                self._verdicts.pending = pending
                return self._result(pending.call, healthy=True)
        self._unguarded.put_back(inputs, None)
        return self._call_in_time(inputs, before, earlier)

    def finish(self, pending: PendingStep) -> None:
        """Reads the verdict on the step that gave the live leaves, and repeats it if it was bad."""
        if not self._accept_if_healthy(pending):
            self._unguarded.put_back(pending.call.inputs, None)
            held = self._state.held  # the loop is not given what the repeat returns
            with self._guard.at(pending.position):
                self._call_on(pending.call.inputs, pending.before)
            self._state.held = held

    def _launch_verdict(self, call: Call) -> PendingStep | None:
        state = self._state
        if call.outputs.layout is not state.layout:
            return None
        old = state.leaves
        new = self._backup.scale_update(call, self._roles)
        squares = state.layout.squares(new, self._guard.checked_loss(call.outputs.loss))
        limits = device_verdict.limits_of(call.plan)
        reader = state.stats_reader(state.layout)
        bad = device_verdict.looks_bad(state.layout, reader, squares, limits, self._roles, old, new)
        advancing = set(self._roles.advancing)
        undone = [i for i, a in enumerate(new) if isinstance(a, jax.Array) and i not in advancing]
        after = kernels.old_if_bad(bad, old, new, undone)
        attempt = self._attempt(call.inputs, new, None)
        return PendingStep(self, call, attempt, old, after, bad, squares, self._guard.position())

    def _accept_if_healthy(self, pending: PendingStep) -> bool:
        guard = self._guard
        try:
            bad, squares = jax.device_get((pending.looks_bad, pending.squares))
        except (RuntimeError, ValueError):
            return False  # the step has raised on the device, and will again when it is repeated
        reader = self._state.stats_reader(self._state.layout)
        stats = reader.stats(np.asarray(squares))
        # The device's limits were set before the step ahead of it was accepted.
        if bad or guard.run.plan().rules_out(stats):
            return False
        with guard.run.signals, guard.at(pending.position):
            guard.accept(pending.attempt, reader, squares, stats, stats)
            guard.checkpoint_boundary()
        return True

    def _call_in_time(
        self, inputs: CallInputs, leaves: list[Leaf], earlier: PendingStep | None
    ) -> Any:
        """Finishes the step before, and makes this one from its outcome with no late verdict."""
        state = self._state
        if earlier:
            state.leaves = earlier.after
            # What the user's loop has changed since that step stays changed.
            passed_on = earlier.after if self._signature.has_nnx else self._leaves_of(inputs)
            state.leaves = leaves
            self._verdicts.pending = None
            earlier.step.finish(earlier)
            leaves = [
                settled if was is returned else own
                for settled, own, was, returned in zip(
                    state.leaves, leaves, passed_on, earlier.after, strict=True
                )
            ]
        return self._call_on(inputs, leaves)

    def _call_on(self, inputs: CallInputs, leaves: list[Leaf]) -> Any:
        """Makes a call as an ordinary wrapped step, with `leaves` as its state."""
        self._state.leaves = leaves
        self._state.fill_objects()
        inputs = self._signature.join(inputs._replace(states=self._with_live_leaves(inputs.states)))
        return super().__call__(inputs.args, inputs.kwargs)

    def _leaves_of(self, inputs: CallInputs) -> list[Leaf]:
        return jax.tree.leaves(self._placement.merge(inputs.states))
