"""A resume says what it overrides, and can take a lower learning rate."""

import argparse
import dataclasses
import pickle
import re
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from omegaconf import OmegaConf
from torch.optim import lr_scheduler

import lastgood
from lastgood.lightning import LastGood
from lastgood.torch import Guard
from tests.lightning.support import At, Crash, crash, fit, loader, trainer
from tests.run.support import in_flax, in_lightning, in_torch
from tests.support import actions
from tests.versions import needs

DATA = list(torch.randn(60, 8, 4, generator=torch.Generator().manual_seed(0)))


class Fitted(pl.LightningModule):
    def __init__(self, lr=0.01, config=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        torch.manual_seed(0)
        self.net = torch.nn.Linear(4, 1)
        self.steps = 0

    def training_step(self, batch):
        self.steps += 1
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


def by_hand(folder, lr, restore="guard.restore()", schedule=None, data=DATA, **options):
    """Returns the rate of each parameter group at the end."""
    model = Fitted().net
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": lr / 2}]
    optimizer = torch.optim.SGD(groups, lr)
    extra = {"scheduler": schedule(optimizer, lr)} if schedule else {}

    def step(batch):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        for scheduler in extra.values():
            scheduler.step()

    with Guard(folder, model, optimizer, extra=extra, **options) as guard:
        eval(restore)
        for _, batch in guard.steps(data):
            guard.wrap(step)(batch)
    return [group["lr"] for group in optimizer.param_groups]


def advice_of(halt):
    return re.search("lower lr (.*)", str(halt.value))[1]


@pytest.mark.parametrize("run", [in_torch, in_lightning, in_flax])
def test_resuming_a_finished_run_gets_a_warning(run, tmp_path, said):
    run(tmp_path, [1.0] * 2)
    run(tmp_path, [1.0] * 3)
    assert not said()
    run(tmp_path, [1.0] * 3)
    assert len(said("had already finished")) == 1


def test_the_rate_that_a_checkpoint_replaces_is_named(tmp_path, said):
    by_hand(tmp_path, 0.01, data=DATA[:2])
    assert by_hand(tmp_path, 0.001, data=DATA[:4]) == [0.01, 0.005]
    (warning,) = said()
    assert "lr is 0.01, not 0.001" in warning
    assert "guard.restore(lr=0.001)" in warning


def test_a_trial_that_is_given_anothers_folder_is_told_that_it_resumed_that(tmp_path, said):
    for lr in (0.001, 0.1):
        fit(Fitted(lr), DATA[:3], LastGood(tmp_path, resume=True))
    assert said("hparams.lr is 0.001, not 0.1")
    assert said("had already finished")


def test_the_code_in_a_halt_resumes_a_loop_with_a_lower_rate(tmp_path):
    with pytest.raises(lastgood.TrainingHalted) as halt:
        by_hand(tmp_path, 2.0, policy=lastgood.Policy(1, max_rollbacks=1, lr_factor=1.0))
    assert by_hand(tmp_path, 2.0, advice_of(halt)) == pytest.approx([0.2, 0.1])
    assert actions(tmp_path)[-1][1] == "halt"
    assert by_hand(tmp_path, 2.0, data=DATA * 2) == pytest.approx([0.2, 0.1])


def test_the_code_in_a_halt_resumes_a_fit_with_a_lower_rate(tmp_path):
    policy = lastgood.Policy(1, max_rollbacks=1, lr_factor=1.0)
    with pytest.raises(lastgood.TrainingHalted) as halt:
        fit(Fitted(2.0), DATA, LastGood(tmp_path, policy=policy))
    resumed = fit(Fitted(2.0), DATA, eval(advice_of(halt)))
    assert resumed.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.2)
    assert actions(tmp_path)[-1][1] == "halt"


SCHEDULES = {
    "step": lambda o, lr: lr_scheduler.StepLR(o, 3, 0.5),
    "cosine": lambda o, lr: lr_scheduler.CosineAnnealingLR(o, 20),
    "one cycle": lambda o, lr: lr_scheduler.OneCycleLR(o, [lr, lr / 2], 20),
    "warm-up": lambda o, lr: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=6), lr_scheduler.ExponentialLR(o, 0.9)], [6]
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_goes_on_at_the_new_rate(schedule, tmp_path, said):
    schedule = SCHEDULES[schedule]
    expected = by_hand(tmp_path / "whole", 0.001, schedule=schedule, data=DATA[:10])
    by_hand(tmp_path / "a", 0.01, schedule=schedule, data=DATA[:2])
    by_hand(tmp_path / "a", 0.01, schedule=schedule, data=DATA[:4])
    assert not said()
    found = by_hand(tmp_path / "a", 0.01, "guard.restore(lr=0.001)", schedule, DATA[:10])
    assert found == pytest.approx(expected)


