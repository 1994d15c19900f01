"""The Trainer's own saves: never corrupt, never at the cost of a good file, and crash-safe."""

import copy
import os
import pickle
import signal
import stat
import time

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

import lastgood
from lastgood import Policy
from lastgood.lightning import LastGood
from tests.lightning.support import (
    At,
    Crash,
    Module,
    crash,
    fit,
    is_finite_file,
    poison,
    state_of,
)
from tests.support import DEVICE, actions, python
from tests.torch.support import assert_same, batches, is_finite
from tests.versions import has, needs


class Improving(Module):
    def training_step(self, batch, batch_idx):
        self.log("score", -float(batch_idx))
        return self.loss(batch)


SAVERS = {
    "newest": {},
    "top_k": {"monitor": "score", "save_top_k": 2},
    "last": {"save_last": True},
    "link": {"save_last": "link"},
    "weights_only": {"save_weights_only": True, "save_last": True},
}
if has("lightning>=2.6"):
    SAVERS["on_exception"] = {"save_on_exception": True, "save_last": True}


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("name", SAVERS)
def test_a_refused_save_leaves_the_good_files_and_the_callback_as_they_were(
    name, background, tmp_path
):
    saver = ModelCheckpoint(tmp_path / "own", every_n_train_steps=1, **SAVERS[name])
    (tmp_path / "own").mkdir()  # or Lightning links before its background save has made it
    before = []

    def spoil_and_remember(trainer):
        before.append(copy.deepcopy(saver.state_dict()))
        poison(trainer)

    callbacks = At("on_train_batch_end", 3, spoil_and_remember), At("on_train_epoch_end", 0, crash)
    plugins = [AsyncCheckpointIO()] * background
    with pytest.raises(Crash):
        fit(Improving(), batches(4), LastGood(tmp_path), saver, *callbacks, plugins=plugins)
    files = list(tmp_path.glob("own/*"))
    assert files and all(map(is_finite_file, files))
    assert "step=3" in saver.best_model_path and os.path.exists(saver.best_model_path)
    assert_same(saver.state_dict(), before[0])
    assert set(actions(tmp_path)) == {(3, "refuse_save")}


def test_saving_goes_on_once_the_state_is_mended(tmp_path):
    saver = ModelCheckpoint(tmp_path / "own", every_n_train_steps=1)
    fit(Module(), batches(), LastGood(tmp_path), saver, At("on_train_batch_end", 3, poison))
    assert actions(tmp_path) == [(3, "refuse_save"), (4, "rollback")]
    assert os.listdir(tmp_path / "own") == ["epoch=0-step=8.ckpt"]


