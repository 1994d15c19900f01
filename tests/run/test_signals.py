"""No signal saves a state that is half made, or that has a back-off in it."""

import os
import signal
from contextlib import contextmanager, suppress

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.trainer.connectors import signal_connector

import lastgood
from lastgood.lightning import LastGood
from lastgood.runtime import signals
from lastgood.torch import Guard
from tests.lightning.support import loader
from tests.support import saved_steps

BACK_OFF = {"policy": lastgood.Policy(0, max_rollbacks=1, spikes=False), "diagnose": False}
PUSHES = [1.0, -1.0, 1.0, 1.0, 1.0]  # a rollback, and then updates of a quarter


class TwoHalves(torch.optim.SGD):
    """Updates its two weights one after the other, with a call in between."""

    def __init__(self, weights, between):
        super().__init__(weights, lr=1.0)
        self.between = between
        self.updates = 0

    def step(self, closure=None):
        if closure:
            closure()
        group = self.param_groups[0]
        first, second = group["params"]
        first.data -= group["lr"] * first.grad
        self.updates += 1
        if self.updates == 3:
            self.between()
        second.data -= group["lr"] * second.grad


class Pair(pl.LightningModule):
    def __init__(self, between=None):
        super().__init__()
        self.first = torch.nn.Parameter(torch.zeros(()))
        self.second = torch.nn.Parameter(torch.zeros(()))
        self.between = between

    def training_step(self, push):
        return -(self.first + self.second) * torch.as_tensor(push).sqrt()

    def configure_optimizers(self):
        return TwoHalves(self.parameters(), self.between)


@contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def by_hand(folder, between, number=signal.SIGUSR1, handler=None, **options):
    model = Pair(between)
    optimizer = model.configure_optimizers()

    def step(push):
        optimizer.zero_grad()
        model.training_step(push).backward()
        optimizer.step()

    def handle(*_):
        handler(model, optimizer)

    with (
        handling(number, handle if handler else signal.SIG_DFL),
        suppress(SystemExit),
        Guard(folder, model, optimizer, **BACK_OFF | options) as guard,
    ):
        for _, push in guard.steps(PUSHES):
            guard.wrap(step)(push)


def saved(folder):
    checkpoint = torch.load(lastgood.latest(folder))
    weights = [weight.item() for weight in checkpoint["model"].values()]
    return weights, checkpoint["optimizer"]["param_groups"][0]["lr"]


def send(*numbers):
    return lambda: [signal.raise_signal(number) for number in numbers]


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM, signal.SIGHUP])
def test_the_users_own_handler_sees_a_whole_state(number, tmp_path):
    seen = []

    def handler(model, optimizer):
        seen.append((model.first.item(), model.second.item(), optimizer.param_groups[0]["lr"]))

    by_hand(tmp_path, send(number), number, handler)
    assert seen == [(0.5, 0.5, 1.0)]


@pytest.mark.parametrize("low_memory", [False, True])
def test_a_second_sigterm_waits_like_the_first(low_memory, tmp_path):
    by_hand(tmp_path, send(signal.SIGTERM, signal.SIGTERM), low_memory=low_memory)
    assert saved(tmp_path) == ([0.5, 0.5], 1.0)


@pytest.mark.parametrize("low_memory", [False, True])
def test_one_that_comes_much_later_ends_the_run_with_no_save(
    low_memory, tmp_path, monkeypatch, said
):
    monkeypatch.setitem(signals._REPEAT_AFTER_S, signal.SIGTERM, -1.0)
    by_hand(tmp_path, send(signal.SIGTERM, signal.SIGTERM), low_memory=low_memory)
    assert (saved(tmp_path), saved_steps(tmp_path)) == (([0.0, 0.0], 1.0), [2])
    assert said("A repeated signal left no time for a last save")


REAL_TIME = [signal.SIGRTMIN + 1] if hasattr(signal, "SIGRTMIN") else []  # it has no name


@pytest.mark.parametrize("sent", [[signal.SIGUSR1], *([number] * 2 for number in REAL_TIME)])
def test_slurms_requeue_saves_a_whole_state(sent, tmp_path, monkeypatch):
    requeued = []
    monkeypatch.setattr(signal_connector, "call", lambda command: requeued.append(command) or 0)
    monkeypatch.setattr(os, "environ", os.environ | {"SLURM_JOB_ID": "7"})
    trainer = pl.Trainer(
        callbacks=[LastGood(tmp_path / "a", **BACK_OFF)],
        plugins=[SLURMEnvironment(requeue_signal=sent[0])],
        default_root_dir=tmp_path,
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Pair(send(*sent)), loader(PUSHES))
    assert requeued == [["scontrol", "requeue", "7"]]
    checkpoint = torch.load(tmp_path / "hpc_ckpt_1.ckpt")
    assert [weight.item() for weight in checkpoint["state_dict"].values()] == [0.5, 0.5]
    assert checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] == 1.0
