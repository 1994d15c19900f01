"""A replay inside a Trainer."""

import lightning.pytorch as L
import pytest
import torch

import lastgood
from lastgood.lightning import LastGood
from tests.lightning.support import Module, fit, state_of
from tests.lightning.test_fitting_in import Logging
from tests.lightning.test_setups import SETUPS, data_with, train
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
        calls = 0

        def on_before_backward(self, *args):
            self.calls += 1

    def run(diagnose):
        data = [(x.abs(), y) for x, y in batches()]
        data[3][0].fill_diagonal_(-9)
        folder, module, counter = tmp_path / str(diagnose), Busy(), Counter()
        options = {"logger": L.loggers.CSVLogger(folder), "log_every_n_steps": 1}
        options |= {"profiler": "simple", "accumulate_grad_batches": window}
        made = fit(module, data, LastGood(folder, diagnose=diagnose), counter, **options)
        logged = next(folder.rglob("metrics.csv")).read_text()
        counts = module.outputs, module.calls, counter.calls, made.global_step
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
        "  hint     sqrt has an infinite slope at 0. Add a small epsilon to its argument." in lines
    )
