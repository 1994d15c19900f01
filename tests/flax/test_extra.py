"""What a loop keeps in a dict in `extra`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import core, nnx
from flax.training.early_stopping import EarlyStopping

from tests.flax.support import SGD, State, line, line_step, train, values


def resumed_from(saved, fresh, folder):
    loops = {"value": saved}, {"value": fresh}
    for loop in loops:
        train(folder, line(), line_step, [1.0], extra={"loop": loop})
    return loops[1]["value"]


def test_a_weak_type_stays_weak(tmp_path):
    saved = [jnp.asarray(0.5), jnp.full(2, 3), jnp.float32(1)]
    resumed = resumed_from(saved, None, tmp_path)
    assert [leaf.weak_type for leaf in resumed] == [True, True, False]
    assert values(resumed) == values(saved)
