"""Loops drawn from seeds, each held to an unguarded twin that leaves the bad update out."""

import math
import os

import pytest
import torch

import lastgood
from lastgood.diagnosis.budget import Budget
from lastgood.torch.replay.runner import TorchReplay
from lastgood.torch.step import failures
from lastgood.torch.step.judge import StepJudge
from tests.loops.front_ends import train
from tests.loops.recipe import BAD_ROW, WINDOWS, draw, windows, without_bad_window
from tests.torch.support import assert_same, is_finite

LOOPS = int(os.environ.get("LOOPS", "60"))
RARE = [134, 1004, 1167, 1545]  # a weight that decays in a closure, or in a call that raises
ORIGINS = {
    "nan_input": ("input", ""),
    "infinite_label": ("input", ""),
    "negative_root": ("forward", "torch.sqrt("),
    "root_of_zero": ("backward", "torch.sqrt("),
}


def rerun_every_step(monkeypatch):
    """Has each healthy step probed and diagnosed, as if it were in doubt and had failed."""
    accept = StepJudge._accept

    def accept_and_rerun(judge, attempt, verdict, get_probe):
        accept(judge, attempt, verdict, get_probe)
        if probe := get_probe():
            snapshot = judge._run.snapshots.newest.state
            assert math.isfinite(probe.loss_of(snapshot))
            probe.slope_at(snapshot, 0.5)
        replay = failures.replay_of(attempt)
        # A scaler's overflow is no incident, and a rerun would fail just as the step did.
        if isinstance(replay, TorchReplay) and attempt.updated:
            assert not replay.fails({})
            assert replay.trace(Budget()) is None

    monkeypatch.setattr(StepJudge, "_accept", accept_and_rerun)


@pytest.mark.parametrize("seed", sorted({*range(LOOPS), *RARE}))
def test_one_bad_batch_costs_its_own_update_and_nothing_else(seed, tmp_path, monkeypatch):
    recipe = draw(seed)
    print(recipe)
    data = windows(recipe)
    if recipe.reruns:
        rerun_every_step(monkeypatch)
    ends_the_run = recipe.front_end == "watch" and recipe.raises
    if ends_the_run:
        with pytest.raises((ValueError, RuntimeError)):
            train(recipe, data, tmp_path)
    net, optimizers = train(recipe, data, tmp_path)

    incidents = lastgood.incidents(tmp_path)
    assert [i.action for i in incidents] == ([] if recipe.is_an_overflow else ["skip"])
    assert is_finite(torch.load(lastgood.latest(tmp_path)))
    if incidents and recipe.front_end != "watch":
        origin, (phase, source) = incidents[0].origin, ORIGINS[recipe.fault]
        assert (origin.phase, origin.rows) == (phase, (BAD_ROW,))
        assert source in (origin.source or "")
    if ends_the_run and (recipe.side != "none" or recipe.state not in ("none", "buffer", "frozen")):
        return  # no state_dict holds it, so a resume starts it anew

    side = net.find_side()
    twin, twin_optimizers = train(
        recipe, data if recipe.is_an_overflow else without_bad_window(recipe)
    )
    assert_same(
        [torch.as_tensor(net.mean), dict(net.state_dict())],
        [torch.as_tensor(twin.mean), dict(twin.state_dict())],
    )
    assert_same([o.state_dict() for o in optimizers], [o.state_dict() for o in twin_optimizers])
    if side:
        twin_side = twin.find_side()
        is_last = recipe.bad_window == WINDOWS - 1 and not recipe.is_an_overflow
        for _ in range(recipe.passes_in_bad_window * is_last):
            twin_side.advance()
        assert (side.log, side.queue) == (twin_side.log, twin_side.queue)
        assert side.advance() == twin_side.advance()
    if side and recipe.front_end != "watch":
        for number in {number for number, *_ in net.seen.draws}:
            first, *reruns = [found for own, *found in net.seen.draws if own == number]
            assert all(count == first[0] for count, _ in reruns), "a rerun met other state"
            # A diagnosis also tries other random numbers, but never in its first rerun.
            assert reruns[:1] in ([], [first]), "a rerun met other random numbers"
