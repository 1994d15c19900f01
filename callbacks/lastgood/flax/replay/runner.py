"""Runs a failed JAX step again: whole, op by op, or compiled with a flag on every operation."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np
from jax.errors import JaxRuntimeError
from jax.extend.core import ClosedJaxpr

from lastgood.core.errors import CannotRerun
from lastgood.core.incident import BadTensor, Phase, listed
from lastgood.core.pickling import Pickler
from lastgood.diagnosis.budget import Budget
from lastgood.diagnosis.experiments import Change, FillNaN, StateChange, WeightPeak
from lastgood.diagnosis.layout import Substitutes
from lastgood.diagnosis.provenance import HARMLESS, Cause
from lastgood.diagnosis.raised import describe as describe_error
from lastgood.diagnosis.replay import CannotTrace, Diagnosis, Replay
from lastgood.diagnosis.trail import Trail
from lastgood.flax import _compat, pytree
from lastgood.flax.capture import copy_at_risk, from_host, to_host
from lastgood.flax.inventory import JaxInventory
from lastgood.flax.leaves import (
    Leaf,
    is_deleted,
    is_float,
    is_key,
    local_nbytes,
    local_part,
    local_suspects,
    pick,
    replaced,
    shape_of,
)
from lastgood.flax.replay import changes, locations
from lastgood.flax.replay.evaluator import Evaluator, LabelledValue, traced
from lastgood.flax.replay.interpreter import Interpreter, host_values
from lastgood.flax.replay.locations import EquationLocator, Scope
from lastgood.flax.rerun import JaxAttempt, PureStep
from lastgood.runtime.distributed import Communicator
from lastgood.storage.schema import FORMAT

SAVED_CALL = "pickled"  # in a saved batch: all of it, with its structure, for `rerun`

_MIN_LENT = 2**16  # bytes of one leaf


class JaxReplay(Replay):
    """A failed JAX step. With several processes, all of them replay it together.

    If the attempt is no `update`, but any function's, its results take the place of the new state.

    Attributes:
        lends_state: There is no room for a copy, so a run is given the large live leaves to donate.
            They come back from the host.
    """

    def __init__(
        self,
        attempt: JaxAttempt,
        state: JaxInventory,
        comm: Communicator,
        bad: Sequence[BadTensor],
        update: bool = True,
    ) -> None:
        names = {tensor.name for tensor in bad}
        self.collective = comm.world_size > 1
        self.trace_only = False
        self.lends_state = False
        self._loss_is_bad = "loss" in names
        self._comm = comm
        self._attempt = attempt
        self._window = attempt.window
        self._state = state
        self._batch = attempt.batch
        self._bad = [i for i, name in enumerate(attempt.layout.names) if name in names]
        self._error = describe_error(attempt.error) if attempt.error else None
        if self._error and isinstance(attempt.error, FloatingPointError):
            self.origin = self._error.origin  # JAX raises that at the very operation
        self._sinks_are_loss = self._loss_is_bad or self._error is not None
        # Only a trace can tell a bad gradient from a bad update, since both show in the state.
        self._known_phase: Phase | None = None
        if self._sinks_are_loss:
            self._known_phase = "forward"
        elif any(name.endswith(".grad") for name in names):
            self._known_phase = "backward"
        self._saw_numpyro = False
        self._draws = False
        self._is_update = update
        self._has_loss = True
        self._pmap_shapes: set[tuple[int, ...]] = set()

    @property
    def phase(self) -> Phase:
        return self._known_phase or ("update" if self._is_update else "forward")

    def fails(self, substitutes: Substitutes) -> bool:
        return self._fails_from(self._state.leaves, substitutes)

    def passes_with(self, change: Change, budget: Budget) -> bool | None:
        if isinstance(change, StateChange):
            leaves = changes.changed_leaves(change, self._state)
            return None if leaves is None else not self._fails_from(leaves, {})
        if not changes.can_make(change, self._draws):
            return None
        evaluator = changes.ChangedEquations(change, budget, self._locator())
        loss_only = isinstance(change, FillNaN) and self._loss_is_bad
        with locations.naming_sample_sites() if self._saw_numpyro else nullcontext():
            failed = self._raises_or(partial(self._evaluate, evaluator, loss_only), traces=True)
        return not failed if evaluator.applied and not (failed and evaluator.inexact) else None

    def weight_peaks(self) -> list[WeightPeak]:
        return changes.weight_peaks(self._state)

    def trace(self, budget: Budget, unwritten: float = HARMLESS) -> Trail | None:
        cause = self._cause(budget, unwritten)
        if cause and self._saw_numpyro:
            with locations.naming_sample_sites():
                cause = self._cause(budget, unwritten) or cause
        shapes = map(shape_of, jax.tree.leaves(self._batch.get()))
        self.device_axis = not self._pmap_shapes.isdisjoint(shapes)
        if cause is None:
            return None
        is_backward = not self._known_phase and any(link.backward for link in cause.chain())
        return Trail(cause, "backward" if is_backward else self.phase)

    def trace_compiled(self, budget: Budget) -> Cause | None:
        """The first operation that is bad when compiled and not otherwise, if flags keep it so."""
        with self._window.retrace() as step:
            program, inputs = self._program(step, self._sinks_are_loss)
            if not program.eqns:
                return None
            evaluator = changes.FlaggedEquations()
            # The constants become arguments, or XLA would fold the whole step away.
            operands = program.consts, [jnp.asarray(array) for array in inputs.values()]
            compiled, failed = jax.jit(partial(evaluator.flags, program))(*operands)
            budget.check()
            op_by_op, _ = evaluator.flags(program, *operands)
        differing = np.flatnonzero(np.asarray(compiled) & ~np.asarray(op_by_op))
        if not failed or not len(differing):
            return None
        return Cause(self._locator().locate(*evaluator.order[differing[0]]), float("nan"), "")

    def for_this_rank(self, diagnosis: Diagnosis) -> Diagnosis:
        if self.collective and diagnosis.origin:
            own = self._batch.local_rows()
            each = {shape[1] for shape in self._pmap_shapes if len(shape) > 1}
            if self.device_axis and len(each) == 1:
                count = each.pop()
                own = [device * count + row for device in own for row in range(count)]
            rows = tuple(own.index(row) for row in diagnosis.origin.rows or () if row in own)
            diagnosis.began_here = bool(rows)
            diagnosis.origin = replace(
                diagnosis.origin, rows=rows or (None if own else diagnosis.origin.rows)
            )
        return diagnosis

    def save(self, file: BinaryIO) -> None:
        state = self._state
        advancing = self._attempt.roles.advancing
        streams = {f"state.{state.layout.names[i]}": state.leaves[i] for i in advancing}
        words = {n: jax.random.key_data(v) if is_key(v) else v for n, v in streams.items()}
        arrays = self._batch.arrays(own=True) | {name: local_part(v) for name, v in words.items()}
        # A batch may hold anything, such as a closure over a file.
        with suppress(Exception):
            content = io.BytesIO()
            Pickler(content).dump(jax.tree.map(local_part, self._batch.get()))
            arrays[SAVED_CALL] = np.frombuffer(content.getvalue(), np.uint8)
        np.savez(file, format=FORMAT, **arrays)  # type: ignore[arg-type]

    def _fails_from(self, leaves: list[Leaf], substitutes: Substitutes) -> bool:
        batch = self._batch.with_substitutes(substitutes, copied=True)

        def run(step: PureStep) -> bool:
            new, loss = jax.block_until_ready(step(old, batch))
            self._has_loss = loss is not None
            return any(self._comm.all_gather(self._is_bad(leaves, new, loss)))

        with self._donatable(leaves) as old:
            failed = self._raises_or(run)
        if not failed and self._window.not_rewound:
            self.inexact = (
                f"{listed(self._window.not_rewound)} could not be put back to before the step"
            )
        return failed

    @contextmanager
    def _donatable(self, leaves: list[Leaf]) -> Iterator[list[Leaf]]:
        state = self._state
        large = [i for i, leaf in enumerate(leaves) if self.lends_state and _is_large(leaf)]
        on_host = {i: to_host(leaves[i]) for i in large if leaves[i] is state.leaves[i]}
        copies = copy_at_risk(replaced(leaves, large, [None] * len(large)), self._attempt.donates)
        try:
            yield replaced(copies, large, pick(leaves, large))
        finally:
            lent = [i for i in on_host if is_deleted(state.leaves[i])]
            if lent:
                state.redo.clear()
                state.leaves = replaced(state.leaves, lent, [from_host(on_host[i]) for i in lent])

    def _raises_or(self, fails: Callable[[PureStep], bool], traces: bool = False) -> bool:
        """Whether a rerun raises the step's own error again, or else what it returns."""
        try:
            with self._window.retrace() if traces else self._window.rerun() as step:
                return fails(step)
        except CannotRerun:
            raise
        except Exception as error:
            if not (self._error and isinstance(error, (self._error.site.kind, JaxRuntimeError))):
                raise
            return True

    def _is_bad(self, old: list[Leaf], new: list[Leaf], loss: Leaf) -> bool:
        lost = [] if loss is None else local_suspects("loss", loss)
        layout = self._attempt.layout
        checked = layout.suspects(new) if new and layout.names else []
        skipped = layout.records and len(new) == len(old) and layout.records.read(old, new)
        return bool(self._state.checker.find_bad(lost + checked) or skipped)

    def _evaluate(self, evaluator: Evaluator, loss_only: bool, step: PureStep) -> bool:
        """Whether the step fails under `evaluator`."""

        def outputs() -> tuple[list[Leaf], Leaf]:
            new, loss = self._run(step, {})
            return [] if loss_only else new, loss

        closed, rebuild = traced(outputs)
        program = closed if self._error else _compat.without_dead_code(closed)
        results = evaluator.run(program, [], Scope())
        return self._is_bad(self._state.leaves, *rebuild([result.array for result in results]))

    def _locator(self) -> EquationLocator:
        hidden = not self._sinks_are_loss
        return EquationLocator(self._run.__code__, pytree.nnx_objects(self._attempt.states), hidden)

    def _cause(self, budget: Budget, unwritten: float) -> Cause | None:
        cause = self._interpret(budget, unwritten, loss=self._sinks_are_loss)
        if cause and cause.constant and self._sinks_are_loss and self._bad:
            # A check of the support writes -Inf over the NaN, which then shows in the gradient.
            hidden = self._interpret(budget, unwritten, loss=False)
            return hidden if hidden and not hidden.chain()[0].constant else cause
        return cause

    def _interpret(self, budget: Budget, unwritten: float, loss: bool) -> Cause | None:
        locator = self._locator()
        captured = self._window.captured_arrays()
        interpreter = Interpreter(locator, budget, captured, not self._has_loss, unwritten)
        cause = None
        with self._window.retrace() as step:
            program, inputs = self._program(step, loss)
            values = [interpreter.input(name, array) for name, array in inputs.items()]
            try:
                results = interpreter.run(program, values, Scope())
                cause = interpreter.find_cause(results)
            except (RuntimeError, ValueError):
                if not self._error:
                    raise
                _compat.forget_failed_effects()
            else:
                if not (cause or self._error) and _were_not_traced(program, results):
                    raise CannotTrace("it computes outside of JAX's tracing")
        if self._error:
            cause = cause or interpreter.refused or interpreter.last_tested
        elif not loss:
            cause = interpreter.hidden_by_optimizer or cause
        self._saw_numpyro |= locator.saw_numpyro
        self.narrow = interpreter.narrow
        self.elements = interpreter.elements
        self._draws = interpreter.draws
        made = cause and cause.chain()[0].location
        self.moved_by = "the optimizer" if made and made.call in interpreter.after_update else None
        self._pmap_shapes = interpreter.pmap_shapes
        # A metric beside the loss may be NaN for a reason of its own.
        for in_loss in interpreter.bad_losses:
            if cause and _share_a_source(cause, in_loss):
                self._known_phase = "forward"
                return in_loss
        return cause

    def _program(self, step: PureStep, loss: bool) -> tuple[ClosedJaxpr, dict[str, Leaf]]:
        """The part of the step that leads to the loss, or to the bad leaves, and its arguments.

        These are the batch's arrays that are bad, by name. All else is closed over, so static
        arguments need no handling.
        """
        batch = dict(pytree.named(self._batch.get()))
        bad_names = frozenset().union(*self._comm.all_gather(self._batch.nonfinite()))
        inputs = {name: batch[name] for name in sorted(bad_names)}

        def sinks(given: dict[str, Leaf]) -> list[Leaf]:
            new, value = self._run(step, given)
            evidence = self._attempt.layout.records.evidence
            return jax.tree.leaves(value) if loss else pick(new, [*self._bad, *evidence])

        closed = jax.make_jaxpr(sinks)(inputs)
        # A loss that the step does not return is dead code.
        whole = self._error or not self._has_loss
        return closed if whole else _compat.without_dead_code(closed), inputs

    def _run(self, step: PureStep, substitutes: dict[str, Any]) -> tuple[list[Leaf], Leaf]:
        """Under a trace. Its frame marks where the step begins."""
        # What the trace does not catch runs at once, and may donate them.
        with jax.ensure_compile_time_eval():
            is_safe = self.lends_state and self._window.is_compiled()
            old = copy_at_risk(self._state.leaves, self._attempt.donates and not is_safe)
        return step(old, self._batch.with_substitutes(substitutes))


def _is_large(leaf: Leaf) -> bool:
    return isinstance(leaf, jax.Array) and is_float(leaf) and local_nbytes(leaf) >= _MIN_LENT


def _were_not_traced(program: ClosedJaxpr, results: Sequence[LabelledValue]) -> bool:
    """Whether the results came into the jaxpr as constants, though no operation made them bad."""
    floats = (host_values(result.array) for result in results if is_float(result.array))
    return not (program.eqns and all(np.isfinite(values).all() for values in floats))


def _share_a_source(cause: Cause, other: Cause) -> bool:
    """Whether they began in one value, or in one call and its derivative."""
    roots = cause.chain()[0], other.chain()[0]
    calls = [root.location.call if root.location else root.input for root in roots]
    return calls[0] == calls[1]
