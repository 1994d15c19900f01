"""Runs a failed JAX step again: whole, op by op, or compiled with a flag on every operation."""

import io
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np
from jax.errors import JaxRuntimeError
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from lastgood.core.batch import Arrays
from lastgood.core.incident import BadTensor, Phase
from lastgood.core.pickling import Pickler
from lastgood.diagnosis import experiments
from lastgood.diagnosis.experiments import (
    Change,
    FillNaN,
    FromSnapshot,
    Nudge,
    ResetWeights,
    WeightPeak,
    Widen,
)
from lastgood.diagnosis.layout import Substitutes
from lastgood.diagnosis.provenance import Cause, Deadline, Provenance
from lastgood.diagnosis.raised import RaisedError
from lastgood.diagnosis.replay import Diagnosis, Replay
from lastgood.flax import _compat, host_copy, pytree
from lastgood.flax.batch import JaxBatch
from lastgood.flax.checks import kernels
from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.leaves import (
    Leaf,
    is_float,
    is_key,
    local_part,
    local_suspects,
    shape_of,
    sharding_of,
)
from lastgood.flax.pytree import PyTree
from lastgood.flax.replay import _compat as replay_compat
from lastgood.flax.replay import changes, locations
from lastgood.flax.replay.evaluator import LabelledValue
from lastgood.flax.replay.interpreter import Interpreter, host_values
from lastgood.flax.replay.locations import EquationLocator, Scope
from lastgood.flax.state import JaxState
from lastgood.runtime.distributed import Communicator
from lastgood.storage.schema import FORMAT

# The step as a function of the state's leaves and a batch. It gives the new leaves and the loss.
PureStep = Callable[[list[Leaf], PyTree], tuple[list[Leaf], Leaf]]

SAVED_CALL = "pickled"  # in a saved batch: all of it, with its structure, for `rerun`


