"""What a diagnosis says beyond the operation and the line, and what it must leave alone."""

import gc
import math
import random

import numpy as np
import pytest
import torch
from torch import nn, optim

import lastgood
from lastgood import Policy
from lastgood.torch import Guard
from tests.support import DEVICE, unseen
from tests.torch.support import assert_same, batches
from tests.torch.test_guard import LOOPS, Loop


def incidents(folder, loss_fn, data, lr=0.0, model=None, **options):
    """Trains on `loss_fn(model, batch)`. The default model multiplies by 1."""
    if model is None:
        model = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.weight)
    optimizer = optim.SGD(model.to(DEVICE).parameters(), lr=lr)

    def train_step(batch):
        optimizer.zero_grad()
        loss = loss_fn(model, batch)
        loss.backward()
        optimizer.step()
        return loss

    try:
        with Guard(folder, model, optimizer, **options) as guard:
            step = guard.wrap(train_step)
            for batch in data:
                step(batch)
    except lastgood.TrainingHalted as halt:
        print(halt)
    return lastgood.incidents(folder)


def column(*values):
    return torch.tensor(values, device=DEVICE)[:, None]


def test_a_harmless_nan_in_the_same_tensor_is_not_blamed(tmp_path):
    def loss_fn(model, x):
        decoy = torch.zeros(4, 1, device=DEVICE) / 0
        both = torch.cat([decoy, x])
        both[4:] = both[4:].sqrt()
        return model(both[4:]).sum()

    (incident,) = incidents(tmp_path, loss_fn, [column(1.0, 2, 3, 4), column(1.0, -2, 3, -4)])
    origin = incident.origin
    assert (origin.op, origin.rows, origin.blame) == ("sqrt", (1, 3), "batch")
    assert origin.source == "both[4:] = both[4:].sqrt()"


def test_rows_that_fail_only_together_are_found(tmp_path):
    data = [torch.arange(8.0, device=DEVICE)[:, None], column(10.0, 16, 12, 13, 14, 15, 16, 17)]
    (incident,) = incidents(tmp_path, lambda model, x: torch.pdist(model(x)).log().sum(), data)
    assert (incident.origin.op, incident.origin.rows) == ("log", (1, 6))


def test_only_the_missing_labels_that_do_harm_are_named(tmp_path):
    def loss_fn(model, batch):
        return model(batch["y"][batch["known"]]).sum()

    labels, rows = column(1.0, math.nan, 1, math.nan), torch.arange(4, device=DEVICE)
    known = rows % 2 == 0
    data = [{"y": labels, "known": known}, {"y": labels, "known": known | (rows == 3)}]
    (incident,) = incidents(tmp_path, loss_fn, data)
    assert (incident.origin.phase, incident.origin.rows) == ("input", (3,))


def test_a_diverged_state_is_told_from_a_bad_batch_and_its_growth_is_given(tmp_path, capsys):
    data = [column(1.0, 1, 1)] * 40
    options = {"lr": 50.0, "policy": Policy.halt()}
    (incident,) = incidents(tmp_path, lambda model, x: model(x).square().mean(), data, **options)
    assert (incident.origin.blame, incident.origin.rows) == ("state", None)
    assert incident.origin.growth.startswith(
        "the loss grew from 1 to 8.3e+35 over 10 steps, and the grad"
    )
    assert "diverged" in incident.origin.hint
    assert "the state is at fault" in capsys.readouterr().out


def test_a_python_loop_gives_its_iteration(tmp_path):
    def loss_fn(model, x):
        hidden = model(x)
        for _ in range(9):
            hidden = hidden * x
        return hidden.mean()

    (incident,) = incidents(tmp_path, loss_fn, [column(1.0, 1e6)])
    assert (incident.origin.op, incident.origin.iteration) == ("mul", 5)
    assert "grew from 1e+12 to 1e+36 over 5 iterations" in incident.origin.hint


