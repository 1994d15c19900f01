"""The changes that a diagnosis tries on the operations of a JAX step."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from lastgood.diagnosis import experiments
from lastgood.diagnosis.experiments import NARROW, FillNaN, Nudge
from lastgood.diagnosis.provenance import Deadline
from lastgood.flax.leaves import dtype_of, is_float
from lastgood.flax.replay import _compat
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


def _may_have_lost_a_margin(equation: JaxprEqn) -> bool:
    """Tracing has already rounded a Python number, such as 1e-8 or 1 - 1e-6, to 16 bits."""
    literals = (atom.val for atom in equation.invars if isinstance(atom, Literal))
    rounded = any(np.ndim(value) == 0 and abs(float(value)) in (0, 1) for value in literals)
    return rounded and equation.primitive.name in _TAKE_MARGINS
