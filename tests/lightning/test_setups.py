"""In each set-up, a run with a bad batch equals the run without it, in both namespaces."""

import copy
import math
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

from lastgood.lightning import LastGood
from tests.lightning.support import Regression, fit, state_of
from tests.support import DEVICE, actions
from tests.torch.support import assert_same, batches, is_finite, network, spoil_gradient, without
from tests.versions import has

FAULTS = ("input", "loss", "gradient")


class Faulty(Regression):
    """A batch's third item asks for a fault that its values alone would not cause."""

    def loss(self, batch):
        return self.spoilt(self.predict(batch[0]), batch)

    def predict(self, x):
        return self.net(x)

    def spoilt(self, output, batch):
        if batch[2] == "gradient":
            output = spoil_gradient(output, math.inf)
        loss = F.mse_loss(output.float(), batch[1].float())
        return loss + math.nan if batch[2] == "loss" else loss


def using(kind, **options):
    class WithOptimizer(Faulty):
        def optimizer(self):
            return kind(self.parameters(), **options)

    return WithOptimizer


class ReturnsDict(Faulty):
    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "unrelated": torch.tensor(math.nan)}


class SometimesNone(Faulty):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return None if batch_idx == 1 else loss


class Manual(Faulty):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        self.clip_gradients(optimizer, 0.1, "value")
        optimizer.step()
        self.lr_schedulers().step()


class ManualRaw(Manual):
    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        self.loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    def on_train_batch_end(self, *args):
        self.lr_schedulers().step()


class TwoOptimizers(Manual):
    """The first update is sound, and must be taken back when the second is not."""

    def __init__(self):
        super().__init__()
        self.critic = nn.Linear(1, 1)

    def training_step(self, batch, batch_idx):
        for optimizer, loss in zip(self.optimizers(), (self.critic_loss, self.loss), strict=True):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(loss(batch))
                optimizer.step()

    def critic_loss(self, batch):
        return self.critic(batch[1]).square().mean()

    def configure_optimizers(self):
        return optim.Adam(self.critic.parameters()), optim.SGD(self.net.parameters(), 0.1, 0.9)


class StepsTwice(Manual):
    def training_step(self, batch, batch_idx):
        for fault in ("", batch[2]):
            self.optimizers().zero_grad()
            self.manual_backward(self.loss((batch[0], batch[1], fault)))
            self.optimizers().step()


class Sparse(Faulty):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4, sparse=True)

    def predict(self, x):
        return self.net(x + self.table(torch.arange(6, device=x.device) % 3))

    def optimizer(self):
        return optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class Complex(Faulty):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(4, dtype=torch.cfloat))

    def predict(self, x):
        return self.net((x * self.gain).abs())


class FrozenAndTied(Faulty):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.net[0].requires_grad_(False)

    def predict(self, x):
        return self.net(self.second(self.first(x)))


class AddsGroup(Faulty):
    def configure_optimizers(self):
        return optim.Adam(self.net[4].parameters(), lr=0.01)

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2:
            self.trainer.optimizers[0].add_param_group({"params": self.net[0].parameters()})


class Lazy(Faulty):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 1))


