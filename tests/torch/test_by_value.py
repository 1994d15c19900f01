"""A skip or a rollback restores by value, whatever wrote the value, or it is not called that."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import lastgood
from lastgood.torch import Guard
from tests.support import actions

LARGE = 5 * 2**20  # elements, too many for the copy that any run makes ahead of each step
WRITES = {
    "in place": lambda kept, value: kept.__setitem__(-1, value),
    "through data": lambda kept, value: kept.data.__setitem__(-1, value),
    "through NumPy": lambda kept, value: kept.detach().numpy().__setitem__(-1, float(value)),
}
KEPT = {
    "attribute": lambda: torch.zeros(4),
    "large attribute": lambda: torch.zeros(2**19),
    "large frozen weight": lambda: nn.Parameter(torch.zeros(LARGE), requires_grad=False),
}


def train(folder, kept, write, when=range(99), steps=14, bad=12, watch=False, **options):
    """Step `i` writes `i + 1` to the last element. Returns that element as the bad step left it."""
    model = nn.Linear(1, 1)
    model.kept = kept
    optimizer = torch.optim.SGD([model.weight, model.bias], 0.01)

    def step(batch):
        index, x = batch
        if index in when:
            write(model.kept, torch.tensor(index + 1.0))
        optimizer.zero_grad()
        loss = model(x).sum()
        (guard.watch(loss) if watch else loss).backward()
        optimizer.step()

    with Guard(folder, model, optimizer, every_n_train_steps=0, **options) as guard:
        guarded = step if watch else guard.wrap(step)
        for index in range(steps):
            guarded((index, torch.full((1,), math.nan if index == bad else 1.0)))
            if index == bad:
                left = float(model.kept[-1])
    return left


@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("kept", KEPT)
def test_what_every_step_writes_is_undone(kept, write, watch, tmp_path):
    assert train(tmp_path, KEPT[kept](), WRITES[write], watch=watch) == 12
    assert actions(tmp_path) == [(12, "skip")]


def test_so_is_a_numpy_array_in_an_attribute(tmp_path):
    assert train(tmp_path, np.zeros(4), lambda kept, value: kept.fill(value)) == 12


@pytest.mark.parametrize("write", WRITES)
def test_a_large_weight_that_only_the_bad_step_writes_costs_a_rollback(write, tmp_path):
    assert train(tmp_path, KEPT["large frozen weight"](), WRITES[write], when=[12]) == 0
    (incident,) = lastgood.incidents(tmp_path)
    assert incident.action == "rollback"
    assert "kept has changed" in incident.reason


def test_one_that_the_loop_edits_between_steps_costs_no_rollback(tmp_path):
    model = nn.Linear(1, 1)
    model.base = KEPT["large frozen weight"]()
    optimizer = torch.optim.SGD([model.weight], 0.01)

    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    with Guard(tmp_path, model, optimizer, every_n_train_steps=0) as guard:
        for index in range(9):
            model.base[0] += index == 5
            guard.wrap(step)(torch.full((1,), math.nan if index == 7 else 1.0))
    assert (actions(tmp_path), model.base[0]) == ([(7, "skip")], 1)


@pytest.mark.parametrize("when", ["before the update", "after the update"])
@pytest.mark.parametrize(("always", "action"), [(True, "skip"), (False, "rollback")])
def test_a_trained_weight_that_is_written_through_data(always, action, when, tmp_path):
    model = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300), nn.Linear(300, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def decay(x, now):
        if now == when and (always or x.isnan().any()):
            model[1].weight.data[-1].mul_(0.9)

    def step(x):
        decay(x, "before the update")
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
        decay(x, "after the update")

    with Guard(tmp_path, model, optimizer) as guard:
        for _ in range(6):
            guard.wrap(step)(torch.ones(4))
        before = model[1].weight.clone()
        guard.wrap(step)(torch.full((4,), math.nan))
    assert actions(tmp_path) == [(6, action)]
    assert torch.equal(model[1].weight, before) is always


@pytest.mark.parametrize("rows", [3, 2**11])
def test_a_rollback_sees_two_swapped_rows(rows, tmp_path):
    def swap(table, value):
        table.data[[0, rows]] = table[[rows, 0]]

    table = torch.randn(2**13, 64)
    kept = nn.Parameter(table.clone(), requires_grad=False)
    model = nn.Linear(1, 1)
    model.kept = kept
    optimizer = torch.optim.SGD([model.weight], 0.01)

    def step(x):
        optimizer.zero_grad()
        model(1 / x).sum().backward()
        optimizer.step()

    with Guard(tmp_path, model, optimizer, policy={"max_skips": 0}) as guard:
        guard.wrap(step)(torch.ones(1))
        swap(kept, None)
        guard.wrap(step)(torch.zeros(1))
    assert actions(tmp_path) == [(1, "rollback")]
    assert torch.equal(kept, table)


def with_a_baseline(folder, update, bad, model=None):
    """`update(mean)` gives each step's baseline. Returns the weight."""
    model = model or nn.Linear(1, 1)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD([model.weight], 0.01)

    def step(x):
        optimizer.zero_grad()
        (model.weight * x - update(x.mean().item())).square().sum().backward()
        optimizer.step()

    with Guard(folder, model, optimizer) as guard:
        for index in range(16):
            guard.wrap(step)(torch.full((1,), math.nan if index in bad else 1.0))
    return model.weight.item()


def in_a_cell():
    baseline = 0.0

    def update(mean):
        nonlocal baseline
        baseline = 0.9 * baseline + 0.1 * mean
        return baseline

    return update


def in_a_tensor():
    baseline = torch.zeros(())
    return lambda mean: baseline.mul_(0.9).add_(0.1 * mean).clone()


def in_a_list():
    means = []
    return lambda mean: means.append(mean) or sum(means) / 99


@pytest.mark.parametrize("make", [in_a_cell, in_a_tensor, in_a_list])
def test_nan_that_a_bad_step_leaves_in_a_closure_costs_one_more_skip(make, tmp_path):
    weight = with_a_baseline(tmp_path / "bad", make(), bad=[14])
    assert actions(tmp_path / "bad") == [(14, "skip"), (15, "skip")]
    assert "had been spoilt by a bad step" in lastgood.incidents(tmp_path / "bad")[1].reason
    assert math.isfinite(weight)
    with_a_baseline(tmp_path / "early", make(), bad=[6])
    assert actions(tmp_path / "early") == [(6, "skip"), (7, "skip")]


def test_a_log_of_numbers_keeps_all_that_it_was_given(tmp_path):
    model, in_closure = nn.Linear(1, 1), []
    model.log = []

    def update(mean):
        model.log.append(mean)
        in_closure.append(mean)
        return 0.0

    with_a_baseline(tmp_path, update, bad=[6, 7], model=model)
    for log in (model.log, in_closure):
        assert [math.isnan(mean) for mean in log] == [index in (6, 7) for index in range(16)]
