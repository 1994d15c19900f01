"""`Guard.scan`: steps run in one compiled loop, which stops for a bad step or for a save."""

import operator
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import ArrayLike

from lastgood.core import arguments
from lastgood.core.errors import TrainingHalted
from lastgood.flax import _compat, pytree
from lastgood.flax.batch import JaxBatch
from lastgood.flax.capture import scale_update
from lastgood.flax.check import Signs, StateLayout, limits_of, looks_bad
from lastgood.flax.judge import JaxJudge
from lastgood.flax.leaves import Leaf, dtype_of, is_global, pick, replaced, require_untraced
from lastgood.flax.pytree import PyTree
from lastgood.flax.rerun import JaxAttempt, JaxWindow, roots_of
from lastgood.flax.results import filled
from lastgood.flax.roles import StepOptions
from lastgood.recovery import snapshots

ScanStep = Callable[[PyTree, PyTree], PyTree]

_MAX_COMPILED = 3


class _LoopState(NamedTuple):
    """The carry of the compiled loop, after its last step.

    Attributes:
        old, new: The state's arrays before and after the last step.
        squares, ys: The check and the output of each step of this chunk, a row each.
    """

    next_step: ArrayLike
    bad: jax.Array
    old: list[Leaf]
    new: list[Leaf]
    loss: Leaf
    squares: jax.Array
    ys: PyTree