class RebindsBuffer(Faulty):
    """Also changes a frozen weight in the forward pass, as a VQ-VAE does its codebook."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("positions", torch.arange(3.0).expand(2, -1))
        self.codebook = nn.Parameter(torch.zeros(4), requires_grad=False)

    def predict(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        self.codebook.data.lerp_(x.mean(0), 0.1)
        return self.net(x)


def averaging_in(hook):
    class Averages(Faulty):
        def __init__(self):
            super().__init__()
            self.teacher = network().requires_grad_(False)

    def update(self, *args, **kwargs):
        getattr(super(Averages, self), hook)(*args, **kwargs)
        for mean, weight in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            mean.data.lerp_(weight.data, 0.1)

    setattr(Averages, hook, update)
    return Averages


def ema_callback(pl):
    class EMA(pl.Callback):
        def on_train_start(self, trainer, module):
            self.weights, self.num_updates = copy.deepcopy(module.net.state_dict()), 0

        def on_train_batch_end(self, trainer, module, *args):
            self.num_updates += 1
            for name, value in module.net.state_dict().items():
                self.weights[name] = (
                    self.weights[name] + (value - self.weights[name]) / self.num_updates
                )

        def on_train_end(self, trainer, module):
            module.net.load_state_dict(self.weights)

    return [EMA()]


def scaler(pl):
    plugin = pl.plugins.MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, 256.0))
    return {"plugins": [plugin]}


@dataclass
class Setup:
    module: type = Faulty
    options: object = field(default_factory=dict)
    callbacks: object = lambda pl: []
    faults: tuple = FAULTS
    window: int = 1
    epochs: int = 1
    compiled: bool = False


# Under a scaler, a bad gradient alone cannot be told from an overflow.
SCALED = ("input", "loss")
SETUPS = {
    "plain": Setup(),
    "accumulation": Setup(options={"accumulate_grad_batches": 3}, window=3),
    "clip_by_norm": Setup(options={"gradient_clip_val": 0.1}),
    "clip_by_value": Setup(options={"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}),
    "bf16_mixed": Setup(options={"precision": "bf16-mixed"}),
    "bf16_true": Setup(options={"precision": "bf16-true"}),
    "16_true": Setup(using(optim.SGD, lr=0.05, momentum=0.9), {"precision": "16-true"}),
    "16_mixed": Setup(options=scaler, faults=SCALED),
    "16_mixed_fused": Setup(using(optim.Adam, fused=True), scaler, faults=SCALED),
    "16_mixed_manual": Setup(Manual, scaler, faults=SCALED),
    "fused": Setup(using(optim.AdamW, fused=True)),
    "lbfgs": Setup(using(optim.LBFGS, lr=0.1, max_iter=3)),
    "manual": Setup(Manual),
    "manual_raw_optimizer": Setup(ManualRaw),
    "two_optimizers": Setup(TwoOptimizers),
    "one_optimizer_twice": Setup(StepsTwice),
    "returns_dict": Setup(ReturnsDict),
    "returns_none": Setup(SometimesNone),
    "sparse": Setup(Sparse),
    "complex": Setup(Complex),
    "frozen_and_tied": Setup(FrozenAndTied),
    "added_group": Setup(AddsGroup),
    "lazy": Setup(Lazy),
    "rebound_buffer": Setup(RebindsBuffer),
    "compiled": Setup(compiled=True, faults=("input",)),
    "ema_after_batch": Setup(averaging_in("on_train_batch_end")),
    "ema_before_zero_grad": Setup(averaging_in("on_before_zero_grad")),
    "ema_in_optimizer_step": Setup(averaging_in("optimizer_step")),
    "ema_callback": Setup(callbacks=ema_callback),
    "weight_averaging": Setup(callbacks=lambda pl: [pl.callbacks.EMAWeightAveraging(decay=0.9)]),
    "swa": Setup(
        callbacks=lambda pl: [pl.callbacks.StochasticWeightAveraging(0.01, 1)],
        epochs=2,
        faults=("input",),
    ),
}
if not has("lightning>=2.6"):
    del SETUPS["weight_averaging"]


def train(pl, setup, data, guard=None):
    module = type("Module", (setup.module, pl.LightningModule), {})()
    if setup.compiled:
        torch.compiler.reset()
        module = torch.compile(module, backend="aot_eager")
    options = setup.options(pl) if callable(setup.options) else setup.options
    callbacks = [*setup.callbacks(pl), *([guard] if guard else [])]
    return state_of(fit(module, data, *callbacks, pl=pl, max_epochs=setup.epochs, **options))


def data_with(fault, index):
    data = batches(9, bad=[index] * (fault == "input"))
    return [(*batch, fault if i == index else "") for i, batch in enumerate(data)]


@pytest.mark.slow
@pytest.mark.parametrize("name", SETUPS)
def test_a_run_with_a_bad_batch_equals_the_run_without_it(pl, name, tmp_path):
    setup = SETUPS[name]
    attempt = 4 // setup.window
    window = range(attempt * setup.window, (attempt + 1) * setup.window)
    expected = train(pl, setup, without(data_with("", 4), window))
    assert is_finite(expected)

    for fault in setup.faults:
        folder = tmp_path / fault
        assert_same(train(pl, setup, data_with(fault, 4), LastGood(folder)), expected, fault)
        skips = [(attempt + 9 * epoch, "skip") for epoch in range(setup.epochs)]
        skips += [(22, "skip")] * (name == "swa")  # in the epoch that it adds for BatchNorm
        assert actions(folder) == skips


@pytest.mark.slow
@pytest.mark.parametrize("name", SETUPS)
def test_a_healthy_run_is_untouched(pl, name, tmp_path, said):
    data = data_with("", 0)
    guard = LastGood(tmp_path, every_n_train_steps=2)
    assert_same(train(pl, SETUPS[name], data, guard), train(pl, SETUPS[name], data))
    assert actions(tmp_path) == []
    # An older SWALR keeps a method in its state, and the guard says how to load that.
    assert said() == ([] if has("torch>=2.10") else said("SWALR"))


OPTIMIZERS = [
    kind
    for kind in vars(optim).values()
    if isinstance(kind, type) and kind.__name__ not in ("Optimizer", "SparseAdam", "Muon")
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_every_optimizer_is_left_as_it_was(pl, kind, tmp_path):
    setup = Setup(using(kind, lr=0.01))
    guarded = train(pl, setup, data_with("gradient", 4), LastGood(tmp_path))
    assert_same(guarded, train(pl, setup, without(data_with("", 4), [4])))


@pytest.mark.parametrize("index", [0, 8])
def test_the_first_and_last_batch_may_be_the_bad_one(pl, index, tmp_path):
    guarded = train(pl, Setup(), data_with("input", index), LastGood(tmp_path))
    assert_same(guarded, train(pl, Setup(), without(data_with("", 0), [index])))
