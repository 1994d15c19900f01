"""`guard.scan`: steps run in one compiled loop, which stops for a bad step or for a save."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from lastgood.core import arguments
from lastgood.flax import pytree
from lastgood.flax.batch import JaxBatch
from lastgood.flax.checks import kernels, stats
from lastgood.flax.checks.layout import StateLayout
from lastgood.flax.leaves import dtype_of, is_global, require_untraced
from lastgood.flax.step.losses import find_loss
from lastgood.flax.step.step_guard import JaxStepGuard, StepOptions
from lastgood.recovery import snapshots


class CompiledLoop:
    """One step function, traced for one kind of state and data.

    The loop keeps the state from before each step, and ends after the first bad one. The host
    then deals with that step as it does with a wrapped one, so no verdict is ever late.
    """

    def __init__(
        self,
        fn: Callable[[Any, Any], Any],
        options: StepOptions,
        attempts: JaxStepGuard,
        init: Any,
        xs: Any,
    ) -> None:
        self._fn = fn
        self._options = options
        self._attempts = attempts
        self._layout = attempts.live.layout
        self._template = list(attempts.live.leaves)
        self._moving = [i for i, leaf in enumerate(self._template) if dtype_of(leaf) is not None]
        self._roles = attempts.roles(options, several=type(init) is tuple)
        self._gauge = attempts.live.gauge(self._layout)

        x = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), xs)
        # Only the NNX objects are needed of `init`, whose arrays must not be kept alive.
        objects = init if pytree.nnx_objects(init) else None
        self._single = jax.jit(partial(self._step, objects))
        trace = jax.make_jaxpr(partial(self._step, objects), return_shape=True)
        carry = [self._template[i] for i in self._moving]
        self._jaxpr, shapes = trace(carry, x)
        self._types = shapes[0]
        if any(jax.typeof(a).dtype != b.dtype for a, b in zip(carry, self._types, strict=True)):
            self._jaxpr, shapes = trace(self._typed(carry), x)
        self._y, self._outputs = shapes[1], jax.tree.structure(shapes)
        self._template = [None if i in self._moving else t for i, t in enumerate(self._template)]
        self._chunk = jax.jit(self._run_chunk, donate_argnames="ys")

    def run(self, xs: Any, length: int) -> Any:
        """Advances the live state by `length` attempts, and returns their stacked outputs."""
        attempts, live = self._attempts, self._attempts.live
        ys = jax.tree.map(lambda y: jnp.zeros((length, *y.shape), y.dtype), self._y)
        done = 0
        while done < length:
            start, stop = done, min(length, done + live.run.room())
            scale = live.run.ladder.lr_scale
            carry = self._typed([live.leaves[i] for i in self._moving])
            trend = live.run.past.trend
            bounds = start, stop, stats.packed(trend.limits, trend.collapsed)
            ended, bad, old, new, loss, squares, ys = self._chunk(
                self._jaxpr.consts, carry, xs, ys, bounds, None if scale == 1 else scale
            )
            ended, bad, squares = jax.device_get((ended, bad, squares))
            done = int(ended)
            attempts.signals.hold()
            try:
                if healthy := done - start - int(bad):
                    batch = JaxBatch(partial(_row, xs, start + healthy - 1))
                    live.leaves = self._leaves(old if bad else new)
                    for row in squares[:healthy]:
                        attempts.passed(self._gauge, batch, row, self._gauge.sizes(row))
                if bad:
                    batch, new = JaxBatch(partial(_row, xs, done - 1)), self._leaves(new)
                    attempts.conclude(live.layout, new, loss, self._roles, batch, self._again)
                attempts.settle()
            finally:
                attempts.signals.release()
        return ys

    def _again(self, leaves: list[Any], batch: Any) -> tuple[list[Any], Any]:
        """One step by itself, for a diagnosis."""
        new, _, loss = self._single(self._typed([leaves[i] for i in self._moving]), batch["x"])
        return self._leaves(new), loss

    def _leaves(self, carry: list[Any]) -> list[Any]:
        leaves = list(self._template)
        for position, leaf in zip(self._moving, carry, strict=True):
            leaves[position] = leaf
        return leaves

    def _typed(self, carry: list[Any]) -> list[Any]:
        """Promotes weak types to what the step returns, as `lax.scan` does."""
        typed = []
        for position, leaf, wanted in zip(self._moving, carry, self._types, strict=True):
            if getattr(leaf, "dtype", None) != wanted.dtype:
                if jax.typeof(leaf).dtype != wanted.dtype and not jax.typeof(leaf).weak_type:
                    raise TypeError(
                        f"The step turns {self._layout.names[position]} from {leaf.dtype} into "
                        f"{wanted.dtype}, but the state of a compiled loop must keep its dtypes."
                    )
                leaf = jnp.asarray(
                    leaf, None if jax.typeof(leaf).dtype == wanted.dtype else wanted.dtype
                )
            typed.append(leaf)
        return typed

    def _step(self, init: Any, carry: list[Any], x: Any) -> tuple[list[Any], Any, Any]:
        state = self._layout.structure.unflatten(self._leaves(carry))
        if init is not None:
            # An NNX object can only be changed under the trace in which it was made.
            state = pytree.fill(nnx.clone(init), state)
        result = self._fn(state, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError("The function given to `scan` must return a pair: (state, output).")
        tree = pytree.plain(result[0])
        layout = StateLayout(tree, self._attempts.live.run.rules)
        if problem := self._layout.misfit(layout) or layout.misfit(self._layout):
            raise ValueError(f"The first result of the step does not fit `init`: {problem}.")
        leaves = jax.tree.leaves(tree)
        loss = find_loss(self._options.loss, result, result[1:])
        if self._attempts.live.run.rules.ignores("loss"):
            loss = None
        return [leaves[i] for i in self._moving], result[1], loss

    def _run_chunk(
        self, consts: Any, carry: list[Any], xs: Any, ys: Any, bounds: Any, scale: Any
    ) -> Any:
        start, stop, limits = bounds

        def body(loop: Any) -> Any:
            index, _, _, before, _, rows, ys = loop
            x = jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, index, keepdims=False), xs)
            flat = jax.core.eval_jaxpr(self._jaxpr.jaxpr, consts, *jax.tree.leaves((before, x)))
            # The barrier keeps the check from being fused into the step and changing its rounding.
            after, y, loss = self._outputs.unflatten(lax.optimization_barrier(flat))
            old, new = self._leaves(before), self._leaves(after)
            if scale is not None:
                new = kernels.backed_off(old, new, self._roles.weights, scale)
            squares = jnp.asarray(self._layout.squares(new, loss))
            bad = self._gauge.looks_bad(squares, limits)
            for loss_scale in self._roles.scales:
                bad |= jnp.any(loss_scale.collapsed(old, new))
            ys = jax.tree.map(lambda a, b: lax.dynamic_update_index_in_dim(a, b, index, 0), ys, y)
            rows = rows.at[index - start].set(squares)
            return index + 1, bad, before, [new[i] for i in self._moving], loss, rows, ys

        shapes = self._outputs.unflatten(self._jaxpr.out_avals)
        loss = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes[2])
        rows = jnp.zeros(
            (snapshots.EVERY, len(self._layout.checked) + (loss is not None)), jnp.float32
        )
        first = (start, False, carry, carry, loss, rows, ys)
        return lax.while_loop(lambda loop: (loop[0] < stop) & ~loop[1], body, first)


class ScanRunner:
    """Keeps the last few loops compiled, for a `scan` that is called once an epoch."""

    def __init__(self, attempts: JaxStepGuard) -> None:
        self._attempts = attempts
        self._recent: list[tuple[Any, CompiledLoop]] = []

    def scan(
        self,
        fn: Callable[[Any, Any], Any],
        init: Any,
        xs: Any,
        length: int | None,
        options: StepOptions,
    ) -> tuple[Any, Any]:
        live = self._attempts.live
        require_untraced(jax.tree.leaves(xs))
        xs = jax.tree.map(jnp.asarray, xs)
        length = _length(xs, length)
        leaves = self._attempts.enter(pytree.plain(init), first=True)
        if live.run.team.size > 1 and not any(map(is_global, leaves)):
            raise NotImplementedError(
                "With several processes, `scan` needs a state of global arrays, or they would not "
                "stop at the same step. Place it on the mesh with jax.device_put."
            )
        live.objects = pytree.nnx_objects(init)

        key = (
            fn,
            options,
            live.layout,
            live.layout.checked,
            jax.tree.map(lambda a: (a.shape[1:], a.dtype), xs),
        )
        loop = next((loop for known, loop in self._recent if known == key), None)
        if loop is None:
            loop = CompiledLoop(fn, options, self._attempts, init, xs)
            self._recent = [*self._recent[-2:], (key, loop)]
        try:
            ys = loop.run(xs, length)
        finally:
            state = pytree.fill(init, live.layout.structure.unflatten(live.leaves))
        return state, ys


def _length(xs: Any, length: int | None) -> int:
    lengths = {np.shape(leaf)[0] if np.ndim(leaf) else None for leaf in jax.tree.leaves(xs)}
    if length is not None:
        lengths.add(arguments.count("length", length))
    if len(lengths) != 1 or None in lengths:
        raise ValueError(
            "`scan` needs one number of steps, from `length` or the first axis of each array in "
            f"`xs`, and got {sorted(lengths, key=str) or 'none'}."
        )
    return int(lengths.pop() or 0)


def _row(xs: Any, index: int) -> dict[str, Any]:
    return {"x": jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, index, keepdims=False), xs)}
