"""Labels the bad values that each primitive of a jaxpr gives."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from lastgood.diagnosis import frames, provenance
from lastgood.diagnosis.budget import Budget
from lastgood.diagnosis.provenance import HARMLESS, Array, CallSite, Cause, OpLocation
from lastgood.flax import _compat
from lastgood.flax.leaves import Leaf, as_suspect, is_deleted, is_float
from lastgood.flax.replay.evaluator import Bind, Evaluator, LabelledValue
from lastgood.flax.replay.locations import EquationLocator, Scope, applies_update, frames_of

_PASS = re.compile(r"(jvp|transpose)\(")


class Interpreter(Evaluator):
    """Runs one replay, and passes each operation with a bad result to a `Provenance`.

    Args:
        captured: The arrays that the step closes over, with their names.
        unwritten: The value for new memory.

    Attributes:
        refused: The cause of the bad values in the operands of a callback that has raised.
        hidden_by_optimizer: The cause of the first bad value that the hook or Optax has tested for.
        last_tested: That of the last one that any code has tested for.
        bad_losses: If `finds_losses`, those of the scalars that a forward pass has ended in.
        narrow: Some result has had 16 bits.
        elements: How many all results have had.
        draws: It has drawn random numbers.
        after_update: The calls in which a bad value was met after an update of the weights.
    """

    def __init__(
        self,
        locator: EquationLocator,
        budget: Budget,
        captured: Sequence[tuple[str, Leaf]],
        finds_losses: bool,
        unwritten: float,
    ) -> None:
        super().__init__(budget)
        self.elements = 0
        self.draws = False
        self.after_update: set[CallSite] = set()
        self._has_updated = False
        self._unwritten = unwritten
        self.refused: Cause | None = None
        self.bad_losses: list[Cause] = []
        self.narrow = False
        self._losses: dict[Jaxpr, set[int]] | None = {} if finds_losses else None
        self.hidden_by_optimizer: Cause | None = None
        self.last_tested: Cause | None = None
        self._provenance = provenance.Provenance()
        self._locator = locator
        self._peaks: dict[Any, list[float]] = defaultdict(list)
        self._tested: dict[Any, Cause | None] = {}
        self._captured = [(name, a) for name, a in captured if is_float(a) and not is_deleted(a)]
        self._constants: dict[int, LabelledValue] = {}  # by the array's id

    def input(self, name: str, array: Leaf) -> LabelledValue:
        labels = self._provenance.label_input(name, host_values(array))
        return LabelledValue(jnp.asarray(array), labels)

    def find_cause(self, results: Sequence[LabelledValue]) -> Cause | None:
        """A line that tests for NaN and writes its own, as `checked` does, only passes it on."""
        cause = self._provenance.find_cause(
            [(host_values(r.array), r.labels) for r in results if is_float(r.array)]
        )
        if cause and cause.constant and cause.nan and cause.location:
            return self._tested.get(cause.location.frame) or cause
        return cause

    def observe(self, jaxpr: Jaxpr, equation: JaxprEqn, results: list[LabelledValue]) -> None:
        if self._losses is None or all(result.labels is None for result in results):
            return
        if jaxpr not in self._losses:
            self._losses[jaxpr] = _differentiated_values(jaxpr)
        for var, result in zip(equation.outvars, results, strict=True):
            if id(var) in self._losses[jaxpr] and (cause := self.find_cause([result])):
                self.bad_losses.append(cause)

    def compute(
        self, equation: JaxprEqn, inputs: list[LabelledValue], scope: Scope, bind: Bind
    ) -> list[LabelledValue]:
        arrays = [value.array for value in inputs]
        try:
            results = jax.block_until_ready(bind(arrays))
        except (RuntimeError, ValueError):
            self.refused = self.find_cause(inputs)
            raise
        if equation.primitive.name in ("is_finite", "ne") and inputs[0].labels is not None:
            frame = self._locator.locate(equation, scope).frame
            cause = self._provenance.find_cause([(host_values(arrays[0]), inputs[0].labels)])
            if equation.invars[0] is equation.invars[-1]:
                self._provenance.note_test(host_values(arrays[0]), inputs[0].labels)
            self._tested.setdefault(frame, cause)
            self.last_tested = cause or self.last_tested
            if not self.hidden_by_optimizer and self._locator.is_in_optimizer(equation, scope):
                self.hidden_by_optimizer = cause
        floats = [i for i, result in enumerate(results) if is_float(result)]
        self.draws |= _compat.is_draw(equation)
        if not floats:
            return [LabelledValue(result) for result in results]
        if equation.primitive.name.startswith("empty"):
            return [self._filled(results[0], self._locator.locate(equation, scope))]
        seen = [host_values(results[i]) for i in floats]
        self.elements += sum(values.size for values in seen)
        self.narrow |= any(results[i].dtype.itemsize == 2 for i in floats)
        key = self._locator.key(equation, scope)
        peak = max(map(_peak, seen))
        if peak < math.inf:
            self._peaks[key].append(peak)
            self._has_updated = self._has_updated or applies_update(equation)
            return [LabelledValue(result) for result in results]

        positions = [i for i, atom in enumerate(equation.invars) if is_inexact(atom)]
        operation = provenance.Operation(
            self._locator.locate(equation, scope)._replace(history=tuple(self._peaks[key])),
            operands=[host_values(arrays[i]) for i in positions],
            labels=[inputs[i].labels for i in positions],
            scalars=(),
            results=seen,
            dtypes=[str(results[i].dtype) for i in floats],
            probe=partial(_probe, equation, bind, arrays, positions, floats),
        )
        if self._has_updated and not self._locator.is_in_optimizer(equation, scope):
            self.after_update.add(operation.location.call)
        labels = dict(zip(floats, self._provenance.label_results(operation), strict=True))
        return [LabelledValue(result, labels.get(i)) for i, result in enumerate(results)]

    def _filled(self, new: Leaf, location: OpLocation) -> LabelledValue:
        is_bad = math.isnan(self._unwritten)
        labels = self._provenance.label_unwritten(location, str(new.dtype)) if is_bad else None
        return LabelledValue(jnp.full_like(new, self._unwritten), labels)

    def _constant(self, array: Leaf) -> LabelledValue:
        """Bad values in an array that the step closes over are data, unless they are a mask."""
        if not (np.ndim(array) and is_float(array)):
            return LabelledValue(array)
        if id(array) not in self._constants:
            values = host_values(array)
            is_bad = np.isnan(values).any() or np.isposinf(values.real).any()
            name = self._name_of(values) if is_bad and values[np.isfinite(values)].any() else None
            labels = self._provenance.label_input(name, values, captured=True) if name else None
            self._constants[id(array)] = LabelledValue(array, labels)
        return self._constants[id(array)]

    def _name_of(self, values: Array) -> str | None:
        """JAX holds a NumPy array as a copy, perhaps in another dtype."""
        bad = ~np.isfinite(values)
        alike = ((name, array) for name, array in self._captured if array.shape == values.shape)
        return next(
            (n for n, a in alike if np.array_equal(~np.isfinite(host_values(a)), bad)), None
        )


def host_values(array: Leaf) -> Array:
    return as_suspect("", array).values


def is_inexact(atom: Var | Literal) -> bool:
    return jnp.issubdtype(getattr(atom.aval, "dtype", bool), jnp.inexact)


def _probe(
    equation: JaxprEqn,
    bind: Bind,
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
    results = bind(given)
    # XLA's maximum may drop a NaN, and it can never make a bad value of its own.
    passes_on = equation.primitive.name in ("reduce_max", "reduce_min")
    return [np.isnan(host_values(results[i])) | passes_on for i in floats]


def _peak(values: Array) -> float:
    """The greatest magnitude, and Inf for NaN."""
    parts = (values.real, values.imag) if np.iscomplexobj(values) else (values,)
    bounds = [abs(float(b)) for part in parts for b in (part.min(initial=0), part.max(initial=0))]
    return max(bounds) if all(map(math.isfinite, bounds)) else math.inf


def _differentiated_values(jaxpr: Jaxpr) -> set[int]:
    """The ids of the scalars that a forward pass ends in: the loss, and any metrics beside it.

    A forward pass also saves values for the backward pass, and those lead nowhere else.
    """
    passes = {id(equation): _pass_of(equation) for equation in jaxpr.eqns}
    if "transpose" not in passes.values():
        return set()
    readers: dict[int, list[JaxprEqn]] = defaultdict(list)
    for equation in jaxpr.eqns:
        for atom in equation.invars:
            readers[id(atom)].append(equation)
    backward_only = {key for key, name in passes.items() if name == "transpose"}
    ends = set()
    for equation in (eqn for eqn in reversed(jaxpr.eqns) if passes[id(eqn)] == "jvp"):
        saved = []
        for var in equation.outvars:
            others = [reader for reader in readers[id(var)] if id(reader) not in backward_only]
            saved.append(bool(readers[id(var)]) and not others)
            goes_on = any(passes[id(reader)] == "jvp" for reader in others)
            if _is_scalar(var) and not (saved[-1] or goes_on):
                ends.add(id(var))
        if all(saved):
            backward_only.add(id(equation))
    return ends or _result_of_last_call([e for e in jaxpr.eqns if passes[id(e)] == "jvp"])


def _result_of_last_call(forward: list[JaxprEqn]) -> set[int]:
    """For a loss that its own derivative reads, as that of a square root or `exp` does."""
    callers = [frames.users_frame(frames_of(equation)) for equation in forward]
    last = [eqn for eqn, caller in zip(forward, callers, strict=True) if caller == callers[-1]]
    scalars = [id(var) for equation in last for var in equation.outvars if _is_scalar(var)]
    return set(scalars[:1])


def _is_scalar(var: Var) -> bool:
    return getattr(var.aval, "shape", None) == ()


def _pass_of(equation: JaxprEqn) -> str | None:
    """That of the outermost derivative, since a loss may itself hold one."""
    match = _PASS.search(_compat.name_stack(equation))
    return match[1] if match else None
