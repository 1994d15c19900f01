"""What a JAX loop does between two steps is neither lost in a resume, nor done twice."""

import itertools
import shutil
import signal
import sys
from collections import Counter, defaultdict
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import lastgood
from lastgood.flax import Guard, TrainState
from tests.flax.support import SGD, values


@jax.jit
def train_step(state, push):
    return state | {"params": state["params"] + push}, 1.0


class Crash(Exception):
    pass


def train(folder, work, at=lambda place: None, **options):
    counts = {"drawn": 0, "steps": 0, "epochs": 0}
    extra = {"counts": counts} if work == "counters" else None
    with Guard(folder, extra=extra, **options) as guard:
        state = guard.restore({"params": jnp.zeros(()), "other": jnp.zeros(())})
        if work == "moved":
            state = jax.device_put(state, jax.devices()[0])
        step = guard.wrap(train_step)
        for epoch in range(3):
            index = None
            for index, push in guard.steps([1.0, 2.0, 3.0]):
                counts["drawn"] += 1
                if work == "ahead":
                    state = state | {"other": state["other"] + 1}
                at(("before", epoch, index))
                state, _ = step(state, push)
                at(("after", epoch, index))
                counts["steps"] += 1
                if work in ("average", "moved"):
                    state = state | {"other": (state["other"] + state["params"]) / 2}
            if index is not None:
                at(("validation", epoch))
                counts["epochs"] += 1
                if work == "target":
                    state = state | {"other": state["other"] + state["params"]}
    return jax.tree.map(float, state), extra


@pytest.mark.parametrize("how", ["signal", "kill"])
@pytest.mark.parametrize("work", ["average", "counters", "target", "ahead"])
def test_a_resume_is_exact(work, how, tmp_path, said):
    whole = train(tmp_path / "whole", work)
    places = [("after", 1, 1), ("validation", 1), ("before", 2, 1)]
    for number, place in enumerate(places):
        folder = tmp_path / str(number)

        def at(here, place=place, folder=folder):
            if here == place and how == "signal":
                signal.raise_signal(signal.SIGTERM)
            elif here == place:
                lastgood.latest(folder)  # waits for the save
                shutil.copytree(folder, f"{folder}-killed")
                raise Crash

        with suppress(SystemExit, Crash):
            train(folder, work, at, every_n_train_steps=2 if how == "kill" else 0)
        assert train(f"{folder}-killed" if how == "kill" else folder, work) == whole, place
    assert not said("may not be exact")


def stopping_at(place, how):
    def at(here):
        if here == place:
            how()

    return at


def crash():
    raise Crash


@pytest.mark.parametrize("place", [("after", 1, 1), ("validation", 1), ("before", 2, 1)])
@pytest.mark.parametrize("work", ["average", "target", "moved"])
def test_so_it_is_after_an_exception(work, place, tmp_path, said):
    with pytest.raises(Crash):
        train(tmp_path / "cut", work, stopping_at(place, crash))
    assert train(tmp_path / "cut", work) == train(tmp_path / "whole", work)
    assert not said("may not be exact")


@pytest.mark.parametrize("work", ["average", "counters", "ahead"])
def test_so_it_is_with_late_verdicts(work, tmp_path, said):
    with pytest.raises(SystemExit):
        stop = stopping_at(("after", 1, 1), lambda: signal.raise_signal(signal.SIGTERM))
        train(tmp_path / "cut", work, stop, late=True)
    assert train(tmp_path / "cut", work, late=True) == train(tmp_path / "whole", work)
    assert not said("may not be exact")


