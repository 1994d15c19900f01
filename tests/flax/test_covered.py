"""A donating step with the hook: the guard neither copies nor reads what that covers.

Whatever goes wrong, the run must end as it does without donation, where the old state is at hand.
"""

import functools
import gc
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state
from jax.experimental import checkify

import lastgood
from lastgood.flax import Guard, TrainState, check, skip_nonfinite
from lastgood.storage import runs
from tests.flax.support import trained, values
from tests.support import actions, unseen
from tests.versions import needs

SIZE = 20_011  # of the large weight, by which its copies are known
HEALTHY = {"x": 1.0, "toll": 1.0, "seen": 1.0, "rate": 1.0}
FAULTS = {
    "gradient": {"x": np.nan},
    "loss alone": {"toll": np.inf},
    "leaf outside of the hook": {"seen": np.nan},
    "spike in the gradient": {"x": 1e6},
    "spike in the loss": {"toll": 1e8},
    "spike in the update": {"rate": 1e6},
}


def fields():
    return {"mean": jnp.zeros(2), "key": jax.random.key(0)}


def start(hooked_by="state"):
    tx = optax.inject_hyperparams(optax.adam)(0.01)
    kind, tx = (
        (TrainState, tx) if hooked_by == "state" else (train_state.TrainState, skip_nonfinite(tx))
    )
    params = {"large": jnp.linspace(0.0, 0.01, SIZE), "small": jnp.ones(2)}
    return {"train": kind.create(apply_fn=None, params=params, tx=tx), **fields()}


def step(state, batch):
    key, drawn = jax.random.split(state["key"])

    def loss_of(params):
        noise = jax.random.uniform(drawn, (2,))
        outputs = params["large"].mean() + (params["small"] * noise).sum()
        return (batch["x"] * outputs) ** 2 + batch["toll"]

    train = state["train"]
    loss, grads = jax.value_and_grad(loss_of)(train.params)
    opt_state = optax.tree.set(train.opt_state, learning_rate=0.01 * batch["rate"])
    train = train.replace(opt_state=opt_state)
    mean = 0.9 * state["mean"] + 0.1 * batch["seen"]
    return {"train": train.apply_gradients(grads=grads), "mean": mean, "key": key}, loss


KEEPING, DONATING = jax.jit(step), jax.jit(step, donate_argnums=0)
FORMS = {"jitted": DONATING, "in Python": lambda state, batch: DONATING(state, batch)}


def batches(count, faults):
    return [
        {name: np.float32(value) for name, value in (HEALTHY | faults.get(i, {})).items()}
        for i in range(count)
    ]


def run(folder, fn, data, state, between=lambda index, state: state, **options):
    """What the loop was given at each step."""
    seen = []
    with Guard(folder, **options) as guard:
        state, guarded = guard.restore(state), guard.wrap(fn, params="train.params")
        for index, batch in guard.steps(data):
            state, _ = guarded(between(index, state), batch)
            seen.append(trained(state))
    return seen


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("form", "hooked_by"), [("jitted", "state"), ("in Python", "optimizer")])
def test_a_bad_step_is_undone_bit_for_bit(fault, form, hooked_by, tmp_path, said):
    data = batches(30, {24: FAULTS[fault], 26: FAULTS[fault]})
    seen = run(tmp_path / "donating", FORMS[form], data, start(hooked_by))
    assert actions(tmp_path / "donating") == [(24, "skip"), (26, "skip")]
    assert seen == run(tmp_path / "keeping", KEEPING, data, start(hooked_by))
    assert seen[24][1:] == seen[23][1:] and seen[24][0] != seen[23][0]  # the key moves on
    found = [lastgood.incidents(tmp_path / name)[0].origin for name in ("donating", "keeping")]
    assert found[0] == found[1]
    assert not said("could not")


@pytest.mark.parametrize("fault", sorted(FAULTS.keys() - {"spike in the update"}))
def test_so_it_is_with_a_late_verdict(fault, tmp_path):
    data = batches(30, {24: FAULTS[fault]})
    seen = run(tmp_path / "late", DONATING, data, start(), late=True)
    assert actions(tmp_path / "late") == [(24, "skip")]
    assert seen[25:] == run(tmp_path / "keeping", KEEPING, data, start())[25:]


