"""The forms in which a step comes compiled: jitted, bound to NNX objects, or ahead of time."""

import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
from jax.stages import Compiled

from lastgood.diagnosis.replay import CannotTrace
from lastgood.flax import _compat, pytree
from lastgood.runtime.patching import Patches
from lastgood.runtime.walk import attributes_of


def unbind(
    fn: Callable[..., Any], restored: Collection[object]
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A partial that holds a part of the state, as its function and its first arguments.

    Any other is `fn` itself, with none. `restored` are the NNX objects of the guard's state.
    """
    if isinstance(fn, functools.partial):
        holds_state = any(node is own for node in pytree.nnx_objects(fn.args) for own in restored)
        if holds_state:
            return functools.partial(fn.func, **fn.keywords), fn.args
    return _compat.cached_partial_parts(fn) or (fn, ())


def is_jitted(fn: object) -> bool:
    """Whether a call runs a traced program, and no Python of the user's around it."""
    if isinstance(fn, functools.partial):
        return is_jitted(fn.func)
    return isinstance(fn, Compiled) or hasattr(type(fn), "lower") or _compat.is_pmap(fn)


@contextmanager
def tracing_into_compiled(near: Iterable[object]) -> Iterator[None]:
    """A block in which a function that was compiled ahead of time is traced, and not run.

    JAX keeps no jaxpr of it, only where its source is. So the function is looked for among the
    objects that are `near` the step, in the frames that have called the guard, and in its module.

    Raises:
        CannotTrace: It is called, and none of those is its source.
    """
    run = Compiled.__call__
    thread = threading.get_ident()

    def call(compiled: Compiled, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return run(compiled, *args, **kwargs)
        for source in _sources(compiled, near):
            with suppress(Exception):  # it was compiled with other arguments bound
                results = source(*args, **kwargs)
                if jax.tree.structure(results) == compiled.out_tree:
                    return results
        raise CannotTrace(
            "it was compiled ahead of time, and its jitted function is no longer in any variable"
        )

    with Patches() as patches:
        patches.replace(Compiled, _compat.COMPILED_CALL, call)
        yield


def _sources(compiled: Compiled, near: Iterable[object]) -> list[Callable[..., Any]]:
    """The functions that have its source, jitted. Those that the user has jitted come first."""
    place = _compat.source_place(compiled)
    if place is None:
        return []
    values = [*near]
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        for value in _compat.locals_of(frame):
            values += [value, *attributes_of(value).values()]  # as in `self.train_step`
        values += frame.f_globals.values()
    for module in list(sys.modules.values()):
        if inspect.ismodule(module) and vars(module).get("__file__") == place[0]:
            values += vars(module).values()
    found = {id(value): value for value in values if _place_of(value) == place}
    functions: list[Any] = sorted(found.values(), key=lambda fn: not is_jitted(fn))
    return [fn if is_jitted(fn) else jax.jit(fn) for fn in functions]


def _place_of(value: Any) -> tuple[str, int] | None:
    """The file and the first line of the function that it is, binds or wraps."""
    if isinstance(value, functools.partial):
        return _place_of(value.func)
    if inspect.ismethod(value):
        return _place_of(value.__func__)
    if callable(wrapped := attributes_of(value).get("__wrapped__")):
        return _place_of(wrapped)
    code = value.__code__ if inspect.isfunction(value) else None
    return (code.co_filename, code.co_firstlineno) if code else None
