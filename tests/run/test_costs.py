"""What a healthy step costs, by counting: waits for the device, copies, and what piles up."""

import gc
import itertools
import tracemalloc
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import lastgood
from lastgood import flax as with_flax
from lastgood.lightning import LastGood
from lastgood.torch import Guard
from tests.flax.support import line_step
from tests.lightning.support import Module, fit
from tests.support import DEVICE, actions, names
from tests.torch.support import batches, network

WAITS = {"tolist", "item", "numpy", "cpu", "__bool__", "__float__", "__int__", "__array__"}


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


def torch_steps(folder, model, optimizer, clip=False, **options):
    def step(batch):
        optimizer.zero_grad()
        loss = (model(batch[0].to(next(model.parameters()).dtype)) - batch[1]).square().mean()
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    with (
        Guard(folder, model, optimizer, every_n_train_steps=0, **options) as guard,
        Calls() as calls,
    ):
        for index, batch in enumerate(batches(30)):
            guard.wrap(step)(batch)
            # After its first two steps, the guard looks at what the loop does between them.
            if index >= 2:
                calls.mark()
    return calls


@pytest.mark.parametrize("clip", [False, True])
def test_pytorch_waits_twice_a_step(clip, tmp_path):
    model = network()
    calls = torch_steps(tmp_path, model, torch.optim.SGD(model.parameters(), 0.01, 0.9), clip)
    assert calls.per_step(WAITS) == 2


@pytest.mark.parametrize("clip", [None, 1.0])
def test_lightning_waits_twice_a_step(clip, tmp_path):
    class Marking(Module):
        def optimizer(self):
            return torch.optim.SGD(self.parameters(), 0.01, 0.9)

        def on_train_batch_end(self, *args):
            calls.mark()

    with Calls() as calls:
        fit(
            Marking(),
            batches(30),
            LastGood(tmp_path, every_n_train_steps=0),
            gradient_clip_val=clip,
        )
    assert calls.per_step(WAITS) == 2


def test_the_number_of_kernels_does_not_grow_with_the_number_of_large_tensors(tmp_path):
    def kernels(layers):
        linear = [torch.nn.Linear(80, 80, bias=False) for _ in range(layers)]
        model = torch.nn.Sequential(torch.nn.Linear(4, 80, bias=False), *linear).to(DEVICE)
        calls = torch_steps(tmp_path / str(layers), model, torch.optim.SGD(model.parameters()))
        return calls.per_step(
            ["_foreach_norm", "linalg_vector_norm", "cat", "stack", "hstack", "clone"]
        )

    assert kernels(3) == kernels(30)


@pytest.mark.parametrize(
    ("spoil", "noticed"),
    [
        (lambda state: state["exp_avg_sq"].fill_(torch.inf), 3),
        (lambda state: state.update(exp_avg_sq=state["exp_avg_sq"] + torch.inf), 3),
        (lambda state: state["exp_avg_sq"].data.fill_(torch.nan), 3),
        (lambda state: state["exp_avg_sq"].data.fill_(torch.inf), 11),
    ],
)
@pytest.mark.parametrize("fused", [False, True])
def test_moments_that_are_seldom_read_cannot_be_spoilt_unseen(spoil, noticed, fused, tmp_path):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)

    def step(batch):
        optimizer.zero_grad()
        model(batch[0]).square().mean().backward()
        optimizer.step()

    with Guard(tmp_path, model, optimizer) as guard:
        for index, batch in enumerate(batches(14)):
            if index == 3:
                spoil(optimizer.state[model[0].weight])
            guard.wrap(step)(batch)
    assert actions(tmp_path) == [(noticed, "rollback")]
    assert "0.weight.exp_avg_sq" in names(lastgood.incidents(tmp_path)[0])