def test_the_replay_draws_the_same_random_numbers(tmp_path):
    def loss_fn(model, x):
        draw = torch.rand((), device=DEVICE) + random.random() + np.random.rand()
        return model(x).sum() * torch.sqrt(draw - 1.3)

    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    found = incidents(tmp_path, loss_fn, [column(1.0)] * 20)
    assert len(found) > 1
    assert {(i.origin.op, i.diagnosis) for i in found[:4]} == {("sqrt", None)}


def test_a_failure_that_does_not_repeat_gets_no_origin(tmp_path, said):
    machine = unseen(glitches=iter([1.0, math.nan]))
    data = [column(1.0)] * 2
    (incident,) = incidents(
        tmp_path, lambda model, x: model(x).sum() * next(machine.glitches, 1.0), data
    )
    assert incident.origin is None
    assert "did not repeat" in incident.diagnosis
    assert said("hardware")


def test_a_failure_of_the_compiled_step_alone_is_called_that(tmp_path):
    def faulty_backend(graph, example):
        return lambda *inputs: [out / (out.detach() != 7) for out in graph(*inputs)]

    loss_fn = torch.compile(lambda model, x: model(x).amax(), backend=faulty_backend)
    (incident,) = incidents(tmp_path, loss_fn, [column(1.0, 2), column(1.0, 7)])
    assert (incident.origin.op, incident.origin.rows) == (None, (1,))
    assert "Only the compiled step fails" in incident.origin.hint


def test_repeats_are_not_diagnosed_in_full(tmp_path):
    seen = unseen(calls=0)

    def loss_fn(model, x):
        seen.calls += 1
        return model(x).log().sum()

    data = [column(*[1.0] * 15, value) for value in [1.0, 1, 1, 0] * 30]
    found = incidents(tmp_path, loss_fn, data)
    assert [incident.origin.op for incident in found] == ["log"] * 30
    assert "looks like the failure at step" in found[-1].diagnosis
    assert 0 < seen.calls - len(data) < 30
    assert [bool(incident.batch) for incident in found] == [True] + [False] * 29


def test_a_new_cause_with_the_same_symptoms_gets_its_own_origin(tmp_path):
    def loss_fn(model, x):
        return model(torch.acos(x) + torch.sqrt(x)).sum()

    found = incidents(tmp_path, loss_fn, [column(x) for x in (0.5, 2.0, 0.5, -0.5)])
    assert [incident.origin.op for incident in found] == ["acos", "sqrt"]


def test_a_garbage_collection_within_the_step_loses_no_origin(tmp_path):
    def loss_fn(model, x):
        logs = model(x).log()
        cycle = [logs.untyped_storage()]
        cycle.append(cycle)
        del cycle
        gc.collect()
        return logs.sum()

    (incident,) = incidents(tmp_path, loss_fn, [column(1.0), column(-1.0)])
    assert incident.origin.op == "log"


def test_a_diagnosis_that_crashes_costs_only_itself(tmp_path):
    once = unseen(batches=[column(1.0), column(math.nan)])
    (incident,) = incidents(
        tmp_path, lambda model, _: model(once.batches.pop(0)).sum(), [column(0.0)] * 2
    )
    assert (incident.action, incident.origin) == ("skip", None)
    assert "IndexError" in incident.diagnosis


def test_a_diagnosis_that_hangs_keeps_what_it_has(tmp_path, monkeypatch):
    clock = unseen(now=0.0)
    monkeypatch.setattr("time.monotonic", lambda: getattr(clock, "now", 0.0))

    def loss_fn(model, x):
        clock.now += 1000 * (x[0, 0] != x[-1, 0]).item() * (x.sum() > 0).item()
        return model(x).log().sum()

    (incident,) = incidents(tmp_path, loss_fn, [column(*[9.0] * 8), column(*[-1.0] * 8)])
    assert (incident.origin.op, incident.origin.rows) == ("log", None)
    assert "limit of its work" in incident.diagnosis


