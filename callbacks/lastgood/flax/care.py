"""Runs a JAX step so that NaN reaches no code outside of XLA, which might die of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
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
    if care is None:
        yield
        return
    # JAX's own check cannot go on past a NaN, and so cannot let a usual one through.
    in_python = in_python and not (care.learns or care.usual or care.follows_on)
    with Patches() as patches, jax.debug_nans(True) if in_python else nullcontext():
        for point, owner in _compat.CALLBACK_OWNERS.items():
            patches.wrap(owner, point, partial(_call_back, care, point is _compat.DEBUG_CALLBACK))
        try:
            yield
        except FloatingPointError:
            if in_python:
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
