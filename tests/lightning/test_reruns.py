"""A rerun starts from the state before the step, and leaves no trace."""

import itertools
import threading

import lightning.pytorch as L
import pytest
import torch

import lastgood
from lastgood.lightning import LastGood
from tests.lightning.python_state import Masking, Mover
from tests.lightning.support import Module, fit, loader, state_of, trainer
from tests.support import DEVICE, actions, names, unseen
from tests.torch.support import assert_same, batches


class Weighted(Module):
    """A batch's third item scales its loss. A negative one gives NaN."""

    def loss(self, batch):
        return super().loss(batch) * batch[2].sqrt() ** 2

    def optimizer(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def weighted(count, odd):
    scales = [torch.tensor(odd.get(index, 1.0), device=DEVICE) for index in range(count)]
    return [(*batch, scale) for batch, scale in zip(batches(count), scales, strict=True)]


def run_with_state(data, window, *guard):
    mover = Mover()

    class Stateful(Weighted):
        def training_step(self, batch, batch_idx):
            owners = self, self.trainer, self.trainer.datamodule, self.trainer.callbacks[0]
            shown = self.trainer.progress_bar_metrics
            shown["calls"] = shown.get("calls", 0) + 1
            return self.loss(batch) * mover.move(shown["calls"] - 1, *owners)

    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return loader(data)

    module, datamodule, callback = Stateful(), Data(), L.Callback()
    made = trainer(callback, *guard, accumulate_grad_batches=window)
    mover.equip(module, made, datamodule, callback)
    made.fit(module, datamodule=datamodule)
    return state_of(made), mover


@pytest.mark.parametrize("window", [1, 2])
def test_probes_find_the_state_of_the_step_and_change_nothing(window, tmp_path, said):
    data = weighted(45 * window, {41 * window - 1: 200.0})
    expected, unguarded = run_with_state(data, window)
    state, mover = run_with_state(data, window, LastGood(tmp_path))
    assert len(mover.rerun_calls()) >= window
    assert mover.first_found() == unguarded.first_found()
    assert_same(state, expected)
    assert (actions(tmp_path), said()) == ([], [])


@pytest.mark.parametrize("window", [1, 2])
def test_a_diagnosis_finds_the_state_of_the_step_and_changes_nothing(window, tmp_path):
    data = weighted(16, {11: -1.0})
    expected, quiet = run_with_state(data, window, LastGood(tmp_path / "quiet", diagnose=False))
    state, mover = run_with_state(data, window, LastGood(tmp_path / "run"))
    assert mover.rerun_calls() == [10, 11][-window:]
    assert mover.first_found() == quiet.first_found()
    assert_same(state, expected)
    assert lastgood.incidents(tmp_path / "run")[0].origin.op == "sqrt"


def test_a_step_that_draws_from_an_iterator_is_not_rerun(tmp_path, said):
    seen = unseen(drawn=[])

    class Drawing(Weighted):
        def training_step(self, batch, batch_idx):
            seen.drawn.append(next(self.numbers))
            return self.loss(batch)

    module = Drawing()
    module.numbers = itertools.count()
    fit(module, weighted(45, {5: -1.0, 40: 200.0}), LastGood(tmp_path))
    assert seen.drawn == list(range(45))
    assert actions(tmp_path)[0] == (5, "skip")
    assert "numbers`, an iterator" in lastgood.incidents(tmp_path)[0].diagnosis
    assert len(said("numbers`, an iterator")) == 2  # for the diagnosis, and for the probes


def test_a_callback_and_a_logger_with_threads_are_no_obstacle(tmp_path):
    class Uploader(L.Callback):
        def on_before_backward(self, trainer, module, loss):
            self.sent.append(trainer.global_step)

    class Remote(L.loggers.CSVLogger):
        pass

    callback, logger = Uploader(), Remote(tmp_path / "logs")
    callback.sent = []
    callback.worker = logger.worker = threading.Thread()
    fit(Weighted(), weighted(4, {2: -1.0}), callback, LastGood(tmp_path), logger=logger)
    assert lastgood.incidents(tmp_path)[0].origin.op == "sqrt"
    assert callback.sent == [0, 1, 2, 3]


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("when", [0, 5, "validation", "sanity check"])
def test_a_mask_that_is_built_in_forward_is_no_fault(when, window, tmp_path, said):
    class Masked(Module):
        def __init__(self):
            super().__init__()
            self.net.append(Masking())

        def training_step(self, batch, batch_idx):
            self.net[-1].wanted = batch_idx == when
            return self.loss(batch)

        def validation_step(self, batch, batch_idx):
            self.net[-1].wanted = isinstance(when, str)
            self.loss(batch)

    def run(name, *guard):
        saver = L.callbacks.ModelCheckpoint(tmp_path / name, save_top_k=-1)
        options = {"val": batches(1), "val_check_interval": 3, "accumulate_grad_batches": window}
        options["num_sanity_val_steps"] = int(when == "sanity check")
        return state_of(fit(Masked(), batches(), saver, *guard, **options))

    state = run("guarded", LastGood(tmp_path / "run"))
    assert state["model"]["net.5.mask"].isinf().any()
    assert_same(state, run("unguarded"))
    assert (actions(tmp_path / "run"), said()) == ([], [])


@pytest.mark.parametrize("window", [1, 2])
def test_a_running_variance_that_overflows_is_a_skip(window, tmp_path):
    data = batches()
    data[4][0].mul_(1e20)
    made = fit(Module(), data, LastGood(tmp_path), accumulate_grad_batches=window)
    assert actions(tmp_path) == [(4 // window, "skip")]
    assert "net.1.running_var" in names(lastgood.incidents(tmp_path)[0])
    assert made.lightning_module.net[1].running_var.isfinite().all()


@pytest.mark.parametrize("window", [1, 2])
def test_a_spike_is_skipped_under_a_fused_optimizer_with_a_scaler(window, tmp_path):
    class Fused(Weighted):
        def optimizer(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-3, fused=True)

    def run(data, *guard):
        plugin = L.plugins.MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, 4.0))
        module = Fused()
        module.net = InFullPrecision(*module.net)
        return state_of(fit(module, data, *guard, plugins=[plugin], accumulate_grad_batches=window))

    data = weighted(31 * window, {30 * window: 1e9})
    state = run(data, LastGood(tmp_path))
    assert [(i.step, i.action, i.cause) for i in lastgood.incidents(tmp_path)] == [
        (30, "skip", "spike")
    ]
    assert_same(state, run(data[:-window]))


class InFullPrecision(torch.nn.Sequential):
    """Or the spike would be an overflow, which the scaler deals with."""

    def forward(self, x):
        with torch.autocast(DEVICE, enabled=False):
            return super().forward(x)
