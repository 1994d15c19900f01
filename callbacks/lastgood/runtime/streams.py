"""Python's and NumPy's random generators, as entries."""

import json
import random
from functools import partial
from typing import Any

import numpy as np

from lastgood.runtime.capture import RandomStream


def of(name: str, value: Any) -> RandomStream | None:
    """The entry for a generator, or for the module `random` or `numpy.random`. Otherwise None."""
    kind = type(value)
    if issubclass(kind, np.random.Generator):
        bits = value.bit_generator
        return RandomStream(name, value, lambda: bits.state, partial(setattr, bits, "state"))
    if issubclass(kind, np.random.RandomState) or value is np.random:
        return RandomStream(name, value, partial(value.get_state, legacy=False), value.set_state)
    has_state = issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom)
    if has_state or value is random:
        return RandomStream(name, value, value.getstate, value.setstate)
    return None


def as_text(stream: RandomStream) -> RandomStream:
    """The same stream with JSON for its states, which any checkpoint can hold."""
    return RandomStream(
        stream.name,
        stream.owner,
        lambda: json.dumps(stream.read(), default=lambda array: array.tolist()),
        lambda text: stream.write(_with_tuples(json.loads(text))),
    )


def _with_tuples(state: Any) -> Any:
    return tuple(map(_with_tuples, state)) if isinstance(state, list) else state
