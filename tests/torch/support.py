"""A small model and its data, for the PyTorch and Lightning tests."""

import itertools
import math
import threading
from collections import Counter

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lastgood.torch import Guard
from lastgood.torch.tree import named_tensors
from tests.support import DEVICE

WAITS = {"tolist", "item", "numpy", "cpu", "__bool__", "__float__", "__int__", "__array__"}
WAITS |= {"allclose", "equal"}


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts, self.marks = Counter(), []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.counts[function.__name__] += 1
        return function(*args, **kwargs or {})

    def mark(self, *args):
        self.marks.append(self.counts.copy())

    def per_step(self, names):
        made = [sum(b[n] - a[n] for n in names) for a, b in itertools.pairwise(self.marks)]
        return max(made)


def network(dropout=0.0, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1)
    return nn.Sequential(*layers).to(DEVICE)


def batches(count=8, bad=(), value=math.nan):
    generator = torch.Generator().manual_seed(1)
    inputs = [torch.randn(6, 4, generator=generator).to(DEVICE) for _ in range(count)]
    data = [(x, x.sum(1, keepdim=True).sin()) for x in inputs]
    for index in bad:
        data[index][0][2, 1] = value
    return data


def pushed(folder, pushes, size=1, **options):
    """A guarded run. Returns a weight that is the sum of the pushes; a negative one gives NaN."""
    model = torch.nn.Linear(size, 1, bias=False, device=DEVICE)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

    def step(push):
        optimizer.zero_grad()
        (-model.weight.sum() * torch.tensor(push).sqrt() ** 2).backward()
        optimizer.step()

    with Guard(folder, model, optimizer, **options) as guard:
        guard.restore()
        guarded = guard.wrap(step)
        for _, push in guard.steps(pushes):
            guarded(push)
    return model.weight[0, -1].item()


def linear_guard(folder, **options):
    """A guard, and its wrapped step."""
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(value=1.0):
        optimizer.zero_grad()
        model(torch.full((2,), value)).sum().backward()
        optimizer.step()

    guard = Guard(folder, model, optimizer, diagnose=False, **options)
    return guard, guard.wrap(step)


def without(data, dropped):
    return [batch for index, batch in enumerate(data) if index not in dropped]


def assert_same(left, right, path="state"):
    """Bit for bit, through nested containers."""
    if isinstance(left, torch.Tensor):
        assert left.dtype == right.dtype, path
        assert torch.equal(left.to_dense().cpu(), right.to_dense().cpu()), path
    elif isinstance(left, dict):
        assert left.keys() == right.keys(), path
        for key in left:
            assert_same(left[key], right[key], f"{path}.{key}")
    elif isinstance(left, list | tuple):
        assert len(left) == len(right), path
        for index, pair in enumerate(zip(left, right, strict=True)):
            assert_same(*pair, f"{path}.{index}")
    else:
        assert left == right, path


def is_finite(state):
    return all(tensor.to_dense().isfinite().all() for _, tensor in named_tensors(state))


def spoil_gradient(tensor, value):
    """`tensor`, with a backward pass that puts `value` in one element of its gradient."""

    def spoil(gradient):
        gradient = gradient.clone()
        gradient.view(-1)[0] = value
        return gradient

    alias = tensor.clone()
    alias.register_hook(spoil)
    return alias


def imitate_slow_transfers(monkeypatch):
    """Snapshots go a GPU's way, and a side stream copies only when it is waited for."""
    transfers = []

    class Transfer:
        def __init__(self, device, pairs):
            self.pairs = list(pairs)
            self.lock = threading.Lock()  # a save's thread waits too
            transfers.append(self)

        def wait(self):
            with self.lock:
                for target, source in self.pairs:
                    target.copy_(source)
                self.pairs = []

        hold_device = wait

    monkeypatch.setattr(
        "lastgood.torch.capture.pinned.PinnedMemory.takes", lambda _, t: t.numel() > 0
    )
    monkeypatch.setattr("lastgood.torch.capture.pinned.Transfer", Transfer)
    return transfers
