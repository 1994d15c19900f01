"""A resumed run ends bit for bit where an uninterrupted one does."""

import os
import random
import signal

import lightning.pytorch as L
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import lastgood
from lastgood.lightning import LastGood
from tests.lightning.support import At, Crash, Module, crash, fit, state_of, trainer
from tests.support import actions, python
from tests.torch.support import assert_same, batches
from tests.versions import has


class Noisy(Dataset):
    """Augmented from all three global generators."""

    def __init__(self, bad=None):
        self.x = torch.randn(24, 4, generator=torch.Generator().manual_seed(2))
        if bad is not None:
            self.x[bad] = float("nan")

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.rand(()) + random.random() + np.random.rand()
        return self.x[index] + 0.1 * noise, self.x[index, :1].sin()


class Plain(Noisy):
    def __getitem__(self, index):
        return self.x[index], self.x[index, :1].sin()


class OwnNoise(Plain):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + self.generator.random(), y


class Stream(IterableDataset):
    def __init__(self):
        self.data, self.at = Noisy(), 0

    def __iter__(self):
        while self.at < len(self.data):
            self.at += 1
            yield self.data[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def own_generator():
    return torch.Generator().manual_seed(5)


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "own_generator": lambda: DataLoader(Noisy(), 4, shuffle=True, generator=own_generator()),
    "own_noise": lambda: DataLoader(OwnNoise(), 4, shuffle=True),
    "workers": lambda: DataLoader(Noisy(), 4, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(Plain(), 4, True, num_workers=1, persistent_workers=True),
    "iterable": lambda: DataLoader(Stream(), 4),
    "stateful": lambda: StatefulDataLoader(Noisy(), 4, shuffle=True),
    "stateful_workers": lambda: StatefulDataLoader(Plain(), 4, shuffle=True, num_workers=1),
    "stateful_stream": lambda: StatefulDataLoader(Stream(), 4),
}


class Model(Module):
    """Its plateau scheduler and its epoch's record depend on metrics gathered before a resume."""

    dropout = 0.3

    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanMetric()
        self.register_buffer("epoch_errors", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.error.update(loss.detach())
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=4)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch) + 0.01 * torch.rand(()), batch_size=6)

    def on_train_epoch_end(self):
        self.epoch_errors += self.error.compute()
        self.error.reset()

    def configure_optimizers(self):
        (optimizer,), per_step = super().configure_optimizers()
        schedulers = torch.optim.lr_scheduler
        plateau = {"scheduler": schedulers.ReduceLROnPlateau(optimizer), "monitor": "loss"}
        return [optimizer], [*per_step, schedulers.StepLR(optimizer, 1, 0.9), plateau]


def run(data, *callbacks, seed=0, model=Model, **options):
    module = model()
    L.seed_everything(seed)
    options = {"max_epochs": 3, "val": batches(2)} | options
    return fit(module, data(), *callbacks, **options)


def assert_resumes(folder, data, path=None, **options):
    # Another seed, so that nothing is right unless the checkpoint made it so.
    path = path or lastgood.latest(folder)
    assert path is not None
    resumed = run(data, LastGood(folder), seed=99, ckpt_path=path, **options)
    expected = run(data, **options)
    assert_same(state_of(resumed), state_of(expected))
    assert resumed.global_step == expected.global_step
    assert resumed.current_epoch == expected.current_epoch


@pytest.mark.slow
@pytest.mark.parametrize("batch", [2, 6, 9, 11])
@pytest.mark.parametrize("name", LOADERS)
def test_after_a_crash_in_a_step(name, batch, tmp_path, said):
    with pytest.raises(Crash):
        run(LOADERS[name], LastGood(tmp_path), At("on_after_backward", batch, crash))
    if batch == 6:
        assert torch.load(lastgood.latest(tmp_path), weights_only=True)["global_step"] == 6
    assert_resumes(tmp_path, LOADERS[name])
    assert len(said("may not be exact")) == (name == "persistent")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shuffled", "own_generator", "stateful", "stateful_stream"])
