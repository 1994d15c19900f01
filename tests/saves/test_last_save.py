"""A run's last save succeeds or raises, and a mishap after the last step costs no training."""

import sys

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim.swa_utils import AveragedModel

import lastgood
from lastgood.lightning import LastGood
from lastgood.runtime.save_schedule import SaveSchedule
from lastgood.torch import Guard
from tests.lightning.support import At, Crash, Module, crash, fit, state_of
from tests.run.support import Line
from tests.saves.support import ahead_of, every_guard
from tests.support import saved_steps
from tests.torch.support import assert_same, batches, is_finite, linear_guard, network


def outage(monkeypatch, step, requests):
    """So many uploads of that step's checkpoint fail."""
    left = [None] * requests

    def fail(path):
        if f"step-{step}/" in path and "lastgood-tmp" not in path and left:
            raise ConnectionError(f"the store is down ({left.pop()})")

    ahead_of(monkeypatch, "put_file", fail)


@every_guard
def test_a_last_save_that_fails_is_tried_again(run, url, monkeypatch):
    outage(monkeypatch, 3, requests=4)
    run(url, [1.0] * 3)
    assert run(url, [100.0] * 4) == 103


@every_guard
def test_a_run_whose_last_save_keeps_failing_raises_and_frees_its_folder(run, url, monkeypatch):
    outage(monkeypatch, 3, requests=99)
    with pytest.raises(OSError, match=r"could not be saved.*store is down.*newest.*step-2"):
        run(url, [1.0] * 3, every_n_train_steps=2)
    assert run(url, [100.0] * 4) == 202


@pytest.mark.parametrize(
    ("error", "raised"),
    [(Crash(), Crash), (SystemExit(3), SystemExit), (SystemExit(0), OSError), (None, OSError)],
)
def test_its_failure_takes_the_place_of_no_error_but_a_success(error, raised, url, monkeypatch):
    outage(monkeypatch, 2, requests=99)
    guard, step = linear_guard(url)
    with pytest.raises(raised, match="could not be saved"), guard:
        step()
        step()
        if error:
            raise error


def test_lightnings_other_callbacks_finish_before_it_raises(url, tmp_path, monkeypatch):
    outage(monkeypatch, 3, requests=99)
    own = At("on_train_end", 0, lambda trainer: trainer.save_checkpoint(tmp_path / "own.ckpt"))
    with pytest.raises(OSError, match="could not be saved"):
        fit(Line(), list(torch.ones(3)), LastGood(url), own)
    assert torch.load(tmp_path / "own.ckpt")["global_step"] == 3


def test_sigterm_under_lightning_is_no_success_if_nothing_could_be_saved(url, monkeypatch):
    outage(monkeypatch, 3, requests=99)
    with pytest.raises(OSError, match="could not be saved"):
        fit(
            Line(),
            list(torch.ones(3)),
            LastGood(url),
            At("on_train_epoch_end", 0, lambda _: sys.exit()),
        )


class Validated(Module):
    dropout = 0.3

    def validation_step(self, batch):
        self.net.train()  # so that it draws random numbers, and moves the buffers
        self.log("score", self.loss(batch), batch_size=1)


class SwapsInAverage(Callback):
    def on_validation_start(self, trainer, module):
        self.trained = [weight.detach().clone() for weight in module.parameters()]
        for weight in module.parameters():
            weight.data.mul_(0.5)

    def on_validation_end(self, trainer, module):
        for weight, trained in zip(module.parameters(), self.trained, strict=True):
            weight.data.copy_(trained)


def validated(folder, *callbacks, **options):
    guard = LastGood(folder, resume=True, every_n_train_steps=0)
    options = {"max_epochs": 3, "num_sanity_val_steps": 0} | options
    return state_of(fit(Validated(), batches(4), *callbacks, guard, val=batches(3), **options))


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize(
    ("hook", "count", "options", "steps"),
    [
        ("on_validation_start", 0, {}, 4),
        ("on_validation_batch_end", 4, {}, 8),
        ("on_validation_epoch_end", 1, {}, 8),
        ("on_validation_batch_end", 7, {"val_check_interval": 2}, 6),
        ("on_validation_batch_end", 7, {"val_check_interval": 1, "accumulate_grad_batches": 2}, 1),
        ("on_train_epoch_end", 1, {}, 8),
    ],
)
def test_a_crash_in_validation_costs_no_step(
    hook, count, options, steps, has_room, tmp_path, monkeypatch
):
    monkeypatch.setattr(SaveSchedule, "affords_reserve", lambda _: has_room)
    whole = validated(tmp_path / "whole", **options)
    with pytest.raises(Crash):
        validated(tmp_path, At(hook, count, crash), **options)
    assert saved_steps(tmp_path) == [steps]
    assert_same(validated(tmp_path, **options), whole)


@pytest.mark.parametrize("has_room", [True, False])
def test_an_average_in_the_place_of_the_weights_is_never_saved(has_room, tmp_path, monkeypatch):
    monkeypatch.setattr(SaveSchedule, "affords_reserve", lambda _: has_room)
    whole = validated(tmp_path / "whole", SwapsInAverage())
    saver = ModelCheckpoint(tmp_path / "own", save_top_k=0)
    with pytest.raises(Crash):
        validated(tmp_path, SwapsInAverage(), saver, At("on_validation_batch_end", 4, crash))
    assert saved_steps(tmp_path) == [8] * has_room
    assert_same(validated(tmp_path, SwapsInAverage()), whole)


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("spoilt", ["1.running_var", "module.1.running_var", "module.0.weight"])
def test_what_is_spoilt_after_the_last_step_costs_no_update(spoilt, low_memory, tmp_path, said):
    model = network()
    average, optimizer = AveragedModel(model), torch.optim.Adam(model.parameters())
    extra = {"average": average}
    with Guard(tmp_path, model, optimizer, extra=extra, low_memory=low_memory) as guard:
        for x, y in batches(7):
            optimizer.zero_grad()
            guard.watch((model(x) - y).square().mean()).backward()
            optimizer.step()
            average.update_parameters(model)
        trained = {name: weight.detach().clone() for name, weight in model.named_parameters()}
        (model.state_dict() | average.state_dict())[spoilt][0] = torch.inf
    saved = torch.load(lastgood.latest(tmp_path))
    assert is_finite(saved)
    assert_same({name: saved["model"][name] for name in trained}, trained)
    assert saved["optimizer"]["state"][0]["step"] == 7
    assert spoilt in said("For the last save")[0]