def test_the_steps_that_are_made_again_get_the_loops_edits_and_its_refilled_batches(tmp_path):
    def between(index, state):
        if index % 7 == 3:
            params = jax.tree.map(lambda weight: 0.9 * weight, state["train"].params)
            return state | {"train": state["train"].replace(params=params)}
        return state | {"mean": state["mean"] + index}

    def refilled():
        batch = {name: np.zeros((), "f4") for name in HEALTHY}
        for index, own in enumerate(batches(70, {5: FAULTS["gradient"], 66: FAULTS["loss alone"]})):
            for name, value in own.items():
                batch[name][...] = value * (1 + index / 100)
            yield batch

    seen = run(tmp_path / "donating", DONATING, refilled(), start(), between)
    assert actions(tmp_path / "donating") == [(5, "skip"), (66, "skip")]
    assert seen == run(tmp_path / "keeping", KEEPING, refilled(), start(), between)


def test_what_a_step_does_to_the_weights_behind_the_hook_is_checked_and_undone(tmp_path):
    def decaying(state, batch):
        state, loss = step(state, batch | {"seen": 1.0})
        params = jax.tree.map(lambda weight: 0.999 * batch["seen"] * weight, state["train"].params)
        return state | {"train": state["train"].replace(params=params)}, loss

    donating = jax.jit(decaying, donate_argnums=0)
    data = batches(18, {12: FAULTS["gradient"], 15: {"seen": np.inf}})
    expected = run(tmp_path / "keeping", jax.jit(decaying), data, start())
    for name, fn in {"jitted": donating, "in Python": lambda *given: donating(*given)}.items():
        assert run(tmp_path / name, fn, data, start()) == expected
        assert actions(tmp_path / name) == [(12, "skip"), (15, "skip")]


@pytest.mark.parametrize("static", [False, True])
def test_a_rare_branch_around_the_hook_is_checked(static, tmp_path):
    def spoiling(fn, state, batch, spoils):
        state, loss = fn(state, batch)
        params = jax.tree.map(lambda weight: weight / 0, state["train"].params) if spoils else None
        return state | {"train": state["train"].replace(params=params)} if spoils else state, loss

    fn = functools.partial(spoiling, DONATING)
    fn = jax.jit(fn, static_argnums=2, donate_argnums=0) if static else fn
    with Guard(tmp_path, diagnose=False) as guard:
        state, guarded = guard.restore(start()), guard.wrap(fn, params="train.params")
        for index, batch in enumerate(batches(8, {})):
            before = trained(state["train"])
            state, _ = guarded(state, batch, index == 7)
    assert (actions(tmp_path), trained(state["train"])) == ([(7, "skip")], before)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_error_behind_the_donation_leaves_a_checkpoint_of_the_step_before(error, tmp_path):
    def failing(state, batch):
        results = DONATING(state, batch)
        if batch["x"] == 2:
            raise error
        return results

    data = batches(8, {7: {"x": 2.0}})
    with pytest.raises(error):
        run(tmp_path / "failed", failing, data, start())
    with Guard(tmp_path / "failed") as guard:
        restored = guard.restore(start())
    assert trained(restored) == run(tmp_path / "keeping", KEEPING, data[:7], start())[-1]


def test_an_error_that_nan_has_caused_is_a_skip(tmp_path):
    checked = jax.jit(checkify.checkify(step, checkify.nan_checks), donate_argnums=0)

    def throwing(state, batch):
        error, results = checked(state, batch)
        error.throw()
        return results

    seen = run(tmp_path, throwing, batches(9, {7: FAULTS["gradient"]}), start(), diagnose=False)
    assert (actions(tmp_path), seen[7][1:]) == ([(7, "skip")], seen[6][1:])


def test_a_step_that_draws_from_an_iterator_keeps_its_copy(tmp_path):
    data = iter(batches(9, {7: FAULTS["loss alone"]}))
    seen = run(tmp_path, lambda state, _: DONATING(state, next(data)), range(9), start())
    assert (actions(tmp_path), seen[7][1:]) == ([(7, "skip")], seen[6][1:])


