"""The callback among a Trainer's other parts."""

import copy
import csv
import gc
import math
import sys
import threading
import weakref

import lightning.pytorch as L
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, TensorDataset

import lastgood
from lastgood import Policy
from lastgood.lightning import LastGood
from tests.lightning.support import At, Module, Regression, fit, loader, state_of, trainer
from tests.support import DEVICE, actions, python, saved_steps
from tests.torch.support import assert_same, batches, without
from tests.versions import needs


class Logging(Regression):
    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanSquaredError()
        self.rank = torchmetrics.SpearmanCorrCoef()  # keeps lists

    def training_step(self, batch, batch_idx):
        output = self.net(batch[0])
        loss = (output - batch[1]).square().mean()
        self.mean(output, batch[1])
        self.rank.update(output[:, 0].detach(), batch[1][:, 0])
        self.log_dict({"mse": self.mean, "rank": self.rank}, on_step=False, on_epoch=True)
        self.log("loss", loss, on_epoch=True, batch_size=6)
        self.log("last", loss)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("late", outputs["loss"], on_step=False, on_epoch=True, batch_size=6)

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch), batch_size=6)


@pytest.mark.slow
@pytest.mark.parametrize(("bad", "window"), [(0, 1), (3, 1), (7, 1), (4, 2)])
def test_metrics_leave_a_rejected_step_out_so_early_stopping_goes_on(pl, bad, window, tmp_path):
    def run(data, *guard):
        stoppers = [
            pl.callbacks.EarlyStopping(name, patience=9) for name in ("loss", "last", "mse")
        ]
        options = {"pl": pl, "max_epochs": 3, "accumulate_grad_batches": window}
        return fit(
            type("M", (Logging, pl.LightningModule), {})(), data, *stoppers, *guard, **options
        )

    guarded = run(batches(bad=[bad]), LastGood(tmp_path))
    expected = run(without(batches(), range(bad, bad + window)))
    assert guarded.current_epoch == 3
    assert_same(guarded.callback_metrics, expected.callback_metrics)


def test_validation_within_a_bad_window_sees_clean_buffers(tmp_path):
    seen = []
    record = At(
        "on_validation_end", 1, lambda trainer: seen.append(trainer.callback_metrics["val"])
    )
    options = {"accumulate_grad_batches": 4, "val_check_interval": 2, "val": batches(1)}
    fit(
        type("M", (Logging, L.LightningModule), {})(),
        batches(bad=[1]),
        LastGood(tmp_path),
        record,
        **options,
    )
    assert seen[0].isfinite()


