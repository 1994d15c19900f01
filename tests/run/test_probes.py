"""Before it acts on a finite loss, the guard asks whether older weights do better today."""

import contextlib
import gc
import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lastgood
import lastgood.flax
import lastgood.torch
from benchmarks.rescue import in_flax, in_lightning
from benchmarks.rescue.workloads import DIVERGING, HEALTHY
from lastgood import Policy
from lastgood.cli.main import main
from tests.flax import support as flax
from tests.support import actions, unseen

CENTRES = torch.randn(24, 16, generator=torch.Generator().manual_seed(0))


def clusters(step, noise=0.7):
    cloud = torch.randint(len(CENTRES), (32,))
    return CENTRES[cloud] + noise * torch.randn(32, 16), cloud % 6


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def classifier():
    return nn.Sequential(
        nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 6)
    )


def train(folder, steps, batch=clusters, loss=cross_entropy, model=classifier, **given):
    """A hand-written loop. Returns its weights and buffers, and its count of forward passes."""
    torch.manual_seed(0)
    model = model()
    optimizer = given.get("optimizer", torch.optim.Adam)(model.parameters(), given.get("lr", 0.005))
    seen = unseen(passes=0)

    def step(batch):
        seen.passes += 1
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()

    guard = folder and lastgood.torch.Guard(folder, model, optimizer, policy=given.get("policy"))
    with contextlib.suppress(lastgood.TrainingHalted), guard or contextlib.nullcontext():
        guarded = guard.wrap(step) if guard else step
        for index in range(steps):
            given.get("between", lambda model, index: None)(model, index)
            guarded(batch(index))
    return torch.cat([value.flatten() for value in model.state_dict().values()]), seen.passes


def assert_untouched(folder, steps, **run):
    """Returns the count of probes."""
    weights, passes = train(folder, steps, **run)
    assert actions(folder) == []
    assert torch.equal(weights, train(None, steps, **run)[0])
    return passes - steps


