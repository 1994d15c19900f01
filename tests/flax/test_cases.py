"""Small failing runs, each with its right answer."""

import jax
import pytest

from lastgood import Policy
from tests.cases.run import cases, check
from tests.flax import support

pytestmark = pytest.mark.slow


def train(case, folder):
    state, step, data = case.build()
    support.train(folder, state, jax.jit(step), data, policy=Policy.halt())


@pytest.mark.parametrize("name", cases("for_flax"))
def test_the_origin_is_right(name, tmp_path):
    check(name, train, tmp_path)
