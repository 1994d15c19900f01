"""Runs a JAX step so that NaN reaches no code outside of XLA, which might die of it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lastgood.flax import _compat
from lastgood.flax.leaves import is_float
from lastgood.runtime.deaths import Care
from lastgood.runtime.patching import Patches


@contextmanager
def stopping_nan(care: Care | None, in_python: bool = False) -> Iterator[None]:
    """A block in which no callback is handed NaN. Wait for the device within it.

    Args:
        in_python: The step has Python around its compiled parts, so those raise if they return NaN.
    """
    with Patches() as patches, ExitStack() as modes:
        for point, owner in _compat.CALLBACK_OWNERS.items() if care else ():
            patches.wrap(owner, point, partial(_call_back, care, point is _compat.DEBUG_CALLBACK))
        # That cannot go on past a NaN, and so cannot let a usual one through.
        in_python = bool(care and in_python and not (care.learns or care.usual or care.follows_on))
        if in_python:
            modes.enter_context(jax.debug_nans(True))
        try:
            yield
        except FloatingPointError:
            if care and in_python:
                care.stops("python", "the operation that made it")
            raise


def _call_back(
    care: Care, only_observes: bool, call: Callable[..., Any], *operands: Any, **params: Any
) -> Any:
    """One that is handed NaN is left out, and the checks then judge the step as usual."""
    if not any(np.isnan(operand).any() for operand in operands if is_float(operand)):
        return call(*operands, **params)
    if only_observes:
        return call(*operands, **params) if care.learns else ()
    if not care.stops(tuple(map(np.shape, operands)), "a callback"):
        return call(*operands, **params)
    results = _compat.callback_results(params)
    if not (results and all(jnp.issubdtype(result.dtype, jnp.inexact) for result in results)):
        raise FloatingPointError("a callback was about to be handed NaN")
    return [np.full(result.shape, np.nan, result.dtype) for result in results]
