"""Runs a failed JAX step again: whole, op by op, or compiled with a flag on every operation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from lastgood.core.incident import BadTensor, Phase
from lastgood.diagnosis.diagnoser import Diagnosis, Replay
from lastgood.diagnosis.provenance import Cause, Deadline, Provenance
from lastgood.diagnosis.raised import RaisedError
from lastgood.diagnosis.rows import Arrays
from lastgood.flax import _compat, pytree
from lastgood.flax.batch import JaxBatch
from lastgood.flax.checks import kernels
from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.leaves import Leaf, is_float, is_key, local_part, local_suspects
from lastgood.flax.pytree import PyTree
from lastgood.flax.replay import locations
from lastgood.flax.replay.interpreter import Interpreter, LabelledValue, host_values
from lastgood.flax.replay.locations import EquationLocator, Scope
from lastgood.flax.state import JaxState
from lastgood.runtime.distributed import Communicator
from lastgood.storage.schema import FORMAT

# The step as a function of the state's leaves and a batch. It gives the new leaves and the loss.
PureStep = Callable[[list[Leaf], PyTree], tuple[list[Leaf], Leaf]]


class JaxReplay(Replay):
    """A failed JAX step. With several processes, all of them replay it together.

    `layout` is the new state's, and `streams` are the positions of the random streams.
    """

    def __init__(
        self,
        step: PureStep,
        state: JaxState,
        comm: Communicator,
        layout: StateLayout,
        batch: JaxBatch,
        bad: Sequence[BadTensor],
        streams: Sequence[int],
        error: RaisedError | None = None,
    ) -> None:
        names = {tensor.name for tensor in bad}
        self.collective = comm.world_size > 1
        self.trace_only = False
        self._loss_is_bad = "loss" in names
        self._comm = comm
        self._step = step
        self._state = state
        self._layout = layout
        self._batch = batch
        self._bad = [i for i, name in enumerate(layout.names) if name in names]
        self._streams = streams
        self._error = error
        self._gradient_is_bad = any(name.endswith(".grad") for name in names)
        self._bad_inputs: Arrays = {}
        self._saw_numpyro = False

    @property
    def phase(self) -> Phase:
        # Only a trace can tell a bad gradient from a bad update, since both show in the state.
        if self._loss_is_bad or self._error:
            return "forward"
        return "backward" if self._gradient_is_bad else "update"

    def fails(self, substitutes: Arrays) -> bool:
        old = kernels.copy_at_risk(self._state.leaves, donated=True)
        batch = self._batch.with_substitutes(substitutes, copied=True)
        try:
            new, loss = jax.block_until_ready(self._step(old, batch))
        except Exception as error:
            if not (self._error and isinstance(error, self._error.site.kind)):
                raise
            _compat.forget_failed_effects()
            return True
        lost = [] if loss is None else local_suspects("loss", loss)
        bad = self._state.checker.find_bad(lost + self._layout.suspects(new))
        records = self._layout.records
        comparable = records and len(new) == len(old)
        skipped = comparable and records.any_skipped(self._state.leaves, new)
        return any(self._comm.all_gather(bool(bad or skipped)))

    def trace(self, deadline: Deadline) -> tuple[Cause, Phase] | None:
        cause = self._cause(deadline)
        if cause and self._saw_numpyro:
            with locations.naming_sample_sites():
                cause = self._cause(deadline) or cause
        if cause is None:
            return None
        backward = self.phase == "update" and any(link.backward for link in cause.chain())
        return cause, "backward" if backward else self.phase

    def trace_compiled(self, deadline: Deadline) -> Cause | None:
        """The first operation that is bad when compiled and not otherwise, if flags keep it so."""
        program, arguments = self._program(self.phase == "forward")
        order: list[tuple[JaxprEqn, Scope]] = []

        # The constants become arguments, or XLA would fold the whole step away.
        def flagged(constants: Any, *arguments: Any) -> Any:
            order.clear()
            flags: list[Any] = []
            results = _flagging(program.jaxpr, constants, arguments, Scope(), order, flags)
            return jnp.stack(flags), jnp.stack([~jnp.isfinite(r).all() for r in results]).any()

        compiled, failed = jax.jit(flagged)(program.consts, *arguments)
        deadline.check()
        differing = np.flatnonzero(
            np.asarray(compiled) & ~np.asarray(flagged(program.consts, *arguments)[0])
        )
        if not failed or not len(differing):
            return None
        return Cause(self._locator().locate(*order[differing[0]]), float("nan"), "")

    def for_this_rank(self, diagnosis: Diagnosis) -> Diagnosis:
        if self.collective and diagnosis.origin:
            own = self._batch.local_rows()
            rows = tuple(own.index(row) for row in diagnosis.origin.rows or () if row in own)
            diagnosis.began_here = bool(rows)
            diagnosis.origin = replace(
                diagnosis.origin, rows=rows or (None if own else diagnosis.origin.rows)
            )
        return diagnosis

    def save(self, file: BinaryIO) -> None:
        state = self._state
        streams = {f"state.{state.layout.names[i]}": state.leaves[i] for i in self._streams}
        words = {n: jax.random.key_data(v) if is_key(v) else v for n, v in streams.items()}
        arrays = self._batch.arrays(own=True) | {name: local_part(v) for name, v in words.items()}
        np.savez(file, format=FORMAT, **arrays)  # type: ignore[arg-type]

    def _locator(self) -> EquationLocator:
        return EquationLocator(
            self._sinks.__code__, self._state.step_objects, self.phase != "forward"
        )

    def _cause(self, deadline: Deadline) -> Cause | None:
        cause = self._interpret(deadline, loss=self.phase == "forward")
        if cause and cause.constant and self.phase == "forward" and self._bad:
            # A check of the support writes -Inf over the NaN, which then shows in the gradient.
            hidden = self._interpret(deadline, loss=False)
            return hidden if hidden and not hidden.chain()[0].constant else cause
        return cause

    def _interpret(self, deadline: Deadline, loss: bool) -> Cause | None:
        program, arguments = self._program(loss)
        provenance = Provenance()
        locator = self._locator()
        labels = [provenance.label_input(name, values) for name, values in self._bad_inputs.items()]
        values = list(map(LabelledValue, arguments, labels))
        interpreter = Interpreter(provenance, locator, deadline)
        try:
            cause = interpreter.find_cause(interpreter.run(program, values, Scope()))
        except (RuntimeError, ValueError):
            if not self._error:
                raise
            _compat.forget_failed_effects()
            cause = None
        if self._error:
            cause = cause or interpreter.last_tested
        elif not loss:
            cause = interpreter.hidden_by_optimizer or cause
        self._saw_numpyro |= locator.saw_numpyro
        return cause

    def _program(self, loss: bool) -> tuple[ClosedJaxpr, list[jax.Array]]:
        """The part of the step that leads to the loss, or to the bad leaves, and its arguments.

        These are the batch's arrays that are bad. All else is closed over, so
        static arguments need no handling.
        """
        batch = dict(pytree.named(self._batch.get()))
        bad_names = frozenset().union(*self._comm.all_gather(self._batch.nonfinite()))
        self._bad_inputs = {name: host_values(batch[name]) for name in sorted(bad_names)}
        inputs = [batch[name] for name in self._bad_inputs]
        closed = jax.make_jaxpr(lambda *given: self._sinks(given, loss))(*inputs)
        program = closed if self._error else _compat.without_dead_code(closed)
        return program, [jnp.asarray(array) for array in inputs]

    def _sinks(self, given: Sequence[Any], loss: bool) -> list[Any]:
        batch = self._batch.with_substitutes(dict(zip(self._bad_inputs, given, strict=True)))
        old = kernels.copy_at_risk(self._state.leaves, donated=False)
        new, value = self._step(old, batch)
        if loss:
            return jax.tree.leaves(value)
        return [new[i] for i in (*self._bad, *self._layout.records.evidence)]


def _flagging(
    jaxpr: Jaxpr,
    constants: Sequence[Any],
    arguments: Sequence[Any],
    scope: Scope,
    order: list[tuple[JaxprEqn, Scope]],
    flags: list[Any],
) -> list[Any]:
    """Evaluates `jaxpr`, and appends to `flags` whether each operation's results are bad."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in (eqn for eqn in jaxpr.eqns if eqn.outvars):
        body = _compat.called_body(equation)
        if body is not None:
            inner = _compat.open_jaxpr(body)
            results = _flagging(*inner, read(equation.invars), scope.inside(equation), order, flags)
        else:
            results = _compat.bind(equation, read(equation.invars))
            for result in filter(is_float, results):
                order.append((equation, scope))
                flags.append(~jnp.isfinite(result).all())
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)