def test_a_hand_made_rotation_keeps_its_old_file(tmp_path):
    class Rotate(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            trainer.save_checkpoint(tmp_path / f"{index}.ckpt")
            trainer.strategy.remove_checkpoint(tmp_path / f"{index - 1}.ckpt")

    fit(Module(), batches(3), LastGood(tmp_path), At("on_train_batch_end", 2, poison), Rotate())
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["1.ckpt"]


def test_a_failed_background_save_costs_no_file(tmp_path):
    class Slow(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            time.sleep(0.1)
            if checkpoint["global_step"] > 1:
                raise OSError("disk full")
            super().save_checkpoint(checkpoint, path)

    saver = ModelCheckpoint(tmp_path / "own", every_n_train_steps=1)
    with pytest.raises(OSError, match="disk full"):
        fit(Module(), batches(2), LastGood(tmp_path), saver, plugins=[AsyncCheckpointIO(Slow())])
    assert os.listdir(tmp_path / "own") == ["epoch=0-step=1.ckpt"]


@needs("lightning>=2.6")
def test_a_save_on_exception_holds_the_state_before_the_step(tmp_path):
    savers = OnExceptionCheckpoint(tmp_path), ModelCheckpoint(tmp_path, save_on_exception=True)
    with pytest.raises(Crash):
        fit(
            Module(),
            batches(bad=[3]),
            LastGood(tmp_path),
            At("on_after_backward", 3, crash),
            *savers,
        )
    expected = state_of(fit(Module(), batches()[:3]))["model"]
    assert_same(dict(torch.load(tmp_path / "on_exception.ckpt")["state_dict"]), expected)
    assert all(map(is_finite_file, tmp_path.rglob("*.ckpt")))


def test_a_refusal_does_not_mask_the_halt(tmp_path):
    guard = LastGood(tmp_path, policy=Policy.halt())
    callbacks = guard, At("on_exception", 0, poison), OnExceptionCheckpoint(tmp_path)
    with pytest.raises(lastgood.TrainingHalted):
        fit(Module(), batches(bad=[3]), *callbacks)
    assert actions(tmp_path) == [(3, "halt"), (3, "refuse_save")]


@pytest.mark.parametrize("pickled", [False, True])
def test_the_gate_outlives_fit_and_pickles(pickled, tmp_path):
    trainer = fit(Module(), batches(), LastGood(tmp_path), ModelCheckpoint(tmp_path))
    trainer.strategy.lr_scheduler_configs.clear()  # the schedule is a lambda
    trainer = pickle.loads(pickle.dumps(trainer)) if pickled else trainer
    trainer.save_checkpoint(tmp_path / "final.ckpt")
    poison(trainer)
    with pytest.raises(ValueError, match=r"net\.0\.weight \(1 NaN\)"):
        trainer.save_checkpoint(tmp_path / "final.ckpt", weights_only=True)
    assert is_finite_file(tmp_path / "final.ckpt")
    assert actions(tmp_path) == [(7, "refuse_save")]


@needs("lightning>=2.6")
def test_healthy_infinities_are_saved(tmp_path):
    class Masked(Improving):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
            self.register_buffer("lowest", torch.full((30,), torch.finfo().min))
            self.register_buffer("best", torch.tensor(torch.inf))

        def configure_optimizers(self):
            optimizer = self.optimizer()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return [optimizer], [{"scheduler": plateau, "monitor": "score"}]

    saver = ModelCheckpoint(tmp_path / "own", monitor="score", save_top_k=9, every_n_train_steps=4)
    others = L.callbacks.EarlyStopping("score"), L.callbacks.EMAWeightAveraging(use_buffers=False)
    fit(Masked(), batches(), LastGood(tmp_path), saver, *others)
    assert (actions(tmp_path), len(os.listdir(tmp_path / "own"))) == ([], 2)


@pytest.mark.slow
def test_kill_9_in_mid_write_leaves_the_old_file_whole(tmp_path):
    code = """
        import os, signal, sys, torch
        from tests.lightning.test_gate import LastGood, Module, batches, fit
        trainer = fit(Module(), batches(), LastGood(sys.argv[1]))
        trainer.save_checkpoint(sys.argv[1] + "/own.ckpt")
        def die(checkpoint, file):
            file.write(b"half"), file.flush(), os.kill(os.getpid(), signal.SIGKILL)
        torch.save = die
        trainer.save_checkpoint(sys.argv[1] + "/own.ckpt")
    """
    python(code, tmp_path, returncode=-signal.SIGKILL)
    assert [is_finite_file(path) for path in tmp_path.glob("*.ckpt")] == [True]


def test_a_write_that_fails_is_an_error_and_files_get_the_usual_mode(tmp_path, monkeypatch):
    def deny(*args):
        raise PermissionError

    saver = ModelCheckpoint(tmp_path / "own", every_n_train_steps=1)
    lose_permission = At(
        "on_train_batch_end", 1, lambda _: monkeypatch.setattr(os, "replace", deny)
    )
    with pytest.raises(PermissionError):
        fit(Module(), batches(), LastGood(tmp_path), saver, lose_permission)
    (kept,) = tmp_path.glob("own/*")
    (tmp_path / "usual").touch()
    assert stat.S_IMODE(kept.stat().st_mode) == stat.S_IMODE((tmp_path / "usual").stat().st_mode)


class Keeps(L.Callback):
    """Puts what `make(module)` gives into each checkpoint."""

    def __init__(self, make):
        self.make = make

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["kept"] = self.make(module)


def test_nan_in_logs_and_scores_costs_no_checkpoint(tmp_path):
    class Logs(Module):
        def get_extra_state(self):
            return torch.tensor([torch.nan])

    def logs(module):
        step = module.global_step
        return {
            "history": torch.arange(8.0).where(torch.arange(8) < step, torch.nan).numpy(),
            "by_class": torch.tensor([0.5, torch.nan if step > 1 else 0.0]),
            "losses": torch.tensor([1.0, 1.0, 1.0, torch.nan][:step]),
        }

    saver = ModelCheckpoint(tmp_path / "own", every_n_train_steps=1, save_top_k=-1)
    fit(Logs(), batches(4, bad=[3]), LastGood(tmp_path), Keeps(logs), saver)
    assert actions(tmp_path) == [(3, "skip")]
    assert len(os.listdir(tmp_path / "own")) == 4
    assert "step-4" in lastgood.latest(tmp_path)


def test_a_spoilt_copy_of_some_weights_is_refused(tmp_path):
    def average(module):
        weight, bias = module.net[0].parameters()
        return [weight.detach(), bias.detach() * (torch.nan if module.global_step == 2 else 1)]

    saver = ModelCheckpoint(tmp_path / "own", every_n_train_steps=1)
    fit(Module(), batches(3), LastGood(tmp_path), Keeps(average), saver)
    assert actions(tmp_path) == [(1, "refuse_save")]


def test_a_statistic_that_a_bad_batch_has_spoilt_is_refused(tmp_path):
    class Centres(L.Callback):
        mean = torch.zeros(4, device=DEVICE)

        def on_train_batch_start(self, trainer, module, batch, index):
            self.mean = self.mean.lerp(batch[0].mean(0), 0.1)
            batch[0].sub_(self.mean)

        def state_dict(self):
            return {"mean": self.mean}

    saver = ModelCheckpoint(tmp_path / "own", every_n_train_steps=1)
    fit(Module(), batches(4, bad=[2]), LastGood(tmp_path), Centres(), saver)
    assert os.listdir(tmp_path / "own") == ["epoch=0-step=2.ckpt"]
    assert all(
        is_finite(torch.load(p)["callbacks"][Centres().state_key]) for p in tmp_path.rglob("*.ckpt")
    )
