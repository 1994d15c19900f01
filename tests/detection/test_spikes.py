"""The spike detector, on its own."""

import pytest

from lastgood.core.stats import GRADIENT_NORM, LOSS, WEIGHT_NORM
from lastgood.detection.spikes import BLOCK, Spike, SpikeDetector


def trained_on(values, name=LOSS, eager=False):
    detector = SpikeDetector(eager)
    for value in values:
        detector.add_step({name: value})
    return detector


@pytest.mark.parametrize(
    ("values", "name", "eager", "limit"),
    [
        ([2.0] * 10, LOSS, False, 2000),
        ([-2.0] * 10, LOSS, False, 2000),
        ([2.0] * 10, GRADIENT_NORM, False, 2000),
        ([2.0] * 10, WEIGHT_NORM, False, 20),
        ([2.0] * 10, LOSS, True, 40),
        ([1e-6] * 10, LOSS, False, 1000),  # a level below 1 counts as 1
        ([0.0] * 10, LOSS, True, 1000),
        ([2.0] * 8 + [900.0] * 2, LOSS, False, 2000),  # two outliers do not raise the level
        ([2.0] * 7 + [900.0] * 3, LOSS, False, 900_000),
        ([5.0] * 10 + [0.1] * 50, LOSS, False, 5000),  # the highest level stands
    ],
)
def test_the_limit(values, name, eager, limit):
    detector = trained_on(values, name, eager)
    assert detector.find({name: limit}) is None
    assert detector.find({name: -1.01 * limit}).name == name


def test_nothing_is_a_spike_during_the_first_block():
    assert trained_on([1.0] * (BLOCK - 1)).find({LOSS: 1e30}) is None


def test_a_statistic_that_was_never_seen_has_no_limit():
    assert trained_on([1.0] * BLOCK).find({GRADIENT_NORM: 1e30}) is None


def test_a_step_can_be_taken_as_usual():
    detector = trained_on([1.0] * BLOCK)
    assert str(detector.find({LOSS: 5e3})) == "the loss was 5e+03, and is usually 1 at most"
    detector.take_as_usual({LOSS: 5e3})
    assert detector.find({LOSS: 5e3}) is None


def test_only_a_millionfold_spike_is_absurd():
    assert [Spike(LOSS, value, 2.0).absurd for value in (1.9e6, 2.1e6)] == [False, True]
