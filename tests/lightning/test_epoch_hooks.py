"""What an epoch's first and last hooks do is neither lost nor repeated by a resume."""

import csv
from collections import Counter, defaultdict

import lightning.pytorch as L
import pytest
import torch
import torchmetrics

from lastgood.lightning import LastGood
from tests.lightning.support import At, Crash, Module, crash, fit, state_of
from tests.support import DEVICE
from tests.torch.support import assert_same, batches
from tests.versions import needs


def run(model, *callbacks, **options):
    return fit(model(), batches(4), *callbacks, max_epochs=3, **options)


def resume(model, folder, hook, count, callbacks=list, **options):
    with pytest.raises(Crash):
        run(model, *callbacks(), LastGood(folder), At(hook, count, crash), **options)
    return run(model, *callbacks(), LastGood(folder, resume=True), **options)


class SetsUpEachEpoch(Module):
    def on_train_epoch_start(self):
        self.factor = self.current_epoch + 1
        self.net[0].requires_grad_(self.current_epoch != 1)

    def training_step(self, batch, batch_idx):
        return self.factor * self.loss(batch)


class ChangesItsState(Module):
    epochs = 0

    def on_train_epoch_start(self):
        self.epochs += 1
        self.net[4].weight.data *= 0.9
        self.net[1].reset_running_stats()
        self.lr_schedulers().step()

    def training_step(self, batch, batch_idx):
        return self.epochs * self.loss(batch)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs"] = self.epochs

    def on_load_checkpoint(self, checkpoint):
        self.epochs = checkpoint["epochs"]


class RenewsItsOptimizer(Module):
    def on_train_epoch_start(self):
        self.trainer.strategy.setup_optimizers(self.trainer)


@pytest.mark.parametrize("model", [SetsUpEachEpoch, ChangesItsState, RenewsItsOptimizer])
def test_a_resumed_epoch_is_set_up_as_it_was(model, tmp_path, said):
    resumed = resume(model, tmp_path, "on_train_batch_end", 5)
    assert_same(state_of(resumed), state_of(run(model)))
    assert not said("may not be exact")


def test_a_resumed_epoch_keeps_its_scheduled_accumulation(tmp_path):
    def callbacks():
        return [L.callbacks.GradientAccumulationScheduler({1: 2})]

    resumed = resume(Module, tmp_path, "on_train_batch_end", 5, callbacks)
    assert_same(state_of(resumed), state_of(run(Module, *callbacks())))


@needs("lightning>=2.5")  # an older one calls the hook again by itself
def test_a_hook_that_cannot_run_twice_does_not_end_the_resume(tmp_path, said):
    class Once(Module):
        def on_train_epoch_start(self):
            (tmp_path / f"epoch-{self.current_epoch}").mkdir()

    resumed = resume(Once, tmp_path / "run", "on_train_batch_end", 5)
    assert_same(state_of(resumed), state_of(run(Module)))
    assert len(said("on_train_epoch_start has raised")) == 1


class Logs(Module):
    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.mean(loss)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        self.log("loss", loss, on_epoch=True, batch_size=6)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        return loss

    def validation_step(self, batch, batch_idx):
        pass


def test_an_epoch_that_is_resumed_at_its_end_logs_and_resets_its_metrics(tmp_path):
    def epoch_rows(logger):
        with open(f"{logger.log_dir}/metrics.csv") as file:
            rows = [row for row in csv.DictReader(file) if row["mean"]]
        return [[row[name] for name in ("step", "mean", "loss_epoch", "worst")] for row in rows]

    resumed, unbroken = (L.loggers.CSVLogger(tmp_path, name) for name in "ab")
    resume(Logs, tmp_path / "run", "on_validation_start", 1, val=batches(1), logger=resumed)
    run(Logs, val=batches(1), logger=unbroken)
    assert epoch_rows(resumed) == epoch_rows(unbroken)


