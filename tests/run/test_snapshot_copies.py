"""A snapshot's copy: a save shares it, it overlaps the next step, and it omits what is frozen."""

import copy
import tracemalloc
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import lightning.pytorch as pl
import orbax.checkpoint as ocp
import pytest
import torch
from torch.overrides import TorchFunctionMode

import lastgood
from lastgood.lightning import LastGood
from lastgood.runtime import checkpoint_writer, rest, save_schedule
from lastgood.storage import runs
from lastgood.torch import Guard
from tests.flax import support as flax
from tests.lightning.support import fit
from tests.support import DEVICE, actions, saved_steps
from tests.torch.support import assert_same, imitate_slow_transfers

SIZE = 2**15  # values in a tensor that is large enough to be shared
OPTIONS = {"policy": {"max_skips": 0, "spikes": False}, "diagnose": False}


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr("lastgood.recovery.snapshots.INTERVAL", 5)
    monkeypatch.setattr("lastgood.recovery.snapshots.CONFIRM_STEPS", 5)


class Tied(pl.LightningModule):
    """`between(module, index)` is called ahead of each step, and `states` has what it found."""

    def __init__(self, between=lambda module, index: None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(1, 2, SIZE, device=DEVICE))
        self.tied = self.weight
        self.adam = torch.optim.Adam([self.weight], 0.01)
        self.between = between
        self.states = {}

    def state(self):
        return copy.deepcopy([self.weight.detach(), self.adam.state_dict()["state"]])

    def training_step(self, batch):
        index, push = batch
        self.between(self, int(index))
        return self.weight.square().sum() * torch.as_tensor(push).sqrt()

    def note_state(self, module, index):
        self.states[index] = self.state()

    def configure_optimizers(self):
        return self.adam


def by_hand(folder, module, pushes, **options):
    def step(batch):
        module.adam.zero_grad()
        module.training_step(batch).backward()
        module.adam.step()

    with Guard(folder, module, module.adam, **OPTIONS | options) as guard:
        guarded = guard.wrap(step)
        for batch in enumerate(pushes):
            guarded(batch)


def in_lightning(folder, module, pushes, **options):
    fit(module, list(enumerate(pushes)), LastGood(folder, **OPTIONS | options))


def stored(folder, step):
    (path,) = [*folder.glob(f"*/*-step-{step}/*.pt"), *folder.glob(f"*/*-step-{step}/*.ckpt")]
    content = torch.load(path)
    weights = content.get("model", content.get("state_dict"))
    optimizer = content.get("optimizer") or content["optimizer_states"][0]
    assert weights["tied"].data_ptr() == weights["weight"].data_ptr()
    assert path.stat().st_size < 3.5 * 4 * SIZE
    return [weights["weight"], optimizer["state"]]


def wait_for_saves(*args):
    for thread in list(runs.saving):
        thread.join()


# A save and a snapshot at one step.