def test_an_epoch_scheduler_still_steps_after_a_bad_last_batch(tmp_path):
    class PerEpoch(Module):
        def configure_optimizers(self):
            (optimizer,), per_step = super().configure_optimizers()
            return [optimizer], [*per_step, torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    guarded = fit(PerEpoch(), batches(bad=[7]), LastGood(tmp_path), max_epochs=2)
    assert_same(state_of(guarded), state_of(fit(PerEpoch(), batches()[:7], max_epochs=2)))


def test_other_callbacks_see_the_flag_and_the_real_loss(tmp_path):
    guard, seen = LastGood(tmp_path), []

    class Observer(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *args):
            seen.append((guard.step, bool(guard.last_incident), bool(outputs["loss"].isnan())))

    made = fit(Module(), batches(3, bad=[1]), Observer(), guard)
    assert seen == [(1, False, False), (2, True, True), (3, False, False)]
    assert made.global_step == 3


@pytest.mark.parametrize(
    "bar",
    [
        L.callbacks.TQDMProgressBar,
        pytest.param(L.callbacks.RichProgressBar, marks=needs("lightning>=2.6")),
    ],
)
def test_counters_reach_the_loggers_and_the_progress_bar(bar, tmp_path):
    logger, bar = L.loggers.CSVLogger(tmp_path), bar()
    options = {"logger": logger, "enable_progress_bar": True, "log_every_n_steps": 50}
    made = fit(Module(), batches(bad=[2, 5]), LastGood(tmp_path), bar, **options)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = [(row["step"], row["lastgood/skips"]) for row in csv.DictReader(file)]
    assert rows == [("0", "0"), ("2", "1"), ("5", "2")]
    assert bar.get_metrics(made, made.model)["skips"] == 2


class FromYaml(Module):
    def train_dataloader(self):
        return loader(batches(bad=[2]))


def test_the_callback_and_its_policy_come_from_yaml(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text(f"""
trainer:
  max_epochs: 1
  accelerator: cpu
  logger: false
  plugins: [lightning.pytorch.plugins.environments.LightningEnvironment]
  callbacks:
    - class_path: lastgood.lightning.LastGood
      init_args:
        dirpath: {tmp_path}/run
        resume: true
        ignore: ["cache.*"]
        policy: {{max_skips: 0, max_rollbacks: 0}}
""")
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", str(tmp_path / "config.yaml")])
    with pytest.raises(lastgood.TrainingHalted):
        LightningCLI(FromYaml, save_config_kwargs={"overwrite": True})
    assert LightningCLI(FromYaml, save_config_kwargs={"overwrite": True}).trainer.global_step == 8
    assert actions(tmp_path / "run") == [(2, "halt")]


class Tunable(Module):
    lr, batch_size = 0.01, 4

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)

    def train_dataloader(self):
        return DataLoader(
            TensorDataset(*map(torch.cat, zip(*batches(), strict=True))), self.batch_size
        )


@pytest.mark.slow
def test_the_tuners_trials_are_not_part_of_the_run(tmp_path, said):
    def run(*guard):
        module, made = Tunable(), trainer(*guard, max_epochs=2)
        Tuner(made).lr_find(module, max_lr=1e30, num_training=30, early_stop_threshold=None)
        module.lr = 0.01
        Tuner(made).scale_batch_size(module, max_trials=2)
        assert lastgood.latest(tmp_path) is None
        made.fit(module)
        return made

    expected, guard = run(), LastGood(tmp_path)
    assert_same(state_of(run(guard)), state_of(expected))
    assert (guard.step, said()) == (expected.global_step, [])


def test_a_dry_run_is_guarded_and_leaves_the_folder_alone(tmp_path, said):
    fit(Module(), batches(), LastGood(tmp_path))
    files = set(tmp_path.rglob("*"))
    dry = fit(Module(), batches(bad=[1]), LastGood(tmp_path, resume=True), fast_dev_run=3)
    assert_same(state_of(dry), state_of(fit(Module(), without(batches(3), [1]))))
    assert set(tmp_path.rglob("*")) == files
    assert len(said()) == 1


def test_a_second_fit_goes_on_with_the_run(tmp_path, said):
    def run(data, *guard):
        module, made = Module(), trainer(*guard)
        made.fit(module, loader(data))
        made.fit_loop.max_epochs = 2
        made.fit(module, loader(data))
        return state_of(made)

    assert_same(run(batches(bad=[3]), LastGood(tmp_path)), run(without(batches(), [3])))
    assert actions(tmp_path) == [(3, "skip"), (11, "skip")]
    assert len(said()) == 2


def test_a_new_model_in_a_used_folder_starts_a_new_run_beside_the_old(tmp_path, said):
    guard = LastGood(tmp_path)
    fit(Module(), batches(bad=[3]), guard)
    old = lastgood.latest(tmp_path)
    fit(Module(), batches(2), guard)
    assert (actions(tmp_path), saved_steps(tmp_path)) == ([], [4, 8, 2])
    assert lastgood.latest(tmp_path) != old
    assert len(said("already holds a run")) == 1


def test_evaluating_a_checkpoint_starts_no_run(tmp_path):
    module, guard = type("M", (Logging, L.LightningModule), {})(), LastGood(tmp_path)
    made = fit(module, batches(), guard, val=batches(1))
    made.validate(module, loader(batches(1)), ckpt_path=lastgood.latest(tmp_path), verbose=False)
    assert (guard.step, saved_steps(tmp_path)) == (8, [8])


def test_it_works_off_the_main_thread_and_in_a_copy(tmp_path):
    guard = copy.deepcopy(LastGood(tmp_path))
    thread = threading.Thread(target=fit, args=(Module(), batches(bad=[1]), guard))
    thread.start()
    thread.join()
    assert actions(tmp_path) == [(1, "skip")]


def test_a_finished_run_leaves_nothing_behind(tmp_path):
    made = fit(Module(), batches(), LastGood(tmp_path))
    assert "advance" not in vars(made.fit_loop.epoch_loop)
    module = weakref.ref(made.model)
    del made
    gc.collect()
    assert module() is None


@pytest.mark.slow
def test_the_checkpoint_opens_without_this_package(tmp_path):
    fit(Module(), batches(bad=[2]), LastGood(tmp_path))
    code = """
        import sys, torch
        sys.modules["lastgood"] = None
        print(torch.load(sys.argv[1], weights_only=True)["global_step"])
    """
    assert python(code, lastgood.latest(tmp_path)).strip() == "8"


def test_nan_in_the_starting_weights_fails_before_the_first_step(tmp_path):
    module = Module()
    module.net[4].bias.data.fill_(math.nan)
    with pytest.raises(ValueError, match=r"net\.4\.bias \(1 NaN\)"):
        fit(module, batches(), LastGood(tmp_path), At("on_train_batch_start", 0, pytest.fail))
    assert not list(tmp_path.glob("run-*"))


def test_an_ignored_tensor_may_hold_nan(tmp_path):
    module = Module()
    module.register_buffer("cache", torch.full((2,), math.nan))
    fit(
        module,
        batches(),
        LastGood(tmp_path, ignore=["cache"]),
        L.callbacks.ModelCheckpoint(tmp_path),
    )
    assert (actions(tmp_path), len(list(tmp_path.rglob("*.ckpt")))) == ([], 2)


def test_an_unwritable_folder_fails_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="cannot write checkpoints"):
        fit(Module(), batches(), LastGood(tmp_path / "file" / "run"))


