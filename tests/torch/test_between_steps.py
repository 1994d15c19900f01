"""What a loop does between two steps is neither lost in a resume, nor done twice."""

import copy
import itertools
import shutil
import signal
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler, swa_utils

import lastgood
from lastgood.torch import Guard
from tests.support import DEVICE
from tests.torch.support import assert_same, batches, linear_guard, network

EPOCHS = 3
LENGTH = 4


class Loop:
    """A loop with work of its own, which may be stopped at any of the places that it names."""

    def __init__(self, work, style="wrap", skips_empty_passes=True, bad=()):
        self.work = work
        self.style = style
        self.skips_empty_passes = skips_empty_passes
        self.data = batches(LENGTH, bad)

    def run(self, folder, at=lambda place: None, **options):
        """Returns the final state."""
        model = network(dropout=0.2)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        extra, after_step, after_epoch = self.work(model, optimizer)

        def train_step(batch):
            optimizer.zero_grad()
            loss = (model(batch[0]) - batch[1]).square().mean()
            guard.watch(loss).backward()
            optimizer.step()

        with Guard(folder, model, optimizer, extra=extra, diagnose=False, **options) as guard:
            guard.restore()
            step = guard.wrap(train_step) if self.style == "wrap" else train_step
            for epoch in range(EPOCHS):
                index = None
                for index, batch in guard.steps(self.data):
                    at(("before the step", epoch, index))
                    step(batch)
                    at(("after the step", epoch, index))
                    after_step()
                if index is not None or not self.skips_empty_passes:
                    at(("validation", epoch))
                    after_epoch()
                    at(("after the epoch", epoch))
        states = {k: v if isinstance(v, dict) else v.state_dict() for k, v in extra.items()}
        return copy.deepcopy([model.state_dict(), optimizer.state_dict(), states])


def nothing():
    pass


def epoch_scheduler(model, optimizer):
    scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5)
    return {"scheduler": scheduler}, nothing, scheduler.step


def plateau_scheduler(model, optimizer):
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    return {"scheduler": scheduler}, nothing, lambda: scheduler.step(1.0)


def step_scheduler(model, optimizer):
    scheduler = lr_scheduler.StepLR(optimizer, 1, 0.9)
    return {"scheduler": scheduler}, scheduler.step, nothing


def average(model, optimizer):
    ema = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    return {"ema": ema}, lambda: ema.update_parameters(model), nothing


def counters(model, optimizer):
    counts = {"steps": 0, "epochs": 0}

    def count(name):
        counts[name] += 1

    return {"counts": counts}, lambda: count("steps"), lambda: count("epochs")


def target_network(model, optimizer):
    target = copy.deepcopy(model)
    return {"target": target}, nothing, lambda: target.load_state_dict(model.state_dict())


def clamped_weights(model, optimizer):
    return {}, lambda: model[0].weight.data.mul_(0.9), nothing


WORK = [epoch_scheduler, plateau_scheduler, step_scheduler, average, counters, target_network]
PLACES = [
    ("before the step", 1, 0),
    ("before the step", 1, 2),
    ("after the step", 0, 0),
    ("after the step", 1, 2),
    ("after the step", 1, LENGTH - 1),
    ("validation", 0),
    ("validation", 1),
    ("after the epoch", 1),
    ("validation", EPOCHS - 1),
]


class Crash(Exception):
    pass


def stopped(loop, folder, place, how):
    """The folder, after a run that was stopped at `place`."""

    def at(here):
        if here == place and how == "signal":
            signal.raise_signal(signal.SIGTERM)
        elif here == place:
            if how == "kill":
                lastgood.latest(folder)  # waits for the save
                shutil.copytree(folder, f"{folder}-killed")
            raise Crash

    with suppress(SystemExit, Crash):
        loop.run(folder, at, every_n_train_steps=1 if how == "kill" else 0)
    return f"{folder}-killed" if how == "kill" else folder


@pytest.mark.slow
@pytest.mark.parametrize("how", ["signal", "kill"])
@pytest.mark.parametrize("style", ["wrap", "watch"])
@pytest.mark.parametrize("work", WORK)
def test_a_resume_is_exact_wherever_the_loop_was_stopped(work, style, how, tmp_path, said):
    loop = Loop(work, style)
    whole = loop.run(tmp_path / "whole")
    for number, place in enumerate(PLACES):
        folder = stopped(loop, tmp_path / str(number), place, how)
        assert_same(loop.run(folder), whole, str(place))
    assert not said("may not be exact")


@pytest.mark.slow
@pytest.mark.parametrize("work", WORK)
def test_after_an_exception_it_is_exact_or_says_that_it_is_not(work, tmp_path, said):
    loop = Loop(work)
    whole = loop.run(tmp_path / "whole")
    for number, place in enumerate(PLACES):
        warnings = len(said("may not be exact"))
        resumed = loop.run(stopped(loop, tmp_path / str(number), place, "exception"))
        if len(said("may not be exact")) == warnings:
            assert_same(resumed, whole, str(place))
        else:
            assert place[0] == "after the step"


@pytest.mark.slow
@pytest.mark.parametrize("work", [epoch_scheduler, counters, target_network])
def test_work_that_the_loop_repeats_for_finished_passes_is_taken_back(work, tmp_path):
    loop = Loop(work, skips_empty_passes=False)
    whole = loop.run(tmp_path / "whole")
    for number, place in enumerate(PLACES[:-1]):
        folder = stopped(loop, tmp_path / str(number), place, "signal")
        assert_same(loop.run(folder), whole, str(place))


