"""Patches go on once the lock is taken, and come off at a close, a halt or a failed start."""

import copy
import math

import pytest
import torch
from torch import nn

import lastgood
from lastgood import Policy
from lastgood.lightning import LastGood
from lastgood.torch import Guard
from tests.lightning.support import Module, loader, trainer
from tests.support import actions
from tests.torch.support import batches

BACKWARD = torch.autograd.backward


class Loop:
    def __init__(self, size=1):
        self.model = nn.Linear(size, 1, bias=False)
        nn.init.zeros_(self.model.weight)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1.0)
        self.scaler = torch.amp.GradScaler("cpu", 2.0)

    def guard(self, folder, **options):
        return Guard(folder, self.model, self.optimizer, extra={"scaler": self.scaler}, **options)

    def step(self, push, watch=lambda loss: loss):
        self.optimizer.zero_grad()
        self.scaler.scale(watch(-self.model.weight.sum() * push)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def is_patched(self):
        on_objects = "step" in vars(self.optimizer) or "update" in vars(self.scaler)
        return on_objects or torch.autograd.backward is not BACKWARD


def test_a_guard_that_cannot_take_its_folder_patches_nothing(tmp_path):
    loop = Loop()
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="not a folder"):
        loop.guard(tmp_path / "file")
    with Loop().guard(tmp_path / "run"), pytest.raises(lastgood.FolderInUse):
        loop.guard(tmp_path / "run")
    assert not loop.is_patched()
    with loop.guard(tmp_path / "run") as guard:
        guard.wrap(loop.step)(1.0)
        assert loop.is_patched()
    assert (loop.model.weight.item(), loop.is_patched()) == (1, False)


@pytest.mark.parametrize("fault", ["corrupt weights", "another model's checkpoint"])
def test_a_failed_start_takes_the_patches_off(fault, tmp_path):
    loop = Loop()
    if fault == "corrupt weights":
        loop.model.weight.data.fill_(math.nan)
    else:
        other = Loop(size=2)
        with other.guard(tmp_path) as guard:
            guard.wrap(other.step)(1.0)
    guard = loop.guard(tmp_path)
    with pytest.raises(ValueError, match=r"not finite|does not fit"):
        guard.restore()
    assert not loop.is_patched()


@pytest.mark.parametrize("form", ["wrap", "watch"])
def test_a_halt_takes_them_off_and_the_next_step_puts_them_back(form, tmp_path):
    loop = Loop()
    guard = loop.guard(tmp_path, policy=Policy.halt())
    step = guard.wrap(loop.step) if form == "wrap" else lambda push: loop.step(push, guard.watch)
    for _ in range(2):
        step(1.0)
        with pytest.raises(lastgood.TrainingHalted):
            step(math.nan)
        assert not loop.is_patched()
    assert (loop.model.weight.item(), actions(tmp_path)) == (2, [(1, "halt"), (3, "halt")])


def test_a_scheduler_may_be_made_after_the_guard_and_outlive_it(tmp_path):
    loop = Loop()
    with loop.guard(tmp_path) as guard:
        scheduler = torch.optim.lr_scheduler.ExponentialLR(loop.optimizer, 0.5)
        for push in (1.0, math.nan):
            guard.wrap(loop.step)(push)
    scheduler.step()
    loop.step(1.0)
    assert (loop.model.weight.item(), actions(tmp_path)) == (1.5, [(1, "skip")])


def test_a_copy_of_a_patched_scaler_is_no_part_of_the_run(tmp_path):
    loop = Loop()
    with loop.guard(tmp_path) as guard:
        loop.step(1.0, guard.watch)
        copied = copy.deepcopy(loop.scaler)
        copied.scale(torch.ones(()))
        copied.update(64.0)
    assert (copied.get_scale(), loop.scaler.get_scale(), guard.step) == (64, 2, 1)


@pytest.mark.parametrize("ending", ["end", "halt", "corrupt weights", "folder in use"])
def test_a_trainer_keeps_only_the_gate_on_its_saves(ending, tmp_path):
    module, made = Module(), trainer(LastGood(tmp_path, policy=Policy.halt()))
    if ending == "corrupt weights":
        module.net[0].weight.data.fill_(math.nan)
    with Loop().guard(tmp_path if ending == "folder in use" else tmp_path / "other"):
        try:
            made.fit(module, loader(batches(3, bad=[1] * (ending == "halt"))))
        except (lastgood.TrainingHalted, lastgood.FolderInUse, ValueError):
            assert ending != "end"
        else:
            assert ending == "end"
    loops = made.fit_loop, made.fit_loop.epoch_loop, made._checkpoint_connector
    owners = [*loops, made.strategy, made.precision_plugin, module]
    patched = {
        name for owner in owners for name, v in vars(owner).items() if hasattr(v, "__wrapped__")
    }
    assert patched == (
        set() if ending == "folder in use" else {"save_checkpoint", "remove_checkpoint"}
    )
    assert all("lastgood" not in repr(vars(optimizer).get("step")) for optimizer in made.optimizers)
