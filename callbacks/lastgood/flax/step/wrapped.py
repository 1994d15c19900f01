"""A wrapped step: the user's function runs untouched, and the host picks a state to keep."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from lastgood.flax import pytree, roles
from lastgood.flax.batch import JaxBatch
from lastgood.flax.checks import kernels, on_host
from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.leaves import is_deleted, shape_of
from lastgood.flax.roles import LeafRoles
from lastgood.flax.step.losses import find_loss
from lastgood.flax.step.signature import StepSignature, repacked
from lastgood.flax.step.step_guard import JaxStepGuard, StepOptions

# Donation shows only in what a call deletes. The first call may get NumPy arrays or other
# dtypes, which cannot be donated, so it takes a few to be sure.
_PROBES = 3


class _Outcome(NamedTuple):
    """`positions` says where among the `results` each of the new `states` is, if it is."""

    results: list[Any]
    positions: dict[int, int]
    states: list[Any]
    layout: StateLayout
    leaves: list[Any]
    loss: Any


class Call(NamedTuple):
    """One call of the user's function. `riding` is what the passengers held before it.

    `scrap` is the guard's own copy of the old state, which the next step may write over.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    states: list[Any]
    passengers: list[Any]
    riding: Any
    batch: Any
    result: Any
    outcome: _Outcome
    scrap: list[Any]