@pytest.mark.slow
def test_probes_of_a_healthy_run_change_nothing_and_are_few(tmp_path):
    def model():
        return nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.1), classifier())

    def harder(step):
        return clusters(step, noise=0.3 + step // 150)

    assert 0 < assert_untouched(tmp_path, 600, batch=harder, model=model) <= 24 + 600 / 150


def test_pruning_between_steps_is_no_collapse(tmp_path):
    def prune(model, step):
        for layer in model[::2] if step >= 200 else ():
            layer.weight.data[:, 4:] = 0

    assert_untouched(tmp_path, 400, between=prune)


def test_noise_that_the_loop_adds_is_no_collapse(tmp_path):
    @torch.no_grad()
    def scramble(model, step):
        for weight in model.parameters() if step == 300 else ():
            weight += torch.randn_like(weight)

    assert_untouched(tmp_path, 450, between=scramble, lr=0.001)


def test_a_loss_with_a_stopped_gradient_may_rise(tmp_path, said):
    def model():
        codes = nn.Embedding.from_pretrained(torch.randn(32, 8) / 50, freeze=False)
        coders = (
            nn.Sequential(nn.Linear(a, 64), nn.ReLU(), nn.Linear(64, b))
            for a, b in ((16, 8), (8, 16))
        )
        return nn.ModuleList([*coders, codes])

    def quantized(model, batch):
        encoder, decoder, codes = model
        z = encoder(batch[0])
        nearest = codes(torch.cdist(z, codes.weight).argmin(1))
        commitment = F.mse_loss(nearest, z.detach()) + F.mse_loss(z, nearest.detach()) / 4
        return F.mse_loss(decoder(z + (nearest - z).detach()), batch[0]) + commitment

    assert_untouched(tmp_path, 200, model=model, loss=quantized, lr=0.002)
    assert len(said("does not change as its gradient says")) == 1


def two_tasks(first):
    def batch(step):
        return *clusters(step), step >= first and step % 25 == 24

    def loss(model, batch):
        x, y, rare = batch
        return F.mse_loss(200 * model(x), 200 * x[:, :6]) if rare else cross_entropy(model, (x, y))

    return {"batch": batch, "loss": loss}


def test_a_rare_task_with_a_large_loss_is_learnt(tmp_path):
    assert_untouched(tmp_path / "from the start", 100, **two_tasks(0))
    train(tmp_path / "later", 400, **two_tasks(250))
    assert actions(tmp_path / "later") == [(274, "skip"), (299, "skip")]
    assert "so the batch is the cause" in lastgood.incidents(tmp_path / "later")[0].reason


def test_the_damage_of_an_odd_batch_is_undone_at_the_same_step_size(tmp_path):
    def batch(step):
        x, y = clusters(step)
        return (100 * x, y.flip(0)) if step == 220 else (x, y)

    def momentum(weights, lr):
        return torch.optim.SGD(weights, lr, momentum=0.9)

    train(tmp_path, 320, batch, optimizer=momentum, lr=0.05)
    last = lastgood.incidents(tmp_path)[-1]
    assert (last.action, last.lr_scale) == ("rollback", 1)
    assert 150 <= last.restored_step <= 220
    assert "the odd batch of step 220" in last.reason


def test_a_smaller_step_that_does_no_good_shrinks_no_further(tmp_path):
    class Counting(torch.optim.SGD):
        """Counts its steps where a rollback rewinds them."""

        def step(self):
            super().step()
            group = self.param_groups[0]
            group["steps"] = group.get("steps", 0) + 1

    drift = {}

    def optimizer(weights, lr):
        drift["optimizer"] = Counting(weights, lr)
        return drift["optimizer"]

    def between(model, step):
        if drift["optimizer"].param_groups[0].get("steps", 0) >= 150:
            for weight in model.parameters():
                weight.data += 0.05 * torch.randn_like(weight)

    train(tmp_path, 700, optimizer=optimizer, lr=0.2, between=between)
    rollbacks = [i for i in lastgood.incidents(tmp_path) if i.action == "rollback"]
    assert len(rollbacks) == 3 and rollbacks[2].lr_scale == rollbacks[1].lr_scale < 1
    assert "the smaller step has not helped" in rollbacks[2].reason


HOT = replace(DIVERGING["hot start, Adam"], steps=110)


@pytest.mark.parametrize("runner", [in_flax, in_lightning], ids=["flax", "lightning"])
def test_a_hot_start_is_begun_again_with_a_smaller_step(runner, tmp_path):
    runner.train(HOT, 0, tmp_path)
    first = lastgood.incidents(tmp_path)[0]
    assert (first.action, first.restored_step, first.lr_scale) == ("rollback", 0, 0.25)
    assert "recent batches the weights of step 0 have a median loss of" in first.reason


def test_a_hot_start_that_cannot_be_probed_is_reported(tmp_path, said):
    train(
        tmp_path, 100, lambda step: step, lambda m, step: cross_entropy(m, clusters(step)), lr=0.5
    )
    assert len(said("The learning rate may be far too high")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wrap", "donating", "late", "scan"])
def test_each_form_of_a_flax_loop_is_probed(form, tmp_path):
    """The rate rises until the loss creeps back up, which no rule on the curve would act on."""
    tx = optax.adam(optax.linear_schedule(0.01, 1.0, 600))

    def step(state, batch):
        def loss_fn(params):
            logits = jax.nn.tanh(batch[0] @ params["first"]) @ params["last"]
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

        loss, grads = jax.value_and_grad(loss_fn)(state.params)
        return state.apply_gradients(grads=grads), {"loss": loss}

    torch.manual_seed(0)
    data = [tuple(part.numpy() for part in clusters(i, noise=1.2)) for i in range(400)]
    params = {"first": torch.randn(16, 32).numpy() / 4, "last": torch.randn(32, 6).numpy() / 6}
    state = lastgood.flax.TrainState.create(apply_fn=None, params=jax.device_put(params), tx=tx)
    if form == "scan":
        with lastgood.flax.Guard(tmp_path) as guard:
            guard.scan(step, state, flax.stacked(data))
    else:
        step = jax.jit(step, donate_argnums=0 if form == "donating" else ())
        flax.train(tmp_path, state, step, data, late=form == "late")
    first = lastgood.incidents(tmp_path)[0]
    assert first.action == "rollback"
    assert "on 8 recent batches" in first.reason


def test_prodigys_state_may_grow(tmp_path):
    @jax.jit
    def step(state, x):
        def loss_fn(params):
            return jnp.mean((jax.nn.relu(x @ params["a"]) @ params["b"] - x[:, :4] * 4) ** 2)

        loss, grads = jax.value_and_grad(loss_fn)(state.params)
        return state.apply_gradients(grads=grads), loss

    rng = np.random.default_rng(0)
    params = {"a": rng.normal(size=(16, 32)) / 4, "b": rng.normal(size=(32, 4)) / 6}
    params, tx = jax.tree.map(jnp.float32, params), optax.contrib.prodigy()
    state = flax.TrainState.create(apply_fn=None, params=params, tx=tx)
    data = rng.normal(size=(100, 64, 16)).astype("f4")
    guarded = flax.train(tmp_path, state, step, data)
    assert flax.values(guarded) == flax.values(flax.unguarded(state, step, data))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"low_memory": True}], ids=["probed", "not probed"])
def test_weights_that_start_at_zero_may_swell(options, tmp_path):
    in_flax.train(HEALTHY["LoRA, with a curriculum"], 0, tmp_path, **options)
    assert actions(tmp_path) == []


def test_the_warn_policy_reports_finite_trouble_and_still_skips_nan(tmp_path, said, capsys):
    def batch(step):
        x, y = clusters(step)
        return x * {250: 1e9, 260: torch.nan}.get(step, 1), y

    def loss(model, batch):
        return cross_entropy(model, batch) * batch[0].abs().mean()

    run = {"batch": batch, "loss": loss, "lr": 0.5}
    weights, _ = train(tmp_path / "warn", 270, policy=Policy(spikes="warn"), **run)
    assert torch.equal(weights, train(tmp_path / "off", 270, policy=Policy(spikes=False), **run)[0])
    assert actions(tmp_path / "warn")[-2:] == [(250, "warn"), (260, "skip")]
    assert said("it would have been rolled back")
    assert len(said("it would have been skipped")) == 1

    main(["status", "--json", str(tmp_path / "warn")])
    assert json.loads(capsys.readouterr().out)["counts"]["warn"] >= 2
    main(["report", str(tmp_path / "warn"), "-o", str(tmp_path / "page.html")])
    assert "got only a warning" in (tmp_path / "page.html").read_text()


def test_a_closed_guard_keeps_no_copy_of_a_batch(tmp_path):
    def copies():
        gc.collect()
        return sum(
            type(found) is torch.Tensor and found.shape == shape for found in gc.get_objects()
        )

    def step(batch):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    shape, model = (37, 16), classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with lastgood.torch.Guard(tmp_path, model, optimizer) as guard:
        guarded = guard.wrap(step)
        for _ in range(25):
            guarded(torch.randn(shape))
        assert copies()
    assert not copies()
