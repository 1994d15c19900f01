"""The opt-in modes end where the default one does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import lastgood
from lastgood.flax import Guard
from tests.flax import support
from tests.flax.support import batches, line, line_step, train, values
from tests.flax.test_recovery import overflowing
from tests.support import actions


@pytest.fixture(params=["low_memory", "late"])
def mode(request):
    return {request.param: True}


def noisy_step(state, batch):
    key, drawn = jax.random.split(state["key"])
    x = batch[0] + 0.1 * jax.random.normal(drawn, batch[0].shape)
    model, loss = support.linen_step(state["model"], (x, batch[1]))
    return {"model": model, "key": key}, loss


@pytest.mark.parametrize("donated", [(), 0])
def test_bad_steps_change_nothing_and_are_diagnosed(mode, donated, tmp_path):
    step, data = jax.jit(noisy_step, donate_argnums=donated), batches(70, bad=[0, 5, 6, 58, 68])
    ends = []
    for name, options in (("default", {}), ("mode", mode)):
        state = {"model": support.linen_state(), "key": jax.random.key(1)}
        ends.append(
            train(tmp_path / name, state, step, data, {"params": "model.params"}, **options)
        )
    assert values(ends[0]) == values(ends[1])
    assert actions(tmp_path / "mode") == actions(tmp_path / "default")
    assert lastgood.incidents(tmp_path / "mode")[1].origin.rows == (2,)


def test_nnx_objects_are_put_back_in_place(mode, tmp_path):
    ends, step = [], nnx.jit(support.nnx_step, donate_argnums=(0, 1))
    for name, options in (("default", {}), ("mode", mode)):
        objects = support.nnx_state(dropout=0.2)
        with Guard(tmp_path / name, diagnose=False, **options) as guard:
            guarded = guard.wrap(step, loss=None)
            for batch in batches(9, bad=[4, 7]):
                guarded(*objects, batch)
        ends.append(values(nnx.state(objects)))
    assert ends[0] == ends[1]


def test_a_rollback_backs_off_and_a_resume_goes_on_from_the_right_batch(mode, tmp_path):
    step, pushes = jax.jit(overflowing, donate_argnums=0), [1.0] * 170 + [-1.0] * 6 + [1.0] * 8
    for stop in (178, None):
        with Guard(tmp_path, diagnose=False, every_n_train_steps=177, **mode) as guard:
            state, guarded = guard.restore(line(0.0)), guard.wrap(step)
            for _, push in guard.steps(pushes[:stop]):
                state, _ = guarded(state, push)
            assert guard.step == len(pushes[:stop])
    assert state["params"][0] == 50 + 8 * 0.25


def test_what_the_loop_changes_between_steps_is_kept(mode, tmp_path):
    with Guard(tmp_path, **mode) as guard:
        step, state = (
            guard.wrap(jax.jit(line_step, donate_argnums=0)),
            line(0.0, epoch=jnp.zeros(2)),
        )
        for index, push in enumerate([1.0] * 4 + [np.nan] + [1.0] * 2):
            state, _ = step(state | {"epoch": jnp.full(2, float(index))}, push)
            assert (state["epoch"][0], support.is_finite(state)) == (index, True)
    assert state["params"][0] == 6


def test_a_late_verdict_on_the_last_step_is_read_at_the_close(tmp_path):
    with pytest.raises(lastgood.TrainingHalted, match="step 4"):
        train(
            tmp_path,
            line(),
            line_step,
            [1.0] * 4 + [np.nan],
            late=True,
            policy=lastgood.Policy.halt(),
        )
    assert train(tmp_path, line(), line_step, [])["params"][0] == 5


def test_a_large_state_that_is_first_donated_late_in_the_run_goes_back_to_a_snapshot(tmp_path):
    donating, state = jax.jit(line_step, donate_argnums=0), {"params": jnp.zeros(300_000)}

    def step(state, push):
        return (line_step if push == 1 else donating)(state, push)

    assert train(tmp_path, state, step, [1.0] * 55 + [np.nan])["params"][0] == 50
    assert actions(tmp_path) == [(55, "rollback")]


def test_the_two_modes_exclude_each_other(tmp_path):
    with pytest.raises(ValueError, match="low_memory"):
        Guard(tmp_path, late=True, low_memory=True)
