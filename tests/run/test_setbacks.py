"""Dead networks are rolled back, cycles and edits are not, and a rollback says what went first."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lastgood
from lastgood import Policy
from lastgood.torch import Guard
from tests.flax import support as flax
from tests.support import actions


def classifier(*layers, steps, classes=4):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer() for layer in layers))
    inputs = torch.randn(steps, 32, 16)
    return model, list(zip(inputs, (inputs @ torch.randn(16, classes)).argmax(-1), strict=True))


def linear(*sizes):
    return functools.partial(nn.Linear, *sizes)


def train(folder, model, optimizer, data, between=lambda i: None, scheduler=None, **options):
    """Returns the weights. The run is guarded if there is a `folder`."""

    def step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()

    def loop(step):
        for index, batch in enumerate(data):
            between(index)
            step(*batch)

    if folder is None:
        loop(step)
    else:
        extra = {"scheduler": scheduler} if scheduler else None
        with Guard(folder, model, optimizer, extra=extra, **options) as guard:
            loop(guard.wrap(step))
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def rollbacks(folder):
    return [incident for incident in lastgood.incidents(folder) if incident.action == "rollback"]


CYCLES = {
    "one cycle": lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.2, total_steps=800),
    "restarts": lambda o: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(o, 115, 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("cycle", CYCLES)
def test_a_cycle_with_a_high_peak_is_left_alone(cycle, tmp_path):
    def run(folder):
        layers = linear(16, 64), lambda: nn.BatchNorm1d(64), nn.ReLU, linear(64, 10)
        model, data = classifier(*layers, steps=800, classes=10)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.1)
        return train(folder, model, optimizer, data, scheduler=CYCLES[cycle](optimizer))

    assert torch.equal(run(tmp_path), run(None))
    assert actions(tmp_path) == []


EDITS = {
    "init": lambda weight: nn.init.normal_(weight, std=0.3),
    "data": lambda weight: weight.data.normal_(std=0.3),
    "new data": lambda weight: setattr(weight, "data", 0.1 * torch.randn_like(weight)),
    "numpy": lambda weight: weight.detach().numpy().fill(0),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_deliberate_edit_is_left_alone_however_it_is_written(edit, tmp_path):
    model, data = classifier(linear(16, 32), nn.Tanh, linear(32, 4), steps=400)
    optimizer = torch.optim.Adam(model.parameters(), 0.002)
    train(tmp_path, model, optimizer, data, lambda i: i == 250 and EDITS[edit](model[2].weight))
    assert actions(tmp_path) == []


def too_hot(step):
    return min(0.5, 0.002 * 1.03 ** max(0, step - 150))


@pytest.mark.slow
def test_a_rollback_names_the_rate_and_the_matrix_that_grew(tmp_path):
    layers = linear(16, 32), nn.ReLU, linear(32, 32), nn.ReLU, linear(32, 4)
    model, data = classifier(*layers, steps=500)
    optimizer = torch.optim.Adam(model.parameters(), 1.0)
    train(
        tmp_path,
        model,
        optimizer,
        data,
        scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, too_hot),
    )
    reason = rollbacks(tmp_path)[0].reason
    assert "the learning rate had risen from" in reason and ".weight had grown most" in reason


def dying_in_torch(folder):
    layers = [layer for _ in range(3) for layer in (linear(16, 16), nn.ReLU)]
    model, data = classifier(*layers, linear(16, 4), steps=200)
    train(folder, model, torch.optim.Adam(model.parameters(), 0.5), data)


def dying_in_flax(folder):
    model, data = classifier(*[linear(16, 16)] * 3, linear(16, 4), steps=200)
    params = [
        {"w": jnp.array(m.weight.detach().numpy().T), "b": 0 * m.bias.detach().numpy()}
        for m in model
    ]
    tx = optax.adam(0.5, b1=0.5)  # whose first moment soon shows that the gradient is gone

    def loss_of(params, x, y):
        for layer in params[:-1]:
            x = jax.nn.relu(x @ layer["w"] + layer["b"])
        logits = x @ params[-1]["w"] + params[-1]["b"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    @jax.jit
    def step(state, batch):
        loss, grads = jax.value_and_grad(loss_of)(state["params"], *batch)
        updates, moments = tx.update(grads, state["opt_state"])
        return {"params": optax.apply_updates(state["params"], updates), "opt_state": moments}, loss

    state = {"params": params, "opt_state": tx.init(params)}
    flax.train(folder, state, step, [(x.numpy(), y.numpy()) for x, y in data])


@pytest.mark.parametrize("run", [dying_in_torch, dying_in_flax])
def test_a_network_that_dies_at_once_is_rolled_back(run, tmp_path):
    run(tmp_path)
    first = rollbacks(tmp_path)[0]
    assert first.restored_step == 0 and "the gradient no longer reaches" in first.reason


def test_layers_that_are_cut_off_on_purpose_are_left_alone(tmp_path):
    class Gate(nn.Module):
        is_open = True

        def forward(self, x):
            return x if self.is_open else x.detach() + 0 * x

    layers = linear(16, 32), nn.Tanh, linear(32, 32), nn.Tanh, Gate, linear(32, 4)
    model, data = classifier(*layers, steps=250)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    train(tmp_path, model, optimizer, data, lambda i: setattr(model[4], "is_open", i < 20))
    assert actions(tmp_path) == []


# Optimizer state that cannot be right.


def with_moments_through(dtype):
    model, data = classifier(linear(16, 8), nn.Tanh, linear(8, 4), steps=40)
    optimizer = torch.optim.Adam(model.parameters(), 0.001)
    train(None, model, optimizer, [(0.01 * x, y) for x, y in data[:5]])
    saved = copy.deepcopy(optimizer.state_dict())
    for state in saved["state"].values():
        state.update({key: state[key].to(dtype) for key in ("exp_avg", "exp_avg_sq")})
    return model, optimizer, data, saved


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("loaded_at", [0, 3])
def test_second_moments_that_have_rounded_to_zero_are_named(dtype, loaded_at, tmp_path):
    model, optimizer, data, saved = with_moments_through(dtype)
    train(
        tmp_path,
        model,
        optimizer,
        data[:6],
        lambda i: i == loaded_at and optimizer.load_state_dict(saved),
    )
    named = [i.step for i in lastgood.incidents(tmp_path) if "0.weight.exp_avg_sq" in i.reason]
    assert named == [loaded_at] * (dtype is torch.float16)


def test_optax_moments_that_have_rounded_to_zero_are_named(tmp_path):
    state = flax.unguarded(flax.linen_state(), flax.jitted_step, flax.batches(2))
    adam, *rest = state.opt_state
    state = state.replace(opt_state=(adam._replace(nu=jax.tree.map(np.zeros_like, adam.nu)), *rest))
    flax.train(tmp_path, state, flax.jitted_step, flax.batches(3))
    warning = lastgood.incidents(tmp_path)[0]
    assert warning.action == "warn" and "where the first moment is not zero" in warning.reason


def test_a_state_that_is_itself_the_cause_is_not_gone_back_to_again_and_again(tmp_path):
    model, optimizer, data, saved = with_moments_through(torch.float16)
    optimizer.load_state_dict(saved)
    model.register_forward_pre_hook(lambda module, args: args[0].float())
    data = [(x.double() * 1e39 if i % 2 else x, y) for i, (x, y) in enumerate(data)]
    with pytest.raises(
        lastgood.TrainingHalted, match="the state that it goes back to is the cause"
    ):
        train(tmp_path, model, optimizer, data, policy=Policy(max_skips=0), diagnose=False)
    assert len(rollbacks(tmp_path)) == 1
