"""To run a step again leaves the Python around it as it was, or is not done."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import io_callback

import lastgood
from lastgood.flax import Guard, diagnose
from tests.flax.support import line, line_step, train, values
from tests.support import actions

NAN = float("nan")
MODES = pytest.mark.parametrize("mode", [{}, {"late": True}, {"low_memory": True}], ids=str)
PUSHES = [1.0] * 5 + [NAN] + [1.0] * 2
calls = 0

donating = jax.jit(line_step, donate_argnums=0)


class Trainer:
    """Has one of each kind of state, and every step depends on them all."""

    def __init__(self):
        global calls
        calls = 0
        random.seed(0)
        np.random.seed(0)
        self.rng = np.random.default_rng(0)
        self.counts = {"steps": 0}
        self.log = []
        self.metric = nnx.metrics.Average()
        self.total = jax.new_ref(jnp.zeros(()))

    def step(self, state, push):
        global calls
        calls += 1
        self.counts["steps"] += 1
        self.log.append(self.rng.random() + random.random() + np.random.random())
        self.total[...] += 1
        self.metric.update(values=calls)
        noise = self.metric.compute() + self.total[...]
        return donating(state, push * (noise + self.log[-1] + calls + self.counts["steps"]))

    def outcome(self):
        streams = self.rng.random(), random.random(), np.random.random()
        return (
            calls,
            self.counts,
            self.log,
            streams,
            values([self.metric.compute(), self.total[...]]),
        )


@MODES
def test_a_bad_step_moves_the_python_state_on_once(mode, tmp_path):
    twin, expected = Trainer(), line()
    for push in PUSHES:
        new, _ = twin.step(jax.tree.map(jnp.copy, expected), push)
        expected = expected if np.isnan(push) else new
    outcome = twin.outcome()

    trainer = Trainer()
    extra = {"rng": trainer.rng, "counts": trainer.counts}
    state = train(tmp_path, line(), trainer.step, PUSHES, extra=extra, **mode)
    assert (values(state), trainer.outcome()) == (values(expected), outcome)
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.action, "did not repeat" in str(incident.diagnosis)) == ("skip", False)


def test_a_failure_that_a_generator_draws_is_drawn_again(tmp_path):
    def step(state, rng):
        return line_step(state, jnp.log(rng.random() - 0.1))

    rng, twin = np.random.default_rng(0), np.random.default_rng(0)
    train(tmp_path, line(), step, [rng] * 3)
    assert lastgood.incidents(tmp_path)[0].origin.op == "log"
    assert rng.random() == twin.random(4)[-1]


def test_the_python_in_a_compiled_step_runs_as_often_as_it_would_unguarded(tmp_path):
    traces, seen = [], []

    @jax.jit
    def step(state, push):
        traces.append(push.dtype)
        jax.debug.callback(lambda push: seen.append(float(push)), push)
        return line_step(state, push)

    train(tmp_path, {"params": jnp.ones(3, "f4")}, step, np.float32(PUSHES))
    assert (len(traces), len(seen)) == (1, len(PUSHES))


@pytest.mark.filterwarnings("ignore:Python iterable type")
@pytest.mark.parametrize("reached", ["closure", "argument", "callback"])
def test_a_step_that_draws_from_an_iterator_is_not_run_again(reached, tmp_path):
    pushes, number = iter(np.float32(PUSHES)), jax.ShapeDtypeStruct((), "f4")
    steps = {
        "callback": jax.jit(
            lambda state, _: line_step(state, io_callback(lambda: next(pushes), number))
        ),
        "closure": lambda state, _: line_step(state, next(pushes)),
        "argument": lambda state, given: line_step(state, next(given)),
    }
    data = [pushes if reached == "argument" else None] * len(PUSHES)
    assert train(tmp_path, line(0.0), steps[reached], data)["params"][0] == 7
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.action, "an iterator" in incident.diagnosis) == ("skip", True)


def test_a_late_skip_needs_no_rerun(tmp_path):
    pushes = iter(PUSHES)
    state = train(tmp_path, line(0.0), lambda s, _: donating(s, next(pushes)), PUSHES, late=True)
    assert (state["params"][0], actions(tmp_path)) == (7, [(5, "skip")])


@pytest.mark.parametrize("draws", [False, True])
def test_the_step_after_a_late_rollback_is_made_again_if_it_can_be(draws, tmp_path):
    source, log = iter(range(99)), []

    def step(state, index):
        log.append(next(source) if draws else 0)
        return donating(state, PUSHES[index])

    policy = lastgood.Policy(max_skips=0)
    state = train(tmp_path, line(0.0), step, range(len(PUSHES)), late=True, policy=policy)
    assert (state["params"][0], len(log)) == (0.25 if draws else 0.5, len(PUSHES))
    assert actions(tmp_path) == [(5, "rollback")] + [(5, "warn")] * draws


@pytest.mark.parametrize("hidden", ["iterator", "setting"])
def test_low_memory_claims_no_skip_that_it_has_not_made(hidden, tmp_path, said):
    pushes = [1.0] * 7 + PUSHES + [NAN, 1.0]
    source, settings = iter(pushes), {"scale": {"of": 1.0}}

    def step(state, push):
        return donating(
            state, next(source) if hidden == "iterator" else push * settings["scale"]["of"]
        )

    with Guard(tmp_path, low_memory=True) as guard:
        guarded, state = guard.wrap(step), line(0.0)
        for index, push in enumerate(pushes):
            settings["scale"]["of"] = 1.0 if index < 11 else 2.0
            state, _ = guarded(state, push)
    assert actions(tmp_path) == [(12, "rollback"), (15, "skip")]
    assert said("could not be run again to undo")


@pytest.mark.parametrize("draws", [False, True])
def test_the_test_of_an_error_leaves_no_trace(draws, tmp_path, said):
    source, log = iter(PUSHES), []

    def step(state, push):
        log.append(next(source) if draws else 0)
        return line_step(state, np.asarray_chkfinite(push))

    if draws:
        with pytest.raises(ValueError, match="infs or NaNs"):
            train(tmp_path, line(), step, PUSHES)
        assert (len(log), len(list(source)), len(said("to test its error"))) == (6, 2, 1)
    else:
        train(tmp_path, line(), step, PUSHES)
        assert (len(log), actions(tmp_path)) == (len(PUSHES), [(5, "skip")])


def test_probes_leave_a_healthy_run_as_it_would_be(tmp_path, monkeypatch):
    @jax.jit
    def update(state, x):
        loss, grad = jax.value_and_grad(lambda w: jnp.mean((w - x) ** 2))(state["params"])
        return {"params": state["params"] - 1e-3 * grad}, loss

    def run(wrap):
        rng, state = np.random.default_rng(0), line(0.0)

        def step(state, size):
            runs()
            return update(state, size * rng.uniform(1, 2, 3).astype("f4"))

        step = wrap(step)
        for size in [1.0] * 130 + [300.0] + [1.0] * 3:
            state, _ = step(state, size)
        return values(state), rng.random()

    counter = np.zeros(1)
    counter.flags.writeable = False  # so that no rerun puts it back

    def runs():
        counter.flags.writeable = True
        counter[0] += 1
        counter.flags.writeable = False

    with Guard(tmp_path, policy={"spikes": "warn"}) as guard:
        guarded = run(guard.wrap)
    assert counter[0] > 134
    assert guarded == run(lambda step: step)


def test_diagnose_moves_a_generator_on_as_one_call_does():
    rng = np.random.default_rng(0)
    origin = diagnose(lambda x: jnp.log(x - rng.random()), jnp.full(1, 0.5))
    assert (origin.op, rng.random()) == ("log", np.random.default_rng(0).random(2)[-1])


def test_a_rollback_brings_back_a_frozen_leaf_whose_rows_were_reordered(tmp_path):
    base = jnp.arange(2**19, dtype="f4").reshape(512, -1)

    def step(state, index):
        rows = state["base"][::-1] if index == 30 else state["base"]
        return line_step(state | {"base": rows}, NAN if index == 160 else 1.0)

    policy = lastgood.Policy(max_skips=0)
    state = train(tmp_path, line(base=base), step, range(161), policy=policy, diagnose=False)
    assert lastgood.incidents(tmp_path)[0].restored_step == 50
    assert values(state["base"]) == values(base[::-1])
