"""What `on_train_batch_end` does to the state, behind the verdict and the Trainer's saves."""

import copy
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch

import lastgood
from lastgood.lightning import LastGood
from tests.lightning.support import At, Module, fit, state_of
from tests.torch.support import assert_same, batches, without


class Teacher(L.Callback):
    """No name shows that it keeps an average."""

    def __init__(self, as_module):
        self.as_module, self.seen = as_module, 0

    def on_train_start(self, trainer, module):
        self.slow = copy.deepcopy(module.net if self.as_module else [*module.net.parameters()])

    def weights(self):
        return [*(self.slow.parameters() if self.as_module else self.slow)]

    def on_train_batch_end(self, trainer, module, *args):
        self.seen += 1
        for mean, weight in zip(self.weights(), module.net.parameters(), strict=True):
            mean.data.lerp_(weight.data, 1 / (self.seen + 1))


class Records(L.Callback):
    def __init__(self):
        self.history, self.seen = [], 0

    def on_train_batch_end(self, trainer, module, *args):
        self.history.append(copy.deepcopy(module.state_dict()))
        if self.seen in (0, 4):
            self.target = self.history[-1]
        self.seen += 1


@pytest.mark.parametrize("as_module", [False, True])
def test_a_skip_holds_an_average_of_any_name_and_no_record(as_module, tmp_path):
    guarded, twin, records = Teacher(as_module), Teacher(as_module), Records()
    fit(Module(), batches(bad=[1, 4]), LastGood(tmp_path), guarded, records)
    fit(Module(), without(batches(), [1, 4]), twin)
    assert_same(guarded.weights(), twin.weights())
    assert (len(records.history), records.seen) == (8, 8)
    assert records.target is records.history[4]


def test_a_checkpoint_from_ahead_of_the_modules_hook_is_no_resume_point(tmp_path, said):
    class Decays(Module):
        def on_train_batch_end(self, *args):
            self.net[0].bias.data *= 0.9

    saver = L.callbacks.ModelCheckpoint(tmp_path / "own", every_n_train_steps=3)
    found = []
    look = At("on_train_batch_start", 4, lambda _: found.append(lastgood.latest(tmp_path)))
    unbroken = fit(Decays(), batches(), LastGood(tmp_path), saver, look)
    assert len(said("after a callback has saved it")) == 1
    resumed = fit(Decays(), batches(), LastGood(tmp_path / "b"), ckpt_path=found[0])
    assert_same(state_of(resumed), state_of(unbroken))


def test_a_checkpoint_from_a_validation_steps_the_plateau_scheduler_behind_it(tmp_path):
    class Plateau(Module):
        def validation_step(self, batch, batch_idx):
            self.log("val", self.loss(batch), batch_size=6)

        def configure_optimizers(self):
            optimizer = self.optimizer()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            each_validation = {"interval": "step", "frequency": 2, "monitor": "val"}
            return [optimizer], [{"scheduler": plateau, **each_validation}]

    options = {"val": batches(1), "val_check_interval": 2}
    saver = L.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    unbroken = fit(Plateau(), batches(4), LastGood(tmp_path), saver, **options)
    options["ckpt_path"] = tmp_path / "step=2.ckpt"
    resumed = fit(Plateau(), batches(4), LastGood(tmp_path / "b"), **options)
    assert_same(state_of(resumed), state_of(unbroken))


def test_a_checkpoint_from_a_rejected_steps_hooks_has_nothing_of_that_step(tmp_path):
    class Logs(Module):
        def __init__(self):
            super().__init__()
            self.teacher = copy.deepcopy(self.net[0]).requires_grad_(False)

        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log("loss", loss, on_epoch=True, batch_size=6)
            return loss

    class Moves(L.Callback):
        def on_train_batch_end(self, trainer, module, *args):
            module.teacher.bias.data.lerp_(module.net[0].bias.data, 0.1)

    data = batches(bad=[4])
    saver = L.callbacks.ModelCheckpoint(tmp_path, "own", every_n_train_steps=5)
    logger = L.loggers.CSVLogger(tmp_path)
    options = {"logger": logger, "log_every_n_steps": 1}
    unbroken = fit(Logs(), data, LastGood(tmp_path), Moves(), saver, **options)
    resumed = fit(Logs(), data, LastGood(tmp_path / "b"), Moves(), ckpt_path=tmp_path / "own.ckpt")
    assert_same(state_of(resumed), state_of(unbroken))
    assert resumed.callback_metrics["loss_epoch"] == unbroken.callback_metrics["loss_epoch"]
    assert "nan" in Path(logger.log_dir, "metrics.csv").read_text()
