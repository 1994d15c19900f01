"""What fits unguarded fits guarded. A CPU stands in for the device, with a limit on its copies."""

import copy
import gc
import inspect
import itertools
import math
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn
from torch.overrides import TorchFunctionMode

import lastgood
from lastgood import flax as with_flax
from lastgood.flax import capture, room
from lastgood.lightning import LastGood
from lastgood.torch import Guard
from tests.flax import support as flax
from tests.lightning.support import fit
from tests.support import ROOT, actions, unseen
from tests.torch.support import assert_same
from tests.transformers import support as transformers
from tests.versions import needs

FALLBACK = "goes on as with `low_memory=True`"


class Device(TorchFunctionMode):
    """Sees the guard's copies on the device. Those from number `full_from` on fail."""

    def __init__(self, full_from=math.inf):
        super().__init__()
        self.full_from = full_from
        self.made = 0
        self._live = unseen(copies=[])

    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_copy = func.__name__ in ("clone", "_foreach_clone", "empty_like")
        caller = inspect.currentframe().f_back.f_code.co_filename
        if not (is_copy and caller.startswith(str(ROOT / "callbacks"))):
            return func(*args, **kwargs or {})
        if self.made >= self.full_from:
            raise torch.OutOfMemoryError("the device is full")
        self.made += 1
        result = func(*args, **kwargs or {})
        is_list = isinstance(result, list | tuple)
        pairs = zip(args[0], result, strict=True) if is_list else [(args[0], result)]
        self._live.copies += [
            weakref.ref(made) for own, made in pairs if isinstance(own, nn.Parameter)
        ]
        return result

    def need_it_all(self):
        def is_taken():
            return any(tensor() is not None for tensor in self._live.copies)

        if is_taken():
            gc.collect()
        if is_taken():
            raise torch.OutOfMemoryError("the device is full")


class Own(torch.optim.Optimizer):
    """An optimizer that the guard does not know, and so copies. It may fail halfway."""

    def __init__(self, weights, allocate):
        super().__init__(weights, {"lr": 0.05})
        self.allocate = allocate

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for weight in self.param_groups[0]["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            weight -= self.param_groups[0]["lr"] * momentum.lerp_(weight.grad, 0.5)
            self.allocate("update")
        return loss


class Net(nn.Module):
    def __init__(self, allocate):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)
        )
        self.allocate = allocate

    def forward(self, x):
        hidden = self.layers[:3](x)
        self.allocate("forward")
        hidden.register_hook(lambda _: self.allocate("backward"))
        return self.layers[3](hidden).square().mean()


def data(bad=()):
    batches = list(torch.randn(12, 6, 4, generator=torch.Generator().manual_seed(1)))
    return [x * math.nan if index in bad else x for index, x in enumerate(batches)]


def in_loop(folder, batches, allocate=lambda phase: None, form="wrap", **options):
    net = Net(allocate)
    optimizer = Own(net.parameters(), allocate)
    calls = 2 if form == "accumulating" else 1

    def step(x, index, watch=lambda loss: loss):
        watch(net(x)).backward()
        if index % calls == calls - 1:
            optimizer.step()
            optimizer.zero_grad()

    if folder is None:
        for index, x in enumerate(batches):
            step(x, index)
        return net.state_dict()
    with Guard(folder, net, optimizer, **options) as guard:
        guarded = partial(step, watch=guard.watch) if form == "watch" else guard.wrap(step)
        for index, x in enumerate(batches):
            guarded(x, index)
    return net.state_dict()


def in_lightning(folder, batches, allocate=lambda phase: None, accumulate=1):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(allocate)

        def training_step(self, x):
            return self.net(x)

        def configure_optimizers(self):
            return Own(self.parameters(), allocate)

    module = Module()
    guards = [LastGood(folder)] if folder else []
    made = fit(module, batches, *guards, accelerator="cpu", accumulate_grad_batches=accumulate)
    return module.state_dict(), made.global_step


