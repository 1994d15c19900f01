"""The changes that a diagnosis tries on a JAX step: to its operations, or to its state."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from lastgood.diagnosis import experiments
from lastgood.diagnosis.budget import Budget
from lastgood.diagnosis.experiments import NARROW, Change, StateChange, WeightPeak
from lastgood.diagnosis.provenance import CallSite, OpLocation
from lastgood.flax import _compat
from lastgood.flax.inventory import JaxInventory
from lastgood.flax.leaves import (
    Leaf,
    dtype_of,
    is_float,
    is_key,
    pick,
    replaced,
    shape_of,
    sharding_of,
)
from lastgood.flax.replay import locations
from lastgood.flax.replay.evaluator import Bind, Evaluator, LabelledValue
from lastgood.flax.replay.interpreter import host_values
from lastgood.flax.replay.locations import EquationLocator, Scope

_TAKE_MARGINS = ("add", "sub", "max", "min", "clamp")


def can_make(change: Change, step_draws: bool) -> bool:
    """As far as is known without a rerun, for a change to the equations."""
    if isinstance(change, experiments.Widen):
        return change.dtype == "float32"  # tracing has rounded the constants to that
    if isinstance(change, experiments.Redraw):
        return step_draws
    return not isinstance(change, experiments.LiftRate | experiments.LineSearch)


class ChangedEquations(Evaluator):
    """Evaluates a step with some equations changed.

    Attributes:
        applied: It has met any.
        inexact: The change could not be made in full, so a failure shows nothing.
    """

    def __init__(self, change: Change, budget: Budget, locator: EquationLocator) -> None:
        super().__init__(budget)
        self.applied = False
        self.inexact = False
        self._change = change
        self._locator = locator

    def evaluate(
        self, equation: JaxprEqn, inputs: list[LabelledValue], scope: Scope
    ) -> list[LabelledValue]:
        """A draw may be a whole call. Those that another key gives replace its numbers."""
        change = self._change
        if not (isinstance(change, experiments.Redraw) and _compat.is_draw(equation)):
            return super().evaluate(equation, inputs, scope)
        unchanged = Evaluator(self.budget)
        first, *rest = unchanged.evaluate(equation, inputs, scope)
        drawn = first.array

        def locate() -> OpLocation:
            location = self._locator.locate(equation, scope)
            return location._replace(primitive=location.name)  # in place of "jit"

        chosen = change.choose(np.shape(drawn), lambda at: np.asarray(drawn)[at], locate)
        if chosen.any():
            self.applied = True
            keys = [_with_other_key(value, change.seed) for value in inputs]
            other = unchanged.evaluate(equation, keys, scope)[0]
            first = LabelledValue(jnp.where(chosen, other.array, drawn))
        return [first, *rest]

    def compute(
        self, equation: JaxprEqn, inputs: list[LabelledValue], scope: Scope, bind: Bind
    ) -> list[LabelledValue]:
        arrays = [value.array for value in inputs]
        change = self._change
        if isinstance(change, experiments.ShortenStep) and locations.applies_update(equation):
            self.applied = True
            arrays[1] = arrays[1] * change.factor
        is_wide = isinstance(change, experiments.Widen)
        results = self._run_wide(equation, arrays, bind) if is_wide else bind(arrays)

        def fails_in(site: CallSite) -> bool:
            """Whether it is a bad operation of that call in the step, or of its derivative."""
            bad = any(is_float(r) and not np.isfinite(host_values(r)).all() for r in results)
            return bad and self._locator.locate(equation, scope).call == site

        match change:
            case experiments.Nudge(site) if fails_in(site):
                results = bind(self._nudged(equation, arrays))
            case experiments.FillNaN(site, value) if fails_in(site):
                self.applied = True
                results = [jnp.where(jnp.isnan(r), value, r) if is_float(r) else r for r in results]
            case experiments.FillZeroRows() if any(map(_is_activation, arrays)):
                results = [self._filled(results[0], change, equation, scope), *results[1:]]
        return list(map(LabelledValue, results))

    def _run_wide(self, equation: JaxprEqn, arrays: list[Any], bind: Bind) -> list[Any]:
        """Computes in float32 what the step computes in 16 bits."""
        declared = [getattr(atom.aval, "dtype", None) for atom in equation.invars]
        dtypes = _compat.result_dtypes(equation)
        wide = {key: np.dtype("float32") for key, dtype in dtypes.items() if str(dtype) in NARROW}
        if not wide and not any(str(dtype) in NARROW for dtype in declared):
            return bind(arrays)
        self.applied = True
        self.inexact |= _may_have_lost_a_margin(equation)
        # A primitive that holds a jaxpr of its own, or reads bits, takes only the declared dtypes.
        reads_bits = equation.primitive.name == "bitcast_convert_type"
        fixed = reads_bits or equation.effects or list(_compat.inner_equations(equation))
        operands = [
            jnp.asarray(array, dtype if fixed else "float32") if str(dtype) in NARROW else array
            for array, dtype in zip(arrays, declared, strict=True)
        ]
        if wide and not fixed:
            return _compat.bind_on_one_device(equation, operands, changed=wide)
        return bind(operands)

    def _nudged(self, equation: JaxprEqn, arrays: list[Any]) -> list[Any]:
        name = equation.primitive.name
        position = experiments.SINGULAR_OPERAND.get(name)
        if position is None or (_compat.whole_exponent(equation) or 0) > 0:
            return arrays
        dtype = getattr(equation.invars[position].aval, "dtype", dtype_of(arrays[position]))
        moved = experiments.nudged(name, host_values(arrays[position]), str(dtype))
        self.applied = True
        return replaced(arrays, [position], [moved.astype(dtype)])

    def _filled(
        self, rows: Leaf, change: experiments.FillZeroRows, equation: JaxprEqn, scope: Scope
    ) -> Leaf:
        """A result, with no zero vectors if it is one of a forward pass."""
        if not (_is_activation(rows) and scope.is_in_forward_pass(equation)):
            return rows
        values = host_values(rows)
        is_zero = np.asarray(~values.any(-1))
        if is_zero.any():
            size = float(np.sqrt(np.square(values, dtype=float).mean()))
            locate = partial(self._locator.locate, equation, scope)
            if (vector := change.filling(is_zero, values.shape[-1], size, locate)) is not None:
                self.applied = True
                return jnp.where(is_zero[..., None], vector.astype(rows.dtype), rows)
        return rows


class FlaggedEquations(Evaluator):
    """Adds a flag to each operation, and can be compiled. A loop or a branch is one operation.

    Attributes:
        order: The operation of each flag.
    """

    def __init__(self) -> None:
        super().__init__(Budget())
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


def weight_peaks(state: JaxInventory) -> list[WeightPeak]:
    weights = {norm.name for norm in state.weight_norms()}
    peaks = []
    for name, leaf in zip(state.layout.names, state.leaves, strict=True):
        if name in weights and jnp.size(leaf) and not jnp.iscomplexobj(leaf):
            values = host_values(leaf)
            peak = max(float(values.min()), float(values.max()), key=abs)
            peaks.append(WeightPeak(name, str(jnp.result_type(leaf)), peak))
    return peaks


def changed_leaves(change: StateChange, state: JaxInventory) -> list[Leaf] | None:
    if isinstance(change, experiments.FromSnapshot):
        return state.floats_from(change.state)
    leaves = list(state.leaves)
    weights = state.stats_reader(state.layout).weight_positions
    if isinstance(change, experiments.HalveWeights):
        return replaced(leaves, weights, [leaf / 2 for leaf in pick(leaves, weights)])
    if isinstance(change, experiments.ZeroMoments):
        shapes = {shape_of(leaves[i]) for i in weights}
        alike = (i for i, leaf in enumerate(leaves) if is_float(leaf) and shape_of(leaf) in shapes)
        moments = [i for i in alike if "opt" in state.layout.names[i] and i not in weights]
        return replaced(leaves, moments, [*map(jnp.zeros_like, pick(leaves, moments))])
    for position in map(state.layout.names.index, change.names):
        leaf = leaves[position]
        dtype = jnp.result_type(leaf)
        values = experiments.reset(host_values(leaf), str(dtype)).astype(dtype)
        leaves[position] = jax.device_put(values, sharding_of(leaf))
    return leaves


def _with_other_key(value: LabelledValue, seed: int) -> LabelledValue:
    if not is_key(value.array):
        return value
    words = jax.random.key_data(value.array) ^ np.uint32(0x9E3779B9 + seed)
    return LabelledValue(jax.random.wrap_key_data(words, impl=jax.random.key_impl(value.array)))


def _is_activation(array: Leaf) -> bool:
    is_real = is_float(array) and not jnp.iscomplexobj(array)
    return is_real and np.ndim(array) > 1 and array.shape[-1] > 1


def _may_have_lost_a_margin(equation: JaxprEqn) -> bool:
    """Tracing has already rounded a Python number, such as 1e-8 or 1 - 1e-6, to 16 bits."""
    literals = (atom.val for atom in equation.invars if isinstance(atom, Literal))
    rounded = any(np.ndim(value) == 0 and abs(float(value)) in (0, 1) for value in literals)
    return rounded and equation.primitive.name in _TAKE_MARGINS
