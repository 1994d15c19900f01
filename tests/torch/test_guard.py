"""The guard around a step function."""

import copy
import math
import signal
import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.plugins.environments import LightningEnvironment
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import lastgood
from lastgood import Policy
from lastgood.torch import Guard
from tests.support import DEVICE, actions, names, python, saved_steps
from tests.torch.support import assert_same, batches, network, spoil_gradient, without


class Loop:
    """A hand-written loop. Subclasses change how it steps."""

    faults = ("input", "loss", "gradient")
    dropout = 0.0

    def __init__(self):
        self.model = network(self.dropout)
        self.optimizers = self.make_optimizers()
        self.scheduler = optim.lr_scheduler.ExponentialLR(self.optimizers[0], 0.9)
        self.extra = {"scheduler": self.scheduler}

    def make_optimizers(self):
        return [optim.AdamW(self.model.parameters(), lr=0.01)]

    def loss(self, batch, forward=None):
        output = (forward or self.model)(batch[0])
        if "gradient" in batch[2:]:
            output = spoil_gradient(output, math.inf)
        return F.mse_loss(output.float(), batch[1]) + (math.nan if "loss" in batch[2:] else 0)

    def step(self, batch):
        self.model.zero_grad()
        loss = self.loss(batch)
        loss.backward()
        nn.utils.clip_grad_value_(self.model.parameters(), 0.1)
        for optimizer in self.optimizers:
            optimizer.step()
        self.scheduler.step()
        return loss

    def after(self):
        pass

    def state(self):
        owners = [self.model, *self.optimizers, *self.extra.values()]
        return copy.deepcopy([owner.state_dict() for owner in owners])

    def guard(self, folder, **options):
        return Guard(folder, self.model, self.optimizers, extra=self.extra, **options)

    def run(self, data, folder=None, **options):
        if folder is None:
            for batch in data:
                self.step(batch)
                self.after()
            return self.state()
        with self.guard(folder, **options) as guard:
            guard.restore()
            step = guard.wrap(self.step)
            for i in range(guard.step, len(data)):
                step(data[i])
                self.after()
        return self.state()


class SeveralOptimizers(Loop):
    def make_optimizers(self):
        first, *rest = self.model.parameters()
        second = getattr(optim, "Muon", optim.Adafactor)  # Muon is from torch 2.9 on
        return [optim.SGD(rest, 0.05, momentum=0.9), second([first])]


class SchedulerOutside(Loop):
    def step(self, batch):
        loss = self.loss(batch)
        loss.backward()
        self.optimizers[0].step()
        self.optimizers[0].zero_grad()
        return {"loss": loss.item()}

    def after(self):
        self.scheduler.step()


class ReturnsNothing(SchedulerOutside):
    def step(self, batch):
        super().step(batch)


class NoBackward(Loop):
    def step(self, batch):
        loss, weights = self.loss(batch), list(self.model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = gradient
        self.optimizers[0].step()
        return loss, "anything"


class Closure(Loop):
    def make_optimizers(self):
        return [optim.LBFGS(self.model.parameters(), lr=0.1, max_iter=3)]

    def step(self, batch):
        def closure():
            self.model.zero_grad()
            loss = self.loss(batch)
            loss.backward()
            return loss

        return self.optimizers[0].step(closure)


class Checkpointed(Loop):
    def loss(self, batch):
        def forward(x):
            return checkpoint(self.model[1:], self.model[0](x), use_reentrant=True)

        return super().loss(batch, forward)


class Averaged(Loop):
    def __init__(self):
        super().__init__()
        self.extra["ema"] = optim.swa_utils.AveragedModel(self.model)

    def step(self, batch):
        loss = super().step(batch)
        self.extra["ema"].update_parameters(self.model)
        return loss


class Scaled(Loop):
    faults = ("input", "loss")

    def __init__(self):
        super().__init__()
        self.extra["scaler"] = torch.amp.GradScaler(DEVICE, 2.0**19, growth_interval=2)

    def step(self, batch):
        scaler = self.extra["scaler"]
        self.model.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = self.loss(batch)
        scaler.scale(loss).backward()
        scaler.step(self.optimizers[0])
        scaler.update()
        self.scheduler.step()
        return loss


class Compiled(Loop):
    faults = ("input",)

    def __init__(self):
        super().__init__()
        torch.compiler.reset()
        self.step = torch.compile(self.step, backend="aot_eager")


class OnFabric(Loop):
    faults = ("input", "loss")

    def __init__(self):
        super().__init__()
        self.precision = MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, 2.0**19))
        self.fabric = Fabric(
            accelerator=DEVICE, devices=1, plugins=[self.precision, LightningEnvironment()]
        )
        self.model, *self.optimizers = self.fabric.setup(self.model, *self.optimizers)

    def step(self, batch):
        self.optimizers[0].zero_grad()
        self.fabric.backward(loss := self.loss(batch))
        self.optimizers[0].step()
        return loss

    def state(self):
        return [*super().state(), self.precision.state_dict()]