LOOPS = {
    "wrap": in_loop,
    "accumulating": partial(in_loop, form="accumulating"),
    "watch": partial(in_loop, form="watch"),
    "lightning": in_lightning,
    "lightning, accumulating": partial(in_lightning, accumulate=3),
}
in_each = pytest.mark.parametrize("run", LOOPS.values(), ids=LOOPS)


@in_each
def test_any_of_the_guards_copies_may_fail(run, tmp_path, said):
    expected = run(None, data())
    for count in range(0, 12):
        with Device(full_from=count):
            assert_same(run(tmp_path / str(count), data()), expected)
        assert len(said(FALLBACK)) == count + 1


@pytest.mark.parametrize(
    ("loop", "phase", "first"),
    [
        *itertools.product(
            sorted(LOOPS.keys() - {"watch"}), ["forward", "backward", "update"], [0, 5]
        ),
        ("watch", "update", 5),
    ],
)
def test_a_step_that_needs_the_room_of_a_copy_gets_it(loop, phase, first, tmp_path, said):
    run = LOOPS[loop]
    expected = run(None, data())
    count = itertools.count()

    def allocate(now):
        if now == phase and next(count) >= first * (6 if phase == "update" else 1):
            device.need_it_all()

    with Device() as device:
        assert_same(run(tmp_path, data(), allocate), expected)
    assert actions(tmp_path) == []
    assert len(said(FALLBACK)) <= 1


def test_the_trainers_update_gets_the_room_too(tmp_path, said):
    def run(guarded, allocate):
        model = transformers.tiny()
        kind = partial(transformers.Trainer, optimizers=(Own(model.parameters(), allocate), None))
        make = transformers.guarded if guarded else transformers.trainer
        return transformers.trained(make(tmp_path, model=model, kind=kind, use_cpu=True))[0]

    expected = copy.deepcopy(run(False, lambda phase: None))
    with Device() as device:
        assert_same(run(True, lambda phase: device.need_it_all()), expected)
    assert len(said(FALLBACK)) == 1


def test_a_step_that_does_not_fit_by_itself_raises(tmp_path):
    def allocate(phase):
        raise torch.OutOfMemoryError("the device is full")

    with pytest.raises(torch.OutOfMemoryError):
        in_loop(tmp_path, data(), allocate)
    assert actions(tmp_path) == []


def test_with_no_room_a_bad_batch_is_still_skipped_and_traced(tmp_path):
    expected = in_loop(tmp_path / "roomy", data(bad=[7]))
    with Device(full_from=0):
        assert_same(in_loop(tmp_path, data(bad=[7])), expected)
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.step, incident.action, incident.origin.phase) == (7, "skip", "input")


@pytest.mark.parametrize(("free", "fits"), [(500, True), (31, False)])
def test_free_memory_is_looked_at_ahead_of_the_first_copy(free, fits, tmp_path, monkeypatch, said):
    """The copy of the weights and the momentum takes 520 bytes, and 3% are kept spare."""
    figures = {"mem_get_info": (free * 10, 10_000), "memory_reserved": 10_000 - free * 10}
    figures["max_memory_reserved"] = figures["memory_reserved"]
    for name, figure in figures.items():
        monkeypatch.setattr(torch.cpu, name, lambda device, figure=figure: figure, raising=False)
    held = []

    def allocate(phase):
        try:
            device.need_it_all()
        except torch.OutOfMemoryError:
            held.append(phase)

    with Device() as device:
        in_loop(tmp_path, data(), allocate)
    assert set(held) == ({"update"} if fits else set())
    assert len(said(FALLBACK)) == (not fits)


EXHAUSTED = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
SIZE = 2**15


def large_arrays():
    gc.collect()
    return sum(array.size == SIZE for array in jax.live_arrays())


@partial(jax.jit, donate_argnums=0)
def donating(state, push):
    return {"params": state["params"] + jnp.sqrt(push)}, jnp.sqrt(push)


