"""The models and the variants of a step, in plain PyTorch and in Lightning.

A variant is a function that runs a number of steps.
"""

import queue
import tempfile
import threading
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks.cost import passes
from benchmarks.trainer import bare_trainer
from lastgood.lightning import LastGood
from lastgood.torch import Guard

VARIANTS = [
    "unguarded",
    "the same again",
    "lastgood",
    "lastgood, late",
    "bare norms",
    "isfinite loop",
    "detect_anomaly",
]
VARIANTS += ["arc-training"] * bool(find_spec("arc"))
VARIANTS += ["stabilityguard"] * bool(find_spec("stabilityguard"))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCALED = "ResNet-18 in float16 with a scaler"


class InBfloat16(nn.Sequential):
    def forward(self, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return super().forward(x).float()


def transformer(layers=6, width=256, shape=(8, 128), kind=nn.Sequential, fused=None, words=1024):
    layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True)
    body = nn.TransformerEncoder(layer, layers)
    model = kind(nn.Embedding(words, width), body, nn.Linear(width, words), nn.Flatten(0, 1))
    tokens = torch.randint(words, (2, *shape))
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), 1e-4, fused=fused)
    return model, optimizer, (tokens[0], tokens[1].flatten())


def gpt(layers=12, width=768, rows=16, fused=True, compiled=False):
    """By default 124M parameters and 16,384 tokens a step. Without a GPU it is tiny, as a check."""
    size = (layers, width, (rows, 1024)) if DEVICE == "cuda" else (1, 64, (2, 8))
    model, optimizer, batch = transformer(*size, InBfloat16, fused, 25152 if size[0] > 1 else 64)
    if compiled:
        model.compile()
    return model, optimizer, batch


def convolution(inputs, outputs, size, stride):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        stride = width // inputs
        self.first, self.second = (
            convolution(inputs, width, 3, stride),
            convolution(width, width, 3, 1),
        )
        self.around = convolution(inputs, width, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.around(x)).relu()


def resnet(rows=32, side=32):
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    model = nn.Sequential(
        convolution(3, 64, 3, 1), nn.ReLU(), *map(Block, widths, widths[1:]), *head
    )
    batch = torch.randn(rows, 3, side, side), torch.randint(10, (rows,))
    return model, torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9), batch


def mlp():
    model = nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    batch = torch.randn(32, 64), torch.randint(10, (32,))
    return model, torch.optim.Adam(model.parameters(), 1e-6), batch


def narrow():
    """As many tensors as the transformer for a GPU, but so small that the host's time is all."""
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(75)))
    batch = torch.randn(4, 8), torch.randint(8, (4,))
    return model, torch.optim.AdamW(model.to(DEVICE).parameters(), 1e-6, fused=True), batch


MODELS = {
    "transformer": transformer,
    "ResNet-18": resnet,
    "tiny MLP": mlp,
    "150 tensors": narrow,
    "transformer 10 times larger": lambda: transformer(16, 512),
    "transformer with a fused AdamW": lambda: transformer(fused=True),
    "fused 124M": gpt,
    "fused and compiled": partial(gpt, compiled=True),
    "124M with the default optimizer": partial(gpt, fused=None),
    "fused 1B": partial(gpt, 18, 2048, 8),
    SCALED: partial(resnet, *((128, 96) if DEVICE == "cuda" else (2, 8))),
}


def built(make):
    torch.manual_seed(0)
    model, optimizer, batch = make()
    model.forward = passes.timed(model.forward, wait)
    return model.to(DEVICE), optimizer, tuple(part.to(DEVICE) for part in batch)


def wait(result=None):
    torch.get_device_module(DEVICE).synchronize()


torch.autograd.backward = passes.timed(torch.autograd.backward, wait)


def device_peak():
    return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None


def all_finite(model, loss):
    """The usual check by hand. It looks at neither buffers nor the optimizer's state."""
    weights = list(model.parameters())
    return all(t.isfinite().all() for t in (loss, *weights, *(weight.grad for weight in weights)))


def bare_norms(optimizer, loss=None):
    """The least that the guard's checks could cost: with a loss the gradients, else the state."""
    weights = optimizer.param_groups[0]["params"]
    moments = [v for state in optimizer.state.values() for v in state.values() if v.ndim]
    tensors = weights + moments if loss is None else [loss, *(weight.grad for weight in weights)]
    with torch.no_grad():
        return torch.stack(torch._foreach_norm(tensors)).tolist()


