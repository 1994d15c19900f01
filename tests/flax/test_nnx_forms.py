"""The forms that an NNX step takes besides `step(model, optimizer, batch)`."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from lastgood.flax import Guard
from tests.flax.support import ADAM, batches, nnx_state, nnx_step, values, without
from tests.support import actions


def objects():
    model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, ADAM, wrt=nnx.Param)


def loss_of(model, batch):
    return jnp.mean((model(batch[0]) - batch[1]) ** 2)


@nnx.jit
def update(model, optimizer, batch):
    loss, grads = nnx.value_and_grad(loss_of)(model, batch)
    optimizer.update(model, grads)
    return loss


def expected(data):
    twin = objects()
    for batch in data:
        update(*twin, batch)
    return values(nnx.state(twin))


@jax.jit
def split_step(graphdef, state, batch):
    merged = nnx.merge(graphdef, state)
    loss = update(*merged, batch)
    return nnx.state(merged), loss


@pytest.mark.parametrize("bad", [0, 2])
def test_objects_may_be_restored_and_then_split(bad, tmp_path):
    data = batches(5, bad=[bad])
    for until in (3, 5):
        with Guard(tmp_path, diagnose=False) as guard:
            graphdef, state = nnx.split(guard.restore(*objects()))
            step = guard.wrap(split_step, state_argnums=1)
            for batch in data[guard.step : until]:
                state, _ = step(graphdef, state, batch)
    assert values(state) == expected(without(data, [bad]))
    assert actions(tmp_path) == [(bad, "skip")]


def test_a_split_object_is_not_saved_as_it_was_before_the_split(tmp_path):
    def models():
        return [nnx.Linear(4, width, rngs=nnx.Rngs(0)) for width in (1, 2)]

    def grow(state):
        return jax.tree.map(lambda weight: weight + 1, state), 1.0

    with Guard(tmp_path) as guard:
        one, two = map(nnx.state, guard.restore(*models()))
        grow_one, grow_two = guard.wrap(grow), guard.wrap(grow)
        for _ in range(2):
            one, _ = grow_one(one)
            two, _ = grow_two(two)
    with Guard(tmp_path) as guard:
        assert values([*map(nnx.state, guard.restore(*models()))]) == values([one, two])


def test_an_optax_state_may_be_returned_beside_a_model_that_changes_in_place(tmp_path):
    @nnx.jit
    def bare_step(model, opt_state, batch):
        loss, grads = nnx.value_and_grad(loss_of)(model, batch)
        updates, opt_state = ADAM.update(grads, opt_state)
        nnx.update(model, optax.apply_updates(nnx.state(model), updates))
        return loss, opt_state

    data = batches(4, bad=[2])
    model, twin = objects()[0], objects()[0]
    opt_state = twins_state = ADAM.init(nnx.state(objects()[0]))
    for batch in without(data, [2]):
        _, twins_state = bare_step(twin, twins_state, batch)
    with Guard(tmp_path, diagnose=False) as guard:
        model, opt_state = guard.restore(model, opt_state)
        step = guard.wrap(bare_step)
        for batch in data:
            _, opt_state = step(model, opt_state, batch)
    assert values((model, opt_state)) == values((twin, twins_state))


def test_the_state_need_not_be_the_first_argument(tmp_path):
    data = batches(4, bad=[2])
    with Guard(tmp_path, diagnose=False) as guard:
        restored = guard.restore(*objects())
        step = guard.wrap(lambda batch, model, optimizer: update(model, optimizer, batch))
        for batch in data:
            step(batch, *restored)
    assert values(nnx.state(restored)) == expected(without(data, [2]))


def test_nor_need_a_split_one_that_follows_its_graphdef(tmp_path):
    data = batches(4, bad=[2])
    graphdef, state = nnx.split(objects())
    with Guard(tmp_path, diagnose=False) as guard:
        state, step = guard.restore(state), guard.wrap(split_step)
        for batch in data:
            state, _ = step(graphdef, state, batch)
    assert values(state) == expected(without(data, [2]))


def test_what_a_step_sows_into_its_model_must_not_stay_there(tmp_path):
    @nnx.jit
    def sowing(model, optimizer, batch):
        loss = update(model, optimizer, batch)
        model.activations = nnx.Intermediate(model(batch[0]))
        return loss

    with Guard(tmp_path) as guard, pytest.raises(ValueError, match=r"nnx\.pop"):
        guard.wrap(sowing)(*guard.restore(*objects()), batches()[0])


def test_a_model_may_gain_a_variable_in_its_first_step(tmp_path):
    @nnx.jit
    def growing(model, optimizer, batch):
        loss = update(model, optimizer, batch)
        model.average = nnx.BatchStat(batch[0].mean(0))
        return loss

    with Guard(tmp_path, diagnose=False) as guard:
        restored, step = guard.restore(*objects()), guard.wrap(growing)
        for batch in batches(3, bad=[2]):
            step(*restored, batch)
    assert np.isfinite(restored[0].average[...]).all()
    assert actions(tmp_path) == [(2, "skip")]


def test_scan_reads_the_loss_from_a_metric(tmp_path, said):
    xs, ys = map(np.stack, zip(*batches(40), strict=True))
    ys[35] *= 1e3
    with Guard(tmp_path, diagnose=False) as guard:
        state = guard.restore(*nnx_state())
        guard.scan(lambda state, batch: (state, nnx_step(*state, batch)), state, (xs, ys))
    assert (actions(tmp_path), said("returns no loss")) == ([(35, "skip")], [])


def test_scan_takes_an_idle_metric_for_no_loss(tmp_path, said):
    def step(state, batch):
        update(*state[:2], batch)
        return state, None

    with Guard(tmp_path) as guard:
        state = guard.restore(*objects(), nnx_state()[2])
        guard.scan(step, state, tuple(map(np.stack, zip(*batches(2), strict=True))))
    assert len(said("returns no loss")) == 1


@pytest.mark.parametrize("make", [int, jax.random.key])
def test_a_leading_index_or_key_is_not_taken_for_the_states_only_scalar(make, tmp_path):
    @jax.jit
    def count(_, state, push):
        return {"params": state["params"] + push, "count": state["count"] + 1}, push

    with Guard(tmp_path, diagnose=False) as guard:
        state = guard.restore({"params": jnp.zeros(2), "count": jnp.int32(0)})
        step = guard.wrap(count)
        for index, push in enumerate([1.0, np.nan, 1.0]):
            state, _ = step(make(index), state, push)
    assert (state["params"].tolist(), state["count"]) == ([2, 2], 2)


def test_a_variable_that_the_loop_binds_anew_is_the_one_that_is_guarded(tmp_path):
    def moving(model, push):
        model.layers[0].bias[...] += push
        return 1.0

    model = nnx.Sequential(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
    with Guard(tmp_path, diagnose=False) as guard:
        guard.restore(model)
        step = guard.wrap(moving)
        step(model, 1.0)
        model.layers[0].bias = nnx.Param(jnp.full(1, 2.0))
        step(model, jnp.nan)
        assert (guard.last_incident.action, model.layers[0].bias[0]) == ("skip", 2)


def test_a_layer_that_is_replaced_after_the_run_is_freed(tmp_path):
    model = nnx.Sequential(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
    with Guard(tmp_path) as guard:
        guard.restore(model)
    kernel = weakref.ref(jax.tree.leaves(model.layers[0].kernel)[0])
    model.layers[0] = nnx.Linear(1, 1, rngs=nnx.Rngs(1))
    del guard
    gc.collect()
    assert kernel() is None