def test_steps_that_give_another_state_cost_one_rollback_and_are_copied_from_then_on(tmp_path):
    hidden = unseen(calls=itertools.count(1))

    def drifting(state, batch):
        return DONATING(state, batch | {"x": batch["x"] * np.float32(1 + next(hidden.calls) / 50)})

    data = batches(58, {3: FAULTS["gradient"], 54: FAULTS["loss alone"], 57: FAULTS["loss alone"]})
    run(tmp_path, drifting, data, start(), diagnose=False, policy={"lr_factor": 1})
    assert actions(tmp_path) == [(3, "skip"), (54, "rollback"), (57, "skip")]


def test_a_donated_batch_is_diagnosed_and_made_again(tmp_path):
    def with_batch(state, batch):
        state, loss = step(state, batch)
        return state, {"loss": loss, "batch": batch}

    def data():
        return map(jax.device_put, batches(60, {5: FAULTS["gradient"], 57: FAULTS["loss alone"]}))

    seen = run(tmp_path / "donating", jax.jit(with_batch, donate_argnums=(0, 1)), data(), start())
    assert seen == run(tmp_path / "keeping", jax.jit(with_batch), data(), start())
    assert [i.origin.phase for i in lastgood.incidents(tmp_path / "donating")] == ["input"] * 2


def large_on_the_device():
    return sum(array.size == SIZE and not array.is_deleted() for array in jax.live_arrays())


class Counting:
    """A jitted step that counts the arrays of the large weight's size as it begins."""

    def __init__(self, jitted):
        self.jitted, self.seen = jitted, unseen(counts=[])

    def __call__(self, *given):
        self.seen.counts.append(large_on_the_device())
        return self.jitted(*given)

    def lower(self, *given):
        return self.jitted.lower(*given)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("hooked_by", ["state", "optimizer"])
@needs("jax>=0.10")  # older ones list each array twice
def test_the_state_is_never_copied_and_seldom_read(hooked_by, late, tmp_path, monkeypatch):
    read, real = [], check._check

    def reading(leaves, *rest):
        read.append(any(np.size(leaf) == SIZE for leaf in leaves))
        return real(leaves, *rest)

    monkeypatch.setattr(check, "_check", reading)
    gc.collect()
    others, counting = large_on_the_device(), Counting(DONATING)
    with Guard(tmp_path, late=late, diagnose=False, every_n_train_steps=0) as guard:
        state = guard.restore(start(hooked_by))
        guarded = guard.wrap(counting, params="train.params")
        for index, batch in enumerate(batches(70, {} if late else {33: FAULTS["gradient"]})):
            counting.seen.counts.clear()
            state, _ = guarded(state, batch)
            # The weight and its two moments. On a CPU, the save after the skip would count too.
            assert index == 34 or counting.seen.counts[0] == others + 3
            for thread in list(runs.saving):
                thread.join()
    assert sum(read) <= 2 + 70 // 10 + 3


def test_a_late_step_with_the_hook_returns_without_waiting_for_itself(tmp_path, monkeypatch):
    fetched, real = [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda tree: fetched.append(real(tree)) or fetched[-1])
    with Guard(tmp_path, late=True, every_n_train_steps=0) as guard:
        state, guarded = guard.restore(start()), guard.wrap(DONATING, params="train.params")
        for batch in batches(8, {index: {"toll": 100.0 * index} for index in range(8)}):
            state, _ = guarded(state, batch)
        _, last_read = fetched[-1]
        assert last_read.squares[-1] // 100 == 6


def test_nnx_objects_with_the_hook(tmp_path):
    def nnx_step(model, optimizer, batch):
        def loss_of(model):
            return jnp.mean(model(batch["x"] * jnp.arange(8.0).reshape(4, 2)) ** 3) + batch["toll"]

        loss, grads = nnx.value_and_grad(loss_of)(model)
        optimizer.update(model, grads)
        return loss

    ends = []
    for donated in ((), (0, 1)):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))
        optimizer = nnx.Optimizer(model, skip_nonfinite(optax.adam(0.01)), wrt=nnx.Param)
        with Guard(tmp_path / str(len(donated)), diagnose=False) as guard:
            guard.restore(model, optimizer)
            jitted = nnx.jit(nnx_step, donate_argnums=donated)
            guarded = guard.wrap(functools.partial(jitted, model, optimizer))
            for batch in batches(12, {5: FAULTS["gradient"], 9: FAULTS["loss alone"]}):
                guarded(batch)
        ends.append(values(nnx.state((model, optimizer))))
    assert ends[0] == ends[1]
    assert optimizer.step[...] == 10
