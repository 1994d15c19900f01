"""`diagnose` and `rerun`: a diagnosis with no guard, and a saved failing step run again."""

import inspect
import io
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from flax import nnx

from lastgood.core.errors import CannotRerun
from lastgood.core.incident import BadTensor, Origin
from lastgood.detection.finite import FiniteChecker
from lastgood.diagnosis import examination
from lastgood.flax import pytree
from lastgood.flax.arguments import positional_names
from lastgood.flax.batch import JaxBatch
from lastgood.flax.capture import copy_at_risk
from lastgood.flax.check import StateLayout, suspects_in
from lastgood.flax.inventory import JaxInventory
from lastgood.flax.leaves import Leaf, is_array, is_float, is_key, shape_of
from lastgood.flax.pytree import PyTree
from lastgood.flax.replay import raised
from lastgood.flax.replay.runner import SAVED_CALL, JaxReplay
from lastgood.flax.rerun import JaxAttempt, JaxWindow
from lastgood.flax.roles import LeafRoles
from lastgood.runtime.distributed import Communicator
from lastgood.storage import failed_batch
from lastgood.storage.failed_batch import FailureSource


@jax.transfer_guard("allow")
def diagnose(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Origin | None:
    """Finds where a NaN or Inf in the results of a JAX function is made.

    It needs no guard. `fn` is run several times, on copies of its arguments, so it may donate them
    or change NNX objects.

    Args:
        fn: Any function that JAX can trace, such as a loss or `jax.value_and_grad` of one.
        *args, **kwargs: Its arguments. The first is taken for the weights, unless it is an array
            with the same rows as the next. Rows are looked for among the others.

    Returns:
        The origin, which prints as a halt's account does. None if all results are finite.

    Raises:
        Exception: Whatever `fn` raises, unless a NaN or Inf is the cause.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from lastgood.flax import diagnose
        >>> def loss(weight, x):
        ...     return jnp.sqrt(weight * x).sum()
        >>> origin = diagnose(jax.value_and_grad(loss), 1.0, jnp.array([4.0, 0.0, 1.0]))
        >>> origin.phase, origin.op, origin.rows
        ('backward', 'sqrt (div)', (1,))
    """
    if not callable(fn):
        raise TypeError(f"`diagnose` takes a function and then its arguments, not {fn!r}.")
    call = _FunctionCall(fn, args, kwargs)
    state = call.state
    window = JaxWindow(state, fn, call.run, call.batch.get())
    attempt = JaxAttempt(
        "", LeafRoles([], [], []), window, call.batch, call.objects, state.layout, []
    )

    def find_origin(failed: JaxAttempt, bad: Sequence[BadTensor]) -> Origin:
        replay = JaxReplay(failed, state, Communicator(), bad, update=False)
        return examination.find_origin(replay, call.batch)

    try:
        batch = call.batch.with_substitutes({}, copied=True)
        results, _ = jax.block_until_ready(call.run(copy_at_risk(state.leaves), batch))
    except Exception as error:
        attempt = attempt._replace(error=error, layout=StateLayout([], state.checker))
        with suppress(CannotRerun):
            is_worth_testing = raised.is_worth_testing(error, call.batch)
            if is_worth_testing and raised.finite_outcome(error, attempt, state.leaves) is not None:
                return find_origin(attempt, ())
        raise
    layout = StateLayout({"result": results}, state.checker)
    bad = state.checker.find_bad(layout.suspects(results))
    return find_origin(attempt._replace(layout=layout), bad) if bad else None


@jax.transfer_guard("allow")
def rerun(fn: Callable[..., Any], failure: FailureSource, *states: PyTree) -> Any:
    """Runs a failed step again on its saved batch and random keys, op by op, as for a debugger.

    Nothing guards this call. The batch is unpickled, so use only files that you trust.

    Args:
        fn: The step function, without its guard.
        failure: A `TrainingHalted`, an `Incident`, the path of a saved batch, or a `dirpath` for
            the last batch that was saved there.
        *states: The step's other arguments, in order, as `Guard.restore` gives them.

    Returns:
        What `fn` returns.

    Raises:
        ValueError: No batch was saved, or its file has only its arrays.

    Example:
        >>> import jax.numpy as jnp
        >>> from lastgood.flax import Guard, rerun
        >>> def train_step(weight, batch):
        ...     return weight, jnp.log(weight * batch).mean()  # set a breakpoint here
        >>> with Guard("runs/a") as guard:
        ...     weight, _ = guard.wrap(train_step)(jnp.ones(()), -jnp.ones(2))
        >>> float(rerun(train_step, "runs/a", weight)[1])
        nan
    """
    saved = np.load(io.BytesIO(failed_batch.read(failure).content))
    if SAVED_CALL not in saved:
        raise ValueError("This file has only the batch's arrays. Read them with `np.load`.")
    batch = pickle.loads(saved[SAVED_CALL].tobytes())
    others = _with_saved_keys(states, saved)
    args: list[Any] = []
    kwargs = {}
    for name, parameter in inspect.signature(fn).parameters.items():
        if name in batch and parameter.kind is parameter.KEYWORD_ONLY:
            kwargs[name] = batch.pop(name)
        elif name in batch:
            args.append(batch.pop(name))
        elif others:
            args.append(others.pop(0))
        elif parameter.default is not parameter.empty and parameter.kind < parameter.KEYWORD_ONLY:
            args.append(parameter.default)
    with jax.disable_jit():
        return fn(*args, *others, *batch.values(), **kwargs)


class _FunctionCall:
    """A call as a step, whose state is the weights and whose new leaves are the results."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> None:
        self._fn = fn
        names = positional_names(fn)
        self._positional = [names[i] if names[i:] else f"args.{i}" for i in range(len(args))]
        self._given = dict(zip(self._positional, args, strict=True)) | kwargs
        weights = {name: self._given[name] for name in self._positional[: _has_weights(args)]}
        weights |= {name: v for name, v in self._given.items() if pytree.nnx_objects(v)}
        self._weights = weights
        batch = {name: value for name, value in self._given.items() if name not in weights}
        self.batch = JaxBatch(lambda: batch)

        tree = pytree.plain(weights)
        self.state = JaxInventory(FiniteChecker())
        self.state.layout = StateLayout(tree, self.state.checker)
        self.state.leaves = jax.tree.leaves(tree)
        self.objects = pytree.nnx_objects(weights)
        self.state.add_weights([i for i, leaf in enumerate(self.state.leaves) if is_float(leaf)])

    def run(self, leaves: list[Leaf], batch: PyTree) -> tuple[list[Leaf], None]:
        clones = nnx.clone(self._weights) if self.objects else self._weights
        given = pytree.fill(clones, self.state.tree(leaves)) | batch
        # NumPy would do its own arithmetic, out of a trace's sight.
        given = {n: _on_device(v) if not pytree.nnx_objects(v) else v for n, v in given.items()}
        args = [given.pop(name) for name in self._positional]
        results = jax.tree.leaves(pytree.plain(self._fn(*args, **given)))
        return [result for result in results if is_float(result)], None


def _has_weights(args: tuple[Any, ...]) -> bool:
    if not args or any(np.isnan(suspect.values).any() for suspect in suspects_in(args[0])):
        return False  # a NaN that is passed in is traced as an input
    if not is_array(args[0]):
        return True
    return len(args) > 1 and shape_of(args[0])[:1] != shape_of(args[1])[:1]


def _on_device(tree: PyTree) -> PyTree:
    def convert(leaf: Leaf) -> Leaf:
        return jax.numpy.asarray(leaf) if type(leaf) is np.ndarray and is_float(leaf) else leaf

    return jax.tree.map(convert, tree)


def _with_saved_keys(states: tuple[PyTree, ...], saved: Any) -> list[PyTree]:
    """The states, with the random keys that they had ahead of the step."""
    joined = pytree.join(states)
    tree = pytree.plain(joined)
    leaves = []
    for name, leaf in pytree.named(tree):
        words = saved.get(f"state.{name}")
        if words is not None and is_key(leaf):
            words = jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))
        leaves.append(leaf if words is None else jax.numpy.asarray(words))
    filled = pytree.fill(joined, jax.tree.structure(tree).unflatten(leaves))
    return [filled] if len(states) == 1 else list(filled)
