"""Decides whether its numbers have made a step raise. An error's text is no evidence of that."""

import logging
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from lastgood.core.batch import Arrays
from lastgood.core.errors import CannotRerun
from lastgood.diagnosis import raised
from lastgood.diagnosis.raised import LARGE, RaisedError
from lastgood.flax import _compat
from lastgood.flax._compat import AnyJaxpr
from lastgood.flax.batch import JaxBatch
from lastgood.flax.capture import copy_at_risk
from lastgood.flax.inventory import JaxInventory, Snapshot
from lastgood.flax.leaves import Leaf, is_float
from lastgood.flax.replay.evaluator import traced
from lastgood.flax.rerun import JaxAttempt, PureStep
from lastgood.flax.room import is_out_of_memory
from lastgood.runtime.deaths import Deaths

# Takes an operation's operands and one of its results, and gives the result to go on with.
Filter = Callable[[Sequence[Any], Any], Any]

log = logging.getLogger("lastgood")


def test(
    error: BaseException, attempt: JaxAttempt, state: JaxInventory, deaths: Deaths
) -> tuple[RaisedError, list[Leaf]] | None:
    """None unless NaN, Inf or diverged weights are shown to have caused `error`.

    Of the leaves that it gives, only the random streams are of use.
    """
    if not _may_be_tested(error):
        return None
    _compat.forget_failed_effects()
    if not state.intact:
        return None
    described = raised.describe(error)
    care = attempt.window.care
    was_stopped = bool(care and care.found)
    is_suspect = is_worth_testing(error, attempt.batch)
    new = None
    try:
        if is_suspect or was_stopped:
            new = finite_outcome(error, attempt, state.leaves)
        if not (new or was_stopped) and (snapshot := deaths.weights_to_try()):
            new = _outcome_with(snapshot.state, error, attempt, state)
            described = described.from_divergence(snapshot.step) if new else described
    except CannotRerun as why:
        log.warning("The step is not run again to test its error, since %s.", why)
    if new or was_stopped or (is_suspect and attempt.has_returned and _tests_a_bad_value(error)):
        return described, new if new and len(new) == len(state.leaves) else state.leaves
    return None


def is_worth_testing(error: BaseException, batch: JaxBatch) -> bool:
    """Whether there is cause to run the step again, which repeats its side effects."""
    if not _may_be_tested(error):
        return False
    if _has_bad_values(batch.get()) or _has_bad_values(raised.operands(error, depth=2)):
        return True
    return isinstance(error, raised.ABOUT_VALUES) and not _is_the_users_own(error)


def finite_outcome(
    error: BaseException, attempt: JaxAttempt, leaves: list[Leaf]
) -> list[Leaf] | None:
    """The new leaves of a step that raises `error` again as it is, and not with finite values.

    None if that is not so.
    """
    try:
        bad = attempt.batch.nonfinite()
        arrays = {name: values for name, values in attempt.batch.arrays().items() if name in bad}
    except RuntimeError:
        return None  # it was donated
    if type(_outcome(attempt, leaves, {})) is not type(error):
        return None
    finite = {name: np.asarray(_finite((), values)) for name, values in arrays.items()}
    outcome = partial(_outcome, attempt, leaves, finite)
    new = outcome() if finite else None
    # Op by op, the step has to raise with its bad values and to pass with none.
    if not isinstance(new, list) and not isinstance(outcome(_as_it_is), list):
        new = outcome(_finite)
    return new if isinstance(new, list) else None


def _outcome_with(
    snapshot: Snapshot, error: BaseException, attempt: JaxAttempt, state: JaxInventory
) -> list[Leaf] | None:
    """The new leaves of a step that raises `error` again as it is, and not from a snapshot."""
    older = state.floats_from(snapshot)
    if older is None or type(_outcome(attempt, state.leaves, {})) is not type(error):
        return None
    new = _outcome(attempt, older, {})
    return new if isinstance(new, list) else None


def _tests_a_bad_value(error: BaseException) -> bool:
    """Whether the user's own `raise`, or the test that leads to it, names a NaN or Inf.

    That is all the evidence there is for Python code, which no jaxpr shows.
    """
    return _is_the_users_own(error) and _has_bad_values(raised.operands(error, depth=1))


def _may_be_tested(error: BaseException) -> bool:
    return raised.may_be_tested(error) and not is_out_of_memory(error)


def _is_the_users_own(error: BaseException) -> bool:
    innermost, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    return innermost.f_code is raised.site_of(error).code and not raised.came_from_a_call(error)


def _has_bad_values(tree: Any) -> bool:
    for leaf in filter(is_float, jax.tree.leaves(tree)):
        with suppress(Exception):  # it is traced or donated, or its computation has failed
            if not np.isfinite(leaf).all():
                return True
    return False


def _outcome(
    attempt: JaxAttempt, leaves: list[Leaf], substitutes: Arrays, keep: Filter | None = None
) -> list[Leaf] | Exception:
    """What a rerun returns once the device has done its work, or what it raises.

    With `keep` it is run op by op.
    """

    def run(step: PureStep) -> list[Leaf]:
        old = copy_at_risk(leaves)
        return step(old, attempt.batch.with_substitutes(substitutes, copied=True))[0]

    try:
        with attempt.window.retrace() if keep else attempt.window.rerun() as step:
            if keep is None:
                return list(jax.block_until_ready(run(step)))
            program, rebuild = traced(partial(run, step))
            return list(jax.block_until_ready(rebuild(_evaluate(keep, program))))
    except CannotRerun:
        raise
    except Exception as error:
        return error


def _as_it_is(operands: Sequence[Any], result: Any) -> Any:
    return result


def _finite(operands: Sequence[Any], result: Any) -> Any:
    """An infinity that is only passed on stays, since it may be a mask."""
    if not is_float(result):
        return result
    result = jnp.asarray(result)
    varied = 0.25 + 0.5 * (jnp.arange(result.size).reshape(result.shape) * 0.618034 % 1)
    passed_on = jnp.array([jnp.isinf(a).any() for a in operands if is_float(a)]).any()
    bounded = jnp.where(passed_on, result, jnp.nan_to_num(result, posinf=LARGE, neginf=-LARGE))
    return jnp.where(jnp.isnan(result), varied.astype(result.dtype), bounded)


def _evaluate(keep: Filter, body: AnyJaxpr, *arguments: Any) -> list[Any]:
    jaxpr, constants = _compat.open_jaxpr(body)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        results = _evaluate_equation(keep, equation, read(equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _evaluate_equation(keep: Filter, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    run = partial(_evaluate, keep)
    if (body := _compat.called_body(equation)) is not None:
        return run(body, *operands)
    if branches := _compat.cond_branches(equation):
        return list(lax.switch(operands[0], [partial(run, b) for b in branches], *operands[1:]))
    if (loop := _compat.as_while(equation, operands)) and not _compat.is_batched(loop):
        test = partial(run, loop.test, *loop.test_constants)
        step = partial(run, loop.body, *loop.body_constants)
        return lax.while_loop(lambda c: test(*c)[0], lambda c: step(*c), loop.carry)
    if scan := _compat.as_scan(equation, operands):

        def scan_step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            results = run(scan.body, *scan.constants, *carry, *row)
            return results[: len(carry)], results[len(carry) :]

        length, reverse = len(scan.indices), scan.indices.step < 0
        carry, rows = lax.scan(scan_step, scan.carry, scan.scanned, length, reverse)
        return carry + rows
    return [keep(operands, result) for result in _compat.bind(equation, operands)]