@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate_grad_batches": 4}, {"val_check_interval": 2, "max_steps": 15}],
    ids=["plain", "accumulation", "max_steps"],
)
def test_from_every_periodic_checkpoint(name, options, tmp_path):
    run(LOADERS[name], LastGood(tmp_path / "a", every_n_train_steps=1, keep=99), **options)
    expected = state_of(run(LOADERS[name], **options))
    paths = sorted(tmp_path.glob("a/*/*/*.ckpt"))
    assert len(paths) >= 6
    for index, path in enumerate(paths[:-1][:13]):
        guard = LastGood(tmp_path / str(index))
        resumed = run(LOADERS[name], guard, seed=99, ckpt_path=path, **options)
        assert_same(state_of(resumed), expected, path.parent.name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saving", "options"),
    [
        ({}, {}),
        ({}, {"max_steps": 17}),
        ({}, {"reload_dataloaders_every_n_epochs": 1}),
        ({"every_n_train_steps": 3}, {}),
        ({}, {"val_check_interval": 3}),
    ],
)
def test_from_the_users_own_checkpoints(saving, options, tmp_path):
    saver = ModelCheckpoint(tmp_path / "own", save_top_k=-1, **saving)
    data = LOADERS["shuffled"]
    run(data, LastGood(tmp_path / "a"), saver, **options)
    paths = sorted(tmp_path.glob("own/epoch=[01]*.ckpt"))
    assert len(paths) >= 2
    for path in paths:
        assert_resumes(tmp_path / path.stem, data, path, **options)


@pytest.mark.parametrize(
    ("hook", "count"),
    [("on_train_batch_start", 7), ("on_train_batch_end", 7), ("on_before_optimizer_step", 3)],
)
def test_after_a_crash_within_an_accumulation_window(hook, count, tmp_path):
    data = LOADERS["shuffled"]
    with pytest.raises(Crash):
        run(data, LastGood(tmp_path), At(hook, count, crash), accumulate_grad_batches=3)
    assert_resumes(tmp_path, data, accumulate_grad_batches=3)


@pytest.mark.parametrize(
    ("first", "then"), [({"max_steps": 8}, {"max_steps": 15}), ({"max_epochs": 2}, {})]
)
def test_a_finished_run_can_be_made_longer(first, then, tmp_path):
    run(LOADERS["shuffled"], LastGood(tmp_path), **first)
    assert_resumes(tmp_path, LOADERS["shuffled"], **then)


def test_with_a_schedule_that_needs_the_number_of_steps(tmp_path):
    class OneCycle(Module):
        def configure_optimizers(self):
            optimizer, steps = self.optimizer(), self.trainer.estimated_stepping_batches
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    for name in ("shuffled", "stateful"):
        folder, options = tmp_path / name, {"model": OneCycle, "val": None}
        with pytest.raises(Crash):
            run(LOADERS[name], LastGood(folder), At("on_train_batch_end", 3, crash), **options)
        assert_resumes(folder, LOADERS[name], **options)


@pytest.mark.parametrize("accumulation", [1, 4])
def test_each_halt_resumes_past_its_batch(accumulation, tmp_path):
    def data():
        return DataLoader(Noisy(bad=5), 4, shuffle=True)

    options = {"accumulate_grad_batches": accumulation, "enable_progress_bar": True}
    expected = run(data, LastGood(tmp_path / "skips"), **options)
    folder = tmp_path / "halts"
    for halts in range(4):
        guard = LastGood(folder, policy=lastgood.Policy.halt(), resume=True)
        try:
            resumed = run(data, guard, EarlyStopping("loss", patience=9), seed=halts, **options)
        except lastgood.TrainingHalted:
            assert halts < 3
    assert_same(state_of(resumed), state_of(expected))
    assert actions(folder) == [(step, "halt") for step, _ in actions(tmp_path / "skips")]