def test_an_exception_from_on_incident_propagates(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(Module(), batches(bad=[2]), LastGood(tmp_path, on_incident=lambda incident: 1 / 0))
    assert (actions(tmp_path), saved_steps(tmp_path)) == ([(2, "skip")], [3])


def test_what_cannot_be_protected_is_refused_at_the_start(tmp_path):
    class DeepSpeedStrategy(L.strategies.SingleDeviceStrategy):
        pass

    with pytest.raises(NotImplementedError, match="DeepSpeedStrategy"):
        fit(Module(), batches(), LastGood(tmp_path), strategy=DeepSpeedStrategy(DEVICE))
    with pytest.raises(RuntimeError, match="more than one stateful callback"):
        fit(Module(), batches(), LastGood(tmp_path), LastGood(tmp_path, policy=Policy.halt()))
    several = trainer(LastGood(tmp_path), devices=2, strategy="ddp", accelerator="cpu")
    with pytest.raises(NotImplementedError, match="could not agree"):
        several.callbacks[0].setup(several, Module(), "fit")


def test_what_the_module_sets_up_late_is_part_of_the_starting_state(tmp_path):
    class Late(Module):
        def on_train_epoch_start(self):
            self.register_buffer("mask", torch.tensor([0.0, -math.inf]))
            self.net[4].bias.data.fill_(7.0)

    module, data = Late(), batches(2)
    data[1][1].mul_(1e30)
    fit(module, data, LastGood(tmp_path, policy=Policy(max_skips=0)))
    assert (actions(tmp_path), module.net[4].bias.item()) == ([(1, "rollback")], 7.0)


KINDS = [
    *(np.int64, np.float32, np.bool_, np.array, torch.tensor),
    lambda value: {value, 5},
    lambda value: np.array([5, value]),
    lambda value: torch.full((100,), value),
    lambda value: [64] * (value + 1),
    lambda value: (torch.nn.ReLU, torch.nn.GELU)[value],
]


@pytest.mark.parametrize("kind", KINDS)
def test_trials_that_differ_in_an_arrays_element_do_not_resume_each_other(kind, tmp_path):
    def steps_made(value):
        module = Module()
        module.save_hyperparameters({"option": kind(value)})
        counter = At("on_train_batch_end", -1, None)
        fit(module, batches(2), LastGood(resume=True), counter, default_root_dir=tmp_path)
        return counter.calls

    assert [steps_made(value) for value in (0, 1, 0)] == [2, 2, 0]