class Gathers(Logs):
    width = 1

    def __init__(self):
        super().__init__()
        self.outputs, self.parts, self.means = [], defaultdict(list), []

    def on_train_epoch_start(self):
        self.total = self.count = 0

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.outputs.append(loss.expand(self.width))
        self.parts["loss"].append(loss.numpy(force=True))
        self.total += loss.item()
        self.count += 1
        return loss

    def on_train_epoch_end(self):
        mean = torch.cat(self.outputs).mean().item()
        self.means.append([mean, float(max(self.parts["loss"])), self.total / self.count])
        self.outputs.clear()
        self.parts.clear()


def test_an_epoch_that_is_resumed_at_its_end_has_the_outputs_of_its_steps(tmp_path):
    resumed = resume(Gathers, tmp_path, "on_validation_start", 2, val=batches(1))
    assert resumed.lightning_module.means == run(Gathers, val=batches(1)).lightning_module.means


def test_outputs_that_are_too_large_to_save_do_not_end_the_resume(tmp_path, said):
    class Wide(Gathers):
        width = 2**19

    resumed = resume(Wide, tmp_path, "on_validation_start", 2, val=batches(1))
    assert resumed.global_step == 12
    assert len(resumed.lightning_module.means) == 1  # a shortened list does not outlast its epoch
    assert len(said("only the last items")) == 1


def test_a_crash_as_an_epoch_starts_keeps_the_epochs_before(tmp_path, said):
    resumed = resume(Gathers, tmp_path, "on_train_epoch_start", 2, val=batches(1))
    assert not said("cannot be saved")
    assert "step-8" in resumed.ckpt_path
    assert_same(state_of(resumed), state_of(run(Gathers, val=batches(1))))


def test_a_crash_as_an_epoch_starts_repeats_none_of_the_trainers_saves(tmp_path):
    def callbacks():
        return [L.callbacks.ModelCheckpoint(tmp_path / "own", "{epoch}")]

    resumed = resume(Module, tmp_path / "run", "on_train_epoch_start", 2, callbacks)
    assert resumed.ckpt_path.endswith("epoch=1.ckpt")


def test_a_save_hook_that_draws_random_numbers_leaves_the_run_as_it_was(tmp_path):
    class Samples(Module):
        dropout = 0.3

        def on_save_checkpoint(self, checkpoint):
            checkpoint["example"] = torch.randn(4)

    guarded = run(Samples, LastGood(tmp_path, every_n_train_steps=2))
    assert_same(state_of(guarded), state_of(run(Samples)))


def test_a_resumed_metric_has_its_lists_on_its_device(tmp_path):
    class Ranks(Module):
        def __init__(self):
            super().__init__()
            self.rank = torchmetrics.SpearmanCorrCoef()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.rank.update(batch[0][:, 0], batch[1][:, 0])

    def move(trainer):
        trainer.lightning_module.rank.to("meta")

    def look(trainer):
        devices.extend(part.device.type for part in trainer.lightning_module.rank.preds)
        del trainer.lightning_module.rank  # which could not be moved back
        crash(trainer)

    with pytest.raises(Crash):
        run(Ranks, LastGood(tmp_path), At("on_train_batch_start", 2, crash))
    devices = []
    hooks = At("on_train_start", 0, move), At("on_train_batch_start", 0, look)
    with pytest.raises(Crash):
        fit(Ranks(), batches(4), LastGood(tmp_path, resume=True), *hooks)
    assert devices == ["meta", "meta"]


class Counts(Module):
    """It gathers nothing but single numbers."""

    def __init__(self):
        super().__init__()
        self.losses, self.counts, self.parts = [], Counter(), {"all": []}
        self.total = torch.zeros((), device=DEVICE)
        self.seen = 0

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.losses.append(loss.detach())
        self.parts["all"].append(loss.item())
        self.counts["batches"] += 1
        self.total += loss.detach()
        self.seen += 1
        return loss

    def on_train_epoch_start(self):
        self.counts["epochs"] += 1

    def on_train_epoch_end(self):
        self.report = self.losses, self.parts, dict(self.counts), self.total, self.seen
        self.losses, self.parts = [], {"all": []}


