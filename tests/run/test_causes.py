"""Causes that lie outside of the formula, in PyTorch and in JAX."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import nn

import lastgood
from lastgood import Policy
from lastgood.torch import Guard
from tests.flax import support as flax
from tests.support import DEVICE, actions, unseen
from tests.torch.support import assert_same
from tests.torch.test_diagnosis import column, incidents


def origin_in_jax(folder, loss_fn, params, data, tx=flax.SGD, updates=1):
    def step(state, batch):
        key, own = jax.random.split(state["key"])

        def update(carry, _):
            loss, grads = jax.value_and_grad(loss_fn)(carry[0], batch, own)
            moves, moments = tx.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], moves), moments), loss

        start = state["params"], state["opt_state"]
        (new, moments), losses = jax.lax.scan(update, start, length=updates)
        return {"params": new, "opt_state": moments, "key": key}, losses[-1]

    state = {"params": params, "opt_state": tx.init(params), "key": jax.random.key(0)}
    with pytest.raises(lastgood.TrainingHalted) as halt:
        flax.train(folder, state, jax.jit(step), data, policy=Policy.halt())
    print(halt.value)
    return halt.value.incident.origin


def origin_in_torch(folder, loss_fn, data, **options):
    (incident,) = incidents(folder, loss_fn, data, policy=Policy.halt(), **options)
    return incident.origin


# A random draw.

OWN = torch.Generator()
DRAWS = {
    "randint": lambda: torch.randint(12, (3, 1)) - 7,
    "own generator": lambda: torch.randint(12, (3, 1), generator=OWN) - 7,
    "in place": lambda: torch.empty(3, 1).random_(12) - 7,
    "multinomial": lambda: torch.multinomial(torch.ones(3, 12), 1) - 7,
}


@pytest.mark.parametrize("draw", DRAWS)
def test_a_draw_is_named_with_its_line_and_value(draw, tmp_path):
    def loss_fn(model, x):
        noisy = nn.functional.dropout(model(x)) + torch.randn_like(x)
        return (noisy / DRAWS[draw]().to(DEVICE) + torch.rand_like(x)).sum()

    torch.manual_seed(1)
    OWN.manual_seed(1)
    origin = origin_in_torch(tmp_path, loss_fn, [column(1.0, 2, 3)] * 50)
    assert (origin.op, origin.blame, origin.rows) == ("div", "draw", None)
    assert "random draw of 7 by" in origin.hint
    assert f"test_causes.py:{DRAWS[draw].__code__.co_firstlineno})" in origin.hint


@pytest.mark.parametrize("source", ["python", "numpy", "generator"])
def test_a_draw_on_the_host_is_not_blamed_on_the_state(source, tmp_path):
    random.seed(2)
    np.random.seed(2)
    own = np.random.default_rng(2)
    draw = {"python": random.randrange, "numpy": np.random.randint}.get(source)

    def loss_fn(model, x):
        return (model(x) / int(draw(10) if draw else own.integers(10))).sum()

    origin = origin_in_torch(tmp_path, loss_fn, [column(1.0, 2)] * 90)
    assert origin.blame == "draw" and "Python's or NumPy's" in origin.hint


def test_dropout_is_not_blamed_for_a_bad_row(tmp_path):
    def loss_fn(model, x):
        return nn.functional.dropout(model(x).log()).sum()

    origin = origin_in_torch(tmp_path, loss_fn, [column(1.0, 2), column(1.0, -2)])
    assert (origin.blame, origin.rows) == ("batch", (1,)) and "draw" not in origin.hint
    assert "still fails with other random numbers" in origin.tested


def test_other_draws_leave_the_run_as_it_would_be(tmp_path):
    def run(diagnose):
        torch.manual_seed(1)
        model = nn.Linear(1, 1)
        loss_fn = lambda m, x: (m(x) / DRAWS["randint"]().to(DEVICE)).sum()  # noqa: E731
        data = [column(1.0, 2, 3)] * 30
        found = incidents(tmp_path / str(diagnose), loss_fn, data, 0.1, model, diagnose=diagnose)
        return len(found), model.state_dict(), torch.get_rng_state()

    assert run(True)[0] > 1
    assert_same(run(True)[1:], run(False)[1:])


def test_a_draw_in_jax_is_named_with_its_value(tmp_path):
    def loss_fn(weights, x, key):
        noise = jax.random.normal(key, x.shape)
        return ((weights * x + noise) / (jax.random.randint(key, x.shape, 0, 12) - 7)).sum()

    origin = origin_in_jax(tmp_path, loss_fn, jnp.ones(3), [np.ones(3, "f4")] * 50)
    assert origin.blame == "draw" and "random draw of 7 by randint (test_causes.py" in origin.hint


# Unwritten memory.


@pytest.mark.parametrize("repeats", [True, False])
def test_unwritten_memory_is_named_even_if_the_replay_finds_it_clean(repeats, tmp_path):
    litter = unseen(times=99 if repeats else 1)

    def loss_fn(model, x):
        decoy = torch.empty_like(x).copy_(x)
        out = torch.empty_like(x)
        with torch.utils._python_dispatch._disable_current_modes():
            if not torch.utils._python_dispatch.is_in_torch_dispatch_mode():
                out.data.fill_(torch.nan if litter.times > 0 else 0)  # as the allocator may
        litter.times -= 1
        out[:2] = model(decoy[:2])
        return out.sum()

    origin = origin_in_torch(tmp_path, loss_fn, [column(1.0, 2, 3)])
    assert (origin.blame, origin.source) == ("memory", "out = torch.empty_like(x)")
    assert "memory from empty_like" in str(origin) and "with NaN in it" in origin.tested


@pytest.mark.skipif(not hasattr(jax.lax, "empty"), reason="this JAX fills all new memory")
def test_unwritten_memory_in_jax_is_named(tmp_path):
    def loss_fn(weights, x, key):
        scales = jax.lax.empty((3,), "float32")
        return (weights * x / scales.at[:2].set(1)).sum()

    origin = origin_in_jax(tmp_path, loss_fn, jnp.ones(3), [np.ones(3, "f4")])
    assert origin.blame == "memory" and origin.source.startswith("scales =")


# A vector of zeros.


@pytest.mark.parametrize("depth", [9, 16])
def test_a_zero_vector_under_norms_is_traced_to_the_mask_that_makes_it(depth, tmp_path):
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(depth))
    optimizer = torch.optim.Adam(model.to(DEVICE).parameters())
    offset = nn.Parameter(torch.zeros(8, device=DEVICE))
    optimizer.add_param_group({"params": [offset], "lr": 0.0})

    def step(x, keep):
        optimizer.zero_grad()
        hidden = model[0](x) * keep + offset
        for layer in model:
            hidden = hidden + layer(nn.functional.rms_norm(hidden, (8,), eps=1e-6))
        hidden.sum().backward()
        optimizer.step()

    with Guard(tmp_path, model, optimizer) as guard:
        guard.wrap(step)(torch.randn(3, 8, device=DEVICE), column(1.0, 0, 1))
    hint = guard.last_incident.origin.hint
    assert hint.startswith("mul (test_causes.py") and "vector of zeros at [1]" in hint
    assert "Scale" not in hint and "clip" not in hint


def test_a_zero_embedding_under_norms_in_jax_is_named(tmp_path):
    def loss_fn(params, ids, key):
        hidden = params["table"][ids]
        for _ in range(16):
            normed = hidden * jax.lax.rsqrt(jnp.square(hidden).mean(-1, keepdims=True) + 1e-6)
            hidden = hidden + normed @ params["mix"]
        return hidden.sum()

    params = {"table": jnp.ones((5, 4)).at[0].set(0), "mix": jnp.eye(4)}
    origin = origin_in_jax(tmp_path, loss_fn, params, [np.array([1, 2, 0, 3])])
    assert "vector of zeros at [2]" in origin.hint and "that embedding" in origin.hint


# The optimizer.


def test_lbfgs_that_overshoots_costs_a_skip_and_is_advised_a_line_search(tmp_path):
    weight = nn.Linear(1, 1, bias=False, device=DEVICE)
    nn.init.constant_(weight.weight, -9.0)
    optimizer = torch.optim.LBFGS(weight.parameters())

    def step(x):
        def closure():
            optimizer.zero_grad()
            loss = (weight(x).exp() - 3 * weight(x)).mean()
            loss.backward()
            return loss

        return optimizer.step(closure)

    with Guard(tmp_path, weight, optimizer) as guard:
        guard.wrap(step)(column(1.0, 1))
    origin = guard.last_incident.origin
    assert actions(tmp_path) == [(0, "skip")] and weight.weight.item() == -9
    assert (origin.blame, origin.rows, origin.iteration) == ("optimizer", None, None)
    assert "LBFGS overshot" in origin.hint and "line search" in origin.hint
    assert optimizer.param_groups[0]["line_search_fn"] is None


@pytest.mark.parametrize(("x", "blame"), [([1.0, 1.0], "optimizer"), ([1.0, 200.0], None)])
def test_several_updates_in_a_jax_step_are_blamed_only_if_they_overshoot(x, blame, tmp_path):
    def loss_fn(weight, x, key):
        return (jnp.exp(weight * x) - 3 * weight).mean()

    data = [np.float32(x)]
    origin = origin_in_jax(tmp_path, loss_fn, jnp.float32(0.5), data, optax.sgd(90.0), updates=3)
    assert origin.blame == blame and ("overshot" in origin.hint) == (blame == "optimizer")


def test_moments_that_cannot_be_right_are_told_from_the_weights(tmp_path):
    tx = optax.adam(0.1)
    tx = tx._replace(init=lambda w: jax.tree.map(lambda v: v - (v.ndim > 0), flax.ADAM.init(w)))
    origin = origin_in_jax(tmp_path, lambda w, x, _: w @ x, jnp.ones(2), [np.ones(2, "f4")], tx)
    assert origin.blame == "optimizer" and "own state" in origin.hint


# Advice.


@pytest.mark.parametrize(("x", "gain", "advised"), [(1e30, 1.0, True), (1.0, 1e30, False)])
def test_smaller_inputs_are_advised_only_if_they_help(x, gain, advised, tmp_path):
    origin = origin_in_torch(tmp_path, lambda m, x: (m(x) * gain).square().sum(), [column(x, x)])
    assert "overflowed float32" in origin.hint and ("scale the inputs" in origin.hint) == advised


def test_a_slow_machine_gives_the_same_answer(tmp_path, monkeypatch):
    clock = unseen(now=0.0)
    monkeypatch.setattr("time.monotonic", lambda: getattr(clock, "now", 0.0))

    def loss_fn(model, x):
        clock.now += 30 if len(clock.calls) > 2 else 0
        clock.calls.append(x)
        return model(x).log().sum()

    clock.calls = []
    origin = origin_in_torch(tmp_path, loss_fn, [column(*[9.0] * 8), column(*[9.0] * 7, -1)])
    assert origin.rows == (7,) and "without the rows named" in origin.tested
