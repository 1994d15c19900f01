"""What a healthy step costs, by counting: waits for the device, copies, and what piles up."""

import gc
import math
import sys
import tracemalloc
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import lastgood
from lastgood import flax as with_flax
from lastgood.lightning import LastGood
from lastgood.storage import history, runs
from lastgood.torch import Guard
from tests.flax.support import line_step
from tests.lightning.support import Module, fit
from tests.support import DEVICE, actions, names
from tests.torch.support import WAITS, Calls, batches, network


def torch_steps(folder, model, optimizer, clip=False, window=1, **options):
    def step(batch, updates):
        loss = (model(batch[0].to(next(model.parameters()).dtype)) - batch[1]).square().mean()
        loss.backward()
        if updates:
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return loss

    with (
        Guard(folder, model, optimizer, every_n_train_steps=0, **options) as guard,
        Calls() as calls,
    ):
        for index, batch in enumerate(batches(30)):
            for micro_batch in range(window):
                guard.wrap(step)(batch, micro_batch == window - 1)
            # After its first two steps, the guard looks at what the loop does between them.
            if index >= 2:
                calls.mark()
    return calls


@pytest.mark.parametrize(("clip", "window"), [(False, 1), (True, 1), (True, 3)])
def test_pytorch_waits_once_a_step(clip, window, tmp_path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
    assert torch_steps(tmp_path, model, optimizer, clip, window).per_step(WAITS) == 1


@pytest.mark.parametrize(("clip", "window"), [(None, 1), (1.0, 1), (1.0, 3)])
def test_lightning_waits_once_a_step(clip, window, tmp_path):
    class Marking(Module):
        def optimizer(self):
            return torch.optim.SGD(self.parameters(), 0.01, 0.9)

        def on_train_batch_end(self, outputs, batch, index):
            if index % window == window - 1:
                calls.mark()

    with Calls() as calls:
        fit(
            Marking(),
            batches(30),
            LastGood(tmp_path, every_n_train_steps=0),
            gradient_clip_val=clip,
            accumulate_grad_batches=window,
        )
    del calls.marks[0]  # the trial of a resume follows it
    assert calls.per_step(WAITS) == 1


@pytest.mark.parametrize("fused", [False, True])
def test_with_a_loss_scaler_the_guard_still_waits_once(fused, tmp_path):
    def waits(guarded):
        model, scaler = network(), torch.GradScaler(DEVICE)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, fused=fused)

        def step(batch):
            optimizer.zero_grad()
            scaler.scale((model(batch[0]) - batch[1]).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()

        with (
            Guard(tmp_path, model, optimizer, extra={"scaler": scaler})
            if guarded
            else nullcontext() as guard,
            Calls() as calls,
        ):
            run = guard.wrap(step) if guarded else step
            for index, batch in enumerate(batches(28)):
                run(batch)
                if index > 16:  # the walk around some of the first calls compares the scale
                    calls.mark()
        return calls.per_step(WAITS)

    assert waits(guarded=True) == waits(guarded=False) + 1


def wide(layers):
    linear = [torch.nn.Linear(80, 80, bias=False) for _ in range(layers)]
    return torch.nn.Sequential(torch.nn.Linear(4, 80, bias=False), *linear).to(DEVICE)


def loop_with(folder, model, before_update=None, after_update=None, steps=20):
    """Yields each step's index and the step. The two functions take that index."""
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=True)

    def step(batch):
        optimizer.zero_grad()
        model(batch[0]).square().mean().backward()
        if before_update:
            before_update(index)
        optimizer.step()
        if after_update:
            after_update(index)

    with Guard(folder, model, optimizer, every_n_train_steps=0) as guard:
        guarded = guard.wrap(step)
        for index, batch in enumerate(batches(steps)):
            yield index, partial(guarded, batch)


def run_all(loop):
    for _, step in loop:
        step()


@pytest.mark.parametrize("through_data", [False, True])
def test_a_gradient_that_is_spoilt_after_the_backward_pass_costs_one_skip(through_data, tmp_path):
    model = wide(2)

    def spoil(index):
        grad = model[1].weight.grad
        if index == 15:
            (grad.data if through_data else grad).div_(0)

    run_all(loop_with(tmp_path, model, spoil))
    assert actions(tmp_path) == [(15, "skip")]
    assert model[1].weight.isfinite().all()


