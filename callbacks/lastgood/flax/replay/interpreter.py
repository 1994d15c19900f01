"""Evaluates a jaxpr one primitive at a time, and labels the bad values that each gives."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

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
from lastgood.flax.leaves import is_float, suspect, whole
from lastgood.flax.replay.locations import EquationLocator, Scope

# The parameter that holds the body, for the primitives that only call one.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


class Value(NamedTuple):
    array: Any
    labels: Labels | None = None


class Interpreter:
    def __init__(self, causes: Provenance, sites: EquationLocator, deadline: Deadline) -> None:
        self._causes = causes
        self._sites = sites
        self._deadline = deadline
        self._peaks: dict[Any, list[float]] = defaultdict(list)
        self._tested: dict[Any, Cause | None] = {}

    def behind(self, results: Sequence[Value]) -> Cause | None:
        """A line that tests for NaN and writes its own, as `checked` does, only passes it on."""
        cause = self._causes.behind([(host(result.array), result.labels) for result in results])
        if cause and cause.constant and cause.nan and cause.place:
            return self._tested.get(cause.place.frame) or cause
        return cause

    def run(self, body: Any, arguments: Sequence[Value], scope: Scope) -> list[Value]:
        jaxpr, constants = opened(body)
        values = dict(zip(jaxpr.constvars, map(Value, constants), strict=True))
        values.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> Value:
            return Value(atom.val) if isinstance(atom, Literal) else values[atom]

        last_use = {id(atom): eqn for eqn in jaxpr.eqns for atom in eqn.invars}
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

    def _equation(self, equation: Any, inputs: list[Value], scope: Scope) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name in CALLS:
            return self.run(params[CALLS[name]], inputs, scope.inside(equation))
        if name == "cond":
            branch = params["branches"][int(inputs[0].array)]
            return self.run(branch, inputs[1:], scope.inside(equation))
        if name == "while":
            return self._while(equation, inputs, scope)
        if name == "scan" and params["length"]:
            return self._scan(equation, inputs, scope)
        return self._primitive(equation, inputs, scope)

    def _while(self, equation: Any, inputs: list[Value], scope: Scope) -> list[Value]:
        params = equation.params
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry, iteration = inputs[second:], 0
        while True:
            inner = scope.inside(equation, iteration)
            going = whole(self.run(params["cond_jaxpr"], inputs[:first] + carry, inner)[0].array)
            if going.ndim:
                return self._primitive(equation, inputs, scope)  # under vmap, rows stop one by one
            if not going:
                return carry
            carry = self.run(params["body_jaxpr"], inputs[first:second] + carry, inner)
            iteration += 1

    def _scan(self, equation: Any, inputs: list[Value], scope: Scope) -> list[Value]:
        params = equation.params
        fixed, carried = _compat.scan_counts(params)
        carry, outputs = inputs[fixed : fixed + carried], {}
        for index in range(params["length"])[:: -1 if params["reverse"] else 1]:
            row = [_row(value, index) for value in inputs[fixed + carried :]]
            results = self.run(
                params["jaxpr"], inputs[:fixed] + carry + row, scope.inside(equation, index)
            )
            carry, outputs[index] = results[:carried], results[carried:]
        columns = zip(*(outputs[index] for index in sorted(outputs)), strict=True)
        return carry + [_stacked(column) for column in columns]

    def _primitive(self, equation: Any, inputs: list[Value], scope: Scope) -> list[Value]:
        arrays = [value.array for value in inputs]
        results = bind(equation, arrays)
        if equation.primitive.name in ("is_finite", "ne") and inputs[0].labels is not None:
            frame = self._sites.place(equation, scope).frame
            self._tested.setdefault(
                frame, self._causes.behind([(host(arrays[0]), inputs[0].labels)])
            )
        floats = [i for i, result in enumerate(results) if is_float(result)]
        if not floats or equation.primitive.name.startswith("empty"):
            return [Value(result) for result in results]
        seen = [host(results[i]) for i in floats]
        key, peak = self._sites.key(equation, scope), max(map(_peak, seen))
        if peak < math.inf:
            self._peaks[key].append(peak)
            return [Value(result) for result in results]

        positions = [i for i, atom in enumerate(equation.invars) if _is_inexact(atom)]
        operation = Operation(
            self._sites.place(equation, scope)._replace(history=tuple(self._peaks[key])),
            operands=[host(arrays[i]) for i in positions],
            labels=[inputs[i].labels for i in positions],
            scalars=(),
            results=seen,
            dtypes=[str(results[i].dtype) for i in floats],
            probe=partial(_probe, equation, arrays, positions, floats),
        )
        labels = dict(zip(floats, self._causes.follow(operation), strict=True))
        return [Value(result, labels.get(i)) for i, result in enumerate(results)]


def opened(body: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants, whether or not it is a closed one."""
    return getattr(body, "jaxpr", body), getattr(body, "consts", ())


def bind(equation: Any, arrays: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def host(array: Any) -> Array:
    return suspect("", array).values


def _is_inexact(atom: Any) -> bool:
    return jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.inexact)


def _probe(
    equation: Any, arrays: list[Any], positions: list[int], floats: list[int], masks: list[Array]
) -> list[Array]:
    if equation.effects or "callback" in equation.primitive.name:
        raise ValueError("It would act on the made-up operands.")
    given = list(arrays)
    for position, mask in zip(positions, masks, strict=True):
        dtype = equation.invars[position].aval.dtype
        given[position] = np.where(mask, np.float32("nan"), np.float32(HARMLESS)).astype(dtype)
    results = bind(equation, given)
    # XLA's maximum may drop a NaN, and it can never make a bad value of its own.
    passes_on = equation.primitive.name in ("reduce_max", "reduce_min")
    return [np.isnan(host(results[i])) | passes_on for i in floats]


def _peak(values: Array) -> float:
    """The greatest magnitude, and Inf for NaN."""
    parts = (values.real, values.imag) if np.iscomplexobj(values) else (values,)
    bounds = [abs(float(b)) for part in parts for b in (part.min(initial=0), part.max(initial=0))]
    return max(bounds) if all(map(math.isfinite, bounds)) else math.inf


def _row(value: Value, index: int) -> Value:
    labels = value.labels[index, ...] if isinstance(value.labels, np.ndarray) else value.labels
    return Value(jax.lax.dynamic_index_in_dim(value.array, index, keepdims=False), labels)


def _stacked(rows: Sequence[Value]) -> Value:
    # Through the host where that can be done: a stack of many arrays takes long to compile.
    arrays = [row.array for row in rows]
    keys = jnp.issubdtype(jax.typeof(arrays[0]).dtype, jax.dtypes.extended)
    array = jnp.stack(arrays) if keys else jnp.asarray(np.stack(arrays))
    if all(row.labels is None for row in rows):
        return Value(array)
    labels = [np.broadcast_to(-1 if r.labels is None else r.labels, array.shape[1:]) for r in rows]
    return Value(array, np.stack(labels).astype(np.int32))
