"""A replay inside a Trainer."""

import math

import lightning.pytorch as L
import pytest
import torch
from torch.utils.data import DataLoader

import lastgood
from lastgood.lightning import LastGood
from lastgood.torch import rerun
from tests.lightning.support import Module, fit, state_of, trainer
from tests.lightning.test_fitting_in import Logging
from tests.lightning.test_setups import SETUPS, data_with, train
from tests.support import unseen
from tests.torch.support import assert_same, batches


@pytest.mark.slow
@pytest.mark.parametrize("name", SETUPS)
def test_every_set_up_is_diagnosed(name, tmp_path):
    expected = {
        "input": ("input", None, (2,)),
        "loss": ("forward", 'return loss + math.nan if batch[2] == "loss" else loss', None),
        "gradient": ("backward", "gradient.view(-1)[0] = value", None),
    }
    for fault in SETUPS[name].faults:
        train(L, SETUPS[name], data_with(fault, 4), LastGood(tmp_path / fault))
        incident = lastgood.incidents(tmp_path / fault)[0]
        assert incident.diagnosis is None
        assert (incident.origin.phase, incident.origin.source, incident.origin.rows) == expected[
            fault
        ]


@pytest.mark.parametrize("window", [1, 2])
def test_a_replay_leaves_no_trace_in_state_logs_metrics_or_hooks(window, tmp_path):
    class Busy(Logging, L.LightningModule):
        dropout = 0.5

        def __init__(self):
            super().__init__()
            self.outputs, self.calls = [], 0

        def training_step(self, batch, batch_idx):
            self.outputs.append(batch_idx)
            self.calls += 1
            self.logger.log_metrics({"direct": batch_idx}, self.global_step)
            return super().training_step((batch[0].sqrt(), batch[1]), batch_idx)

    class Counter(L.Callback):
        def __init__(self):
            self.seen = unseen(calls=0)

        def on_before_backward(self, *args):
            self.seen.calls += 1

    def run(diagnose):
        data = [(x.abs(), y) for x, y in batches()]
        data[3][0].fill_diagonal_(-9)
        folder, module, counter = tmp_path / str(diagnose), Busy(), Counter()
        options = {"logger": L.loggers.CSVLogger(folder), "log_every_n_steps": 1}
        options |= {"profiler": "simple", "accumulate_grad_batches": window}
        made = fit(module, data, LastGood(folder, diagnose=diagnose), counter, **options)
        logged = next(folder.rglob("metrics.csv")).read_text()
        counts = module.outputs, module.calls, counter.seen.calls, made.global_step
        return state_of(made), made.callback_metrics, logged, counts, torch.get_rng_state()

    assert_same(run(True), run(False))
    assert lastgood.incidents(tmp_path / "True")[0].origin.rows == (0, 1, 2, 3)


def test_a_step_that_depends_on_the_global_step_is_replayed_at_that_step(tmp_path):
    class Scheduled(Module):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) / (3 - self.global_step)

    fit(Scheduled(), batches(), LastGood(tmp_path))
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.origin.op, incident.origin.hint[:18]) == ("div", "A division by zero")


def test_the_halt_message(tmp_path):
    class Norm(torch.nn.Module):
        def forward(self, x):
            scale = torch.sqrt(x.var(-1, keepdim=True))
            return x * scale

    module, data = Module(), batches()
    module.net = torch.nn.Sequential(
        torch.nn.Linear(4, 4, bias=False), Norm(), torch.nn.Linear(4, 1)
    )
    data[2][0][[1, 4]] = 0
    with pytest.raises(lastgood.TrainingHalted) as halt:
        fit(module, data, LastGood(tmp_path, policy=lastgood.Policy.halt()))
    lines = str(halt.value).splitlines()
    line = Norm.forward.__code__.co_firstlineno + 1
    assert lines[2:4] == [
        f"  origin   backward of sqrt, in net.1 (test_diagnosis.py:{line})",
        "           scale = torch.sqrt(x.var(-1, keepdim=True))",
    ]
    assert "  rows     1, 4" in lines
    assert (
        "  hint     sqrt has an infinite slope at 0: add a small epsilon to its argument." in lines
    )
    assert (
        "  tested   The step is finite with the argument kept 1e-06 off that point, or without the "
        "rows named; it still fails from the weights of step 0."
    ) in lines


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Linear(2, 1)

    def training_step(self, batch, batch_idx):
        loss = self.net(batch).float().mean() * 1e-3
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def samples(value=-1.0):
    data = torch.arange(1.0, 49).view(24, 2)
    data[13, 0] = value
    return data