@pytest.mark.parametrize("work", [step_scheduler, average, counters])
def test_the_save_after_a_skip_waits_for_the_loop_too(work, tmp_path):
    loop = Loop(work, bad=[1])
    whole = loop.run(tmp_path / "whole")
    folder = stopped(loop, tmp_path / "a", ("after the step", 1, 2), "kill")
    assert_same(loop.run(folder), whole)


def test_work_on_the_model_itself_is_noticed(tmp_path):
    loop = Loop(clamped_weights)
    whole = loop.run(tmp_path / "whole")
    for how in ("signal", "kill"):
        folder = stopped(loop, tmp_path / how, ("after the step", 1, 2), how)
        assert_same(loop.run(folder), whole)


@pytest.mark.parametrize("kind", [dict, Counter, partial(defaultdict, int)])
def test_any_kind_of_dict_resumes_with_each_thing_counted_once(kind, tmp_path):
    def train(stop):
        counts = kind(draws=10, epochs=10)
        guard, step = linear_guard(tmp_path, extra={"counts": counts})
        with suppress(Crash), guard:
            guard.restore()
            for epoch in range(EPOCHS):
                for index, _ in guard.steps(range(LENGTH)):
                    counts["draws"] += 1
                    if (epoch, index) == stop:
                        raise Crash
                    step()
                counts["epochs"] += 1
        return counts

    train(stop=(1, 2))
    assert train(stop=None) == {"draws": 10 + EPOCHS * LENGTH, "epochs": 10 + EPOCHS}


def test_what_the_loop_counts_in_place_ahead_of_a_crash_is_counted_once(tmp_path):
    def train(stop):
        seen = {"rows": [], "by_kind": {"all": 0}, "tokens": torch.zeros(2, dtype=torch.long)}
        guard, step = linear_guard(tmp_path, extra={"seen": seen})
        with suppress(Crash), guard:
            guard.restore()
            for index, _ in guard.steps(range(6)):
                seen["rows"].append(index)
                seen["by_kind"]["all"] += 1
                seen["tokens"] += 3
                if index == stop:
                    raise Crash
                step()
        return seen | {"tokens": seen["tokens"].tolist()}

    train(stop=4)
    assert train(stop=None) == {"rows": [*range(6)], "by_kind": {"all": 6}, "tokens": [18, 18]}


def test_tensors_in_a_dict_resume_on_their_device_and_a_weight_goes_on_training(tmp_path):
    def train(folder, steps):
        weight = torch.zeros(2, device=DEVICE, requires_grad=True)
        state = {"weights": [weight], "total": torch.zeros(2, device=DEVICE)}
        optimizer = torch.optim.SGD([weight], 1.0)

        def train_step(_):
            optimizer.zero_grad()
            (-state["weights"][0].sum()).backward()
            optimizer.step()
            state["total"] += weight.detach()

        with Guard(folder, torch.nn.Module(), optimizer, extra={"state": state}) as guard:
            guard.restore()
            for _, number in guard.steps(range(steps)):
                guard.wrap(train_step)(number)
        return state

    train(tmp_path / "resumed", 2)
    assert_same(train(tmp_path / "resumed", 5), train(tmp_path / "whole", 5))


@pytest.mark.parametrize("cut", ["break", "islice"])
@pytest.mark.parametrize("stop", [3, 7, 10, 15])
def test_epochs_cut_from_an_endless_iterator_resume(cut, stop, tmp_path):
    seen = []

    def train(until):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        def train_step(number):
            seen.append(number)
            model(torch.ones(1)).backward()
            optimizer.step()

        endless = (number for number in itertools.count() if number < 99 or pytest.fail("endless"))
        with suppress(Crash), Guard(tmp_path, model, optimizer) as guard:
            guard.restore()
            for _ in range(4):
                epoch = endless if cut == "break" else itertools.islice(endless, 5)
                for index, number in guard.steps(epoch):
                    guard.wrap(train_step)(number)
                    if guard.step == until:
                        raise Crash
                    if index >= 4 and cut == "break":
                        break

    train(stop)
    train(None)
    assert seen == list(range(20))


def short_passes(folder, at=lambda place: True):
    """Three passes of five batches out of nine, or until `at` gives False. Counts their uses."""
    uses = torch.zeros(9, requires_grad=True)
    optimizer = torch.optim.SGD([uses], 1.0)

    def train_step(number):
        optimizer.zero_grad()
        (-uses[number]).backward()
        optimizer.step()

    with (
        suppress(Crash),
        Guard(folder, torch.nn.Module(), optimizer, every_n_train_steps=1) as guard,
    ):
        guard.restore()
        step = guard.wrap(train_step)
        for epoch in range(3):
            goes_on = True
            for index, number in guard.steps(range(9)):
                step(number)
                goes_on = at((epoch, index))
                if index >= 4 or not goes_on:
                    break
            if not (goes_on and at((epoch, "validation"))):
                break
    return uses.tolist()


@pytest.mark.parametrize("how", ["exception", "kill"])
@pytest.mark.parametrize("epoch", [0, 1])
def test_a_resume_adds_no_batch_to_a_pass_that_the_loop_had_left(epoch, how, tmp_path):
    def at(place):
        if place == (epoch, "validation"):
            lastgood.latest(tmp_path / "exception")  # waits for the save
            shutil.copytree(tmp_path / "exception", tmp_path / "kill")
            raise Crash
        return True

    short_passes(tmp_path / "exception", at)
    assert short_passes(tmp_path / how) == [3] * 5 + [0] * 4


def test_a_pass_that_the_loop_has_left_in_order_to_stop_is_taken_up_again(tmp_path):
    assert short_passes(tmp_path, lambda place: place != (0, 2)) == [1] * 3 + [0] * 6
    assert short_passes(tmp_path) == [3] * 5 + [0] * 4
