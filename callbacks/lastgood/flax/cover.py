"""Which leaves of a state the hook covers: it checks their new values, and keeps them in a skip."""

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from lastgood.flax import _compat, pytree
from lastgood.flax._compat import AnyJaxpr
from lastgood.flax.check import StateLayout
from lastgood.flax.compiled import is_jitted
from lastgood.flax.hook.transformation import INNER_STATE
from lastgood.flax.hook.update import ADDS_NOTHING, KEEPS_OLD
from lastgood.flax.inventory import JaxInventory
from lastgood.flax.leaves import Leaf, dtype_of, is_float
from lastgood.flax.pytree import PyTree
from lastgood.flax.rerun import JaxAttempt, roots_of

_NUMBERS = (np.ndarray, jax.Array, np.generic, int, float)
_MAX_FORMS = 8  # of its batch, for which one step is traced
# The smallest weights are read all the same. An update that is finite but huge shows in them.
_SAMPLED = 3
_MAX_SAMPLED_SIZE = 2**14

log = logging.getLogger("lastgood")


class Cover(NamedTuple):
    """What a guard may leave to the hook in one step function. All are positions in the state.

    Attributes:
        spared: The leaves that it need not copy ahead of a step that donates them.
        copied: The step's other leaves.
        checked: Those that it has to read after the step. None unless a trace has shown that the
            hook covers the others.
    """

    spared: list[int]
    copied: list[int]
    checked: list[int] | None = None


class StepCovers:
    """Finds the cover of one step function, for one layout of the state.

    Args:
        taken, weights: The positions of the leaves that it is given, and of the weights.

    Attributes:
        none: The cover of a step that leaves nothing to a hook.
    """

    def __init__(
        self, fn: Callable[..., Any], state: JaxInventory, taken: list[int], weights: list[int]
    ) -> None:
        self.layout = state.layout
        self._taken = taken
        has_hook = bool(state.layout.records.hooks)
        self._is_traceable = has_hook and is_jitted(fn)
        self._traced: dict[Hashable, Cover | None] = {}  # by the form of the batch
        self.none = self._likely = Cover([], taken)
        if self._is_traceable or (has_hook and _can_run_again(fn, state)):
            self._likely = _likely_cover(state.layout, state.leaves, taken, weights)

    def for_call(self, batch: PyTree) -> Cover:
        return (self._traced and self._traced.get(_form_of(batch))) or self._likely

    def trace_if_new(self, attempt: JaxAttempt) -> None:
        """Call after a step whose state had the types that it will go on to have."""
        if attempt.checked is None and self._is_traceable and len(self._traced) < _MAX_FORMS:
            form = _form_of(attempt.batch.get())
            if form not in self._traced:
                self._traced[form] = _traced_cover(attempt, self._taken)


def _form_of(batch: PyTree) -> Hashable:
    """What may make a jitted step run another program, other than shapes and static numbers."""
    leaves, structure = jax.tree.flatten(batch)
    return structure, *(leaf for leaf in leaves if not isinstance(leaf, _NUMBERS))


def _can_run_again(fn: Callable[..., Any], state: JaxInventory) -> bool:
    """False if it may draw from an iterator or the like."""
    try:
        return not state.walk(roots_of(fn)).at_fence
    except Exception:  # a walk may meet any object
        return False


def _likely_cover(
    layout: StateLayout, leaves: Sequence[Leaf], taken: list[int], weights: list[int]
) -> Cover:
    """By their names, the weights and the optimizers' states among the leaves that a step takes."""
    hooks = layout.records.hooks
    fields = ("params", "opt_state", INNER_STATE)
    prefixes = tuple(f"{hook.prefix}{field}." for hook in hooks for field in fields)
    named = {i for i in taken if f"{layout.names[i]}.".startswith(prefixes)}
    floats = {i for i in layout.checked if is_float(leaves[i])}
    return _sparing(floats & named.union(weights), layout, taken)


