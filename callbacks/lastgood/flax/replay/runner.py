"""Runs a failed JAX step again: whole, op by op, or compiled with a flag on every operation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal
from jax.interpreters.partial_eval import dce_jaxpr

from lastgood.core.incident import BadTensor, Phase
from lastgood.diagnosis.diagnoser import Diagnosis
from lastgood.diagnosis.provenance import Cause, Deadline, Provenance
from lastgood.diagnosis.rows import Arrays
from lastgood.flax import pytree
from lastgood.flax.batch import JaxBatch
from lastgood.flax.checks import kernels
from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.leaves import is_float, is_key, own_part, own_suspects
from lastgood.flax.replay import locations
from lastgood.flax.replay.interpreter import CALLS, Interpreter, Value, bind, host, opened
from lastgood.flax.replay.locations import EquationLocator, Scope
from lastgood.flax.state import JaxState

FORMAT = 1

# The step as a function of the state's leaves and a batch. It gives the new leaves and the loss.
Pure = Callable[[list[Any], Any], tuple[list[Any], Any]]


class JaxReplay:
    def __init__(
        self,
        pure: Pure,
        live: JaxState,
        layout: StateLayout,
        batch: JaxBatch,
        bad: Sequence[BadTensor],
        streams: Sequence[int],
    ) -> None:
        """`layout` is the new state's, and `streams` are the positions of the random streams."""
        names = {tensor.name for tensor in bad}
        # Only a trace can tell a bad gradient from a bad update, since both show in the state.
        self.phase: Phase = "forward" if "loss" in names else "update"
        self.shared, self.once = live.run.team.size > 1, False
        self._pure = pure
        self._live = live
        self._layout = layout
        self._batch = batch
        self._bad = [i for i, name in enumerate(layout.names) if name in names]
        self._streams = streams
        self._dirty: Arrays = {}
        self._saw_numpyro = False

    def fails(self, substitutes: Arrays) -> bool:
        old = kernels.spared(self._live.leaves, donated=True)
        new, loss = self._pure(old, self._batch.substituted(substitutes, copied=True))
        lost = [] if loss is None else own_suspects("loss", loss)
        run = self._live.run
        return any(run.team.gather(bool(run.rules.judge(lost + self._layout.suspects(new)))))

    def own_rows(self, arrays: Arrays) -> Arrays:
        return arrays

    def trace(self, deadline: Deadline) -> tuple[Cause, Phase] | None:
        cause = self._cause(deadline)
        if cause and self._saw_numpyro:
            with locations.naming_sample_sites():
                cause = self._cause(deadline) or cause
        if cause is None:
            return None
        backward = self.phase == "update" and any(link.backward for link in cause.chain())
        return cause, "backward" if backward else self.phase

    def narrow(self, deadline: Deadline) -> Cause | None:
        """The first operation that is bad when compiled and not otherwise, if flags keep it so."""
        program, arguments = self._program(self.phase == "forward")
        order: list[tuple[Any, Scope]] = []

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
        return Cause(self._sites().place(*order[differing[0]]), float("nan"), "")

    def localized(self, finding: Diagnosis) -> Diagnosis:
        if self.shared and finding.origin:
            own = self._batch.own_rows()
            rows = tuple(own.index(row) for row in finding.origin.rows or () if row in own)
            finding.began_here = bool(rows)
            finding.origin = replace(
                finding.origin, rows=rows or (None if own else finding.origin.rows)
            )
        return finding

    def save(self, file: BinaryIO) -> None:
        live = self._live
        streams = {f"state.{live.layout.names[i]}": live.leaves[i] for i in self._streams}
        words = {n: jax.random.key_data(v) if is_key(v) else v for n, v in streams.items()}
        arrays = self._batch.arrays(own=True) | {name: own_part(v) for name, v in words.items()}
        np.savez(file, format=FORMAT, **arrays)  # type: ignore[arg-type]

    def _sites(self) -> EquationLocator:
        return EquationLocator(self._sinks.__code__, self._live.objects, self.phase != "forward")

    def _cause(self, deadline: Deadline) -> Cause | None:
        cause = self._follow(deadline, loss=self.phase == "forward")
        if cause and cause.constant and self.phase == "forward" and self._bad:
            # A check of the support writes -Inf over the NaN, which then shows in the gradient.
            hidden = self._follow(deadline, loss=False)
            return hidden if hidden and not hidden.chain()[0].constant else cause
        return cause

    def _follow(self, deadline: Deadline, loss: bool) -> Cause | None:
        program, arguments = self._program(loss)
        causes, places = Provenance(), self._sites()
        labels = [causes.of_input(name, values) for name, values in self._dirty.items()]
        values = list(map(Value, arguments, labels))
        interpreter = Interpreter(causes, places, deadline)
        cause = interpreter.behind(interpreter.run(program, values, Scope()))
        self._saw_numpyro |= places.saw_numpyro
        return cause

    def _program(self, loss: bool) -> tuple[Any, list[Any]]:
        """The part of the step that leads to the loss, or to the bad leaves, and its arguments.

        These are the batch's arrays that are bad. All else is closed over, so
        static arguments need no handling.
        """
        batch = dict(pytree.named(self._batch.get()))
        dirty = frozenset().union(*self._live.run.team.gather(self._batch.nonfinite()))
        self._dirty = {name: host(batch[name]) for name in sorted(dirty)}
        inputs = [batch[name] for name in self._dirty]
        closed = jax.make_jaxpr(lambda *given: self._sinks(given, loss))(*inputs)
        needed, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars), instantiate=True)
        return ClosedJaxpr(needed, closed.consts), [jnp.asarray(array) for array in inputs]

    def _sinks(self, given: Sequence[Any], loss: bool) -> list[Any]:
        batch = self._batch.substituted(dict(zip(self._dirty, given, strict=True)))
        old = kernels.spared(self._live.leaves, donated=False)
        new, value = self._pure(old, batch)
        return [value] if loss else [new[i] for i in self._bad]


def _flagging(
    jaxpr: Any,
    constants: Sequence[Any],
    arguments: Sequence[Any],
    scope: Scope,
    order: list[Any],
    flags: list[Any],
) -> list[Any]:
    """Evaluates `jaxpr`, and appends to `flags` whether each operation's results are bad."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in (eqn for eqn in jaxpr.eqns if eqn.outvars):
        if equation.primitive.name in CALLS:
            inner = opened(equation.params[CALLS[equation.primitive.name]])
            results = _flagging(*inner, read(equation.invars), scope.inside(equation), order, flags)
        else:
            results = bind(equation, read(equation.invars))
            for result in filter(is_float, results):
                order.append((equation, scope))
                flags.append(~jnp.isfinite(result).all())
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)
