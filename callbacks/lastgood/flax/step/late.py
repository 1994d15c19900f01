"""A step whose verdict is read only once the next one is under way, so the device never waits."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lastgood.flax.batch import JaxBatch
from lastgood.flax.checks import kernels, stats
from lastgood.flax.step.step_guard import JaxStepGuard
from lastgood.flax.step.wrapped import Call, WrappedStep


class _Pending(NamedTuple):
    """`before` are the leaves that it began with, and `after` those that it returned."""

    step: "LateStep"
    call: Call
    before: list[Any]
    after: list[Any]
    verdict: Any
    place: Any


class LateStep(WrappedStep):
    """The device itself keeps the old state if the new one looks bad.

    The host then makes that step again in the usual way, and the one after it too.
    """

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        attempts, live = self._attempts, self._attempts.live
        earlier: _Pending | None = attempts.pending
        if self._calls < 2:
            # The first calls may still change the state's types.
            return self._in_time(args, kwargs, earlier)
        call, before = self._run(args, kwargs), live.leaves
        try:
            attempts.pending = None
            pending = self._dispatch(call) if call.outcome.layout is live.layout else None
            if pending and (earlier is None or _passed(attempts, earlier)):
                live.leaves, attempts.pending = pending.after, pending
                return self._result(call)
        finally:
            attempts.signals.release()
        self._put_back(call.passengers, call.riding)
        live.leaves = before
        return self._in_time(args, kwargs, earlier, given=call)

    def finish(self, pending: _Pending) -> None:
        """Reads the last verdict."""
        self._attempts.pending = None
        if not _passed(self._attempts, pending):
            self._redo(pending.call, pending.before, pending.place)

    def _dispatch(self, call: Call) -> _Pending:
        live, outcome = self._attempts.live, call.outcome
        layout, trend, old = live.layout, live.run.past.trend, live.leaves
        new = self._backed_off(layout, outcome.leaves)
        loss = None if live.run.rules.ignores("loss") else outcome.loss
        squares = layout.squares(new, loss)
        bad = _looks_bad(live.gauge(layout), squares, stats.packed(trend.limits, trend.collapsed))
        for scale in self._roles.scales:
            bad |= jnp.any(scale.collapsed(old, new))
        moving = set(self._roles.advancing)
        places = [
            i for i, leaf in enumerate(new) if isinstance(leaf, jax.Array) and i not in moving
        ]
        after = kernels.unless_bad(bad, old, new, places)
        return _Pending(self, call, old, after, (bad, squares), live.cursor.place)

    def _in_time(
        self, args: Any, kwargs: Any, earlier: _Pending | None, given: Call | None = None
    ) -> Any:
        """Settles the step before, and makes this one from its outcome with the verdict in time."""
        live = self._attempts.live
        if earlier is None and given is None:
            return super().__call__(args, kwargs)
        states = given.states if given else self._places.split(args, kwargs)[0]
        own = live.leaves if given else jax.tree.leaves(self._tree(states))
        if earlier:
            live.leaves = own
            earlier.step.finish(earlier)
            # What the user's loop has changed since that step stays changed.
            passed_on = (
                jax.tree.leaves(self._tree(states)) if not self._places.has_nnx else earlier.after
            )
            own = [
                settled if was is returned else mine
                for settled, mine, was, returned in zip(
                    live.leaves, own, passed_on, earlier.after, strict=True
                )
            ]
        return self._repeat(args, kwargs, own)

    def _redo(self, call: Call, leaves: list[Any], place: Any) -> None:
        cursor = self._attempts.live.cursor
        self._put_back(call.passengers, call.riding)
        with cursor.at(place):
            self._repeat(call.args, call.kwargs, leaves)

    def _repeat(self, args: Any, kwargs: Any, leaves: list[Any]) -> Any:
        states, passengers, batch = self._places.split(args, kwargs)
        self._attempts.live.leaves = leaves
        args, kwargs = self._places.joined(args, kwargs, self._filled(states), passengers, batch)
        return super().__call__(tuple(args), kwargs)


def _passed(attempts: JaxStepGuard, pending: _Pending) -> bool:
    """Reports the step as healthy if it was. The live leaves must be its result."""
    live, (bad, squares) = attempts.live, jax.device_get(pending.verdict)
    measure = live.gauge(live.layout)
    sizes = measure.sizes(np.asarray(squares))
    if bad or live.run.past.trend.alarm(sizes):
        return False
    attempts.passed(measure, JaxBatch(lambda: pending.call.batch), squares, sizes)
    with live.cursor.at(pending.place):
        attempts.settle()
    return True


@jax.jit(static_argnums=0)
def _looks_bad(measure: stats.StatsReader, squares: jax.Array, limits: jax.Array) -> jax.Array:
    return measure.looks_bad(squares, limits)