@pytest.mark.parametrize(("low_memory", "copied"), [(False, True), (True, False)])
def test_low_memory_never_copies_the_state_ahead_of_an_update(low_memory, copied, tmp_path):
    model = torch.nn.Linear(4, 1).to(DEVICE).half()
    calls = torch_steps(tmp_path, model, torch.optim.SGD(model.parameters()), low_memory=low_memory)
    assert bool(calls.per_step(["clone", "_foreach_clone", "_foreach_copy_"])) is copied


def large():
    return {"params": jnp.zeros(300_000), "other": jnp.zeros(300_000)}


def large_on_the_device():
    live = [a for a in jax.live_arrays() if a.size == 300_000 and not a.is_deleted()]
    return len({a.unsafe_buffer_pointer() for a in live})


@pytest.mark.parametrize("late", [False, True])
def test_flax_waits_once_a_step_and_if_late_only_after_starting_the_next(
    late, tmp_path, monkeypatch
):
    events = []

    def watched(real):
        def call(value, *args, **kwargs):
            arrays = [leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, jax.Array)]
            if arrays and not (events and events[-1] == "inside"):
                events.append("inside")
                result = real(value, *args, **kwargs)
                events[-1] = arrays
                return result
            return real(value, *args, **kwargs)

        return call

    with with_flax.Guard(tmp_path, late=late, every_n_train_steps=0) as guard:
        step, state = guard.wrap(jax.jit(line_step, donate_argnums=0)), large()
        for _ in range(4):
            state, _ = step(state, 1.0)
        with monkeypatch.context() as patched:
            for owner, name in ((np, "asarray"), (np, "array"), (jax, "device_get")):
                patched.setattr(owner, name, watched(getattr(owner, name)))
            for push in range(2, 32):
                state, _ = step(state, push / 32)
    assert len(events) == 30
    assert all(array.size <= 3 for arrays in events for array in arrays)
    # The last entry of what was read is that step's loss.
    assert events[-1][-1][-1] == (30 if late else 31) / 32


@pytest.mark.parametrize(("low_memory", "copies"), [(False, 2), (True, 1)])
def test_low_memory_keeps_one_copy_of_a_donated_state(low_memory, copies, tmp_path):
    donating, held = jax.jit(line_step, donate_argnums=0), []

    def step(state, push):
        result = donating(state, push)
        held.append(large_on_the_device())
        return result

    gc.collect()
    with with_flax.Guard(tmp_path, low_memory=low_memory, diagnose=False) as guard:
        guarded, state = guard.wrap(step), large()
        for push in [1.0] * 6 + [np.nan, 1.0]:
            state, _ = guarded(state, push)
    assert (max(held), state["params"][0]) == (2 * copies, 7)


@pytest.mark.parametrize("late", [False, True])
def test_the_spare_copy_is_never_the_users_and_goes_with_the_guard(late, tmp_path):
    pushes = [1.0] * 5 + [np.nan, 2.0, np.nan, np.nan, 3.0, 4.0]
    with with_flax.Guard(tmp_path, late=late, diagnose=False) as guard:
        step, state, kept = guard.wrap(jax.jit(line_step, donate_argnums=0)), large(), []
        for push in pushes:
            kept.append(state)
            state, _ = step(jax.tree.map(jnp.copy, state), push)
    assert [old["params"][-1] for old in (*kept[5:], state)] == [5, 5, 7, 7, 7, 10, 14]
    del kept
    gc.collect()
    assert large_on_the_device() == 2


@pytest.mark.slow
def test_memory_does_not_grow_with_steps_or_incidents(tmp_path, monkeypatch):
    monkeypatch.setattr("lastgood.runtime.history_writer._MAX_BUFFERED_STEPS", 50)
    monkeypatch.setattr("logging.Logger.handle", lambda *args: None)
    model, used = torch.nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    with Guard(tmp_path, model, optimizer, diagnose=False) as guard:
        guarded = guard.wrap(step)
        tracemalloc.start()
        for _ in range(3):
            for index in range(500):
                guarded(torch.tensor([torch.nan if index % 10 == 5 else 1.0]))
            gc.collect()
            used.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert used[2] - used[1] < 50_000