class CompiledLoop:
    """One step function, traced for one kind of state and data.

    The loop keeps the state from before each step, and ends after the first bad one. The host
    then deals with that step as it does with a wrapped one, so no verdict is ever late.
    """

    def __init__(
        self, fn: ScanStep, options: StepOptions, judge: JaxJudge, init: PyTree, xs: PyTree
    ) -> None:
        state = judge.state
        self._fn = fn
        self._judge = judge
        self._layout = state.layout
        self._name = judge.name_step(fn)
        self._loss = judge.find_loss(self._name, options, [init])
        split = list if type(init) is tuple else lambda tree: [tree]
        self._roles = judge.find_roles(options, split)
        self._reader = state.stats_reader(state.layout)
        # The leaves that are numbers are carried. The others, such as functions, are constants.
        self._carried = [i for i, leaf in enumerate(state.leaves) if dtype_of(leaf) is not None]
        self._constants = [leaf if dtype_of(leaf) is None else None for leaf in state.leaves]

        # Only the NNX objects are needed of `init`, whose arrays must not be kept alive.
        step = partial(self._step, init if pytree.nnx_objects(init) else None)
        x = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), xs)
        carry = pick(state.leaves, self._carried)
        first = partial(step, is_first=True)
        self._jaxpr, shapes = jax.make_jaxpr(first, return_shape=True)(carry, x)
        self._carry_types = shapes[0]
        pairs = zip(carry, self._carry_types, strict=True)
        if any(jax.typeof(leaf).dtype != wanted.dtype for leaf, wanted in pairs):
            self._jaxpr, shapes = jax.make_jaxpr(step, return_shape=True)(self._promote(carry), x)
        _, self._y_types, self._loss_type = shapes
        if self._loss_type is None:
            judge.note_no_loss(self._name, options)
        self._output_structure = jax.tree.structure(shapes)
        self._single_step = jax.jit(step)
        self._chunk = jax.jit(self._run_chunk)

    def run(self, window: JaxWindow, init: PyTree, xs: PyTree, length: int) -> PyTree:
        """Advances the live state by `length` attempts, and returns their stacked outputs."""
        judge = self._judge
        state = judge.state
        run = judge.run
        ys = jax.tree.map(lambda y: jnp.zeros((length, *y.shape), y.dtype), self._y_types)

        def attempt(index: int) -> JaxAttempt:
            batch = JaxBatch(partial(_row, xs, index))
            given = self._name, self._roles, window, batch, [init], state.layout
            return JaxAttempt(*given, leaves=[], loss_is_guessed=self._loss.is_guessed)

        start = 0
        singly_until = 0  # a chunk that has raised is made again a step at a time
        while start < length:
            plan = run.plan()
            state.redo.clear()
            most = run.due.steps_on_one_plan(run.collapses.steps_until_probe)
            stop = min(length, start + (1 if start < singly_until else most))
            carry = self._promote(pick(state.leaves, self._carried))
            scale = None if plan.lr_scale == 1 else plan.lr_scale
            terms = limits_of(plan), scale, self._layout.allowed_signs(state.leaves)
            if start >= singly_until:
                window.care = run.deaths.care()
            python_state = state.before_call(id(self._fn), partial(roots_of, self._fn))
            with ExitStack() as held_signals:
                try:
                    with window.taking_care():
                        end = self._chunk(self._jaxpr.consts, carry, xs, start, stop, *terms)
                        index, bad, squares = jax.device_get((end.next_step, end.bad, end.squares))
                except (RuntimeError, ValueError) as error:
                    _compat.forget_failed_effects()
                    state.after_call()
                    if stop > start + 1:
                        python_state.restore()  # the step's callbacks are to count only once
                        singly_until = stop
                        continue
                    held_signals.enter_context(run.signals)
                    judge.judge(attempt(start)._replace(error=error))
                    rows = jax.tree.map(lambda y: filled(y)[None], self._y_types)
                else:
                    held_signals.enter_context(run.signals)
                    state.after_call()
                    stop = int(index)
                    rows = end.ys
                    end = end._replace(bad=bad, squares=squares[: stop - start])
                    self._report_chunk(end, attempt, start)
                ys = _write_rows(ys, rows, start, stop)
                start = stop
                try:
                    judge.end_step()
                except TrainingHalted as halt:
                    halt.outputs = jax.tree.map(operator.itemgetter(slice(stop)), ys)
                    raise
        return ys

    def _report_chunk(
        self, end: _LoopState, attempt: Callable[[int], JaxAttempt], start: int
    ) -> None:
        """`end` has the squares of the chunk's steps on the host. Only its last can look bad."""
        judge = self._judge
        healthy = end.squares[:-1] if end.bad else end.squares
        if len(healthy):
            judge.state.leaves = self._leaves_of(end.old if end.bad else end.new)
            last = attempt(start + len(healthy) - 1)
            for count, squares in enumerate(healthy, 1):
                judge.accept(last, squares, probes=count == len(healthy))
        if end.bad:
            new = self._leaves_of(end.new)
            judge.judge(attempt(start + len(healthy))._replace(leaves=new, loss=end.loss))

    def step_again(self, leaves: list[Leaf], batch: PyTree) -> tuple[list[Leaf], Leaf]:
        """One step by itself, for a rerun."""
        new, _, loss = self._single_step(self._promote(pick(leaves, self._carried)), batch["x"])
        return self._leaves_of(new), loss

    def _leaves_of(self, carry: list[Leaf]) -> list[Leaf]:
        return replaced(self._constants, self._carried, carry)

    def _promote(self, carry: list[Leaf]) -> list[Leaf]:
        """Promotes weak types to what the step returns, as `lax.scan` does."""
        promoted = []
        for position, leaf, wanted in zip(self._carried, carry, self._carry_types, strict=True):
            if getattr(leaf, "dtype", None) != wanted.dtype:
                given = jax.typeof(leaf)
                if given.dtype != wanted.dtype and not given.weak_type:
                    raise TypeError(
                        f"The step turns {self._layout.names[position]} from {leaf.dtype} into "
                        f"{wanted.dtype}, but the state of a compiled loop must keep its dtypes."
                    )
                leaf = jnp.asarray(leaf, None if given.dtype == wanted.dtype else wanted.dtype)
            promoted.append(leaf)
        return promoted

    def _step(
        self, init: PyTree, carry: list[Leaf], x: PyTree, is_first: bool = False
    ) -> tuple[list[Leaf], PyTree, Leaf]:
        """The user's step, from a carry to the new carry, the output and the loss."""
        state = self._layout.structure.unflatten(self._leaves_of(carry))
        if init is not None:
            # An NNX object can only be changed under the trace in which it was made.
            state = pytree.fill(nnx.clone(init), state)
        totals = self._loss.totals([state])
        result = self._fn(state, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError("The function given to `scan` must return a pair: (state, output).")
        tree = pytree.plain(result[0])
        if problem := self._layout.find_difference(StateLayout(tree, self._judge.state.checker)):
            raise ValueError(f"The first result of the step does not fit `init`: {problem}.")
        if is_first:
            self._loss.review(result[1:], totals, [tree])
        loss = self._loss.read(result, result[1:], totals, [tree])
        return pick(jax.tree.leaves(tree), self._carried), result[1], loss

    def _run_chunk(
        self,
        constants: list[Leaf],
        carry: list[Leaf],
        xs: PyTree,
        start: jax.Array,
        stop: jax.Array,
        limits: jax.Array,
        lr_scale: jax.Array | None,
        signs: Signs,
    ) -> _LoopState:
        def body(loop: _LoopState) -> _LoopState:
            index = loop.next_step
            operands = jax.tree.leaves((loop.new, _row(xs, index)["x"]))
            flat = _compat.eval_jaxpr(self._jaxpr, constants, operands)
            # The barrier keeps the check from being fused into the step and changing its rounding.
            after, y, loss = self._output_structure.unflatten(lax.optimization_barrier(flat))
            old = self._leaves_of(loop.new)
            new = self._leaves_of(after)
            if lr_scale is not None:
                new = scale_update(old, new, self._roles.weights, lr_scale)
            check = self._layout.check(
                old, new, loss, self._roles.loss_scales, self._reader.checked, signs
            )
            return _LoopState(
                next_step=index + 1,
                bad=looks_bad(self._reader, check, limits),
                old=loop.new,
                new=pick(new, self._carried),
                loss=loss,
                squares=loop.squares.at[index - start].set(check.squares),
                ys=jax.tree.map(lambda rows, row: rows.at[index - start].set(row), loop.ys, y),
            )

        loss = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), self._loss_type)
        width = len(self._layout.checked) + (loss is not None)
        squares = jnp.zeros((snapshots.INTERVAL, width), jnp.float32)
        ys = jax.tree.map(lambda y: jnp.zeros((len(squares), *y.shape), y.dtype), self._y_types)
        first = _LoopState(start, jnp.array(False), carry, carry, loss, squares, ys)
        return lax.while_loop(lambda loop: (loop.next_step < stop) & ~loop.bad, body, first)


