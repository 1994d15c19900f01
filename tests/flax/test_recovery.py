"""Rollbacks and halts, on a state whose every value can be worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import lastgood
from lastgood import Policy
from lastgood.flax import Guard
from tests.flax.support import batches, line, line_step, nnx_state, nnx_step, train, values
from tests.support import actions, saved_steps

NAN = float("nan")


def overflowing(state, push):
    """A negative push is finite, so the data cannot be blamed for the NaN that it makes."""
    return line_step(state, jnp.sqrt(push) ** 2)


def scanned(folder, state, step, data, **options):
    with Guard(folder, **options) as guard:
        state = guard.restore(state)
        return guard.scan(step, state, jnp.array(data[guard.step :]))[0]


@pytest.fixture(params=[train, scanned])
def run(request):
    return request.param


def test_a_rollback_goes_to_a_confirmed_state_and_shrinks_the_update(run, tmp_path):
    data = [1.0] * 270 + [-1.0] * 6 + [1.0] * 8
    state = run(tmp_path, line(0.0), overflowing, data)
    assert actions(tmp_path) == [(step, "skip") for step in range(270, 275)] + [(275, "rollback")]
    assert lastgood.incidents(tmp_path)[-1].restored_step == 150
    assert state["params"][0] == 150 + 8 * 0.25
    assert saved_steps(tmp_path) == [271, 276, 284]
    # The back-off outlives the process.
    assert run(tmp_path, line(0.0), overflowing, data + [1.0] * 4)["params"][0] == 153


def test_failed_rollbacks_go_further_back_then_halt_at_a_state_that_can_go_on(run, tmp_path):
    data = [1.0] * 420 + ([-1.0] * 6 + [1.0]) * 4
    with pytest.raises(lastgood.TrainingHalted, match="3 rollbacks") as halt:
        run(tmp_path, line(0.0), overflowing, data)
    rollbacks = [i for i in lastgood.incidents(tmp_path) if i.action == "rollback"]
    assert [i.restored_step for i in rollbacks] == [300, 200, 200]
    assert [i.lr_scale for i in rollbacks] == [1 / 4, 1 / 16, 1 / 64]
    assert halt.value.checkpoint == lastgood.latest(tmp_path)
    assert run(tmp_path, line(0.0), overflowing, data)["params"][0] == 200 + 1 / 64


def test_corrupt_data_halts_in_place_of_a_rollback(run, tmp_path):
    with pytest.raises(lastgood.TrainingHalted, match="the data is to blame"):
        run(tmp_path, line(0.0), line_step, [1.0] * 3 + [NAN] * 9)
    assert actions(tmp_path)[-1] == (8, "halt")


def test_nan_that_marks_missing_labels_does_not_take_the_blame(tmp_path):
    data = [{"push": push, "label": NAN} for push in [1.0] * 3 + [-1.0] * 6]
    train(tmp_path, line(0.0), lambda state, batch: overflowing(state, batch["push"]), data)
    assert actions(tmp_path)[-1] == (8, "rollback")


def test_a_halt_holds_the_state_before_the_bad_step(run, tmp_path):
    data, seen = [1.0, 1.0, NAN, 1.0], []
    options = {"policy": Policy.halt(), "on_incident": seen.append}
    with pytest.raises(lastgood.TrainingHalted) as halt:
        run(tmp_path, line(0.0), line_step, data, **options)
    assert seen == [halt.value.incident] == lastgood.incidents(tmp_path)
    with Guard(tmp_path) as guard:
        assert (guard.restore(line())["params"][0], guard.step) == (2, 3)
    assert run(tmp_path, line(0.0), line_step, data, **options)["params"][0] == 3


def test_scan_returns_the_real_output_of_every_step_and_saves_between_chunks(tmp_path):
    data = np.float32([1, 2, NAN, 4, 5, 6, 7])
    with Guard(tmp_path, every_n_train_steps=2, keep=9) as guard:
        state, losses = guard.scan(line_step, line(0.0), data)
    np.testing.assert_array_equal(losses, data)
    assert state["params"][0] == 25
    assert saved_steps(tmp_path) == [2, 3, 4, 6, 7]


def test_scan_traces_once_however_often_it_is_called(tmp_path):
    traces = []

    def step(state, push):
        traces.append(push)
        return line_step(state, push)

    with Guard(tmp_path, diagnose=False) as guard:
        state = line(0.0)
        for _ in range(3):
            state, _ = guard.scan(step, state, np.float32([1, NAN] + [1] * 60))
        assert guard.scan(step, state, np.float32([]))[1].shape == (0,)
    assert (len(traces), state["params"][0]) == (1, 183)


def test_a_state_spoilt_between_steps_goes_back_to_the_newest_snapshot(tmp_path):
    with Guard(tmp_path) as guard:
        step, state = guard.wrap(line_step), line(0.0)
        for _ in range(60):
            state, _ = step(state, 1.0)
        state, _ = step(line(NAN), 1.0)
    assert (guard.last_incident.action, guard.last_incident.restored_step) == ("rollback", 50)
    assert state["params"][0] == 50


@pytest.mark.parametrize(
    ("params", "moved"), [(None, 1.0), ("w", 0.25), (lambda state: state["w"], 0.25)]
)
def test_the_back_off_needs_to_know_the_weights(params, moved, tmp_path, said):
    def step(state, push):
        return jax.tree.map(lambda leaf: leaf + jnp.sqrt(push), state), 0.0

    start, policy = {"w": jnp.array([0.0, -np.inf]), "moment": jnp.zeros(())}, Policy(max_skips=0)
    state = train(tmp_path, start, step, [1.0, -1.0, 1.0], {"params": params}, policy=policy)
    assert (state["w"].tolist(), state["moment"]) == ([moved, -np.inf], 1)
    assert len(said("params=")) == (params is None)


def test_nnx_objects_are_rolled_back_and_backed_off_in_place(tmp_path):
    objects, whole, data = nnx_state(), nnx_state(), batches()
    start = np.array(whole[0].last.kernel[...])
    nnx.jit(nnx_step)(*whole, data[0])
    with Guard(tmp_path, policy=Policy(max_skips=0)) as guard:
        step = guard.wrap(nnx.jit(nnx_step))
        for batch in (data[1], (data[2][0], data[2][1] * 1e30), data[0]):
            step(*objects, batch)
    assert values(nnx.state(objects[1:])) == values(nnx.state(whole[1:]))
    moved, fully = (model.last.kernel[...] - start for model in (objects[0], whole[0]))
    np.testing.assert_allclose(moved, fully / 4, rtol=1e-3)