def test_a_trace_that_hangs_still_names_the_rows_that_hold_nan(tmp_path, monkeypatch):
    clock = unseen(now=0.0)
    monkeypatch.setattr("time.monotonic", lambda: getattr(clock, "now", 0.0))
    clock.seconds = iter([0, 0, 0, 1000])  # two steps, the replay, and the trace

    def loss_fn(model, x):
        clock.now += next(clock.seconds)
        return model(x).sum()

    (incident,) = incidents(tmp_path, loss_fn, [column(1.0, 2.0), column(1.0, math.nan)])
    assert (incident.origin.phase, incident.origin.rows) == ("input", (1,))
    assert "limit of its work" in incident.diagnosis


def test_a_step_that_draws_its_own_data_is_not_replayed(tmp_path):
    stream = iter([column(1.0), column(math.nan), column(3.0)])
    (incident,) = incidents(tmp_path, lambda model, _: model(next(stream)).sum(), range(2))
    assert (incident.origin.phase, incident.origin.op) == ("forward", None)
    assert "limited" in incident.diagnosis
    assert next(stream) == 3


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
def test_every_kind_of_loop_is_diagnosed_and_none_is_changed_by_it(loop, tmp_path):
    dropping = type("Dropping", (loop,), {"dropout": 0.3})
    for fault in loop.faults:
        data = batches(bad=[5] * (fault == "input"))
        data[5] += (fault,)
        quiet = dropping().run(data, tmp_path / "off" / fault, diagnose=False)
        assert_same(dropping().run(data, tmp_path / fault), quiet)
        (off,), (on,) = (lastgood.incidents(path / fault) for path in (tmp_path / "off", tmp_path))
        assert (off.origin, off.batch, on.diagnosis) == (None, None, None)
        phases = {"input": "input", "loss": "forward", "gradient": "backward"}
        assert on.origin.phase == phases[fault]


def test_the_saved_batch_fails_again_from_the_halts_checkpoint(tmp_path):
    with pytest.raises(lastgood.TrainingHalted) as halt:
        Loop().run(batches(bad=[5]), tmp_path, policy=Policy.halt())
    loop, saved = Loop(), torch.load(halt.value.incident.batch)
    loop.model.load_state_dict(torch.load(halt.value.checkpoint)["model"])
    torch.set_rng_state(saved["rng"]["torch"])
    assert loop.step(saved["batch"]).isnan()


class Sample:
    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: x.numpy(force=True), lambda x: torch.from_numpy(x).to(DEVICE)),
        (lambda x: x.numpy(force=True), lambda x: torch.tensor(x * 2, device=DEVICE)),
        (Sample, lambda sample: sample.x),
        (lambda x: {"x": x, "frozen": torch.ones(9, 9), "more": torch.ones(9)}, lambda b: b["x"]),
    ],
)
def test_a_batch_of_any_form_can_be_the_origin(pack, unpack, tmp_path):
    data = [pack(column(1.0, 2, 3)), pack(column(1.0, math.nan, 3))]
    (incident,) = incidents(tmp_path, lambda model, batch: model(unpack(batch)).sum(), data)
    assert (incident.origin.phase, incident.origin.rows) == ("input", (1,))


def test_a_cell_in_a_loop_gives_its_iteration(tmp_path):
    def loss_fn(cell, sequence):
        hidden = None
        for x in sequence:
            hidden = cell(x, hidden)
        return hidden.sum()

    cell = nn.RNNCell(1, 1, bias=False, nonlinearity="relu")
    cell.weight_ih.data.fill_(1), cell.weight_hh.data.fill_(1e10)
    (incident,) = incidents(tmp_path, loss_fn, [torch.ones(7, 1, 1, device=DEVICE)], model=cell)
    assert (incident.origin.op, incident.origin.iteration) == ("RNNCell (mm)", 4)


def test_the_derivative_of_a_gradient_penalty_has_its_line(tmp_path):
    def loss_fn(model, x):
        x = x.clone().requires_grad_()
        score = model(x).pow(1.5)
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        return slope.sum()

    (incident,) = incidents(tmp_path, loss_fn, [column(1.0, 2), column(1.0, 0)])
    assert (incident.origin.phase, incident.origin.source) == (
        "backward",
        "score = model(x).pow(1.5)",
    )
