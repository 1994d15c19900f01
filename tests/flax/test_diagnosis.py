"""What a diagnosis says beyond the operation and the line, and what it must leave alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import lastgood
from lastgood import Policy
from lastgood.flax import Guard, checked
from tests.flax.support import batches, jitted_step, line, linen_state, train, values

NAN = float("nan")


def descending(loss_fn, tx=None):
    tx = tx or optax.sgd(0.0)

    def step(state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(state["params"], batch)
        updates, _ = tx.update(grads, tx.init(grads))
        return {"params": state["params"] + updates}, loss

    return step


def rows(*values):
    return np.float32(values)[:, None] * np.ones(3, np.float32)


def only_incident(folder, step, data, **options):
    train(folder, line(), step, data, **options)
    (incident,) = lastgood.incidents(folder)
    return incident


@pytest.mark.parametrize("form", ["jit", "eager", "donating", "scan"])
def test_a_harmless_nan_in_the_same_array_is_not_blamed(form, tmp_path):
    def loss_fn(params, x):
        both = jnp.concatenate([jnp.log(-x), jnp.sqrt(x - 1)])
        return jnp.sum(both[4:] * params)

    step, data = descending(loss_fn), [rows(2, 2, 2, 2), rows(2, 0.5, 2, 0.5)]
    with Guard(tmp_path) as guard:
        if form == "scan":
            guard.scan(step, line(), np.stack(data))
        else:
            forms = {"jit": jax.jit(step), "donating": jax.jit(step, donate_argnums=0)}
            guarded = guard.wrap(forms.get(form, step))
            guarded(guarded(line(), data[0])[0], data[1])
    origin = guard.last_incident.origin
    assert (origin.op, origin.rows, origin.blame, origin.file) == (
        "sqrt",
        (1, 3),
        "batch",
        __file__,
    )


def test_a_nan_in_the_batch_is_traced_through_batchnorm_to_its_row(tmp_path):
    train(tmp_path, linen_state(), jitted_step, batches(bad=[3]))
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.origin.phase, incident.origin.rows) == ("input", (2,))
    assert "batch.0" in incident.origin.hint
    np.testing.assert_array_equal(np.load(incident.batch)["batch.0"], batches(bad=[3])[3][0])


def test_a_gradient_that_checked_shows_is_traced_to_its_own_origin(tmp_path):
    tx = checked(optax.chain(optax.clip(1.0), optax.sgd(0.1)))
    step = descending(lambda params, x: jnp.sqrt(params + x).sum(), tx)
    origin = only_incident(tmp_path, jax.jit(step), [rows(1, -1)]).origin
    assert (origin.phase, origin.op, origin.rows) == ("backward", "sqrt (div)", (1,))


def test_an_index_out_of_range_is_named(tmp_path):
    step = jax.jit(descending(lambda params, ids: jnp.take(params, ids).sum()))
    origin = only_incident(tmp_path, step, [np.array([0, 1]), np.array([3, 1])]).origin
    assert (origin.op, origin.rows) == ("take (gather)", (0,))
    assert "out of range" in origin.hint


@pytest.mark.parametrize("form", ["wrap", "scan"])
def test_a_diverged_state_is_told_from_a_bad_batch_and_its_growth_is_given(form, tmp_path):
    step = descending(lambda params, x: jnp.mean((params * x) ** 2), optax.sgd(150.0))
    data = [rows(1, 1)] * 40
    with pytest.raises(lastgood.TrainingHalted, match="state is at fault") as halt:
        if form == "wrap":
            train(tmp_path, line(), jax.jit(step), data, policy=Policy.halt())
        with Guard(tmp_path, policy=Policy.halt()) as guard:
            guard.scan(step, line(), np.stack(data))
    assert halt.value.incident.origin.growth == "the loss grew from 1 to 8.3e+35 over 10 steps"


class Root(nnx.Module):
    def __call__(self, x):
        return jnp.sqrt(x)


class Net(nnx.Module):
    def __init__(self):
        self.gain, self.drop = nnx.Param(jnp.ones(3)), nnx.Dropout(0.1, rngs=nnx.Rngs(0))
        self.first, self.second = Root(), Root()

    def __call__(self, x):
        return self.drop(self.second(self.first(x * self.gain) - 1))


def test_an_nnx_module_is_named_and_the_replay_leaves_it_alone(tmp_path):
    def run(diagnose):
        model = Net()
        with Guard(tmp_path / str(diagnose), diagnose=diagnose) as guard:
            step = guard.wrap(nnx.jit(lambda model, x: model(x).sum()))
            step(model, rows(4, 4, 4))
            step(model, rows(4, 4, 0.5))
        return guard.last_incident.origin, values(nnx.state(model))

    (origin, state), (nothing, expected) = run(True), run(False)
    assert (origin.op, origin.module, origin.rows) == ("sqrt", "second", (2,))
    assert (nothing, state) == (None, expected)


def test_a_failure_that_does_not_repeat_gets_no_origin(tmp_path):
    def glitching(state, x):
        marker = tmp_path / "has glitched"
        factor = 1.0 if marker.exists() else NAN
        marker.touch()
        return state, x * factor

    incident = only_incident(tmp_path, glitching, [1.0])
    assert incident.origin is None
    assert "did not repeat" in incident.diagnosis


def test_a_failure_of_the_compiled_step_alone_is_narrowed_down(tmp_path):
    def step(state, x):
        # Op by op the sum is rounded, and the gap is not 0. XLA cancels the two constants.
        gap = (x + 1e8) - 1e8 - x
        return state, jnp.log(jnp.abs(gap)).sum()

    assert np.isfinite(step(None, jnp.float32([1]))[1])
    if np.isfinite(jax.jit(step)(None, jnp.float32([1]))[1]):
        pytest.skip("this XLA leaves the constants as they are")
    origin = only_incident(tmp_path, jax.jit(step), [jnp.float32([1])]).origin
    assert (origin.op, origin.source) == ("log", "return state, jnp.log(jnp.abs(gap)).sum()")
    assert "Only the compiled step fails" in origin.hint


def test_a_step_that_cannot_be_traced_still_gets_its_rows(tmp_path):
    def step(state, x):
        return state, float(jnp.log(x).sum())

    incident = only_incident(tmp_path, step, [rows(1, 1), rows(1, 0)])
    assert (incident.origin.op, incident.origin.rows) == (None, (1,))
    assert "could not be replayed op by op" in incident.diagnosis


def test_a_hand_written_derivative_is_shown_where_its_function_is_called(tmp_path):
    root = jax.custom_jvp(jnp.cbrt)
    root.defjvp(lambda x, dx: (root(*x), dx[0] / (3 * root(*x) ** 2)))

    def loss_fn(params, x):
        return root(params * x).sum()

    origin = only_incident(tmp_path, jax.jit(descending(loss_fn)), [rows(1, 0)]).origin
    assert (origin.op, origin.source) == ("root (div)", "return root(params * x).sum()")


@pytest.mark.slow
def test_the_saved_batch_fails_again_from_the_halts_checkpoint(tmp_path):
    with pytest.raises(lastgood.TrainingHalted) as halt:
        train(tmp_path, linen_state(), jitted_step, batches(bad=[3]), policy=Policy.halt())
    saved = np.load(halt.value.incident.batch)
    with Guard(tmp_path) as guard, jax.disable_jit():
        _, loss = jitted_step(guard.restore(linen_state()), (saved["batch.0"], saved["batch.1"]))
    assert np.isnan(loss)


def test_hardware_is_not_blamed_for_what_a_rerun_could_not_put_back(tmp_path):
    seen = {"deep": {"down": {"glitched": False}}}

    def step(state, x):
        inner = seen["deep"]["down"]
        glitches = x == 2 and not inner["glitched"]
        if x == 2:
            inner["glitched"] = glitches
        return state, NAN if glitches else x

    incident = only_incident(tmp_path, step, [1.0] * 5 + [2.0])
    assert "seen.deep.down.glitched could not be put back" in incident.diagnosis
    assert seen["deep"]["down"]["glitched"]
