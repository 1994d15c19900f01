"""What a JAX loop does between two steps is neither lost in a resume, nor done twice."""

import itertools
import shutil
import signal
from collections import Counter, defaultdict
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lastgood
from lastgood.flax import Guard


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
                if work == "average":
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


def test_work_that_an_exception_cuts_off_is_named(tmp_path, said):
    def at(place):
        if place == ("after", 1, 1):
            raise Crash

    with pytest.raises(Crash):
        train(tmp_path, "average", at)
    train(tmp_path, "average")
    assert said("yet to do after step 4")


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
