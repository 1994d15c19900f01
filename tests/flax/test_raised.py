"""Steps that raise because of a NaN."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import lastgood
from lastgood.flax import Guard
from tests.flax.support import train, unguarded, values, without
from tests.support import actions


def by_error_if(y):
    return eqx.error_if(y, ~jnp.isfinite(y).all(), "refused")


def by_callback(y):
    def validate(values):
        np.asarray_chkfinite(values)

    jax.debug.callback(validate, y)
    return y


def stepper(check):
    def step(state, x):
        def loss_fn(w):
            return jnp.mean(check(jnp.log(x) @ w) ** 2)

        loss, grad = jax.value_and_grad(loss_fn)(state["params"])
        return {"params": state["params"] - 0.01 * grad}, loss

    return step


def start():
    return {"params": jnp.ones(3)}


def rows(fill=None):
    data = np.random.default_rng(0).uniform(1, 2, size=(6, 5, 3)).astype("f4")
    data[3, 2, 0] = fill or 1
    return data


@pytest.mark.slow
@pytest.mark.parametrize("fill", [np.nan, -1], ids=["in the data", "made in the step"])
@pytest.mark.parametrize(
    ("check", "form"),
    [(by_error_if, form) for form in ("wrap", "donating", "late", "scan")]
    + [(by_callback, "wrap"), (by_callback, "scan")],
)
def test_it_is_a_bad_step(check, form, fill, tmp_path):
    step = jax.jit(stepper(check), donate_argnums=0 if form == "donating" else ())
    if form == "scan":
        with Guard(tmp_path) as guard:
            state, losses = guard.scan(step, start(), rows(fill))
        assert np.isnan(losses).tolist() == [i == 3 for i in range(6)]
    else:
        state = train(tmp_path, start(), step, rows(fill), late=form == "late")
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.step, incident.action, incident.origin.rows) == (3, "skip", (2,))
    assert incident.origin.phase == ("forward" if fill == -1 else "input")
    twin = unguarded(start(), step, without(rows(), [3]))
    np.testing.assert_allclose(state["params"], twin["params"], rtol=1e-6)


def test_the_users_own_test_of_the_loss_is_a_bad_step(tmp_path):
    inner = jax.jit(stepper(lambda y: y))

    def step(state, x):
        state, loss = inner(state, x)
        if not np.isfinite(loss):
            raise FloatingPointError("diverged")
        return state, loss

    state = train(tmp_path, start(), step, rows(-1))
    assert actions(tmp_path) == [(3, "skip")]
    assert values(state) == values(unguarded(start(), step, without(rows(), [3])))


def test_a_check_by_checkify_is_a_bad_step(tmp_path):
    inner = jax.jit(checkify.checkify(stepper(lambda y: y), checkify.nan_checks))

    def step(state, x):
        error, result = inner(state, x)
        error.throw()
        return result

    train(tmp_path, start(), step, rows(np.nan))
    assert actions(tmp_path) == [(3, "skip")]


def test_an_error_that_only_speaks_of_nan_passes_through(tmp_path):
    step = eqx.filter_jit(stepper(lambda y: eqx.error_if(y, (y > 10).any(), "NaN found")))
    with pytest.raises(RuntimeError, match="NaN found"):
        train(tmp_path, start(), step, rows(1e9))
    assert actions(tmp_path) == []