def test_a_rollback_to_a_checkpoint_keeps_the_new_rate(tmp_path):
    by_hand(tmp_path, 0.01, data=DATA[:4], every_n_train_steps=2)
    data = DATA[:4] + [torch.full((8, 4), 1e30)] * 6
    found = by_hand(tmp_path, 0.01, "guard.restore(lr=0.001)", data=data, diagnose=False)
    assert lastgood.incidents(tmp_path)[-1].restored_step == 2
    assert found == pytest.approx([0.001, 0.0005])


@pytest.mark.parametrize("lr", [0, -1.0, float("nan"), "0.1", True])
def test_a_rate_that_is_none_is_refused(lr):
    with pytest.raises((TypeError, ValueError), match="`resume_lr` must be"):
        LastGood(resume_lr=lr)


# Lightning's default folder.


def logged_fit(root, version, *callbacks):
    module = Fitted()
    logger = CSVLogger(root, version=version)
    options = {"logger": logger, "default_root_dir": root, "log_every_n_steps": 1}
    fit(module, DATA[:4], LastGood(resume=True), *callbacks, **options)
    return module.steps


@pytest.mark.parametrize("versions", [("a", "b"), (7, 3), (None, None)])
def test_fits_with_different_logger_versions_do_not_collide(versions, tmp_path):
    assert [logged_fit(tmp_path, version) for version in versions] == [4, 4]


def test_nor_do_they_at_the_same_time(tmp_path):
    inner = []
    other_fit = At("on_train_batch_end", 1, lambda _: inner.append(logged_fit(tmp_path, None)))
    assert (logged_fit(tmp_path, None, other_fit), inner) == (4, [4])


@pytest.mark.parametrize("version", ["a", None])
def test_a_restart_still_finds_its_run(version, tmp_path):
    logged_fit(tmp_path, "other")
    with pytest.raises(Crash):
        logged_fit(tmp_path, version, At("on_train_batch_start", 3, crash))
    assert logged_fit(tmp_path, version) == 1


# Objects among the hyper-parameters.


@dataclasses.dataclass
class Config:
    width: int = 4


CONFIGS = [
    argparse.Namespace(width=4),
    Path("data/train"),
    OmegaConf.create({"width": 4, "layers": [1, {"heads": 2}]}),
    Config(),
]


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"weights_only": False}, marks=needs("lightning>=2.6"))]
)
@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: type(config).__name__)
def test_objects_stop_neither_a_resume_nor_a_rollback(config, options, tmp_path, said):
    data = loader(DATA[:4] + [torch.full((8, 4), 1e30)] * 6)
    for steps in (4, 10):
        guard = LastGood(tmp_path, resume=True, every_n_train_steps=2, diagnose=False)
        module = Fitted(config=config)
        trainer(guard, max_steps=steps).fit(module, data, **options)
    assert (module.steps, module.hparams.config) == (6, config)
    assert lastgood.incidents(tmp_path)[-1].restored_step == 2
    assert not said("Could not") + said("weights_only")


def touch(path):
    path.touch()


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return touch, (self.path,)

    def __deepcopy__(self, memo):
        return self


def test_a_resume_runs_no_pickled_code(tmp_path):
    class Keeps(pl.Callback):
        def state_dict(self):
            return {"object": Touches(tmp_path / "ran")}

    for steps in (2, 3):
        module = Fitted(config=Touches(tmp_path / "ran"))
        fit(module, DATA, LastGood(tmp_path / "a", resume=True), max_steps=steps)
    assert module.steps == 1
    with pytest.raises(ValueError, match=r"could not be resumed.*test_overrides\.touch"):
        fit(Fitted(), DATA, LastGood(tmp_path / "refused"), Keeps(), max_steps=2)
    late = At("on_train_batch_start", 1, lambda trainer: trainer.callbacks.append(Keeps()))
    fit(Fitted(), DATA, LastGood(tmp_path / "b"), late, max_steps=2)
    with pytest.raises(pickle.UnpicklingError):
        fit(Fitted(), DATA, LastGood(tmp_path / "b", resume=True), Keeps(), max_steps=3)
    assert not (tmp_path / "ran").exists()
