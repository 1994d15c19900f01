"""`late=True` in the PyTorch front ends: the same run, with each verdict read later."""

import copy
import math
from functools import partial

import pytest
from torch import nn, optim
from torch.nn import functional as F

import lastgood
from lastgood import Policy
from lastgood.lightning import LastGood
from lastgood.torch import Guard
from tests.lightning import support as lightning
from tests.support import actions
from tests.torch.support import WAITS, Calls, assert_same, batches, network, spoil_gradient
from tests.transformers import support as transformers

FUSED = {
    "AdamW": partial(optim.AdamW, lr=0.01, fused=True),
    "SGD": partial(optim.SGD, lr=0.01, momentum=0.9, fused=True),
}
FAULTS = {
    "none": {},
    "one bad batch": {"bad": [7]},
    "two in a row": {"bad": [7, 8]},
    "the last batch": {"bad": [29]},
    "just ahead of a save": {"bad": [9]},
    "a rollback": {"bad": range(12, 15), "value": 1e30},
}


def spiking(count=40, at=33):
    data = batches(count)
    data[at] = data[at][0], data[at][1] * 1e6
    return data


def in_torch(folder, data, make=FUSED["AdamW"], window=1, after_call=None, zero=None, **options):
    model = network(dropout=0.2)
    optimizer = make(model.parameters())
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

    def train_step(batch, updates):
        loss = F.mse_loss(model(batch[0]), batch[1])
        loss.backward()
        if updates:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(**zero or {})
        return loss

    with Guard(folder, model, optimizer, extra={"scheduler": scheduler}, **options) as guard:
        guard.restore()
        step = guard.wrap(train_step)
        for index, batch in guard.steps(data):
            step(batch, updates := index % window == window - 1)
            if updates:
                scheduler.step()
            if after_call:
                after_call(guard, index)
    return copy.deepcopy([part.state_dict() for part in (model, optimizer, scheduler)])


class Fused(lightning.Module):
    dropout = 0.2

    def optimizer(self):
        return FUSED["AdamW"](self.parameters())

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=1)
        return loss

    def validation_step(self, batch):
        self.log("val", self.loss(batch), batch_size=1)


def in_lightning(folder, data, trainer=None, callbacks=(), **options):
    guard = LastGood(folder, resume=True, **options)
    made = lightning.fit(Fused(), data, guard, *callbacks, **trainer or {})
    return [lightning.state_of(made), dict(made.callback_metrics)]


each_front_end = pytest.mark.parametrize("train", [in_torch, in_lightning])


def told(folder):
    return [
        (i.step, i.action, i.tensors, i.origin and (i.origin.op, i.origin.rows))
        for i in lastgood.incidents(folder)
    ]


def assert_late_changes_nothing(train, folder, said, *args, **options):
    late = train(folder / "late", *args, late=True, **options)
    assert not said("late=True")
    assert_same(late, train(folder / "prompt", *args, **options))
    assert told(folder / "late") == told(folder / "prompt")


@each_front_end
@pytest.mark.parametrize("fault", FAULTS)
def test_a_late_run_is_the_prompt_one_bit_for_bit(train, fault, tmp_path, said):
    data = batches(30, **FAULTS[fault])
    options = {"every_n_train_steps": 10, "policy": Policy(max_skips=2)}
    assert_late_changes_nothing(train, tmp_path, said, data, **options)
    found = actions(tmp_path / "late")
    assert [step for step, _ in found] == list(FAULTS[fault].get("bad", []))
    assert any(action == "rollback" for _, action in found) == (fault == "a rollback")


@pytest.mark.parametrize(("optimizer", "window"), [("SGD", 1), ("AdamW", 2)])
def test_so_it_is_with_momentum_and_with_micro_batches(optimizer, window, tmp_path, said):
    data = batches(30, bad=[15])
    assert_late_changes_nothing(in_torch, tmp_path, said, data, FUSED[optimizer], window)
    assert len(actions(tmp_path / "late")) == 1


@each_front_end
@pytest.mark.parametrize("spikes", [True, "warn"])
def test_a_spike_is_vetoed_on_the_device_and_then_judged_as_usual(train, spikes, tmp_path, said):
    assert_late_changes_nothing(train, tmp_path, said, spiking(), policy=Policy(spikes=spikes))
    assert [step for step, _ in actions(tmp_path / "late")] == [33]