def plain(variant, make):
    model, optimizer, batch = built(make)
    folder = tempfile.TemporaryDirectory()
    scaler = torch.GradScaler(DEVICE) if make is MODELS[SCALED] else None
    if variant == "stabilityguard":
        from stabilityguard import GuardedOptimizer

        optimizer = GuardedOptimizer(optimizer, model, log_dir=folder.name, verbose=False)
    if variant == "arc-training":
        import arc

        with redirect_stdout(None):
            controller = arc.Controller(model, optimizer)

    def scaled_step(batch):
        with torch.autocast(DEVICE, torch.float16):
            loss = cross_entropy(model(batch[0]), batch[1])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    def step(batch):
        optimizer.zero_grad()
        if scaler:
            return scaled_step(batch)
        loss = cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        if variant == "isfinite loop":
            assert all_finite(model, loss)
        if variant == "arc-training":
            controller.step(loss)
        if variant == "bare norms":
            bare_norms(optimizer, loss)
        optimizer.step()
        if variant == "bare norms":
            bare_norms(optimizer)
        return loss

    if variant.startswith("lastgood"):
        options = {"extra": scaler and {"scaler": scaler}, "late": variant.endswith("late")}
        step = Guard(folder.name, model, optimizer, **options).wrap(step)

    def run(steps, folder=folder):
        with torch.autograd.set_detect_anomaly(variant == "detect_anomaly"), redirect_stdout(None):
            for _ in range(steps):
                step(batch)
        wait()

    return run


class Module(pl.LightningModule):
    """Its Trainer runs in a thread, and waits here for its turn."""

    def __init__(self, variant, make):
        super().__init__()
        self.model, self.optimizer, self.batch = built(make)
        self.variant, self.left, self.turns, self.done = variant, 0, queue.Queue(), queue.Queue()

    def configure_optimizers(self):
        return self.optimizer

    def training_step(self, batch):
        if not self.left:
            self.done.put(None)
            self.left = self.turns.get()
        self.left -= 1
        return cross_entropy(self.model(batch[0]), batch[1])


class ByHand(pl.Callback):
    def on_before_backward(self, trainer, module, loss):
        self.loss = loss

    def on_before_optimizer_step(self, trainer, module, optimizer):
        assert all_finite(module, self.loss)


class BareNorms(ByHand):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        bare_norms(optimizer, self.loss)

    def on_train_batch_end(self, trainer, module, *args):
        bare_norms(module.optimizer)


def lightning(variant, make):
    module, folder = Module(variant, make), tempfile.TemporaryDirectory()
    known = {
        "lastgood": LastGood(folder.name),
        "lastgood, late": LastGood(folder.name, late=True),
        "isfinite loop": ByHand(),
        "bare norms": BareNorms(),
    }
    callbacks = [known[variant]] if variant in known else []
    if variant == "arc-training":
        from arc.api.integrations import LightningCallback

        callbacks = [LightningCallback()]
    trainer = bare_trainer(callbacks, DEVICE)
    data = torch.utils.data.DataLoader([module.batch] * 10**6, batch_size=None)
    with redirect_stdout(None):
        threading.Thread(target=trainer.fit, args=(module, data), daemon=True).start()
        module.done.get()

    def run(steps, folder=folder):
        # The Trainer's own flag would switch the mode on for every thread.
        with torch.autograd.set_detect_anomaly(variant == "detect_anomaly"), redirect_stdout(None):
            module.turns.put(steps)
            module.done.get(timeout=600)
        wait()

    return run


def scans(shapes, dtype):
    """One flat read of some tensors' bytes, and the guard's scan of them."""
    from lastgood.detection.finite import FiniteChecker
    from lastgood.torch.checks import fused

    tensors = [torch.randn(shape).to(DEVICE, getattr(torch, dtype)) for shape in shapes]
    flat, scanner = (
        torch.cat([tensor.flatten() for tensor in tensors]),
        fused.FusedCheck(FiniteChecker(())),
    )
    named = [(str(i), tensor) for i, tensor in enumerate(tensors)]

    def scan():
        assert fused.read([scanner.launch("state", tensors, lambda: named)])[0].finite

    return lambda: flat.sum().item(), scan
