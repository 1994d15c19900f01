"""JAX loops drawn from seeds, each held to an unguarded twin that leaves the bad update out."""

import os

import numpy as np
import pytest

import lastgood
from lastgood.core.incident import BadTensor
from lastgood.diagnosis.budget import Budget
from lastgood.flax.judge import JaxJudge
from lastgood.flax.replay.runner import JaxReplay
from lastgood.flax.rerun import JaxProbe
from tests.loops.jax_recipe import draw_jax, jax_batches, train_jax
from tests.loops.recipe import BAD_ROW
from tests.versions import has

LOOPS = int(os.environ.get("LOOPS", "60"))
ORIGINS = {
    "nan_input": ("input", ""),
    "infinite_label": ("input", ""),
    "negative_root": ("forward", "jnp.sqrt("),
    "root_of_zero": ("backward", "jnp.sqrt("),
}


def rerun_every_step(monkeypatch):
    """Has each healthy step replayed, traced and probed. Returns a list of those steps."""
    accept, steps = JaxJudge.accept, []

    def accept_after_reruns(judge, attempt, *args, **kwargs):
        state = judge.state
        replay = JaxReplay(attempt, state, judge.comm, [BadTensor("loss", (), "float32", 1, 0)])
        replay.reproduce()
        replay.trace(Budget())
        if attempt.loss is not None:
            probe = JaxProbe(attempt, state.leaves, 0.0)
            assert probe.loss_of(state.snapshot(None), 1.0) == probe.loss_on(probe.keep())
        steps.append(judge.run.state.step)
        accept(judge, attempt, *args, **kwargs)

    monkeypatch.setattr(JaxJudge, "accept", accept_after_reruns)
    return steps


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(LOOPS // 5))
def test_the_same_holds_in_jax(seed, tmp_path, monkeypatch):
    recipe = draw_jax(seed)
    print(recipe)
    data = jax_batches(recipe)
    rerun = rerun_every_step(monkeypatch) if recipe.always_rerun else None
    params, python_state = train_jax(recipe, data, tmp_path)
    assert rerun is None or len(rerun) == len(data) - 1

    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.step, incident.action) == (recipe.bad_step, "skip")
    phase, source = ORIGINS[recipe.fault]
    assert incident.origin.rows == (BAD_ROW,)
    assert source in (incident.origin.source or "")
    # JAX 0.8 gives `checked`'s NaN the source line of whoever first called `jnp.where`.
    if recipe.result != "nothing" and (has("jax>=0.10") or recipe.wrapper != "checked"):
        assert incident.origin.phase == phase

    twin, twin_python_state = train_jax(recipe, data)
    assert python_state == twin_python_state
    for name, weight in twin.items():
        # XLA may fuse a compiled loop in another way when the check is in it.
        np.testing.assert_allclose(params[name], weight, rtol=1e-5 * (recipe.form == "scan"))