@each_front_end
def test_a_late_halt_resumes_exactly(train, tmp_path):
    data = batches(20, bad=[7])
    with pytest.raises(lastgood.TrainingHalted) as halt:
        train(tmp_path / "halted", data, late=True, policy=Policy.halt())
    assert halt.value.incident.step == 7
    assert_same(train(tmp_path / "halted", data, late=True)[0], train(tmp_path / "whole", data)[0])


def test_an_incident_is_shown_one_call_late(tmp_path):
    seen = {}

    def note(guard, index):
        assert guard.step == index + 1
        if guard.last_incident:
            seen[index] = guard.last_incident.step

    in_torch(tmp_path, batches(20, bad=[7]), after_call=note, late=True, every_n_train_steps=0)
    assert seen == {8: 7}


@each_front_end
def test_an_error_after_an_unread_bad_step_passes_and_leaves_a_sound_checkpoint(train, tmp_path):
    def crash(guard, index):
        if index == 7:
            raise lightning.Crash

    hooks = {"after_call": crash}
    if train is in_lightning:
        hooks = {"callbacks": [lightning.At("on_train_batch_end", 7, lightning.crash)]}
    data = batches(20, bad=[7])
    with pytest.raises(lightning.Crash):
        train(tmp_path / "crashed", data, late=True, **hooks)
    assert actions(tmp_path / "crashed") == [(7, "skip")]
    assert_same(train(tmp_path / "crashed", data)[0], train(tmp_path / "whole", data)[0])


def test_lightning_neither_validates_nor_saves_an_unread_bad_step(tmp_path, said):
    def train(folder, **options):
        saver = lightning.lightning.pytorch.callbacks.ModelCheckpoint(
            folder / "own", every_n_train_steps=7, save_top_k=-1
        )
        trainer = {"val": batches(1), "val_check_interval": 10, "max_steps": 20}
        return in_lightning(folder, batches(30, bad=[6, 9, 19]), trainer, [saver], **options)

    assert_late_changes_nothing(train, tmp_path, said)
    saved = list((tmp_path / "late" / "own").iterdir())
    assert [lightning.is_finite_file(path) for path in saved] == [True, True]


def test_the_hugging_face_trainer_trains_and_logs_the_same(tmp_path, said):
    def train(folder, **options):
        data = transformers.samples(60, bad=transformers.in_steps(6, 9, 14))
        made = transformers.guarded(
            folder / "all", data, guard=options, logging_steps=5, optim="adamw_torch_fused"
        )
        state = transformers.trained(made)
        assert [step for step, _ in actions(folder / "all" / "run")] == [6, 9, 14]
        return [state, transformers.logged(made)]

    assert_late_changes_nothing(train, tmp_path, said)


def test_a_step_does_not_wait_for_its_own_kernels(tmp_path):
    model = network()
    optimizer = FUSED["AdamW"](model.parameters())
    waits = []

    def train_step(batch):
        waits.append(-sum(calls.counts[name] for name in WAITS))
        optimizer.zero_grad()
        F.mse_loss(model(batch[0]), batch[1]).backward()
        optimizer.step()

    with Guard(tmp_path, model, optimizer, every_n_train_steps=0, late=True) as guard:
        step = guard.wrap(train_step)
        with Calls() as calls:
            for batch in batches(30):
                step(batch)
                waits[-1] += sum(calls.counts[name] for name in WAITS)
    assert set(waits[3:]) == {0}


def test_a_bad_gradient_that_clipping_hides_is_vetoed(tmp_path):
    model = network()
    optimizer = FUSED["AdamW"](model.parameters())

    def train_step(batch, value):
        optimizer.zero_grad()
        spoil_gradient(model[4].bias, value).sum().add(model(batch[0]).sum()).backward()
        nn.utils.clip_grad_value_(model.parameters(), 1.0)
        optimizer.step()

    with Guard(tmp_path, model, optimizer, late=True) as guard:
        step = guard.wrap(train_step)
        for batch in batches(6):
            step(batch, 1.0)
        before = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        step(batch, math.inf)
    assert_same([model.state_dict(), optimizer.state_dict()], before)
    assert [tensor.name for tensor in lastgood.incidents(tmp_path)[0].tensors] == ["4.bias.grad"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"make": partial(optim.AdamW, fused=False)}, "fused=True"),
        ({"zero": {"set_to_none": False}}, "changes the gradients in place"),
    ],
)
def test_a_loop_that_cannot_be_late_is_told_why_and_stays_guarded(options, cause, tmp_path, said):
    data = batches(12, bad=[7])
    late = in_torch(tmp_path / "late", data, late=True, **options)
    assert len(said(cause)) == 1
    assert_same(late, in_torch(tmp_path / "prompt", data, **options))