def in_flax(folder, step, pushes, **options):
    state = {"params": jnp.zeros(SIZE)}
    with with_flax.Guard(folder, **options) as guard:
        guarded = guard.wrap(step)
        for push in pushes:
            state, _ = guarded(state, np.float32(push))
    return float(state["params"][0])


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("full_from", [0, 1, 4])
def test_a_copy_of_a_donated_state_may_fail(full_from, late, tmp_path, monkeypatch, said):
    real, count = capture._copies, itertools.count()

    def copies(leaves):
        if any(leaf.size == SIZE for leaf in leaves) and next(count) >= full_from:
            raise EXHAUSTED
        return real(leaves)

    monkeypatch.setattr(capture, "_copies", copies)
    assert in_flax(tmp_path, donating, [1] * 8 + [-1] + [1] * 3, late=late) == 11
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.step, incident.action, incident.origin.op) == (8, "skip", "sqrt")
    assert len(said(FALLBACK)) == 1


@pytest.mark.parametrize("has_donated", [False, True])
@pytest.mark.parametrize("first", [0, 5])
@needs("jax>=0.10")  # older ones list each array twice
def test_a_jax_step_that_needs_the_room_of_the_copy_gets_it(first, has_donated, tmp_path, said):
    others, count = large_arrays(), itertools.count()

    def step(state, push):
        is_full = next(count) >= first and large_arrays() > others + 1
        if is_full and has_donated:
            donating(state, push)
        if is_full:
            raise EXHAUSTED
        return donating(state, push)

    assert in_flax(tmp_path, step, [1] * 9) == 9
    assert (actions(tmp_path), len(said(FALLBACK))) == ([], 1)


def test_nnx_objects_get_the_copy_if_their_arrays_are_gone(tmp_path):
    compiled = nnx.jit(flax.nnx_step, donate_argnums=(0, 1))
    count = itertools.count()

    def step(*arguments):
        result = compiled(*arguments)
        if next(count) == 4:
            raise EXHAUSTED
        return result

    expected, objects = flax.nnx_state(), flax.nnx_state()
    with with_flax.Guard(tmp_path) as guard:
        guarded = guard.wrap(step)
        for batch in flax.batches():
            guarded(*objects, batch)
            compiled(*expected, batch)
    np.testing.assert_equal(flax.values(objects), flax.values(expected))


@pytest.mark.parametrize(("free", "most"), [(8 * SIZE, 2), (SIZE, 1)])
@needs("jax>=0.10")  # older ones list each array twice
def test_a_jax_device_is_looked_at_ahead_of_the_first_copy(free, most, tmp_path, monkeypatch, said):
    monkeypatch.setattr(room, "free_bytes", lambda device: free)
    others, seen = large_arrays(), []

    def step(state, push):
        if not isinstance(push, jax.core.Tracer):
            seen.append(large_arrays() - others)
        return donating(state, push)

    assert in_flax(tmp_path, step, [1] * 6 + [-1], diagnose=False) == 6
    assert (seen[:2], max(seen)) == ([1, 1], most)
    assert len(said(FALLBACK)) == (most == 1)


def test_no_replay_meets_the_activations_of_the_one_before(tmp_path):
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters())
    seen = unseen(activations=[], alive=[])

    def step(x):
        seen.alive.append(sum(hidden() is not None for hidden in seen.activations))
        optimizer.zero_grad()
        hidden = model[0](x)
        seen.activations.append(weakref.ref(hidden))
        (model[1](hidden) / x.norm(dim=1, keepdim=True)).sum().backward()
        optimizer.step()

    batches = data()[:3]
    batches[2][1] = 0
    gc.disable()
    try:
        with Guard(tmp_path, model, optimizer) as guard:
            list(map(guard.wrap(step), batches))
    finally:
        gc.enable()
    assert lastgood.incidents(tmp_path)[0].origin.rows == (1,)
    assert len(seen.alive) > 6 and not any(seen.alive)
