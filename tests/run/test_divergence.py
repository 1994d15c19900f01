"""Real runs that diverge are rescued, and healthy ones that look alike are left alone."""

from dataclasses import replace

import numpy as np
import pytest

import lastgood
from benchmarks.rescue import in_flax, in_lightning
from benchmarks.rescue.workloads import DIVERGING, HEALTHY, changed
from lastgood import Policy
from tests.support import actions

COLLAPSE = DIVERGING["cross-entropy, SGD"]
SGD = replace(COLLAPSE, rate=lambda step: 0.03, steps=200)


@pytest.fixture(params=[in_flax, in_lightning], ids=["flax", "lightning"])
def train(request):
    return request.param.train


@pytest.mark.slow
@pytest.mark.parametrize("name", ["squared error, SGD", "cross-entropy, SGD"])
def test_a_diverging_run_is_rescued(train, name, tmp_path):
    workload = DIVERGING[name]
    assert workload.score(train(workload, 0, tmp_path, diagnose=False)) > 0.75
    assert "rollback" in dict(actions(tmp_path)).values()


@pytest.mark.slow
def test_a_collapse_is_a_spike_that_gives_its_evidence_and_can_be_turned_off(train, tmp_path):
    workload = replace(COLLAPSE, steps=450)
    train(workload, 3, tmp_path / "on")
    rollback = next(i for i in lastgood.incidents(tmp_path / "on") if i.action == "rollback")
    assert (rollback.cause, rollback.lr_scale) == ("spike", 0.25)
    assert "the loss rose from" in rollback.reason
    assert workload.score(train(workload, 3, tmp_path / "off", policy=Policy(spikes=False))) < 0.5
    assert all(i.cause == "nonfinite" for i in lastgood.incidents(tmp_path / "off"))


def test_a_collapse_with_no_rollback_left_halts(train, tmp_path):
    train(replace(COLLAPSE, steps=450), 3, tmp_path, policy=Policy(max_rollbacks=0))
    last = lastgood.incidents(tmp_path)[-1]
    assert (last.action, last.cause) == ("halt", "spike")


@pytest.mark.slow
@pytest.mark.parametrize("factor", [np.nan, 1e5])
def test_corrupt_data_at_a_steady_rate_gets_skips_alone(train, factor, tmp_path):
    bad = range(11, 200, 12)
    workload = replace(SGD, batch=changed(bad, lambda rng, x, y: (x * factor, y[::-1])))
    assert workload.score(train(workload, 0, tmp_path, diagnose=False)) > 0.8
    assert actions(tmp_path) == [(step, "skip") for step in bad]
    causes = {(i.cause, i.lr_scale) for i in lastgood.incidents(tmp_path)}
    assert causes == {("spike" if factor > 0 else "nonfinite", 1)}


def test_a_huge_step_changes_nothing(train, tmp_path):
    def ending(factor):
        workload = replace(
            SGD, batch=changed([30], lambda rng, x, y: (x * factor, y[::-1])), steps=40
        )
        return train(workload, 0, tmp_path / str(factor), diagnose=False)

    huge, skipped = ending(1e5), ending(np.nan)
    assert all(np.array_equal(huge[name], skipped[name]) for name in huge)


def test_data_on_a_new_scale_is_taken_in_after_some_skips(train, tmp_path, said):
    larger = changed(range(100, 200), lambda rng, x, y: (x, 100 * y))
    train(
        replace(HEALTHY["new data: targets 10 times larger"], batch=larger, steps=200), 0, tmp_path
    )
    assert actions(tmp_path) == [(step, "skip") for step in range(100, 105)]
    assert len(said("taken for new data")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["new data: random labels", "GAN", "negative loss"])
def test_a_healthy_run_has_no_incident(train, name, tmp_path):
    train(replace(HEALTHY[name], steps=750), 0, tmp_path)
    assert actions(tmp_path) == []


@pytest.mark.slow
def test_the_eager_policy_goes_by_the_loss_alone(tmp_path):
    workload = replace(HEALTHY["new data: random labels"], steps=750)
    in_flax.train(workload, 0, tmp_path, policy=Policy(spikes="eager"))
    assert "rollback" in dict(actions(tmp_path)).values()
