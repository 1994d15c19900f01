"""Evaluates a jaxpr one primitive at a time, and labels the bad values that each gives."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from lastgood.diagnosis.provenance import (
    HARMLESS,
    Array,
    Cause,
    Deadline,
    Labels,
    Operation,
    Provenance,
)
from lastgood.flax import _compat
from lastgood.flax._compat import AnyJaxpr, ScanLoop, WhileLoop
from lastgood.flax.leaves import Leaf, as_suspect, is_float, to_numpy
from lastgood.flax.replay.locations import EquationLocator, Scope


class LabelledValue(NamedTuple):
    """An array, and the causes of its bad elements."""

    array: Leaf
    labels: Labels | None = None


class Interpreter:
    """Runs one replay, and passes each operation with a bad result to a `Provenance`.

    Attributes:
        hidden_by_optimizer: The cause of the first bad value that the hook or Optax has tested for.
        last_tested: That of the last one that any code has tested for.
    """

    def __init__(
        self, provenance: Provenance, locator: EquationLocator, deadline: Deadline
    ) -> None:
        self.hidden_by_optimizer: Cause | None = None
        self.last_tested: Cause | None = None
        self._provenance = provenance
        self._locator = locator
        self._deadline = deadline
        self._peaks: dict[Any, list[float]] = defaultdict(list)
        self._tested: dict[Any, Cause | None] = {}

    def find_cause(self, results: Sequence[LabelledValue]) -> Cause | None:
        """A line that tests for NaN and writes its own, as `checked` does, only passes it on."""
        cause = self._provenance.find_cause(
            [(host_values(r.array), r.labels) for r in results if is_float(r.array)]
        )
        if cause and cause.constant and cause.nan and cause.location:
            return self._tested.get(cause.location.frame) or cause
        return cause

    def run(
        self, body: AnyJaxpr, arguments: Sequence[LabelledValue], scope: Scope
    ) -> list[LabelledValue]:
        jaxpr, constants = _compat.open_jaxpr(body)
        values = dict(zip(jaxpr.constvars, map(LabelledValue, constants), strict=True))
        values.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Var | Literal) -> LabelledValue:
            return LabelledValue(atom.val) if isinstance(atom, Literal) else values[atom]

        last_use: dict[int, JaxprEqn | None] = {
            id(atom): eqn for eqn in jaxpr.eqns for atom in eqn.invars
        }
        last_use.update(dict.fromkeys(map(id, jaxpr.outvars)))
        # One with no results is there for its effect, such as a print, which must not repeat.
        for equation in (eqn for eqn in jaxpr.eqns if eqn.outvars):
            self._deadline.check()
            results = self._equation(equation, [read(atom) for atom in equation.invars], scope)
            values.update(zip(equation.outvars, results, strict=True))
            for atom in equation.invars:
                if not isinstance(atom, Literal) and last_use[id(atom)] is equation:
                    values.pop(atom, None)
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(
        self, equation: JaxprEqn, inputs: list[LabelledValue], scope: Scope
    ) -> list[LabelledValue]:
        if (body := _compat.called_body(equation)) is not None:
            return self.run(body, inputs, scope.inside(equation))
        if branches := _compat.cond_branches(equation):
            return self.run(branches[int(inputs[0].array)], inputs[1:], scope.inside(equation))
        if while_loop := _compat.as_while(equation):
            return self._while(equation, while_loop, inputs, scope)
        if (scan_loop := _compat.as_scan(equation)) and scan_loop.indices:
            return self._scan(equation, scan_loop, inputs, scope)
        return self._primitive(equation, inputs, scope)

    def _while(
        self, equation: JaxprEqn, loop: WhileLoop, inputs: list[LabelledValue], scope: Scope
    ) -> list[LabelledValue]:
        constants = loop.test_constants + loop.body_constants
        test_constants = inputs[: loop.test_constants]
        body_constants = inputs[loop.test_constants : constants]
        carry = inputs[constants:]
        iteration = 0
        while True:
            inner = scope.inside(equation, iteration)
            going = to_numpy(self.run(loop.test, test_constants + carry, inner)[0].array)
            if going.ndim:
                return self._primitive(equation, inputs, scope)  # under vmap, rows stop one by one
            if not going:
                return carry
            carry = self.run(loop.body, body_constants + carry, inner)
            iteration += 1

    def _scan(
        self, equation: JaxprEqn, loop: ScanLoop, inputs: list[LabelledValue], scope: Scope
    ) -> list[LabelledValue]:
        constants = inputs[: loop.constants]
        carry = inputs[loop.constants : loop.constants + loop.carried]
        scanned = inputs[loop.constants + loop.carried :]
        outputs = {}
        for index in loop.indices:
            row = [_row(value, index) for value in scanned]
            results = self.run(loop.body, constants + carry + row, scope.inside(equation, index))
            carry = results[: loop.carried]
            outputs[index] = results[loop.carried :]
        columns = zip(*(outputs[index] for index in sorted(outputs)), strict=True)
        return carry + [_stacked(column) for column in columns]

    def _primitive(
        self, equation: JaxprEqn, inputs: list[LabelledValue], scope: Scope
    ) -> list[LabelledValue]:
        arrays = [value.array for value in inputs]
        results = _compat.bind(equation, arrays)
        if equation.primitive.name in ("is_finite", "ne") and inputs[0].labels is not None:
            frame = self._locator.locate(equation, scope).frame
            cause = self._provenance.find_cause([(host_values(arrays[0]), inputs[0].labels)])
            self._tested.setdefault(frame, cause)
            self.last_tested = cause or self.last_tested
            if not self.hidden_by_optimizer and self._locator.is_in_optimizer(equation, scope):
                self.hidden_by_optimizer = cause
        floats = [i for i, result in enumerate(results) if is_float(result)]
        if not floats or equation.primitive.name.startswith("empty"):
            return [LabelledValue(result) for result in results]
        seen = [host_values(results[i]) for i in floats]
        key = self._locator.key(equation, scope)
        peak = max(map(_peak, seen))
        if peak < math.inf:
            self._peaks[key].append(peak)
            return [LabelledValue(result) for result in results]

        positions = [i for i, atom in enumerate(equation.invars) if _is_inexact(atom)]
        operation = Operation(
            self._locator.locate(equation, scope)._replace(history=tuple(self._peaks[key])),
            operands=[host_values(arrays[i]) for i in positions],
            labels=[inputs[i].labels for i in positions],
            scalars=(),
            results=seen,
            dtypes=[str(results[i].dtype) for i in floats],
            probe=partial(_probe, equation, arrays, positions, floats),
        )
        labels = dict(zip(floats, self._provenance.label_results(operation), strict=True))
        return [LabelledValue(result, labels.get(i)) for i, result in enumerate(results)]


def host_values(array: Leaf) -> Array:
    return as_suspect("", array).values


def _is_inexact(atom: Var | Literal) -> bool:
    return jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.inexact)


def _probe(
    equation: JaxprEqn,
    arrays: list[Any],
    positions: list[int],
    floats: list[int],
    masks: list[Array],
) -> list[Array]:
    if equation.effects or "callback" in equation.primitive.name:
        raise ValueError("It would act on the made-up operands.")
    given = list(arrays)
    for position, mask in zip(positions, masks, strict=True):
        dtype = getattr(equation.invars[position].aval, "dtype", None)
        given[position] = np.where(mask, np.float32("nan"), np.float32(HARMLESS)).astype(dtype)
    results = _compat.bind(equation, given)
    # XLA's maximum may drop a NaN, and it can never make a bad value of its own.
    passes_on = equation.primitive.name in ("reduce_max", "reduce_min")
    return [np.isnan(host_values(results[i])) | passes_on for i in floats]


def _peak(values: Array) -> float:
    """The greatest magnitude, and Inf for NaN."""
    parts = (values.real, values.imag) if np.iscomplexobj(values) else (values,)
    bounds = [abs(float(b)) for part in parts for b in (part.min(initial=0), part.max(initial=0))]
    return max(bounds) if all(map(math.isfinite, bounds)) else math.inf


def _row(value: LabelledValue, index: int) -> LabelledValue:
    labels = value.labels[index, ...] if isinstance(value.labels, np.ndarray) else value.labels
    return LabelledValue(jax.lax.dynamic_index_in_dim(value.array, index, keepdims=False), labels)


def _stacked(rows: Sequence[LabelledValue]) -> LabelledValue:
    # Through the host where that can be done: a stack of many arrays takes long to compile.
    arrays = [row.array for row in rows]
    keys = jnp.issubdtype(jax.typeof(arrays[0]).dtype, jax.dtypes.extended)
    array = jnp.stack(arrays) if keys else jnp.asarray(np.stack(arrays))
    if all(row.labels is None for row in rows):
        return LabelledValue(array)
    labels = [np.broadcast_to(-1 if r.labels is None else r.labels, array.shape[1:]) for r in rows]
    return LabelledValue(array, np.stack(labels).astype(np.int32))
