"""The guard on a loop shaped like nanoGPT's, which has no step function."""

import contextlib
import copy
import math

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

import lastgood
from lastgood import Policy
from lastgood.torch import Guard
from tests.support import DEVICE, actions
from tests.torch.support import assert_same, batches, is_finite, network, without

MICRO = 2


def train(data, folder=None, *, scaled=True, fused=False, hand_over=True, crash_at=None, **options):
    """Micro-batches, a scaler, a prefetched batch, a rate set by hand, and its own saves."""
    model = network()
    optimizer = optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(DEVICE, 2.0**19, growth_interval=3, enabled=scaled)
    extra = {"scaler": scaler} if hand_over else {}
    guard = folder and Guard(folder, model, optimizer, extra=extra, **options)
    with guard or contextlib.nullcontext():
        first = guard.step if guard and guard.restore() else 0
        stream = iter([*data[first * MICRO :], None])
        batch = next(stream)
        for iteration in range(first, len(data) // MICRO):
            for group in optimizer.param_groups:
                group["lr"] = 0.01 * batch[1].abs().mean().item()
            for micro in range(MICRO):
                with torch.autocast(DEVICE, torch.float16, enabled=scaled):
                    loss = F.mse_loss(model(batch[0]).float(), batch[1]) / MICRO
                batch = next(stream)
                if (iteration, micro) == crash_at:
                    raise KeyboardInterrupt
                if guard:
                    guard.watch(loss)
                scaler.scale(loss).backward()
            if not fused:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=True)
            if guard:
                guard.protect(torch.save)({"model": model.state_dict()}, folder / "own.pt")
    return copy.deepcopy([model.state_dict(), optimizer.state_dict(), scaler.state_dict()])


@pytest.mark.parametrize("bad", [0, 9, 12])
@pytest.mark.parametrize("kind", [{}, {"scaled": False}, {"fused": True}])
def test_a_run_with_a_bad_batch_equals_the_run_without_its_window(kind, bad, tmp_path, said):
    window = range(bad - bad % MICRO, bad - bad % MICRO + MICRO)
    guarded = train(batches(20, bad=[bad]), tmp_path, **kind)
    assert_same(guarded, train(without(batches(20), window), **kind))
    assert (actions(tmp_path), len(said())) == ([(bad // MICRO, "skip")], 1)
    assert_same(torch.load(tmp_path / "own.pt")["model"], guarded[0])


@pytest.mark.parametrize("crash_at", [(5, 0), (5, 1)])
def test_it_resumes_exactly_after_an_interrupt(crash_at, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(batches(20), tmp_path, crash_at=crash_at)
    assert_same(train(batches(20), tmp_path), train(batches(20)))


def test_it_resumes_past_the_batch_that_halted_it(tmp_path):
    data = batches(20, bad=[9])
    with pytest.raises(lastgood.TrainingHalted):
        train(data, tmp_path, policy=Policy.halt())
    assert_same(train(data, tmp_path, policy=Policy.halt()), train(without(data, [8, 9])))


def test_a_rate_set_by_hand_cannot_erase_the_back_off(tmp_path):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = optim.SGD(model.parameters())
    with Guard(tmp_path, model, optimizer, policy=Policy(max_skips=0)) as guard:
        for push in (1.0, math.nan, 1.0, 1.0):
            optimizer.param_groups[0]["lr"] = 1.0
            guard.watch(-model.weight.sum() * push).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert (model.weight.item(), actions(tmp_path)) == (0.5, [(1, "rollback")])


def test_a_scaler_that_was_not_handed_over_is_noticed(tmp_path, said):
    assert is_finite(train(batches(20, bad=[9]), tmp_path, hand_over=False))
    assert actions(tmp_path) == [(3, "refuse_save"), (4, "skip")]
    assert len(said("pass it in `extra=`")) == 1


def with_schedule(data, folder=None, watch=True, **options):
    model = network()
    optimizers = [optim.Adam(model[:2].parameters()), optim.SGD(model[2:].parameters(), 0.1, 0.9)]
    scheduler = optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)
    guard = folder and Guard(folder, model, optimizers, extra={"scheduler": scheduler}, **options)
    with guard or contextlib.nullcontext():
        if guard and lastgood.latest(folder):
            guard.restore()
        for _, (x, y) in guard.steps(data) if guard else enumerate(data):
            loss = F.mse_loss(model(x), y)
            if guard and watch:
                guard.watch(loss)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()
    return copy.deepcopy([owner.state_dict() for owner in (model, *optimizers, scheduler)])


@pytest.mark.parametrize("watch", [True, False])
def test_a_scheduler_stepped_after_the_optimizers_is_held(watch, tmp_path, said):
    guarded = with_schedule(batches(bad=[0, 4, 7]), tmp_path, watch)
    assert_same(guarded, with_schedule(without(batches(), [0, 4, 7])))
    assert len(said("no guard.watch(loss)")) == (not watch)


def test_a_checkpoint_written_ahead_of_the_schedulers_step_resumes_exactly(tmp_path):
    with_schedule(batches(), tmp_path, every_n_train_steps=5)
    next(tmp_path.glob("*/*-step-8/manifest.json")).unlink()
    assert_same(with_schedule(batches(), tmp_path), with_schedule(batches()))


def test_the_diagnosis_finds_the_row_in_the_micro_batch_that_failed(tmp_path):
    train(batches(4, bad=[3]), tmp_path)
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.origin.phase, incident.origin.rows) == ("input", (2,))


def test_an_average_that_the_loop_updates_keeps_every_healthy_step(tmp_path):
    def run(data, folder):
        model = network()
        optimizer, average = optim.Adam(model.parameters()), optim.swa_utils.AveragedModel(model)
        with Guard(folder, model, optimizer, extra={"average": average}) as guard:
            for x, y in data:
                optimizer.zero_grad()
                guard.watch(F.mse_loss(model(x), y)).backward()
                optimizer.step()
                if guard.last_incident is None:
                    average.update_parameters(model)
        return average.state_dict()

    guarded = run(batches(bad=[4]), tmp_path / "bad")
    assert_same(guarded, run(without(batches(), [4]), tmp_path / "clean"))
    assert guarded["n_averaged"] == 7