def _traced_cover(attempt: JaxAttempt, taken: list[int]) -> Cover | None:
    """Shown by the jaxpr of a compiled step, which is all that it does. None if there is none."""
    layout = attempt.layout
    positions = [i for i, leaf in enumerate(attempt.leaves) if dtype_of(leaf) is not None]
    given = attempt.leaves, attempt.batch.get()
    # A number that is a static argument fails the trace, as it may choose among several programs.
    numbers, rebuild = pytree.partition(given, lambda leaf: dtype_of(leaf) is not None)
    try:
        with attempt.window.rerun() as step:

            def new_leaves(numbers: list[Leaf]) -> list[Leaf]:
                new, _ = step(*rebuild(numbers))
                return [new[i] for i in positions]

            program = jax.make_jaxpr(new_leaves)(numbers)
    except Exception as error:
        log.debug("The hook's part in %s cannot be traced: %r", attempt.updater, error)
        return None
    sources: list[_Source | None] = [_Source(i, dtype_of(attempt.leaves[i])) for i in positions]
    found = _follow(program, sources, "")
    covered = {i for i, old, new in zip(positions, sources, found, strict=True) if old == new}
    checked = set(layout.checked).intersection(taken) - covered
    checked.update(hook.gradient_norm for hook in layout.records.hooks)
    sizes = sorted((math.prod(layout.shapes[i]), i) for i in attempt.roles.weights)
    checked.update(i for size, i in sizes[:_SAMPLED] if size <= _MAX_SAMPLED_SIZE)
    cover = _sparing(covered, layout, taken)
    return cover._replace(checked=sorted(checked.intersection(layout.checked)))


def _sparing(covered: set[int], layout: StateLayout, taken: list[int]) -> Cover:
    """Of a hook's record, only the counts of updates are needed after a step."""
    hooks = layout.records.hooks
    records = (i for hook in hooks for i in (hook.gradient_norm, *hook.bad_gradients.values()))
    spared = covered.union(records).intersection(taken).difference(layout.records.compared)
    return Cover(sorted(spared), [i for i in taken if i not in spared])


class _Source(NamedTuple):
    """The leaf to which a value is equal after a skip. After an update, the hook has checked it."""

    position: int
    dtype: Any


_NO_UPDATE = _Source(-1, None)  # an update that is zero after a skip


def _follow(body: AnyJaxpr, given: Sequence[_Source | None], scopes: str) -> list[_Source | None]:
    """The source of each result, if it has one. None leads through a loop or a branch."""
    jaxpr, _ = _compat.open_jaxpr(body)
    sources = dict(zip(map(id, jaxpr.invars), given, strict=False))
    for equation in jaxpr.eqns:
        operands = [sources.get(id(atom)) for atom in equation.invars]
        names = scopes + _compat.name_stack(equation)
        mapped = _compat.as_shard_map(equation)
        inner = mapped.body if mapped else _compat.called_body(equation)
        if inner is not None:
            results = _follow(inner, operands, names)
        elif _compat.keeps_values(equation):
            results = operands
        else:
            results = [_source_of(equation, operands, names)]
        sources.update(zip(map(id, equation.outvars), results, strict=False))
    return [sources.get(id(atom)) for atom in jaxpr.outvars]


def _source_of(equation: JaxprEqn, operands: list[_Source | None], scopes: str) -> _Source | None:
    name = equation.primitive.name
    if name == "select_n":
        _, *cases = operands
        if ADDS_NOTHING in scopes:
            return _NO_UPDATE
        return cases[-1] if KEEPS_OLD in scopes or len(set(cases)) == 1 else None
    if name == "add" and operands.count(_NO_UPDATE) == 1:
        return operands[1 - operands.index(_NO_UPDATE)]
    if name == "convert_element_type" and (source := operands[0]):
        dtype = _compat.result_dtypes(equation)["new_dtype"]
        is_exact = source is _NO_UPDATE or jnp.promote_types(source.dtype, dtype) == dtype
        return source if is_exact else None
    return None
