"""Tells the infinities that a step keeps on purpose, as in a mask, from those of an overflow.

In a step, one is deliberate if a rerun traces it to constants alone. Where there can be no rerun,
and between steps, its look decides: a leaf that is new, or holds only 0 and -Inf, is deliberate. So
is one that the loop fills with one infinity, unless its last values were about to overflow.
"""

import logging
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from lastgood.core.errors import CannotRerun
from lastgood.core.incident import listed
from lastgood.detection.finite import Suspect
from lastgood.diagnosis.budget import HANG_S, OPERATIONS, Budget, OverBudget
from lastgood.flax import _compat, pytree
from lastgood.flax.capture import from_host, to_host
from lastgood.flax.check import Reading
from lastgood.flax.inventory import JaxInventory
from lastgood.flax.leaves import Leaf, is_array, is_deleted, is_float, pick
from lastgood.flax.replay.evaluator import Bind, Evaluator, LabelledValue
from lastgood.flax.replay.interpreter import is_inexact
from lastgood.flax.replay.locations import Scope
from lastgood.flax.rerun import JaxAttempt
from lastgood.runtime.distributed import Communicator

_TRACED = 8  # times that one leaf's are traced. A mask may move at every step
_FROM_DATA = 0  # the label of a value that the state or the batch has gone into

log = logging.getLogger("lastgood")


class KeptInfinities:
    """Allows those that come from the step's own constants, in leaves that are not trained."""

    def __init__(self, state: JaxInventory, comm: Communicator) -> None:
        self._state = state
        self._comm = comm
        self._shown: Counter[str] = Counter()

    def may_explain(self, reading: Reading) -> bool:
        """Whether all that is wrong with a step, on any rank, is infinities in such leaves."""
        is_trained = self._state.is_trained
        worse = any(bad.nan_count or is_trained(bad.name, bad.shape) for bad in reading.bad_leaves)
        failed = reading.bad_loss or reading.skips or reading.scale_collapsed
        return not any(self._comm.all_gather(bool(worse or failed)))

    def allow(self, attempt: JaxAttempt, obstacle: str | None) -> JaxAttempt:
        """Allows the new infinities of an attempt, if all of them are deliberate.

        Args:
            obstacle: Why the step cannot be run again, if it cannot.

        Returns:
            The attempt, with other arrays if its own have had to make room for the old state.
        """
        state = self._state
        suspects = attempt.layout.suspects(attempt.leaves)
        if state.intact or not attempt.recover:
            self._allow(attempt, suspects, obstacle)
            return attempt
        donated = state.leaves
        copies = [to_host(leaf) for leaf in attempt.leaves]
        attempt.recover(attempt)
        self._allow(attempt, suspects, obstacle)
        state.leaves = donated
        return attempt._replace(leaves=[from_host(copy) for copy in copies])

    def _allow(self, attempt: JaxAttempt, suspects: list[Suspect], obstacle: str | None) -> None:
        state = self._state
        checker = state.checker
        gather = self._comm.all_gather
        # An overflow that the step only passes on would look like a constant of its own.
        if any(gather(state.intact and bool(checker.find_bad(state.suspects())))):
            return
        suspects = [suspect for suspect in suspects if checker.find_bad([suspect])]
        names = sorted(set().union(*gather({suspect.name for suspect in suspects})))
        if not names:
            return
        try:
            if obstacle or not state.intact:
                raise CannotRerun(obstacle or "the step has donated its state")
            deliberate = self._come_from_constants(attempt, names)
        except (Exception, OverBudget) as error:
            why = error if isinstance(error, CannotRerun) else f"{error!r:.200}"
            log.info("The infinities in %s are judged by their look: %s.", listed(names), why)
            deliberate = all(map(checker.looks_deliberate, suspects))
        if all(gather(deliberate)):
            self._shown.update(names)
            anywhere = [_anywhere(s) for s in suspects if self._shown[s.name] >= _TRACED]
            checker.allow_infinities([*anywhere, *suspects], gather)

    def _come_from_constants(self, attempt: JaxAttempt, names: list[str]) -> bool:
        positions = [*map(attempt.layout.names.index, names)]
        batch = attempt.batch.get()
        # The batch is data, and so are its infinities.
        given = self._state.leaves, jax.tree.map(_with_nan_for_infinity, batch)
        arrays, rebuild = pytree.partition(given, lambda leaf: is_array(leaf) or is_float(leaf))
        evaluator = _SpoiltOverflows(
            Budget(OPERATIONS, HANG_S, lambda late: any(self._comm.all_gather(late)))
        )
        with attempt.window.retrace() as step:
            closed = jax.make_jaxpr(lambda arrays: pick(step(*rebuild(arrays))[0], positions))(
                arrays
            )
            inputs = [LabelledValue(jnp.asarray(array), _FROM_DATA) for array in arrays]
            results = evaluator.run(_compat.without_dead_code(closed), inputs, Scope())
        # A rerun that has gone another way than the step shows nothing about it.
        pairs = zip(results, pick(attempt.leaves, positions), strict=True)
        return all(
            not jnp.isnan(traced.array).any()
            and (is_deleted(leaf) or bool((jnp.isinf(traced.array) == jnp.isinf(leaf)).all()))
            for traced, leaf in pairs
        )


class _SpoiltOverflows(Evaluator):
    """Evaluates a step with NaN in place of each infinity that arithmetic on data makes."""

    def compute(
        self, equation: JaxprEqn, inputs: list[LabelledValue], scope: Scope, bind: Bind
    ) -> list[LabelledValue]:
        arrays = [value.array for value in inputs]
        results = bind(arrays)
        if all(value.labels is None for value in inputs):
            return list(map(LabelledValue, results))
        if any(is_float(result) and jnp.isinf(result).any() for result in results):
            # One that is only passed on goes away with the operands' own.
            pairs = zip(arrays, equation.invars, strict=True)
            tame = [jnp.where(jnp.isinf(a), 0.5, a) if is_inexact(var) else a for a, var in pairs]
            results = [
                jnp.where(jnp.isinf(made), jnp.nan, result) if is_float(result) else result
                for result, made in zip(results, bind(tame), strict=True)
            ]
        return [LabelledValue(result, _FROM_DATA) for result in results]


def _with_nan_for_infinity(leaf: Leaf) -> Leaf:
    return jnp.where(jnp.isinf(leaf), jnp.nan, leaf) if is_float(leaf) else leaf


def _anywhere(suspect: Suspect) -> Suspect:
    """Its kind of infinity, in each place of the leaf."""
    infinity = suspect.values[np.isinf(suspect.values)][0]
    return Suspect(
        suspect.name, suspect.dtype, np.broadcast_to(infinity, suspect.region.global_shape)
    )