LOOPS = [
    Loop,
    SeveralOptimizers,
    SchedulerOutside,
    ReturnsNothing,
    NoBackward,
    Closure,
    Checkpointed,
    Averaged,
    Scaled,
    Compiled,
    OnFabric,
]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_run_with_a_bad_batch_equals_the_run_without_it(loop, tmp_path):
    expected = loop().run(without(batches(), [5]))
    for fault in loop.faults:
        data = batches(bad=[5] * (fault == "input"))
        data[5] += (fault,)
        assert_same(loop().run(data, tmp_path / fault), expected, fault)
        assert actions(tmp_path / fault) == [(5, "skip")]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_healthy_run_is_untouched_and_resumes_from_any_checkpoint(loop, tmp_path, said):
    expected = loop().run(batches())
    assert_same(loop().run(batches(), tmp_path, every_n_train_steps=3), expected)
    for steps in (8, 6):
        next(tmp_path.glob(f"*/*-step-{steps}/manifest.json")).unlink()
    assert said() == []
    assert_same(loop().run(batches(), tmp_path), expected)


def test_a_rejected_step_returns_its_loss_and_the_guard_cleans_up_after_itself(tmp_path):
    loop, backward = Loop(), torch.autograd.backward
    before = vars(loop.optimizers[0])["step"], signal.getsignal(signal.SIGTERM)
    with loop.guard(tmp_path) as guard:
        assert guard.wrap(loop.step)(batches(bad=[0])[0]).isnan()
        assert (guard.step, guard.last_incident.action) == (1, "skip")
        assert torch.autograd.backward is backward
    assert (vars(loop.optimizers[0])["step"], signal.getsignal(signal.SIGTERM)) == before


def test_an_epoch_scheduler_keeps_its_step_after_a_bad_last_batch(tmp_path):
    class PerEpoch(SchedulerOutside):
        calls = 0

        def after(self):
            self.calls += 1
            if self.calls % 4 == 0:
                self.scheduler.step()

    assert PerEpoch().run(batches(bad=[3]), tmp_path)[2]["last_epoch"] == 2


def test_a_rollback_rewinds_schedulers_and_modules_but_not_counters(tmp_path):
    loop, counter = Averaged(), {"seen": 0}
    start, data = loop.state(), batches(3)
    data[2] += ("loss",)
    extra = loop.extra | {"counter": counter}
    with Guard(
        tmp_path, loop.model, loop.optimizers, extra=extra, policy=Policy(max_skips=0)
    ) as guard:
        step = guard.wrap(loop.step)
        for batch in data:
            counter["seen"] += 1
            step(batch)
    assert_same(loop.state(), start)
    assert torch.load(lastgood.latest(tmp_path))["extra"]["counter"] == {"seen": 3}


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("crash_at", [2, 6, 9])
def test_steps_resumes_shuffled_epochs_exactly(kind, crash_at, tmp_path):
    class Dropping(Loop):
        dropout = 0.3

    def run(folder, seed, crash_at=None):
        loop, seen = Dropping(), []
        torch.manual_seed(seed)
        data = kind(TensorDataset(*map(torch.cat, zip(*batches(6), strict=True))), 6, shuffle=True)
        extra = loop.extra | ({"data": data} if kind is StatefulDataLoader else {})

        def step(batch):
            loss = loop.loss(batch) if guard.step == crash_at else loop.step(batch)
            return loss.item() / (guard.step != crash_at)

        with Guard(folder, loop.model, loop.optimizers, extra=extra) as guard:
            guard.restore()
            guarded = guard.wrap(step)
            for epoch in range(3):
                for index, batch in guard.steps(data):
                    seen.append((epoch, index))
                    guarded(batch)
        return loop.state(), seen

    expected, positions = run(tmp_path / "whole", 0)
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, 0, crash_at)
    resumed, rest = run(tmp_path, 99)
    assert rest == positions[crash_at:]
    assert_same(resumed, expected)


@pytest.mark.slow
def test_sigterm_waits_for_the_update_and_saves_it(tmp_path):
    code = """
        import os, signal, sys
        from tests.torch.test_guard import Loop, batches
        loop = Loop()
        def terminate(*_):
            if loop.scheduler.last_epoch == 3:
                os.kill(os.getpid(), signal.SIGTERM)
        loop.optimizers[0].register_step_pre_hook(terminate)
        loop.run(batches(), sys.argv[1])
    """
    python(code, tmp_path, returncode=143)
    assert saved_steps(tmp_path) == [4]
    assert_same(Loop().run(batches(), tmp_path), Loop().run(batches()))


