"""One call of a step, and the one way to make it again. A probe of its loss is such a rerun."""

import logging
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from lastgood.core.errors import CannotRerun
from lastgood.flax import _compat, pytree
from lastgood.flax.batch import JaxBatch
from lastgood.flax.capture import copy_at_risk, from_host, scale_update, to_host
from lastgood.flax.care import stopping_nan
from lastgood.flax.check import StateLayout
from lastgood.flax.compiled import is_jitted, tracing_into_compiled
from lastgood.flax.inventory import JaxInventory, JaxWalk, Snapshot, wait_for_callbacks
from lastgood.flax.leaves import (
    Leaf,
    any_deleted,
    dtype_of,
    is_deleted,
    is_float,
    pick,
    replaced,
    shape_of,
    to_numpy,
)
from lastgood.flax.pytree import PyTree
from lastgood.flax.roles import LeafRoles
from lastgood.runtime.capture import Bindings, Capture
from lastgood.runtime.deaths import Care
from lastgood.runtime.walk import Roots, attributes_of
from lastgood.runtime.window import Window

# The step as a function of the state's leaves and a batch. It gives the new leaves and the loss.
PureStep = Callable[[list[Leaf], PyTree], tuple[list[Leaf], Leaf]]

_USES = "the step uses `{}`, an iterator or the like, which could not be put back after a rerun"

_MAX_ACCUMULATED = 256  # calls in one update

log = logging.getLogger("lastgood")


class JaxWindow(Window):
    """Make it just ahead of the call of `fn`, and call the inventory's `after_call` behind that.

    Args:
        step: Makes that call again.
        batch: The call's other arguments, which may hold a generator or a helper.

    Attributes:
        obstacle: Why the step is known not to bear a rerun, if it is.
        care: That with which the call is made, and made again.
        is_compiled: Says whether the call runs no Python around its compiled program.
    """

    def __init__(
        self, state: JaxInventory, fn: Callable[..., Any], step: PureStep, batch: PyTree = None
    ) -> None:
        super().__init__(state)
        self.obstacle: str | None = None
        self.care: Care | None = None
        self.is_compiled = lambda: is_jitted(fn)
        self._step = step
        self._batch = batch
        self.before_call(id(fn), partial(roots_of, fn, batch))

    def find_obstacle(self, arguments: PyTree) -> str | None:
        """Call just behind one of the first calls. A rerun would be given what that has deleted.

        That is so for an array that the step keeps, but not in the NNX objects of its `arguments`.
        """
        variables = pytree.nodes(pytree.plain(arguments), nnx.Variable)
        given = {id(owner) for own in variables for owner in (own, attributes_of(own))}
        for capture in self.starts:
            for entry, before in capture.of(capture.differences()).saved:
                if isinstance(entry, Bindings) and id(entry.owner) not in given:
                    now = entry.read()
                    replaced_values = [v for key, v in before.items() if now.get(key) is not v]
                    if any_deleted(jax.tree.leaves(replaced_values)):
                        return f"the step donates `{entry.describe_change(before)}`, which it keeps"
        return None

    def captured_arrays(self) -> list[tuple[str, Leaf]]:
        """The arrays that the step reaches other than through its arguments, with their names."""
        walk = self.find_reach()
        return walk.arrays if isinstance(walk, JaxWalk) else []

    def taking_care(self, traced: bool = False) -> AbstractContextManager[None]:
        return stopping_nan(self.care, in_python=not (traced or self.is_compiled()))

    def step_again(self, batch: JaxBatch, leaves: list[Leaf]) -> tuple[list[Leaf], Leaf]:
        """The new leaves and the loss of a `rerun`, which may donate `leaves`."""
        with self.rerun() as step:
            return step(leaves, batch.with_substitutes({}, copied=True))

    @contextmanager
    def retrace(self) -> Iterator[PureStep]:
        """A `rerun` in which the step is only traced, even if it was compiled ahead of time."""
        with (
            self.rerun(traced=True) as step,
            tracing_into_compiled(self.find_reach().objects.values()),
        ):
            yield step

    @contextmanager
    def rerun(self, traced: bool = False) -> Iterator[PureStep]:
        """A block for one run or trace of the step, and for the evaluation of that trace.

        It begins with the Python state from before the call, and leaves that state as it is now.

        Raises:
            CannotRerun: The step was not run to its end, or has left a trace.
        """
        if self.obstacle:
            raise CannotRerun(self.obstacle)
        wait_for_callbacks()
        with self.rewound(Capture()) as walk, _compat.quiet_callbacks():
            for name, value in _objects_in(self._batch).items():
                if walk.is_fenced(value):
                    raise CannotRerun(_USES.format(name))
            live = [array for _, array in self.captured_arrays() if not is_deleted(array)]
            try:
                with self.taking_care(traced):
                    yield self._step
                    jax.effects_barrier()
            except Exception as error:
                _compat.forget_failed_effects()
                # Of what a callback has raised, JAX keeps only the text.
                if in_callback := re.search(r"\bFenced: (.+)", str(error)):
                    raise CannotRerun(_USES.format(in_callback[1])) from None
                raise
        if any_deleted(live):
            raise self.refuse_more("running the step again has donated an array of the loop's")