class CopiesOfWeights(TorchFunctionMode):
    """Counts those that are made for a save. A snapshot's are of bytes."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and (kwargs or {}).get("copy"):
            self.count += args[0].shape == (SIZE,)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("every", "copied"), [(5, 0), (6, 3)])
@pytest.mark.parametrize("run", [by_hand, in_lightning])
def test_a_save_at_a_snapshot_makes_no_copy_of_its_own(run, every, copied, tmp_path):
    counts = {}

    def between(module, index):
        module.note_state(module, index)
        counts[index] = copies.count

    module = Tied(between)
    with CopiesOfWeights() as copies:
        run(tmp_path, module, [1.0] * 8, every_n_train_steps=every)
    assert counts[every] - counts[every - 1] == copied
    assert_same(stored(tmp_path, every), module.states[every])


def test_a_save_has_what_a_hook_wrote_after_the_snapshot(tmp_path):
    def double(*args):
        module.weight.data.mul_(2)

    module = Tied()
    module.between = module.note_state
    module.register_state_dict_pre_hook(double)
    by_hand(tmp_path, module, [1.0] * 7, every_n_train_steps=5)
    assert_same(stored(tmp_path, 5), module.states[5])


@pytest.mark.parametrize(("every", "copied"), [(5, 0), (6, 1)])
def test_a_flax_save_at_a_snapshot_makes_no_copy_of_its_own(every, copied, tmp_path, monkeypatch):
    real, copies = jax.device_put, []

    def device_put(value, *args, **kwargs):
        copies.append(isinstance(value, jax.Array) and kwargs.get("may_alias") is False)
        return real(value, *args, **kwargs)

    def step(state, push):
        counts.append(sum(copies))
        return donating(state, push)

    donating, counts = jax.jit(flax.line_step, donate_argnums=0), []
    monkeypatch.setattr(jax, "device_put", device_put)
    start = {"params": jnp.zeros(2**19)}
    flax.train(tmp_path, start, step, [1.0] * 8, every_n_train_steps=every, **OPTIONS)
    assert counts[-1] - counts[1] == copied  # the first step has made a trial
    (folder,) = tmp_path.glob(f"*/*-step-{every}")
    entry = folder / lastgood.latest(tmp_path).rpartition("/")[2]
    saved = ocp.StandardCheckpointer().restore(entry, {"params": jnp.zeros(2**19)})
    assert (saved["params"] == every).all()


@pytest.mark.parametrize(("seconds_a_step", "saved"), [(3.0, [4, 10, 15]), (11.0, [1, 4, 7])])
def test_a_timed_save_waits_for_a_snapshot_but_for_one_interval_at_most(
    seconds_a_step, saved, tmp_path, monkeypatch
):
    def between(module, index):
        wait_for_saves()
        clock.now += seconds_a_step

    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    for module in (save_schedule, checkpoint_writer, rest):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr("lastgood.runtime.rollback._LARGE", SIZE)
    by_hand(tmp_path, Tied(between), [1.0] * 16, keep=20)
    assert saved_steps(tmp_path)[:3] == saved


# A copy that is still under way in the next step.


@pytest.mark.parametrize("run", [by_hand, in_lightning])
def test_moments_are_copied_beside_the_next_step_and_come_back_exactly(run, tmp_path, monkeypatch):
    def between(module, index):
        module.note_state(module, index)
        under_way[index] = sum(len(source) for t in transfers for _, source in t.pairs)

    transfers, under_way = imitate_slow_transfers(monkeypatch), {}
    module = Tied(between)
    run(tmp_path, module, [1.0] * 17 + [-1.0], every_n_train_steps=10)
    assert (under_way[15], under_way[16]) == (2 * 4 * SIZE, 0)
    (incident,) = lastgood.incidents(tmp_path)
    assert incident.restored_step == 10
    assert_same(module.state(), module.states[10])
    assert_same(stored(tmp_path, 10), module.states[10])


def halve_moments(steps, through_data, module, index):
    module.note_state(module, index)
    if index in steps:
        moment = module.adam.state[module.weight]["exp_avg"]
        (moment.data if through_data else moment).mul_(0.5)


def test_moments_that_the_loop_writes_are_copied_ahead_of_the_next_step(tmp_path, monkeypatch):
    imitate_slow_transfers(monkeypatch)
    module = Tied(partial(halve_moments, range(1, 17), False))
    by_hand(tmp_path, module, [1.0] * 17 + [-1.0], every_n_train_steps=0)
    assert lastgood.incidents(tmp_path)[0].restored_step == 10
    assert_same(module.state(), module.states[10])


def test_a_snapshot_that_was_overtaken_is_never_brought_back(tmp_path, monkeypatch, said):
    imitate_slow_transfers(monkeypatch)
    module = Tied(partial(halve_moments, [10], True))
    by_hand(tmp_path, module, [1.0] * 17 + [-1.0], every_n_train_steps=0)
    restored = lastgood.incidents(tmp_path)[0].restored_step
    assert said("changed while it was being copied")
    assert restored < 10
    assert_same(module.state(), module.states[restored])


# Frozen leaves in Flax.

BASE = 2**20  # values


@partial(jax.jit, donate_argnums=0)
def adapt(state, pushes):
    push, push_of_base = jnp.sqrt(pushes[0]), pushes[1]
    return {"params": state["params"] + push, "base": state["base"].at[-1].add(push_of_base)}, push


def adapted(folder, pushes, step=adapt):
    start = {"params": jnp.zeros(3), "base": jnp.ones(BASE)}
    return flax.train(folder, start, step, pushes, every_n_train_steps=0, **OPTIONS)


@pytest.mark.parametrize(("push_of_base", "copies"), [(0.0, 0), (1.0, 4)])
def test_flax_keeps_no_frozen_leaf_in_host_memory(push_of_base, copies, tmp_path):
    def step(state, pushes):
        held.append(tracemalloc.get_traced_memory()[0] // (4 * BASE))
        return adapt(state, pushes)

    held = []
    adapt({"params": jnp.zeros(3), "base": jnp.ones(BASE)}, (1.0, 0.0))
    tracemalloc.start()
    try:
        adapted(tmp_path, [(1.0, push_of_base)] * 22, step)
    finally:
        tracemalloc.stop()
    assert bool(held[-1]) == bool(copies)
    assert held[-1] <= copies


@pytest.mark.parametrize(("thawed_at", "base"), [(99, 1), (7, 4), (12, 1)])
def test_a_flax_rollback_brings_back_a_leaf_that_was_or_is_frozen(thawed_at, base, tmp_path):
    pushes = [(1.0, float(index >= thawed_at)) for index in range(17)]
    state = adapted(tmp_path, [*pushes, (-1.0, 5.0)])
    assert actions(tmp_path) == [(17, "rollback")]
    assert (state["params"][0], state["base"][0], state["base"][-1]) == (10, 1, base)
