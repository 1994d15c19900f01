"""Loops drawn from seeds, each held to an unguarded twin that leaves the bad update out."""

import os

import numpy as np
import pytest
import torch

import lastgood
from tests.loops.front_ends import train
from tests.loops.jax_recipe import draw_jax, jax_batches, train_jax
from tests.loops.recipe import BAD_ROW, draw, windows
from tests.torch.support import assert_same, is_finite, without
from tests.versions import has

LOOPS = int(os.environ.get("LOOPS", "60"))
ORIGINS = {
    "nan_input": ("input", ""),
    "infinite_label": ("input", ""),
    "negative_root": ("forward", "torch.sqrt("),
    "root_of_zero": ("backward", "torch.sqrt("),
}


@pytest.mark.parametrize("seed", range(LOOPS))
def test_one_bad_batch_costs_its_own_update_and_nothing_else(seed, tmp_path):
    recipe = draw(seed)
    print(recipe)
    data = windows(recipe)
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
    if ends_the_run and recipe.state == "attribute":
        return  # no state_dict holds it, so a resume starts it anew

    kept = data if recipe.is_an_overflow else without(data, [recipe.bad_window])
    twin, twin_optimizers = train(recipe, kept)
    assert_same([net.mean, dict(net.state_dict())], [twin.mean, dict(twin.state_dict())])
    assert_same([o.state_dict() for o in optimizers], [o.state_dict() for o in twin_optimizers])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(LOOPS // 5))
def test_the_same_holds_in_jax(seed, tmp_path):
    recipe = draw_jax(seed)
    print(recipe)
    data = jax_batches(recipe)
    params = train_jax(recipe, data, tmp_path)

    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.step, incident.action) == (recipe.bad_step, "skip")
    phase, source = ORIGINS[recipe.fault]
    assert incident.origin.rows == (BAD_ROW,)
    assert source.replace("torch", "jnp") in (incident.origin.source or "")
    # JAX 0.8 gives `checked`'s NaN the source line of whoever first called `jnp.where`.
    if recipe.result != "nothing" and (has("jax>=0.10") or recipe.wrapper != "checked"):
        assert incident.origin.phase == phase
    for name, weight in train_jax(recipe, without(data, [recipe.bad_step])).items():
        # XLA may fuse a compiled loop in another way when the check is in it.
        np.testing.assert_allclose(params[name], weight, rtol=1e-5 * (recipe.form == "scan"))