def roots_of(fn: Callable[..., Any], batch: PyTree = None) -> Roots:
    """What a call can change besides its state. A rerun gets copies of the batch's containers."""
    return [(name_of_function(fn), fn), ("", _objects_in(batch))]


def name_of_function(fn: Callable[..., Any]) -> str:
    return getattr(getattr(fn, "func", fn), "__name__", "the step")


def _objects_in(batch: PyTree) -> dict[str, object]:
    return {name: leaf for name, leaf in pytree.named(batch) if dtype_of(leaf) is None}


class JaxAttempt(NamedTuple):
    """One attempt at a step, whether wrapped or in a compiled loop, and what came of it.

    Attributes:
        updater: The name under which its failures are counted.
        states: Its state as the user passed it, with any NNX objects.
        layout, leaves: Those of the new state, which may have gained leaves.
        checked: The leaves to read after it, if a hook has checked the others. None for all.
        donates: Whether the step has been seen to donate its state.
        loss_is_guessed: Nothing says that the number taken for its loss is one.
        error: What it has raised. It has no leaves then.
        has_returned: An earlier call has shown what the step returns.
        recover: Given the attempt, brings back the old leaves that it has donated. Under
            `low_memory` it may delete the attempt's own to make room.
    """

    updater: str
    roles: LeafRoles
    window: JaxWindow
    batch: JaxBatch
    states: Sequence[PyTree]
    layout: StateLayout
    leaves: list[Leaf]
    loss: Leaf = None
    checked: list[int] | None = None
    donates: bool = True
    loss_is_guessed: bool = False
    error: BaseException | None = None
    has_returned: bool = True
    recover: Callable[["JaxAttempt"], None] | None = None