def test_an_epoch_that_is_resumed_in_its_middle_has_gathered_each_batch_once(tmp_path, said):
    resumed = resume(Counts, tmp_path / "a", "on_after_backward", 10)
    assert_same(resumed.lightning_module.report, run(Counts).lightning_module.report)
    resumed = resume(Gathers, tmp_path / "b", "on_after_backward", 10, val=batches(1))
    assert resumed.lightning_module.means == run(Gathers, val=batches(1)).lightning_module.means
    assert not said("may not be exact")


@pytest.mark.parametrize("has_data", [False, True])
def test_the_trainers_checkpoints_get_numbers_and_no_data(has_data, tmp_path, said):
    class Keeps(Counts):
        def on_train_batch_start(self, batch, batch_idx):
            self.labels = [batch[1]] * has_data

    saver = L.callbacks.ModelCheckpoint(tmp_path, "own", every_n_train_steps=10)
    unbroken = run(Keeps, LastGood(tmp_path / "a"), saver)
    resumed = run(Keeps, LastGood(tmp_path / "b"), ckpt_path=tmp_path / "own.ckpt")
    assert resumed.lightning_module.seen == (2 if has_data else unbroken.lightning_module.seen)
    assert len(said("will lack what the module had gathered")) == has_data


class HasBackbone(Module):
    dropout = 0.1

    @property
    def backbone(self):
        return self.net[:2]

    def on_train_epoch_end(self):
        self.net[3].p += 0.1

    def configure_optimizers(self):
        return torch.optim.Adam(self.net[2:].parameters())


@pytest.mark.parametrize("count", [8, 9])
def test_what_earlier_epochs_have_switched_outlasts_a_resume(count, tmp_path, said):
    def callbacks():
        return [L.callbacks.BackboneFinetuning(1, train_bn=False)]

    resumed = resume(HasBackbone, tmp_path, "on_train_batch_start", count, callbacks)
    assert_same(state_of(resumed), state_of(run(HasBackbone, *callbacks())))
    assert not said("may not be exact")


def test_a_longer_run_takes_the_last_epochs_switches_and_not_an_exports(tmp_path):
    export = At("on_train_end", 0, lambda trainer: trainer.lightning_module.freeze())
    fit(HasBackbone(), batches(4), export, LastGood(tmp_path), max_epochs=2)
    resumed = run(HasBackbone, LastGood(tmp_path, resume=True))
    assert_same(state_of(resumed), state_of(run(HasBackbone)))


@pytest.mark.parametrize(
    ("make", "count", "lacking"),
    [
        (lambda: L.callbacks.ModelPruning("l1_unstructured"), 5, "net.0.bias_orig"),
        pytest.param(
            *(lambda: L.callbacks.StochasticWeightAveraging(0.01, 2), 13, "SWALR"),
            marks=needs("torch>=2.10"),  # an older SWALR keeps a method in its state
        ),
    ],
)
def test_a_resume_names_what_lightning_does_not_bring_back(make, count, lacking, tmp_path, said):
    resume(Module, tmp_path, "on_train_batch_start", count, lambda: [make()])
    assert any(lacking in message for message in said("may not be exact"))


def test_a_crash_while_a_hook_samples_does_not_resume_in_evaluation_mode(tmp_path):
    sample = At("on_train_epoch_end", 0, lambda trainer: crash(trainer.lightning_module.freeze()))
    with pytest.raises(Crash):
        run(Module, LastGood(tmp_path), sample)
    assert_same(state_of(run(Module, LastGood(tmp_path, resume=True))), state_of(run(Module)))