@pytest.mark.parametrize("edits_all", [True, False])
def test_a_step_that_the_hook_covers_is_left_to_the_resume_if_that_needs_no_copy(
    edits_all, tmp_path, said
):
    def hooked_step(state, push):
        return state.apply_gradients(grads={"w": state.params["w"] * push}), 1.0

    donating = jax.jit(hooked_step, donate_argnums=0)

    def run(folder, stop_at=None):
        counts = {"steps": 0}
        with suppress(Crash), Guard(folder, extra={"counts": counts}) as guard:
            state = guard.restore(
                TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=SGD)
            )
            step = guard.wrap(donating)
            for index, push in guard.steps([1.0] * 8):
                state, _ = step(state, push)
                state = state.replace(params={"w": state.params["w"] + 1})
                state = jax.tree.map(jnp.copy, state) if edits_all else state
                counts["steps"] += 1
                if index == stop_at:
                    crash()
        return values(state), counts

    run(tmp_path / "cut", stop_at=5)
    resumed = run(tmp_path / "cut")
    assert bool(said("may not be exact")) != edits_all
    assert not edits_all or resumed == run(tmp_path / "whole")


def test_work_that_the_loops_own_exit_cuts_off_is_named(tmp_path, said):
    with pytest.raises(SystemExit):
        train(tmp_path, "average", stopping_at(("after", 1, 1), sys.exit))
    train(tmp_path, "average")
    assert said("yet to do after step 4")


def test_the_last_work_on_nnx_objects_is_saved(tmp_path, said):
    def nnx_step(model):
        model.kernel[...] += 1
        return 1.0

    for steps in (2, 4):
        model = nnx.Linear(1, 1, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
        with Guard(tmp_path) as guard:
            guard.restore(model)
            step = guard.wrap(nnx_step)
            for _ in range(guard.step, steps):
                step(model)
                model.bias[...] += model.kernel[0]
    assert model.bias[0] == 1 + 2 + 3 + 4
    assert not said("may not be exact")


def test_epochs_cut_from_an_endless_iterator_resume(tmp_path):
    for epochs in (2, 4):
        endless = (float(n) for n in itertools.count() if n < 99 or pytest.fail("endless"))
        with Guard(tmp_path) as guard:
            state = guard.restore({"params": jnp.zeros(())})
            step = guard.wrap(train_step)
            for _ in range(epochs):
                for index, push in guard.steps(endless):
                    state, _ = step(state, push)
                    if index >= 4:
                        break
    assert state["params"] == sum(range(20))


# Each makes a dict for `extra`, and says how the loop counts a batch in it.
TALLIES = {
    "a Counter": (lambda: Counter(start=1), lambda own, i: own.update([i])),
    "a Counter within": (lambda: {"seen": Counter()}, lambda own, i: own["seen"].update([i])),
    "defaults within defaults": (
        lambda: {"seen": defaultdict(Counter)},
        lambda own, i: own["seen"][i % 3].update([i]),
    ),
    "a list": (lambda: {"seen": []}, lambda own, i: own["seen"].append(i)),
    "an array": (lambda: {"seen": np.zeros(3)}, lambda own, i: np.add.at(own["seen"], i % 3, 1)),
}


@pytest.mark.parametrize("kind", TALLIES)
def test_what_a_loop_counts_in_place_is_counted_once(kind, tmp_path):
    make, count = TALLIES[kind]

    def run(folder, stop_at=None):
        own = make()
        with suppress(SystemExit), Guard(folder, extra={"own": own}) as guard:
            state = guard.restore({"params": jnp.zeros(())})
            step = guard.wrap(train_step)
            for index, push in guard.steps([1.0] * 5):
                count(own, index)
                if index == stop_at:
                    signal.raise_signal(signal.SIGTERM)
                state, _ = step(state, push)
        return repr(own)

    whole = run(tmp_path / "whole")
    assert run(tmp_path / "cut", stop_at=2) != whole
    assert run(tmp_path / "cut") == whole


def test_a_key_of_extra_that_no_resume_would_find_is_refused(tmp_path):
    with pytest.raises(TypeError, match="keys of `extra` must be names, not 0"):
        Guard(tmp_path, extra={0: np.random.default_rng()})
