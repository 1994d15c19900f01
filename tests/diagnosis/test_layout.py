"""How a batch is taken apart into rows, and put together again."""

import numpy as np
import pytest

from lastgood.diagnosis.rows import Rows


def zeros(**shapes):
    return {f"batch.{name}": np.zeros(shape) for name, shape in shapes.items()}


def listed(name, shapes, field=""):
    return {f"batch{name}.{i}{field}": np.zeros(shape) for i, shape in enumerate(shapes)}


IMAGES = [(3, 8, 9), (3, 7, 7), (3, 9, 6), (3, 8, 8), (3, 6, 6)]
BOXES = [(2, 4), (4, 4), (1, 4), (3, 4), (2, 4)]


@pytest.mark.parametrize(
    ("batch", "count"),
    [
        (listed("", IMAGES), 5),
        (listed("", IMAGES[:2]), 2),
        (listed(".0", IMAGES) | listed(".1", BOXES, ".boxes"), 5),
        (listed(".0", IMAGES[:2]) | listed(".1", BOXES[:2], ".boxes"), 2),
        (listed(".0", IMAGES[:1]) | listed(".1", BOXES[:1], ".boxes"), 1),
        (listed(".0", IMAGES) | listed(".1", IMAGES), 5),
        (zeros(images=(5, 3, 8, 8)) | listed(".targets", BOXES), 5),
        (listed("", [(9, 4), (4, 4), (7, 4)]), 3),
        (listed("", [(4,)] * 3, ".x") | listed("", [()] * 3, ".y"), 3),
        (listed("", [(4,)] * 8), 8),
        # Fields, views of one batch, and two loaders are no lists of samples.
        (listed("", [(8, 4), (8, 1)]), 8),
        (listed("", [(8, 4)] * 3), 8),
        (listed("", [(8, 4), (8, 4), (8, 2), (8, 1), (8, 1)]), 8),
        (listed(".0", [(4, 3, 8, 8)] * 6) | {"batch.1": np.zeros(4, int)}, 4),
        (listed(".0", [(8, 4), (8, 1)]) | listed(".1", [(8, 4), (8, 1)]), 8),
        (listed("", [(8, 4)] * 3, ".x") | listed("", [(8,)] * 3, ".y"), 8),
        (listed("", [(8, 4)]), 8),
        ({"batch.x": np.zeros((6, 4)), "batch.y": np.array([0, 0, 1, 1, 2, 2])}, 6),
    ],
)
def test_the_number_of_rows(batch, count):
    assert Rows(batch).count == count


SIZES = np.array([2, 4, 3])
MARKS = {
    "batch": np.repeat(np.arange(3), SIZES),
    "lengths": SIZES,
    "offsets": np.array([0, 2, 6, 9]),
}


@pytest.mark.parametrize("name", MARKS)
def test_a_packed_entry_belongs_to_its_sample(name):
    x = np.zeros((9, 5))
    x[5, 0] = np.nan
    assert Rows({"batch.x": x, f"batch.{name}": MARKS[name]}).nonfinite() == (1,)


def test_graphs_stay_whole_when_they_are_swapped():
    graphs = {
        "batch.x": np.arange(9.0)[:, None],
        "batch.edge_index": np.array([[0, 2, 3, 4, 6, 7], [1, 3, 3, 5, 7, 8]]),
        "batch.edge_attr": np.arange(6.0),
        "batch.batch": MARKS["batch"],
        "batch.ptr": MARKS["offsets"],
        "batch.y": np.arange(3.0),
    }

    def has_a_loop(substitutes):
        x, edges, weights, owners, offsets, y = (graphs | substitutes).values()
        original = weights.astype(int)
        assert (x[edges, 0] == graphs["batch.edge_index"][:, original]).all()
        assert (y[owners] == MARKS["batch"][x[:, 0].astype(int)]).all()
        assert (np.diff(offsets) == np.bincount(owners)).all()
        return bool((edges[0] == edges[1]).any())

    assert Rows(graphs).culprits(has_a_loop, None) == (1,)


def test_rows_are_counted_through_the_devices():
    x = np.ones((2, 4, 3))
    x[1, 2] = 0
    rows = Rows({"x": x}, device_axis=True)
    assert rows.culprits(lambda b: b["x"].shape != x.shape or not b["x"].all(), None) == (6,)


def test_a_step_that_refuses_swapped_rows_gets_none():
    assert Rows({"x": np.arange(8.0)}).culprits(lambda batch: None, None) is None