class ScanRunner:
    """Runs `Guard.scan`. It keeps the last few loops compiled, for a call once an epoch."""

    def __init__(self, judge: JaxJudge) -> None:
        self._judge = judge
        self._recent: deque[tuple[object, CompiledLoop]] = deque(maxlen=_MAX_COMPILED)

    def scan(
        self, fn: ScanStep, init: PyTree, xs: PyTree, length: int | None, options: StepOptions
    ) -> tuple[PyTree, PyTree]:
        state = self._judge.state
        require_untraced(jax.tree.leaves(xs))
        xs = jax.tree.map(jnp.asarray, xs)
        length = _length(xs, length)
        self._judge.begin(pytree.plain(init), first_call=True)
        if self._judge.comm.world_size > 1 and not any(map(is_global, state.leaves)):
            raise NotImplementedError(
                "With several processes, `scan` needs a state of global arrays, or they would not "
                "stop at the same step. Place it on the mesh with jax.device_put."
            )

        x_types = jax.tree.map(lambda a: (a.shape[1:], a.dtype), xs)
        key = (fn, options, state.layout, state.layout.checked, x_types)
        loop = next((loop for known, loop in self._recent if known == key), None)
        # From ahead of the trace, since a rerun may have to trace the step again.
        window = JaxWindow(state, fn, lambda *given: compiled.step_again(*given))
        window.is_compiled = lambda: True
        compiled = loop or CompiledLoop(fn, options, self._judge, init, xs)
        state.after_call()
        if loop is None:
            self._recent.append((key, compiled))
        try:
            ys = compiled.run(window, init, xs, length)
        finally:
            state.held = state.leaves
            final = pytree.fill(init, state.tree())
        return final, ys


@partial(jax.jit, donate_argnums=0)
def _write_rows(ys: PyTree, rows: PyTree, start: int, stop: int) -> PyTree:
    """`ys`, with the first of `rows` from `start` up to `stop`."""

    def write(target: jax.Array, source: jax.Array) -> jax.Array:
        at = start + jnp.arange(len(source))
        return target.at[jnp.where(at < stop, at, len(target))].set(source, mode="drop")

    return jax.tree.map(write, ys, rows)


def _length(xs: PyTree, length: int | None) -> int:
    lengths = {np.shape(leaf)[0] if np.ndim(leaf) else None for leaf in jax.tree.leaves(xs)}
    if length is not None:
        lengths.add(arguments.count("length", length))
    if len(lengths) != 1 or None in lengths:
        raise ValueError(
            "`scan` needs one number of steps, from `length` or the first axis of each array in "
            f"`xs`, and got {sorted(lengths, key=str) or 'none'}."
        )
    return int(lengths.pop() or 0)


def _row(xs: PyTree, index: ArrayLike) -> dict[str, PyTree]:
    """One step's batch."""
    return {"x": jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, index, keepdims=False), xs)}
