"""Where a rollback goes after a restart, and with snapshots on disk, in all three guards."""

import copy
import math

import jax
import jax.numpy as jnp
import pytest
import torch

import lastgood
from lastgood import Policy
from lastgood.torch import Guard
from tests.flax import support as flax
from tests.flax.test_recovery import scanned
from tests.run.support import in_flax, in_lightning, in_scan, in_torch
from tests.support import DEVICE, actions, flip_a_bit, saved_steps
from tests.torch.support import assert_same, imitate_slow_transfers

FAILING = [-1.0] * 6


@pytest.fixture(params=[in_torch, in_lightning, in_flax, in_scan])
def run(request):
    """Trains a weight that is the sum of the pushes. A negative one gives NaN."""
    return lambda *args, **options: request.param(*args, diagnose=False, **options)


def test_after_a_restart_a_rollback_goes_to_the_confirmed_checkpoint(run, tmp_path):
    run(tmp_path, [1.0] * 260, every_n_train_steps=50, keep=2)
    assert run(tmp_path, [1.0] * 270 + FAILING + [1.0] * 4) == 150 + 4 * 0.25
    assert lastgood.incidents(tmp_path)[-1].restored_step == 150


def test_a_damaged_checkpoint_costs_only_that_way_back(tmp_path, said):
    in_torch(tmp_path, [1.0] * 260, every_n_train_steps=50)
    flip_a_bit(next(tmp_path.glob("*/*-step-150/state.pt")))
    assert in_torch(tmp_path, [1.0] * 270 + FAILING) == 260
    assert len(said("Could not bring back the state of step 150")) == 1


@pytest.mark.slow
def test_snapshots_over_the_budget_go_to_disk_and_leave_nothing_there(run, tmp_path):
    policy = Policy(snapshot_bytes=0)
    assert run(tmp_path, [1.0] * 620 + FAILING + [1.0] * 4, policy=policy) == 500 + 4 * 0.25
    assert [path.name[:4] for path in tmp_path.iterdir() if path.name != ".lock"] == ["run-"]


@pytest.mark.parametrize("run", [in_torch, in_scan])
def test_the_step_size_recovers_and_says_so(run, tmp_path, said):
    pushes = [1.0] * 20 + FAILING + [1.0] * 1010
    assert run(tmp_path, pushes, diagnose=False) == 1000 * 0.25 + 10 * 0.5
    assert len(said("updates are multiplied by 0.5")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("run", [flax.train, scanned])
def test_a_slow_collapse_confirms_nothing_on_its_way(run, tmp_path):
    def step(state, row):
        return {"params": state["params"] * row[1]}, row[0]

    falling = [(2 * math.exp(-i / 20) + 0.1, 1.0) for i in range(300)]
    rising = [(min(0.4 + i / 150, 2.0), 1.004) for i in range(400)]
    data = [jnp.array(row) for row in falling + rising]
    run(tmp_path, flax.line(), step, data, every_n_train_steps=50, keep=1)
    rollback = lastgood.incidents(tmp_path)[0]
    assert rollback.step > 450
    assert (rollback.action, rollback.restored_step) == ("rollback", 200)


def test_retention_keeps_a_state_from_before_the_trouble(tmp_path):
    def step(state, loss):
        return {"params": state["params"] * 1.001}, loss

    losses = [2 * math.exp(-i / 20) + 0.1 for i in range(300)] + [1.9] * 240
    flax.train(tmp_path, flax.line(), step, losses, every_n_train_steps=30, keep=1)
    assert actions(tmp_path) == []
    assert saved_steps(tmp_path)[0] <= 200


@pytest.mark.parametrize("kept", ["in memory", "in a GPU's blocks", "on disk"])
def test_a_snapshot_keeps_every_dtype_and_layout(kept, tmp_path, monkeypatch):
    if "GPU" in kept:
        imitate_slow_transfers(monkeypatch)
    model = torch.nn.Conv2d(200, 200, 3).to(DEVICE, memory_format=torch.channels_last)
    for dtype in (torch.bool, torch.int64, torch.bfloat16, torch.complex64):
        for shape in ((), (0,), (5001,)):
            values = torch.randn(shape, device=DEVICE).round().to(dtype)
            model.register_buffer(f"{str(dtype)[6:]}_{values.numel()}", values)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step(push):
        optimizer.zero_grad()
        (model.weight.square().sum() * push).backward()
        optimizer.step()
        for buffer in model.buffers():
            buffer.zero_()

    def state():
        return copy.deepcopy([model.state_dict(), optimizer.state_dict()])

    buffers = [buffer.clone() for buffer in model.buffers()]
    step(1.0)
    for buffer, values in zip(model.buffers(), buffers, strict=True):
        buffer.copy_(values)
    start, policy = state(), Policy(max_skips=0, snapshot_bytes=0 if kept == "on disk" else None)
    with Guard(tmp_path, model, optimizer, policy=policy, diagnose=False) as guard:
        guard.wrap(step)(1.0)
        optimizer.load_state_dict(state()[1])  # the moments of the snapshot are gone
        guard.wrap(step)(1e39)
    assert actions(tmp_path) == [(1, "rollback")]
    assert_same(state(), start)
    assert optimizer.state[model.weight]["exp_avg"].stride() == model.weight.stride()


@pytest.mark.parametrize("kept", ["in memory", "on disk"])
def test_a_jax_snapshot_keeps_every_dtype_and_placement(kept, tmp_path):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))

    def placed(values, *axes):
        return jax.device_put(values, jax.NamedSharding(mesh, jax.P(*axes)))

    def start():
        return {
            "params": placed(jnp.arange(8.0).reshape(2, 4), None, "data"),
            "copied": placed(jnp.arange(3, dtype=jnp.bfloat16)),
            "seeds": placed(jax.random.split(jax.random.key(1)), "data"),
            "weak": placed(jnp.full(2, 0.5), "data"),
            "free": [jnp.asarray(1.5), jnp.zeros(0), jnp.array([True, False]), jnp.array([2j])],
        }

    def step(state, push):
        for leaf in (state["copied"], state["free"][3]):
            leaf.delete()
        changed = {"params": state["params"] + jnp.sqrt(push), "weak": state["weak"] + 1}
        return start() | changed | {"seeds": state["seeds"]}, 0.0

    def described(state):
        keys = jax.random.key_data(state["seeds"])
        leaves = jax.tree.leaves(state | {"seeds": keys})
        return [(a.tolist(), jax.typeof(a), a.sharding, a.committed) for a in leaves]

    policy = Policy(max_skips=0, snapshot_bytes=0 if kept == "on disk" else None)
    state = flax.train(tmp_path, start(), step, [1.0, -1.0], policy=policy, diagnose=False)
    assert actions(tmp_path) == [(1, "rollback")]
    assert described(state) == described(start())