def test_a_checkpoint_from_a_hook_that_samples_does_not_resume_in_evaluation_mode(tmp_path):
    def sample(trainer):
        trainer.lightning_module.eval()
        trainer.save_checkpoint(tmp_path / "own.ckpt")
        trainer.lightning_module.train()

    unbroken = run(Module, LastGood(tmp_path / "a"), At("on_train_batch_end", 5, sample))
    resumed = run(Module, LastGood(tmp_path / "b"), ckpt_path=tmp_path / "own.ckpt")
    assert_same(state_of(resumed), state_of(unbroken))


def test_an_option_that_the_program_has_changed_is_not_switched_back(tmp_path):
    class Stronger(HasBackbone):
        dropout = 0.5

    fit(HasBackbone(), batches(4), LastGood(tmp_path), max_epochs=2)
    resumed = run(Stronger, LastGood(tmp_path, resume=True))
    assert resumed.lightning_module.net[3].p == pytest.approx(0.6)


def test_a_group_that_a_callback_has_added_is_no_change_of_the_program(tmp_path, said):
    def callbacks():
        return [L.callbacks.BackboneFinetuning(1, train_bn=False)]

    with pytest.raises(Crash):
        run(HasBackbone, *callbacks(), LastGood(tmp_path), At("on_train_batch_start", 9, crash))
    resume_again = LastGood(tmp_path, resume=True), At("on_train_batch_start", 1, crash)
    with pytest.raises(Crash):
        run(HasBackbone, *callbacks(), *resume_again)
    run(HasBackbone, *callbacks(), LastGood(tmp_path, resume=True))
    assert not said("replace the program's")


def test_a_checkpoint_from_within_a_validation_gets_no_data(tmp_path):
    class Keeps(Counts):
        def on_train_batch_start(self, batch, batch_idx):
            self.labels = [torch.tensor([*b"private"], dtype=torch.uint8)]

        def validation_step(self, batch, batch_idx):
            self.trainer.save_checkpoint(tmp_path / f"{self.global_step}.ckpt")

    fit(Keeps(), batches(4), LastGood(tmp_path / "a"), val=batches(1), val_check_interval=2)
    (rank,) = torch.load(tmp_path / "2.ckpt")["callbacks"]["LastGood"]["ranks"]
    assert b"private" not in rank["position"]["logged"]


def test_a_resume_leaves_a_trained_tensor_and_a_shared_list_in_their_places(tmp_path):
    class Shares(Counts):
        def __init__(self):
            super().__init__()
            self.log_scale = torch.zeros((), device=DEVICE, requires_grad=True)
            self.buffer = []
            self.draw = self.buffer.copy

        def loss(self, batch):
            self.buffer.append(self.global_step)
            return super().loss(batch) * self.log_scale.exp()

        def optimizer(self):
            return torch.optim.SGD([self.log_scale, *self.parameters()], lr=0.01)

    module = resume(Shares, tmp_path, "on_train_batch_start", 6).lightning_module
    assert module.log_scale is module.trainer.optimizers[0].param_groups[0]["params"][0]
    assert module.draw() == [*range(12)]


def test_a_dict_that_refuses_changes_costs_no_checkpoint(tmp_path):
    class Output(dict):
        def __delitem__(self, key):
            raise TypeError("as a model's output does in transformers")

    class KeepsOutput(Counts):
        def loss(self, batch):
            self.output = Output(loss=1.0)
            return super().loss(batch)

    saver = L.callbacks.ModelCheckpoint(tmp_path, "own", every_n_train_steps=2)
    fit(KeepsOutput(), batches(3), LastGood(tmp_path / "a"), saver)
    assert (tmp_path / "own.ckpt").exists()


def test_a_resume_says_what_it_freezes_for_a_hook_that_may_be_gone(tmp_path, said):
    freeze = At(
        "on_train_epoch_start", 0, lambda t: t.lightning_module.net[0].requires_grad_(False)
    )
    fit(Module(), batches(4), LastGood(tmp_path), freeze, max_epochs=1)
    run(Module, LastGood(tmp_path, resume=True))
    (message,) = said("The resume freezes")
    assert "net.0.weight" in message