@pytest.mark.parametrize("width", [8, 300])
@pytest.mark.parametrize("clip", ["in place", "through data", "through NumPy", "a new tensor"])
def test_an_infinite_gradient_is_seen_at_the_first_step_that_clips(clip, width, tmp_path):
    def hide(index):
        grad = weight.grad
        if index != 15:
            return
        if clip == "through NumPy" and DEVICE == "cpu":
            grad.numpy()[0, 0] = 1
        elif clip == "a new tensor":
            weight.grad = grad.clamp(-1, 1)
        else:
            (grad if clip == "in place" else grad.data).clamp_(-1, 1)

    def overflow(grad):
        grad = grad.clone()
        grad[0, 0] += torch.inf if index == 15 else 0
        return grad

    model = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Linear(width, width)).to(DEVICE)
    weight = model[1].weight
    weight.register_hook(overflow)
    for index, step in loop_with(tmp_path, model, hide):  # noqa: B007
        step()
    assert actions(tmp_path) == [(15, "skip")]
    assert names(lastgood.incidents(tmp_path)[0]) == ["1.weight.grad"]


def test_a_gradient_whose_norm_overflows_is_still_finite(tmp_path):
    model = torch.nn.Linear(300, 300).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def step():
        optimizer.zero_grad()
        (model.weight - model.weight.detach()).mul(1e30).sum().backward()
        optimizer.step()

    with Guard(tmp_path, model, optimizer) as guard:
        for _ in range(4):
            guard.wrap(step)()
    assert actions(tmp_path) == []


@pytest.mark.parametrize(("through_data", "noticed"), [(False, 12), (True, 13)])
def test_a_weight_spoilt_after_the_update_is_rolled_back_and_then_only_skipped(
    through_data, noticed, tmp_path
):
    model = wide(2)

    @torch.no_grad()
    def spoil(index):
        if index in (12, 17):
            (model[1].weight.data if through_data else model[1].weight).fill_(torch.nan)

    run_all(loop_with(tmp_path, model, after_update=spoil))
    assert actions(tmp_path) == [(noticed, "rollback"), (17, "skip")]
    assert model[1].weight.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_norm_of_half_precision_gradients_is_taken_in_float32(dtype, tmp_path):
    model = torch.nn.Linear(300, 1, bias=False).to(DEVICE, dtype)
    optimizer, value = torch.optim.SGD(model.parameters(), 0.0), 4096.0

    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    with torch.no_grad():
        model.weight.zero_()
    with Guard(tmp_path, model, optimizer) as guard:
        guard.wrap(step)(torch.full((1, 300), value, dtype=dtype, device=DEVICE))
    (run,) = tmp_path.glob("run-*")
    (stretch,) = history.read(runs.locate(run))
    assert stretch.columns["gradient"] == [pytest.approx(value * 300**0.5, rel=1e-4)]


def python_calls(step):
    """Those that the guard's own code makes in a step."""
    package, made = str(Path(lastgood.__file__).parent), []

    def count(frame, event, argument):
        if event in ("call", "c_call") and frame.f_code.co_filename.startswith(package):
            made.append(event)

    sys.setprofile(count)
    try:
        step()
    finally:
        sys.setprofile(None)
    return len(made)


def test_a_healthy_step_makes_few_python_calls_and_none_for_each_tensor(tmp_path):
    def calls(layers):
        loop = loop_with(tmp_path / str(layers), wide(layers))
        return [python_calls(step) for _, step in loop][15]

    assert calls(20) == calls(60) < 620


@pytest.mark.parametrize("donated", [(), 0])
def test_a_healthy_flax_step_makes_few_python_calls_and_none_for_each_leaf(donated, tmp_path):
    def calls(leaves):
        def step():
            nonlocal state
            state, _ = guarded(state, 1.0)

        state = {"params": [jnp.ones(2) for _ in range(leaves)]}
        same = jax.jit(lambda state, loss: (state, loss), donate_argnums=donated)
        guarded = with_flax.Guard(tmp_path / str(leaves), every_n_train_steps=0).wrap(same)
        return [python_calls(step) for _ in range(16)][15]

    assert calls(65) == calls(80) < 260


def test_the_number_of_kernels_does_not_grow_with_the_number_of_large_tensors(tmp_path):
    def kernels(layers):
        model = wide(layers)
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
        (lambda state: state["exp_avg_sq"].data.fill_(torch.nan), 4),
        (lambda state: state["exp_avg_sq"].data.fill_(torch.inf), 10),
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
    assert all(array.size <= 4 for arrays in events for array in arrays)
    # The last entry but one of what was read is that step's loss.
    assert events[-1][-1][-2] == (30 if late else 31) / 32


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


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_many_small_tensors_are_read_as_exactly_as_a_few(value, tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(20))).to(DEVICE)

    def spoil(gradient):
        return gradient.index_fill(0, torch.tensor(1, device=DEVICE), value) if at == 15 else None

    model[7].bias.register_hook(spoil)
    for at, step in loop_with(tmp_path, model, lambda _: model[7].bias.grad.nan_to_num_()):  # noqa: B007
        step()
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.step, names(incident)) == (15, ["7.bias.grad"])