def origins(folder, module, data, *callbacks, diagnose=True, **options):
    guard = LastGood(folder, policy=lastgood.Policy(spikes=False), diagnose=diagnose)
    trainer(guard, *callbacks, **{"max_epochs": 2} | options).fit(module, data)
    return [incident.origin for incident in lastgood.incidents(folder)]


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:.*persistent_workers")
@pytest.mark.parametrize(("workers", "window"), [(0, 1), (0, 2), (2, 1)])
def test_a_bad_sample_has_one_index_in_every_epoch(workers, window, tmp_path):
    class Logarithmic(Plain):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch.log(), batch_idx)

    data = DataLoader(samples(), 4, shuffle=True, num_workers=workers)
    found = origins(tmp_path, Logarithmic(), data, accumulate_grad_batches=window)
    assert [origin.samples for origin in found] == [(13,)] * 2
    assert rerun(Logarithmic(), lastgood.incidents(tmp_path)[0]).isnan()


@pytest.mark.parametrize("copied", [True, False])
def test_a_transfer_hook_is_traced_from_the_loaders_batch(copied, tmp_path, monkeypatch):
    if not copied:
        monkeypatch.setattr("lastgood.lightning.window.SMALL_BYTES", 0)

    class Data(L.LightningDataModule):
        calls = 0

        def train_dataloader(self):
            return DataLoader(samples(), 4, shuffle=True)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.calls += 1
            mixed = batch[torch.randperm(len(batch))].sqrt()
            return mixed - mixed.mean()

    data = Data()
    found = origins(tmp_path, Plain(), data)
    assert [(o.phase, o.op, o.samples) for o in found] == [("forward", "sqrt", (13,))] * 2
    assert data.calls == 12


def test_a_nan_that_a_hook_only_spreads_is_the_datas(tmp_path):
    class Centred(Plain):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch.sub_(batch.mean())

    (origin,) = origins(tmp_path, Centred(), DataLoader(samples(math.nan), 4), max_epochs=1)
    assert (origin.phase, origin.rows, origin.samples) == ("input", (1,), (13,))


def test_a_callback_that_edits_the_batch_is_traced(tmp_path):
    class Compress(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            batch.log_()

    (origin,) = origins(tmp_path, Plain(), DataLoader(samples(), 4), Compress(), max_epochs=1)
    assert (origin.op, origin.source, origin.rows) == ("log", "batch.log_()", (1,))


def test_a_hook_that_cannot_be_replayed_is_still_not_taken_for_the_data(tmp_path):
    glitches = iter([1.0, math.nan])

    class Glitching(Plain):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch * next(glitches, 1.0)

    (origin,) = origins(tmp_path, Glitching(), DataLoader(samples(), 4))
    assert "a hook ahead of the step has made this" in origin.hint


def test_a_callback_that_edits_gradients_is_traced_and_left_as_it_was(tmp_path):
    class Rescale(L.Callback):
        def __init__(self):
            self.steps = []

        def on_after_backward(self, trainer, module):
            self.steps.append(trainer.global_step)
            self.log("steps", float(len(self.steps)))
            module.net.bias.grad /= 2 - trainer.global_step

    callback = Rescale()
    (origin,) = origins(tmp_path, Plain(), DataLoader(samples(), 4), callback, max_epochs=1)
    assert (origin.op, origin.source) == ("div", "module.net.bias.grad /= 2 - trainer.global_step")
    assert callback.steps == list(range(6))
