"""The search for the rows of a batch that cause a failure."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lastgood.diagnosis.rows import Rows


def ones(count, zeros=()):
    values = np.ones(count)
    values[list(zeros)] = 0
    return {"x": values}


def has_a_zero(batch):
    return not batch["x"].all()


@pytest.mark.parametrize(
    ("shapes", "count"),
    [
        ({"x": (8, 3), "y": (8,)}, 8),
        ({"x": (20, 8, 3), "y": (8,)}, 8),  # time-major
        ({"x": (8, 3), "y": (8,), "table": (5, 5)}, 8),
        ({"scalar": ()}, 0),
    ],
)
def test_the_number_of_rows(shapes, count):
    assert Rows({name: np.zeros(shape) for name, shape in shapes.items()}).count == count


def test_non_finite_rows_are_found_on_each_arrays_own_axis():
    batch = {"x": np.zeros((20, 8, 3)), "y": np.zeros(8)}
    batch["x"][11, 2, 0], batch["y"][5] = np.nan, np.inf
    assert Rows(batch).nonfinite() == (2, 5)


@given(st.sets(st.integers(0, 15), min_size=1, max_size=15))
def test_each_row_that_fails_by_itself_is_found(bad):
    assert Rows(ones(16, bad)).culprits(has_a_zero, ones(16)) == tuple(sorted(bad))


def test_with_no_healthy_batch_the_good_rows_of_this_one_serve():
    assert Rows(ones(16, [1, 9])).culprits(has_a_zero, None) == (1, 9)


def test_rows_that_fail_only_together_are_found_as_a_group():
    def two_zeros(batch):
        return (batch["x"] == 0).sum() > 1

    assert Rows(ones(16, [3, 12])).culprits(two_zeros, ones(16)) == (3, 12)


@pytest.mark.parametrize("healthy", [None, ones(4)])
def test_no_row_is_named_if_all_fail(healthy):
    assert Rows(ones(4, range(4))).culprits(has_a_zero, healthy) is None