class JaxProbe:
    """The `StepProbe` for JAX. `leaves` are the state to run on, and are never donated."""

    def __init__(self, attempt: JaxAttempt, leaves: list[Leaf], loss: float) -> None:
        self.loss = loss
        self.batch = attempt.batch
        self._window = attempt.window
        self._weights = {i: attempt.layout.names[i] for i in attempt.roles.weights}
        self._leaves = leaves
        self._donates = attempt.donates
        self._slope: Callable[..., jax.Array] | None = None

    def loss_of(self, snapshot: Snapshot, share: float = 0.0) -> float:
        return self._run(_between(self._weights_of(snapshot), self._leaves, share), self.batch)

    def slope_at(self, snapshot: Snapshot, share: float) -> float | None:
        arrays, rebuild = pytree.partition((self._leaves, self.batch.get()))

        def loss_at(step: PureStep, share: Leaf, old: dict[int, Leaf], arrays: list[Leaf]) -> Leaf:
            leaves, batch = rebuild(arrays)
            return jnp.mean(step(_between(old, leaves, share), batch)[1])

        try:
            with self._window.retrace() as step:
                self._slope = self._slope or jax.jit(jax.grad(partial(loss_at, step)))
                return float(to_numpy(self._slope(share, self._weights_of(snapshot), arrays)))
        except CannotRerun:
            raise
        except Exception:
            return None  # not every step can be traced, or differentiated twice

    def blend(self, mean: dict[int, Any] | None, share: float) -> dict[int, Any]:
        """The mean is on the host."""
        leaves = _between(_on_device(mean), self._leaves, share) if mean else self._leaves
        return {i: to_host(leaves[i]) for i in self._weights}

    def loss_with(self, mean: dict[int, Any]) -> float:
        weights = _on_device(mean)
        return self._run(replaced(self._leaves, [*weights], [*weights.values()]), self.batch)

    def keep(self) -> JaxBatch:
        values = self.batch.with_substitutes({}, copied=True)
        return JaxBatch(lambda: values)

    def loss_on(self, batch: JaxBatch) -> float:
        return self._run(self._leaves, batch)

    def _weights_of(self, snapshot: Snapshot) -> dict[int, Leaf]:
        layout, copies = snapshot
        old = dict(zip(layout.names, copies, strict=True))
        return _on_device({i: old[name] for i, name in self._weights.items()})

    def _run(self, leaves: list[Leaf], batch: JaxBatch) -> float:
        with self._window.rerun() as step:
            _, loss = step(
                copy_at_risk(leaves, self._donates), batch.with_substitutes({}, copied=True)
            )
            return float(to_numpy(loss).astype(float).mean())


def _on_device(copies: dict[int, Any]) -> dict[int, Leaf]:
    return {i: from_host(copy) for i, copy in copies.items()}


def _between(old: dict[int, Leaf], leaves: list[Leaf], share: Leaf) -> list[Leaf]:
    """`leaves`, with the weights that share of the way from the `old` ones."""
    return scale_update(replaced(leaves, [*old], [*old.values()]), leaves, [*old], share)


def slope_along_update(attempt: JaxAttempt, old: list[Leaf]) -> float | None:
    """Of the loss, in a step with no momentum, which follows its own gradient. None if unknown.

    Where gradients are accumulated, the step is repeated until it makes an update.
    """
    positions = attempt.roles.weights
    shapes = {shape_of(old[i]) for i in positions} - {()}
    at_rest = [
        jnp.zeros_like(leaf)
        if is_float(leaf) and shape_of(leaf) in shapes and i not in positions
        else leaf
        for i, leaf in enumerate(old)
    ]
    arrays, rebuild = pytree.partition((at_rest, attempt.batch.get()))

    def rise(step: PureStep, arrays: list[Leaf]) -> tuple[jax.Array, jax.Array, list[Leaf]]:
        leaves, batch = rebuild(arrays)

        def run(weights: list[Leaf]) -> tuple[Leaf, tuple[list[Leaf], list[Leaf]]]:
            new, loss = step(replaced(leaves, positions, weights), batch)
            pairs = zip(new, leaves, strict=False)
            carried = [now for now, own in pairs if isinstance(own, jax.Array)]
            return jnp.mean(loss), (pick(new, positions), carried)

        before = pick(leaves, positions)
        gradients, (after, carried) = jax.grad(run, has_aux=True)(before)
        updates = [*map(jnp.subtract, after, before)]
        slope = sum(jnp.sum(g * update) for g, update in zip(gradients, updates, strict=True))
        has_moved = jnp.array([update.any() for update in updates]).any()
        return jnp.real(slope), has_moved, [*carried, *arrays[len(carried) :]]

    try:
        with attempt.window.retrace() as step:
            compiled = jax.jit(partial(rise, step))
            for _ in range(_MAX_ACCUMULATED):
                slope, has_moved, arrays = compiled(arrays)
                if to_numpy(has_moved):
                    found = float(to_numpy(slope))
                    return found if math.isfinite(found) else None
    except Exception as error:
        log.info("The slope of what %s returns is unknown: %s.", attempt.updater, error)
    return None