def test_a_handler_of_the_users_own_still_runs_and_a_checkpoint_follows(tmp_path):
    class Preempted(Loop):
        def after(self):
            if self.scheduler.last_epoch == 3:
                signal.raise_signal(signal.SIGTERM)

    calls = []
    previous = signal.signal(signal.SIGTERM, lambda *_: calls.append(1))
    try:
        Preempted().run(batches(), tmp_path)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (calls, saved_steps(tmp_path)) == ([1], [4, 8])


def test_two_guards_work_side_by_side_off_the_main_thread(tmp_path):
    data = {bad: [(*b, "loss" * (i == bad)) for i, b in enumerate(batches(30))] for bad in (9, 20)}
    threads = [threading.Thread(target=Loop().run, args=(data[b], tmp_path / str(b))) for b in data]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert [actions(tmp_path / str(bad)) for bad in data] == [[(9, "skip")], [(20, "skip")]]


def test_a_weight_outside_the_model_is_checked_and_saved(tmp_path):
    def run(data):
        model, gain = network(), nn.Parameter(torch.ones(()))
        optimizer = optim.SGD([*model.parameters(), gain], lr=1.0)
        with Guard(tmp_path, model, optimizer) as guard:
            guard.restore()
            step = guard.wrap(
                lambda x: (optimizer.zero_grad(), (gain * x).backward(), optimizer.step())
            )
            for _, x in guard.steps(data):
                step(x)
        return gain.item()

    assert (run([2.0, math.inf]), run([2.0, math.inf, 4.0])) == (-1, -5)
    assert names(lastgood.incidents(tmp_path)[0]) == ["loss", "optimizer.params.0.grad"]


def test_a_cache_that_grew_in_a_rejected_step_stays(tmp_path):
    loop = Loop()
    loop.model.register_buffer("table", torch.zeros(2, device=DEVICE), persistent=False)

    def step(batch):
        loop.model.table = torch.zeros(9, device=DEVICE)
        return loop.step(batch)

    with loop.guard(tmp_path) as guard:
        guard.wrap(step)(batches(bad=[0])[0])
    assert loop.model.table.shape == (9,)


def test_protect_refuses_what_is_corrupt_and_only_that(tmp_path):
    loop = OnFabric()
    loop.model.module.register_buffer("mask", torch.tensor([0.0, -math.inf]))
    with loop.guard(tmp_path) as guard:
        guard.restore()
        save, fabric_save = guard.protect(torch.save), guard.protect(loop.fabric.save)
        save({"net": loop.model.state_dict(), "best": torch.tensor(math.inf)}, tmp_path / "a.pt")
        fabric_save(tmp_path / "b.pt", {"net": loop.model})
        good = [(tmp_path / name).read_bytes() for name in ("a.pt", "b.pt")]
        loop.model.mask[0] = -math.inf
        assert save({"net": loop.model.state_dict()}, tmp_path / "a.pt") is False
        assert fabric_save(tmp_path / "b.pt", state={"net": loop.model}) is False
    assert [(tmp_path / name).read_bytes() for name in ("a.pt", "b.pt")] == good
    assert [names(incident) for incident in lastgood.incidents(tmp_path)] == [["net.mask"]] * 2


def test_a_schedule_of_numpy_scalars_still_opens_under_weights_only(tmp_path):
    loop = Loop()
    loop.scheduler = loop.extra["scheduler"] = optim.lr_scheduler.LambdaLR(
        loop.optimizers[0], lambda step: np.cos(step / 9)
    )
    expected = loop.run(batches(), tmp_path)
    saved = torch.load(lastgood.latest(tmp_path), weights_only=True)
    assert_same([saved["model"], *saved["optimizer"]], expected[:2])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda loop: loop.model.append(nn.Linear(1, 1)), "5.bias"),
        (lambda loop: loop.model.__setitem__(4, nn.Linear(8, 2)), "4.weight has shape"),
        (lambda loop: loop.extra.update(counter={}), "'counter'"),
    ],
)
def test_a_checkpoint_that_does_not_fit_names_the_cause_and_changes_nothing(
    change, named, tmp_path
):
    Loop().run(batches(), tmp_path)
    change(loop := Loop())
    before = copy.deepcopy(loop.model.state_dict())
    with pytest.raises(ValueError, match=named), loop.guard(tmp_path) as guard:
        guard.restore()
    assert_same(loop.model.state_dict(), before)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"model": "net"}, "`model`"),
        ({"optimizer": []}, "`optimizer`"),
        ({"extra": {"step": 0}}, r"extra\['step'\]"),
        ({"extra": {"config": {"path": range(3)}}}, "weights_only"),
    ],
)
def test_bad_arguments_are_named(arguments, named, tmp_path):
    loop = Loop()
    with pytest.raises(TypeError, match=named):
        Guard(tmp_path, **{"model": loop.model, "optimizer": loop.optimizers} | arguments)


