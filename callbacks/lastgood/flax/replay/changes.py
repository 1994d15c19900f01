"""The changes that a diagnosis tries on the operations of a JAX step."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from lastgood.diagnosis import experiments
from lastgood.diagnosis.experiments import NARROW, FillNaN, Nudge
from lastgood.diagnosis.provenance import Deadline
from lastgood.flax import _compat
from lastgood.flax.leaves import dtype_of, is_float
from lastgood.flax.replay.evaluator import Bind, Evaluator, LabelledValue
from lastgood.flax.replay.interpreter import host_values
from lastgood.flax.replay.locations import EquationLocator, Scope

_TAKE_MARGINS = ("add", "sub", "max", "min", "clamp")


class ChangedEquations(Evaluator):
    """Evaluates a step with some equations changed.

    Attributes:
        applied: It has met any.
        inexact: The change could not be made in full, so a failure shows nothing.
    """

    applied = False
    inexact = False


class WidenedEquations(ChangedEquations):
    """Computes in float32 what the step computes in 16 bits."""

    def compute(
        self, equation: JaxprEqn, inputs: list[LabelledValue], scope: Scope, bind: Bind
    ) -> list[LabelledValue]:
        declared = [getattr(atom.aval, "dtype", None) for atom in equation.invars]
        dtypes = _compat.result_dtypes(equation)
        wide = {key: np.dtype("float32") for key, dtype in dtypes.items() if str(dtype) in NARROW}
        if not wide and not any(str(dtype) in NARROW for dtype in declared):
            return super().compute(equation, inputs, scope, bind)
        self.applied = True
        self.inexact |= _may_have_lost_a_margin(equation)

        def operands(narrow: bool) -> list[Any]:
            return [
                jnp.asarray(v.array, dtype if narrow else "float32")
                if str(dtype) in NARROW
                else v.array
                for v, dtype in zip(inputs, declared, strict=True)
            ]

        if wide:
            bind_wide: Bind = partial(_compat.bind_on_one_device, equation, changed=wide)
        else:
            bind_wide = bind
        # A primitive that holds a jaxpr of its own, or reads bits, takes only the declared dtypes.
        fixed = equation.primitive.name == "bitcast_convert_type" or equation.effects
        if fixed or list(_compat.inner_equations(equation)):
            return list(map(LabelledValue, bind(operands(narrow=True))))
        return list(map(LabelledValue, bind_wide(operands(narrow=False))))


class ChangedCallEquations(ChangedEquations):
    """Changes the equations of one call in the step, and those of its derivative."""

    def __init__(
        self, deadline: Deadline, locator: EquationLocator, change: Nudge | FillNaN
    ) -> None:
        super().__init__(deadline)
        self._locator = locator
        self._change = change

    def compute(
        self, equation: JaxprEqn, inputs: list[LabelledValue], scope: Scope, bind: Bind
    ) -> list[LabelledValue]:
        arrays = [value.array for value in inputs]
        results = bind(arrays)
        bad = any(is_float(r) and not np.isfinite(host_values(r)).all() for r in results)
        if bad and self._locator.locate(equation, scope).call == self._change.call:
            if isinstance(self._change, FillNaN):
                value = self._change.value
                results = [jnp.where(jnp.isnan(r), value, r) if is_float(r) else r for r in results]
                self.applied = True
            else:
                results = bind(self._nudged(equation, arrays))
        return list(map(LabelledValue, results))

    def _nudged(self, equation: JaxprEqn, arrays: list[Any]) -> list[Any]:
        name = equation.primitive.name
        position = experiments.SINGULAR_OPERAND.get(name)
        if position is None or (_compat.whole_exponent(equation) or 0) > 0:
            return arrays
        dtype = getattr(equation.invars[position].aval, "dtype", dtype_of(arrays[position]))
        moved = experiments.nudged(name, host_values(arrays[position]), str(dtype))
        self.applied = True
        return [*arrays[:position], moved.astype(dtype), *arrays[position + 1 :]]


class FlaggedEquations(Evaluator):
    """Adds a flag to each operation, and can be compiled. A loop or a branch is one operation.

    Attributes:
        order: The operation of each flag.
    """

    def __init__(self) -> None:
        super().__init__(Deadline(math.inf))
        self.order: list[tuple[JaxprEqn, Scope]] = []
        self._flags: list[jax.Array] = []

    def flags(
        self, program: ClosedJaxpr, constants: Any, arguments: Any
    ) -> tuple[jax.Array, jax.Array]:
        """Whether each operation's results are bad, and whether the program's are."""
        self.order = []
        self._flags = []
        closed = ClosedJaxpr(program.jaxpr, constants)
        results = self.run(closed, list(map(LabelledValue, arguments)), Scope())
        failed = jnp.stack([~jnp.isfinite(result.array).all() for result in results]).any()
        return jnp.stack(self._flags), failed

    def evaluate(
        self, equation: JaxprEqn, inputs: list[LabelledValue], scope: Scope
    ) -> list[LabelledValue]:
        if _compat.called_body(equation) is not None:
            return super().evaluate(equation, inputs, scope)
        results = _compat.bind(equation, [value.array for value in inputs])
        for result in filter(is_float, results):
            self.order.append((equation, scope))
            self._flags.append(~jnp.isfinite(result).all())
        return list(map(LabelledValue, results))


def _may_have_lost_a_margin(equation: JaxprEqn) -> bool:
    """Tracing has already rounded a Python number, such as 1e-8 or 1 - 1e-6, to 16 bits."""
    literals = (atom.val for atom in equation.invars if isinstance(atom, Literal))
    rounded = any(np.ndim(value) == 0 and abs(float(value)) in (0, 1) for value in literals)
    return rounded and equation.primitive.name in _TAKE_MARGINS