class JaxReplay(Replay):
    """A failed JAX step. With several processes, all of them replay it together.

    `layout` is the new state's, and `streams` are the positions of the random streams. If it is
    no `update`, but any function, then its results take the place of the new state.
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
        update: bool = True,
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
        self._is_update = update
        self._has_loss = True
        self._found_loss = False
        self._pmap_shapes: set[tuple[int, ...]] = set()

    @property
    def phase(self) -> Phase:
        # Only a trace can tell a bad gradient from a bad update, since both show in the state.
        if self._loss_is_bad or self._error or self._found_loss:
            return "forward"
        return "backward" if self._gradient_is_bad else "update"

    def fails(self, substitutes: Substitutes) -> bool:
        return self._fails_from(self._state.leaves, substitutes)

    def fails_with(self, change: Change, deadline: Deadline) -> bool | None:
        if isinstance(change, FromSnapshot | ResetWeights):
            leaves = self._changed_leaves(change)
            return None if leaves is None else self._fails_from(leaves, {})
        evaluator: changes.ChangedEquations
        if isinstance(change, Nudge | FillNaN):
            evaluator = changes.ChangedCallEquations(deadline, self._locator(), change)
        elif change == Widen("float32"):
            evaluator = changes.WidenedEquations(deadline)
        else:
            return None  # tracing has rounded the step's constants to float32
        loss_only = isinstance(change, FillNaN) and self._loss_is_bad
        with locations.naming_sample_sites() if self._saw_numpyro else nullcontext():
            failed = self._raises_or(lambda: self._evaluate(evaluator, loss_only))
        return failed if evaluator.applied and not (failed and evaluator.inexact) else None

    def weight_peaks(self) -> list[WeightPeak]:
        state = self._state
        weights = {norm.name for norm in state.weight_norms()}
        peaks = []
        for name, leaf in zip(state.layout.names, state.leaves, strict=True):
            if name in weights and jnp.size(leaf) and not jnp.iscomplexobj(leaf):
                values = host_values(leaf)
                peak = max(float(values.min()), float(values.max()), key=abs)
                peaks.append(WeightPeak(name, str(jnp.result_type(leaf)), peak))
        return peaks

    def trace(self, deadline: Deadline) -> tuple[Cause, Phase] | None:
        cause = self._cause(deadline)
        if cause and self._saw_numpyro:
            with locations.naming_sample_sites():
                cause = self._cause(deadline) or cause
        shapes = map(shape_of, jax.tree.leaves(self._batch.get()))
        self.device_axis = not self._pmap_shapes.isdisjoint(shapes)
        if cause is None:
            return None
        if self.phase != "update":
            return cause, self.phase
        if any(link.backward for link in cause.chain()):
            return cause, "backward"
        return cause, "update" if self._is_update else "forward"

    def trace_compiled(self, deadline: Deadline) -> Cause | None:
        """The first operation that is bad when compiled and not otherwise, if flags keep it so."""
        program, arguments = self._program(self._sinks_are_loss)
        if not program.eqns:
            return None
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
        streams = {f"state.{state.layout.names[i]}": state.leaves[i] for i in self._streams}
        words = {n: jax.random.key_data(v) if is_key(v) else v for n, v in streams.items()}
        arrays = self._batch.arrays(own=True) | {name: local_part(v) for name, v in words.items()}
        # A batch may hold anything, such as a closure over a file.
        with suppress(Exception):
            content = io.BytesIO()
            Pickler(content).dump(jax.tree.map(local_part, self._batch.get()))
            arrays[SAVED_CALL] = np.frombuffer(content.getvalue(), np.uint8)
        np.savez(file, format=FORMAT, **arrays)  # type: ignore[arg-type]

    @property
    def _sinks_are_loss(self) -> bool:
        return bool(self._loss_is_bad or self._error)

    def _fails_from(self, leaves: list[Leaf], substitutes: Substitutes) -> bool:
        old = kernels.copy_at_risk(leaves, donated=True)
        batch = self._batch.with_substitutes(substitutes, copied=True)

        def run() -> bool:
            new, loss = jax.block_until_ready(self._step(old, batch))
            self._has_loss = loss is not None
            return any(self._comm.all_gather(self._is_bad(leaves, new, loss)))

        return self._raises_or(run)

    def _raises_or(self, fails: Callable[[], bool]) -> bool:
        """Whether a run raises the step's own error again, or else what it returns."""
        try:
            with replay_compat.quiet_callbacks():
                return fails()
        except Exception as error:
            if not (self._error and isinstance(error, (self._error.site.kind, JaxRuntimeError))):
                raise
            _compat.forget_failed_effects()
            return True

    def _is_bad(self, old: list[Leaf], new: list[Leaf], loss: Leaf) -> bool:
        lost = [] if loss is None else local_suspects("loss", loss)
        checked = self._layout.suspects(new) if new and self._layout.names else []
        records = self._layout.records
        skipped = records and len(new) == len(old) and records.any_skipped(old, new)
        return bool(self._state.checker.find_bad(lost + checked) or skipped)

    def _changed_leaves(self, change: FromSnapshot | ResetWeights) -> list[Leaf] | None:
        """Counters and random keys stay as they are."""
        state = self._state
        leaves = list(state.leaves)
        if isinstance(change, FromSnapshot):
            layout, copies = change.state
            if layout.names != state.layout.names:
                return None
            pairs = zip(leaves, copies, strict=True)
            return [host_copy.from_host(old) if is_float(now) else now for now, old in pairs]
        for position in map(state.layout.names.index, change.names):
            leaf = leaves[position]
            dtype = jnp.result_type(leaf)
            values = experiments.reset(host_values(leaf), str(dtype)).astype(dtype)
            leaves[position] = jax.device_put(values, sharding_of(leaf))
        return leaves

    def _evaluate(self, evaluator: changes.ChangedEquations, loss_only: bool) -> bool:
        """Whether the step fails under `evaluator`."""
        outputs: list[Leaf] = []

        def traced() -> list[Leaf]:
            new, loss = self._run({})
            outputs[:] = [loss] if loss_only else [loss, *new]
            return [output for output in outputs if isinstance(output, jax.core.Tracer)]

        closed = jax.make_jaxpr(traced)()
        program = closed if self._error else _compat.without_dead_code(closed)
        results = iter(evaluator.run(program, [], Scope()))
        loss, *new = [next(results).array if isinstance(o, jax.core.Tracer) else o for o in outputs]
        return self._is_bad(self._state.leaves, new, loss)

    def _locator(self) -> EquationLocator:
        hidden = not self._sinks_are_loss
        return EquationLocator(self._run.__code__, self._state.step_objects, hidden)

    def _cause(self, deadline: Deadline) -> Cause | None:
        cause = self._interpret(deadline, loss=self._sinks_are_loss)
        if cause and cause.constant and self._sinks_are_loss and self._bad:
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
        interpreter = Interpreter(provenance, locator, deadline, finds_losses=not self._has_loss)
        try:
            with replay_compat.quiet_callbacks():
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
        self.narrow = interpreter.narrow
        self._pmap_shapes = interpreter.pmap_shapes
        # A metric beside the loss may be NaN for a reason of its own.
        for in_loss in interpreter.bad_losses:
            if cause and _share_a_source(cause, in_loss):
                self._found_loss = True
                return in_loss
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
        # A loss that the step does not return is dead code.
        whole = self._error or not self._has_loss
        program = closed if whole else _compat.without_dead_code(closed)
        return program, [jnp.asarray(array) for array in inputs]

    def _run(self, substitutes: dict[str, Any]) -> tuple[list[Leaf], Leaf]:
        """Under a trace. Its frame marks where the step begins."""
        old = kernels.copy_at_risk(self._state.leaves, donated=False)
        return self._step(old, self._batch.with_substitutes(substitutes))

    def _sinks(self, given: Sequence[Any], loss: bool) -> list[Any]:
        new, value = self._run(dict(zip(self._bad_inputs, given, strict=True)))
        if loss:
            return jax.tree.leaves(value)
        return [new[i] for i in (*self._bad, *self._layout.records.evidence)]


def _share_a_source(cause: Cause, other: Cause) -> bool:
    """Whether they began in one value, or in one call and its derivative."""
    roots = cause.chain()[0], other.chain()[0]
    calls = [root.location.call if root.location else root.input for root in roots]
    return calls[0] == calls[1]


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