def test_a_guard_given_the_wrong_optimizer_says_so(tmp_path, said):
    loop = Loop()
    with Guard(tmp_path, loop.model, Loop().optimizers) as guard:
        step = guard.wrap(loop.step)
        for batch in batches(100):
            step(batch)
    assert len(said("No guarded optimizer has stepped")) == 1


def test_an_update_outside_of_the_wrapped_step_is_reported(tmp_path, said):
    loop = Loop()
    with loop.guard(tmp_path) as guard:
        for batch in batches(3):
            guard.wrap(lambda batch: loop.loss(batch).backward())(batch)
            loop.optimizers[0].step()
    assert len(said("is unguarded")) == 1


def test_a_guard_that_cannot_copy_or_read_says_so_and_the_run_goes_on(tmp_path, said):
    class Opaque(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func.__name__ in ("clone", "_foreach_norm"):
                raise torch.OutOfMemoryError
            return super().__torch_function__(func, types, args, kwargs or {})

    loop = Loop()
    state, stray = loop.optimizers[0].state, torch.zeros(1)
    state[stray] = {"packed": torch.zeros(2).as_subclass(Opaque)}
    hidden = []  # from checkpoints, which could not hold it
    loop.optimizers[0].register_state_dict_pre_hook(lambda _: hidden.append(state.pop(stray)))
    loop.optimizers[0].register_state_dict_post_hook(lambda *_: state.update({stray: hidden.pop()}))
    with loop.guard(tmp_path) as guard:
        for batch in batches():
            guard.wrap(loop.step)(batch)
    assert_same(loop.model.state_dict(), Loop().run(batches())[0])
    assert (len(said("low_memory=True")), len(said("goes unchecked"))) == (1, 1)


@pytest.mark.parametrize("module", ["deepspeed.runtime.engine", "torch_xla.amp.syncfree"])
@pytest.mark.parametrize("part", ["model", "optimizer"])
def test_deepspeed_and_xla_are_refused(module, part, tmp_path):
    def kind(base, name):
        return type("Engine", (base,), {"__module__": module}) if name == part else base

    model = kind(torch.nn.Linear, "model")(1, 1)
    optimizer = kind(torch.optim.SGD, "optimizer")(model.parameters())
    with pytest.raises(NotImplementedError, match="out of its sight"):
        Guard(tmp_path, model, optimizer)


@pytest.mark.parametrize("fused", [False, True])
def test_a_spike_is_seen_through_a_loss_scale(fused, tmp_path):
    model = nn.Linear(2, 1, device=DEVICE)
    optimizer = optim.AdamW(model.parameters(), 0.01, fused=fused)
    scaler = torch.amp.GradScaler(DEVICE)

    def train_step(gain):
        optimizer.zero_grad()
        guess = model(torch.ones(2, device=DEVICE))
        guess.register_hook(lambda gradient: gradient * gain)
        scaler.scale(guess.sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    with Guard(tmp_path, model, optimizer, extra={"scaler": scaler}) as guard:
        step = guard.wrap(train_step)
        for _ in range(20):
            step(1.0)
        before = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        step(1e8)
        assert_same([model.state_dict(), optimizer.state_dict()], before)
    assert [(i.step, i.action, i.cause) for i in lastgood.incidents(tmp_path)] == [
        (20, "skip", "spike")
    ]


def test_gradients_carry_no_mark_of_the_guards(tmp_path):
    def train(guard_it):
        model = network()
        optimizer = optim.SGD(model.parameters(), 0.1)

        def train_step(batch):
            optimizer.zero_grad()
            F.mse_loss(model(batch[0]), batch[1]).backward()
            for weight in model.parameters():
                weight.grad.resize_(weight.numel() + 99).resize_(weight.shape).mul_(0.5)
            optimizer.step()

        with Guard(tmp_path / str(guard_it), model, optimizer) as guard:
            step = guard.wrap(train_step) if guard_it else train_step
            for batch in batches():
                step(batch)
        return model.state_dict()

    assert_same(train(True), train(False))


@pytest.mark.slow
@pytest.mark.parametrize("length", [1024, 1025])
def test_a_window_past_the_limit_is_refused(length, tmp_path):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = optim.SGD(model.parameters(), 1.0)

    def train_step(index):
        model(torch.ones(1)).backward()
        if index == length - 1:
            optimizer.step()

    refusal = pytest.raises(RuntimeError, match="a window of at most 1,024")
    with refusal if length > 1024 else nullcontext(), Guard(tmp_path, model, optimizer) as guard:
        step = guard.wrap(train_step)
        for index in range(length):
            step(index)
    assert model.weight.item() == (0 if length > 1024 else -1024)
