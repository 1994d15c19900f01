"""An infinity that healthy code keeps on purpose is no fault. One from an overflow is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lastgood
from lastgood.flax import Guard
from tests.flax.support import line, line_step, train, unguarded, values
from tests.support import actions, saved_steps

INDICES = np.arange(7)


def start():
    return line(kept=jnp.ones((2, 2)), best=jnp.float32(1))


def keeping(change):
    def step(state, index):
        new, loss = line_step(state, 1.0)
        return new | change(state, index), loss

    return step


def mask_and_reset(state, index):
    """A mask that is built in step 3, and a running minimum that is reset in every third."""
    mask = jnp.where(jnp.tri(2, dtype=bool), state["params"][0], -jnp.inf)
    best = jnp.where(index % 3 == 1, jnp.inf, jnp.minimum(state["best"], index))
    return {"kept": jnp.where(index == 3, mask, state["kept"]), "best": best}


@pytest.mark.parametrize("form", ["default", "late", "low_memory", "scan"])
def test_a_step_may_build_a_mask_and_reset_a_minimum(form, tmp_path):
    step = jax.jit(keeping(mask_and_reset), donate_argnums=0)
    if form == "scan":
        with Guard(tmp_path) as guard:
            state, _ = guard.scan(step, start(), INDICES)
    else:
        state = train(tmp_path, start(), step, INDICES, **{form: True} if form != "default" else {})
    assert (actions(tmp_path), values(state)) == ([], values(unguarded(start(), step, INDICES)))
    assert values(train(tmp_path, start(), step, [])) == values(state)


@pytest.mark.parametrize(
    ("make", "is_fault"),
    [
        (lambda kept: jnp.log(jnp.tri(2)), False),
        (lambda kept: kept + np.triu(np.full((2, 2), -np.inf), 1), False),
        (lambda kept: jnp.exp(100 * kept), True),
        (lambda kept: jnp.log(kept * jnp.tri(2)), True),
        (lambda kept: jnp.where(jnp.tri(2) > 0, -jnp.exp(100 * kept), -jnp.inf), True),
    ],
    ids=["constants alone", "added", "overflow", "looks like a mask", "overflow in a mask"],
)
def test_it_goes_by_where_an_infinity_comes_from(make, is_fault, tmp_path):
    step = keeping(lambda state, index: {"kept": make(state["kept"])})
    train(tmp_path, start(), step, [0], diagnose=False)
    assert actions(tmp_path) == [(0, "skip")] * is_fault


def test_a_weight_is_never_infinite_on_purpose(tmp_path):
    step = keeping(lambda state, index: {"params": jnp.full(3, jnp.inf)})
    train(tmp_path, start(), step, [0], diagnose=False)
    assert actions(tmp_path) == [(0, "skip")]


def test_a_leaf_that_begins_as_none_may_become_a_mask_that_moves(tmp_path):
    step = keeping(lambda _, index: {"mask": jnp.where(jnp.arange(12) == index, -jnp.inf, 1.0)})
    train(tmp_path, line(mask=None), jax.jit(step), np.arange(12))
    assert actions(tmp_path) == []


@pytest.mark.parametrize(("value", "is_fault"), [(0.0, False), (2.0, True)])
def test_a_step_that_cannot_be_run_again_is_judged_by_the_look(value, is_fault, tmp_path):
    made = iter([jnp.where(jnp.tri(2) > 0, value, -jnp.inf)])
    train(tmp_path, start(), keeping(lambda state, index: {"kept": next(made)}), [0])
    assert actions(tmp_path) == [(0, "skip")] * is_fault


@pytest.mark.parametrize("mode", [{}, {"late": True}, {"low_memory": True}], ids=str)
@pytest.mark.parametrize("push", [1.0, np.nan])
def test_the_loop_may_reset_a_minimum_between_steps(push, mode, tmp_path):
    step = jax.jit(line_step, donate_argnums=0)
    with Guard(tmp_path, diagnose=False, **mode) as guard:
        guarded, state = guard.wrap(step), start()
        for index in range(7):
            state, _ = guarded(state, push if index == 4 else 1.0)
            if index == 3:
                state = state | {"best": jnp.float32(np.inf)}
    assert actions(tmp_path) == [(4, "skip")] * (push != 1)
    assert (state["best"], saved_steps(tmp_path)[-1]) == (np.inf, 7)


def test_a_protected_saver_takes_such_a_reset(tmp_path):
    with Guard(tmp_path) as guard:
        state, _ = guard.wrap(line_step)(start(), 1.0)
        save = guard.protect(lambda state: True)
        assert save(state | {"best": jnp.float32(np.inf)})
        assert not save(state | {"params": jnp.full(3, np.inf)})


def test_an_overflow_between_steps_is_a_fault(tmp_path):
    with Guard(tmp_path, diagnose=False) as guard:
        guarded, state = guard.wrap(line_step), start()
        for _ in range(3):
            state, _ = guarded(state, 1.0)
            state = state | {"best": state["best"] * 1e30}
    assert [tensor.name for tensor in lastgood.incidents(tmp_path)[0].tensors] == ["best"]