class WrappedStep:
    def __init__(
        self,
        fn: Callable[..., Any],
        places: StepSignature,
        options: StepOptions,
        attempts: JaxStepGuard,
    ) -> None:
        self._fn = fn
        self._places = places
        self._options = options
        self._attempts = attempts
        self._calls = self._probes = 0
        self._donates = False
        self._layout: StateLayout | None = None
        self._roles = LeafRoles([], [], [])

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        attempts = self._attempts
        call = self._run(args, kwargs)
        try:
            outcome, batch = call.outcome, call.batch
            kept = self._backed_off(outcome.layout, outcome.leaves)
            again, told = partial(self._again, args, kwargs), JaxBatch(lambda: batch)
            recover = self._recovery(call, kept)
            if attempts.conclude(
                outcome.layout, kept, outcome.loss, self._roles, told, again, recover
            ):
                attempts.scrap = call.scrap
            else:
                self._put_back(call.passengers, call.riding)
                if self._places.has_nnx:
                    self._filled(call.states)
            result = self._result(call)
            attempts.settle()
        finally:
            attempts.signals.release()
        return result

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Calls the user's function. Signals are held from when it returns."""
        attempts, live, places = self._attempts, self._attempts.live, self._places
        if not self._calls:
            places.survey(args, kwargs, live.restored_objects)
        states, passengers, batch = places.split(args, kwargs)
        given = attempts.enter(self._tree(states), first=not self._calls)
        if live.layout is not self._layout:
            self._roles = attempts.roles(self._options, len(states) > 1)
            self._layout = live.layout
            live.objects = pytree.nnx_objects(states) if places.has_nnx else []
        if self._calls == 1 and attempts.pending is None:
            live.layout.check_as(given)  # a Python 0 has become an array by now
        pins = self._spare(given)
        # On a CPU, the faults of fresh pages cost twice what the copy itself does.
        scrap = live.leaves if pins is None and self._recycles else []
        riding = self._held(passengers)
        try:
            result = self._fn(*args, **kwargs)
            attempts.signals.hold()
            if pins is None and not self._donates:
                self._donates = any(map(is_deleted, given))
            outcome = self._outcome(states, result)
        except BaseException:
            if places.has_nnx and live.intact:
                self._filled(states)
            attempts.signals.release()
            raise
        self._calls += 1
        return Call(args, kwargs, states, passengers, riding, batch, result, outcome, scrap)

    @property
    def _recycles(self) -> bool:
        return self._donates and jax.default_backend() == "cpu"

    def _spare(self, given: list[Any]) -> Any:
        """Makes the live leaves outlast the step. They may need the result to be kept meanwhile."""
        live = self._attempts.live
        pinnable = live.layout.small and np.ndarray not in map(type, given)
        if pinnable and (pins := on_host.pinned(given)):
            return pins
        self._probes += 1
        scrap, self._attempts.scrap = self._attempts.scrap, []
        live.leaves = kernels.spared(given, self._donates or self._probes <= _PROBES, scrap)
        return None

    def _recovery(self, call: Call, kept: list[Any]) -> Callable[[], None] | None:
        return None

    def _result(self, call: Call) -> Any:
        """What the call returned, with the live leaves as its state."""
        results, positions, after, _, new, _ = call.outcome
        if self._attempts.live.leaves is new:
            return call.result
        alone = len(results) == 1 and results[0] is call.result
        results, after = list(results), self._filled(after)
        for index, position in positions.items():
            results[position] = after[index]
        return results[0] if alone else repacked(call.result, results)

    def _tree(self, states: list[Any]) -> Any:
        state = pytree.join(states)
        return pytree.plain(state) if self._places.has_nnx else state

    def _filled(self, states: list[Any]) -> list[Any]:
        """`states` with the live leaves in them. NNX objects are updated in place."""
        live = self._attempts.live
        state = live.layout.structure.unflatten(live.leaves)
        if self._places.has_nnx:
            state = pytree.fill(pytree.join(states), state)
        return [state] if len(states) == 1 else list(state)

    def _again(
        self, args: Any, kwargs: Any, leaves: list[Any], batch: Any
    ) -> tuple[list[Any], Any]:
        """The step on other leaves and another batch. NNX objects are cloned for it."""
        places, layout = self._places, self._attempts.live.layout
        states, passengers, _ = places.split(args, kwargs)
        state = layout.structure.unflatten(leaves)
        if places.has_nnx:
            held = self._held(passengers)
            clones, passengers = nnx.clone((pytree.join(states), passengers))
            state, passengers = (
                pytree.fill(clones, state),
                passengers and pytree.fill(passengers, held),
            )
        states = [state] if len(states) == 1 else list(state)
        args, kwargs = places.joined(args, kwargs, states, passengers, batch)
        outcome = self._outcome(states, self._fn(*args, **kwargs))
        return outcome.leaves, outcome.loss

    def _outcome(self, states: list[Any], result: Any) -> _Outcome:
        results, positions = self._places.returned(states, result)
        after = [results[positions[i]] if i in positions else s for i, s in enumerate(states)]
        layout, leaves = self._fitted(after)
        others = [r for i, r in enumerate(results) if i not in positions.values()]
        loss = find_loss(self._options.loss, results, others)
        return _Outcome(results, positions, after, layout, leaves, loss)

    def _fitted(self, states: list[Any]) -> tuple[StateLayout, list[Any]]:
        """The new state may have more leaves than the old, as when a None has become an array."""
        live, tree = self._attempts.live, self._tree(states)
        leaves, structure = jax.tree.flatten(tree)
        same = structure == live.layout.structure
        if same and (self._calls or [shape_of(leaf) for leaf in leaves] == live.layout.shapes):
            return live.layout, leaves
        layout = StateLayout(tree, live.run.rules)
        if problem := live.layout.misfit(layout):
            raise ValueError(
                f"What the step returns does not fit its state: {problem}. Say where the state is "
                "with `state_argnums=` and `state_outnums=`."
            )
        return layout, leaves

    def _backed_off(self, layout: StateLayout, new: list[Any]) -> list[Any]:
        live = self._attempts.live
        scale = live.run.ladder.lr_scale
        if scale == 1 or not self._roles.weights or not live.intact:
            return new
        old, weights = live.leaves, self._roles.weights
        if layout is not live.layout:
            before = dict(zip(live.layout.names, old, strict=True))
            old = [before.get(name) for name in layout.names]
            weights = [layout.names.index(live.layout.names[i]) for i in weights]
        return kernels.backed_off(old, new, weights, scale)

    def _held(self, passengers: list[Any]) -> Any:
        if not passengers:
            return None
        leaves, structure = jax.tree.flatten(pytree.plain(passengers))
        return structure.unflatten(kernels.spared(leaves, donated=True))

    def _put_back(self, passengers: list[Any], held: Any) -> None:
        if passengers:
            leaves, structure = jax.tree.flatten(held)
            new = jax.tree.leaves(pytree.plain(passengers))
            for i in roles.find(held, True, None, ()).advancing:
                leaves[i] = new[i]
            pytree.fill(passengers, structure.unflatten(leaves))
