"""The collapse detector and the monitor around it, on made-up curves."""

from dataclasses import replace

import pytest

from lastgood.core.stats import LOSS, WeightNorm, mean_norm
from lastgood.detection.collapse import CollapseDetector
from lastgood.detection.monitor import DivergenceMonitor
from lastgood.detection.spikes import BLOCK

# A curve is each block's loss and weight norm.
LEARNS = [(2.0, 1.0), (1.0, 1.0), (0.5, 1.0)] + [(0.2, 1.0)] * 5
BACK_TO_UNTRAINED = [(2.0, 1.0)] * 6
WITH_GROWING_WEIGHTS = [(2.0, 1.5**n) for n in range(1, 7)]
SLIGHTLY_WORSE = [(0.4, 1.1**n) for n in range(1, 7)]


def follow(curve, eager=False, wary=False):
    detector = CollapseDetector(eager)
    for loss, weight_norm in curve:
        detector.add_block([loss] * BLOCK, weight_norm, wary)
    return detector


@pytest.mark.parametrize(
    ("ending", "options", "collapses"),
    [
        ([(0.2, 2.0**n) for n in range(6)], {}, False),
        (BACK_TO_UNTRAINED, {}, False),
        (BACK_TO_UNTRAINED, {"eager": True}, True),
        (WITH_GROWING_WEIGHTS, {}, True),
        ([(2.0, 0.5**n) for n in range(1, 7)], {}, True),
        ([(1.5, 2.0), (20.0, 6.0), (200.0, 20.0)], {}, True),
        ([(50.0, 2.0), (40.0, 4.0), (30.0, 6.0), (20.0, 8.0)], {}, False),  # larger targets
        (SLIGHTLY_WORSE, {}, False),
        (SLIGHTLY_WORSE, {"wary": True}, True),
    ],
)
def test_what_counts_as_a_collapse(ending, options, collapses):
    assert (follow(LEARNS + ending, **options).suspicion is not None) == collapses


def test_a_worse_loss_with_still_weights_becomes_the_new_normal():
    assert follow(LEARNS + [(1.0, 1.0)] * 20).doubtful_blocks == 20
    settled = follow(LEARNS + [(1.0, 1.0)] * 30)
    assert (settled.doubtful_blocks, settled.start_level, settled.suspicion) == (0, 1.0, None)


def test_a_healthy_run_keeps_only_a_few_blocks():
    detector = follow(LEARNS + [(0.2, 1.0)] * 500)
    assert (len(detector.losses), len(detector.levels), len(detector.weight_norms)) == (30, 3, 3)


def feed(monitor, curve):
    for loss, weight_norm in curve:
        for _ in range(BLOCK):
            assert monitor.wants_weight_norms == (_ == BLOCK - 1)
            monitor.add_step({LOSS: loss})
        monitor.end_block(0, [WeightNorm("w", 2, weight_norm)], None, wary=False)
    return monitor


def test_a_monitor_rewinds_to_a_state_any_number_of_times():
    monitor = feed(DivergenceMonitor(True), LEARNS)
    healthy = monitor.copy()
    for _ in range(2):
        monitor.confirm_collapse(feed(monitor, WITH_GROWING_WEIGHTS).suspicion)
        assert "the loss rose from 0.2 to 2" in monitor.collapse.evidence
        monitor = healthy.copy()
        assert (monitor.collapsed, monitor.doubtful_steps) == (False, 0)


def test_a_monitor_that_is_off_raises_no_alarm_but_still_learns():
    off = feed(DivergenceMonitor(False), LEARNS + WITH_GROWING_WEIGHTS)
    assert (off.suspicion, off.spike_limits, off.doubtful_steps) == (None, {}, 0)
    on = replace(off, mode=True)
    assert feed(on, WITH_GROWING_WEIGHTS[-1:]).suspicion


@pytest.mark.parametrize(
    ("norms", "mean"),
    [([(2, 1.0), (2, 100.0), (1, 1e-9)], 10), ([(1, 4.0), (1, 0.0)], 4), ([(2, 0.0)], 0), ([], 0)],
)
def test_the_mean_norm_is_geometric_and_prefers_matrices(norms, mean):
    assert mean_norm([WeightNorm("w", *norm) for norm in norms]) == pytest.approx(mean)