@pytest.mark.parametrize(
    ("hook", "count"),
    [
        ("on_after_backward", 7),
        ("on_after_backward", 8),
        ("on_validation_end", 1),
        ("on_train_epoch_end", 0),
    ],
)
def test_sigterm_saves_before_the_exit(hook, count, tmp_path):
    terminate = At(hook, count, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    options = {"accumulate_grad_batches": 2}
    with pytest.raises(SystemExit):
        run(LOADERS["shuffled"], LastGood(tmp_path, every_n_train_steps=0), terminate, **options)
    assert_resumes(tmp_path, LOADERS["shuffled"], **options)


@pytest.mark.slow
def test_after_kill_9_in_another_process(tmp_path):
    code = """
        import os, signal, sys, lastgood
        from tests.lightning.test_resume import LOADERS, At, LastGood, run

        def die(trainer):
            lastgood.latest(sys.argv[1])  # waits for the save in the background
            os.kill(os.getpid(), signal.SIGKILL)

        kill = At("on_after_backward", 10, die)
        run(LOADERS["shuffled"], LastGood(sys.argv[1], every_n_train_steps=4), kill)
    """
    python(code, tmp_path, returncode=-signal.SIGKILL)
    assert torch.load(lastgood.latest(tmp_path), weights_only=True)["global_step"] == 8
    assert_resumes(tmp_path, LOADERS["shuffled"])


def test_a_loader_that_cannot_be_replayed_is_reported_once(tmp_path, said):
    def data():
        return DataLoader(Plain(), 4, sampler=np.random.default_rng(next(seeds)).permutation(24))

    seeds = iter(range(2))
    with pytest.raises(Crash):
        run(data, LastGood(tmp_path), At("on_train_batch_end", 2, crash))
    assert run(data, LastGood(tmp_path, resume=True)).global_step == 18
    assert len(said("does not give the batches that it gave before")) == 1


def test_a_checkpoint_from_an_unguarded_run_resumes_and_says_it_is_not_exact(tmp_path, said):
    fit(Module(), batches()).save_checkpoint(tmp_path / "stock.ckpt")
    options = {"ckpt_path": tmp_path / "stock.ckpt", "max_epochs": 2}
    assert fit(Module(), batches(), LastGood(tmp_path / "a"), **options).global_step == 16
    assert len(said("without LastGood")) == 1


def test_our_checkpoint_resumes_without_the_callback(tmp_path):
    with pytest.raises(Crash):
        fit(Module(), batches(), LastGood(tmp_path), At("on_train_batch_end", 2, crash))
    # Lightning 2.2 repeats a batch, as it does after one of its own checkpoints.
    steps = (8,) if has("lightning>=2.6") else (8, 9)
    assert fit(Module(), batches(), ckpt_path=lastgood.latest(tmp_path)).global_step in steps


@pytest.mark.parametrize("newer", ["ours", "lightning's"])
def test_on_a_slurm_requeue_the_newer_checkpoint_wins(newer, tmp_path, monkeypatch):
    hpc = tmp_path / "hpc_ckpt_1.ckpt"
    save = At("on_train_batch_end", 2, lambda trainer: trainer.save_checkpoint(hpc))
    fit(Module(), batches(), LastGood(), save, default_root_dir=tmp_path)
    ours = lastgood.latest(tmp_path / "lastgood")
    os.utime(hpc, (0, os.path.getmtime(ours) + (-60 if newer == "ours" else 60)))

    monkeypatch.setenv("SLURM_NTASKS", "1")
    requeued = trainer(LastGood(resume=True), default_root_dir=tmp_path, max_epochs=2)
    requeued.fit(Module(), DataLoader(batches(), batch_size=None))
    assert requeued.ckpt_path == (ours if newer == "ours" else str(hpc))
    assert requeued.global_step == 16


def test_the_same_trainer_resumes_after_a_halt(tmp_path):
    module, data = Module(), DataLoader(batches(bad=[3]), batch_size=None)
    made = trainer(LastGood(tmp_path, policy=lastgood.Policy.halt(), resume=True))
    with pytest.raises(lastgood.TrainingHalted):
        made.fit(module, data)
    made.fit(module, data)
    assert_same(state_of(made), state_of(fit(Module(), batches()[:3] + batches()[4:])))
