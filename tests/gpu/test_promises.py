"""The promises where a GPU differs from a CPU, the most telling first.

`make gpu` runs them on one. The slow tier runs those that a CPU can, to keep them sound.
"""

import gc
import os
import subprocess
import sys
import textwrap
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import lastgood
from lastgood.torch import Guard
from tests.gpu.model import BAD_ROW, GPT, batches, step_of, train
from tests.support import DEVICE, ROOT, actions, python
from tests.torch.support import assert_same

ON_GPU = DEVICE == "cuda"
BAD = 52  # soon after a snapshot

pytestmark = pytest.mark.slow
gpu_only = pytest.mark.skipif(not ON_GPU, reason="It needs a GPU.")


def assert_one_skip(folder, prepare=lambda model: model, make_step=step_of, adam=None, **options):
    """The weights end as in an unguarded run without the bad batch. Returns the origin."""
    ends = []
    for place in (None, folder):
        model, data = prepare(GPT()), batches(bad=[BAD])
        optimizer = torch.optim.AdamW(model.parameters(), **{"fused": True} | (adam or {}))
        data = data if place else data[:BAD] + data[BAD + 1 :]
        ends.append(train(place, model, optimizer, make_step(model, optimizer), data, **options))
    assert_same(*ends)
    assert actions(folder) == [(BAD, "skip")]
    return lastgood.incidents(folder)[0].origin


@pytest.mark.parametrize(("fused", "late"), [(None, False), (True, False), (True, True)])
def test_a_bad_batch_costs_one_skip(fused, late, tmp_path):
    assert assert_one_skip(tmp_path, adam={"fused": fused}, late=late).rows == (BAD_ROW,)


def test_a_rollback_gives_a_state_that_the_run_had(tmp_path):
    """A snapshot is copied beside the next step."""
    model = GPT(4, 768) if ON_GPU else GPT(1)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def checksums():
        moments = (value for state in optimizer.state.values() for value in state.values())
        tensors = (tensor.detach().flatten() for tensor in (*model.parameters(), *moments))
        return torch.stack([tensor.view(torch.int32).sum() for tensor in tensors])

    before = []
    with Guard(tmp_path, model, optimizer, diagnose=False) as guard:
        step = guard.wrap(step_of(model, optimizer))
        for batch in batches(240, bad=range(220, 240)):
            before.append(checksums())
            step(batch)
            if guard.last_incident and guard.last_incident.action == "rollback":
                break
        assert guard.last_incident.restored_step > 0
        assert torch.equal(checksums(), before[guard.last_incident.restored_step])


def test_a_resume_draws_the_same_dropout(tmp_path):
    def run(folder, count):
        model = GPT(dropout=0.2)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        return train(folder, model, optimizer, step_of(model, optimizer), until(count))

    def until(count):
        for index, batch in enumerate(batches(20)):
            if index == count:
                raise KeyboardInterrupt
            yield batch

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, 9)
    assert_same(run(tmp_path, 20), run(None, 20))


@gpu_only
@pytest.mark.parametrize(
    "loss",
    [
        "F.binary_cross_entropy(scores.sigmoid(), torch.ones_like(scores))",
        "F.cross_entropy(scores, torch.multinomial(scores.softmax(1), 1)[:, 0])",
    ],
    ids=["binary cross-entropy", "multinomial"],
)
def test_restarts_get_past_an_assert_in_a_kernel(loss, tmp_path):
    code = f"""
        import sys, torch, torch.nn.functional as F
        from lastgood.torch import Guard

        torch.manual_seed(0)
        model, data = torch.nn.Linear(8, 4).cuda(), torch.randn(60, 4, 8).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        data[37, 2] = 0

        def step(x):
            optimizer.zero_grad()
            scores = model(x / x.std(1, keepdim=True))
            {loss}.backward()
            optimizer.step()

        with Guard(sys.argv[1], model, optimizer, every_n_train_steps=10) as guard:
            guard.restore()
            guarded = guard.wrap(step)
            for _, x in guard.steps(data):
                guarded(x)
    """
    command = [sys.executable, "-c", textwrap.dedent(code), tmp_path]
    assert any(subprocess.run(command, cwd=ROOT, timeout=200).returncode == 0 for _ in range(3))
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.step, incident.action, incident.origin.op) == (37, "skip", "div")


@pytest.fixture
def fill_device():
    """Leaves the device 8% more than three steps have needed, as when the batch size is tuned."""

    def fill(step, data):
        for batch in data[:3]:
            step(batch)
        if ON_GPU:
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(
                1.08 * torch.cuda.max_memory_reserved() / total
            )

    if ON_GPU:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    yield fill
    if ON_GPU:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(
    ("size", "rows"), [((12, 768, 50304), 16), ((8, 2048), 3)], ids=["activations", "weights"]
)
def test_a_full_device_has_room_for_a_diagnosis(size, rows, fill_device, tmp_path):
    model = GPT(*size) if ON_GPU else GPT(1)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    step, data = step_of(model, optimizer), batches(12, [8], rows, 1024 if ON_GPU else 8)
    fill_device(step, data)
    train(tmp_path, model, optimizer, step, data)
    assert actions(tmp_path) == [(8, "skip")]
    assert lastgood.incidents(tmp_path)[0].origin.rows == (BAD_ROW,)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="This PyTorch has no Muon.")
def test_a_full_device_has_room_for_two_optimizers(fill_device, tmp_path):
    model = GPT(8, 2048) if ON_GPU else GPT(1)
    matrices = {weight for weight in model.blocks.parameters() if weight.ndim == 2}
    groups = [[w for w in model.parameters() if (w in matrices) is own] for own in (True, False)]
    optimizers = [torch.optim.Muon(groups[0]), torch.optim.AdamW(groups[1], fused=True)]
    step, data = step_of(model, *optimizers), batches(8, (), 3, 1024 if ON_GPU else 8)
    fill_device(step, data)
    train(tmp_path, model, optimizers, step, data)
    assert actions(tmp_path) == []


@pytest.mark.parametrize("state", ["lastgood.flax", "flax.training.train_state"])
def test_a_donated_state_may_take_half_of_the_device(state, tmp_path, monkeypatch):
    if ON_GPU:
        share = 6.3e9 / torch.cuda.get_device_properties(0).total_memory  # the state has 3.2 GB
        monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
        monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", f"{share:.4f}")
    code = f"""
        import sys, jax, jax.numpy as jnp, optax
        from lastgood.flax import Guard
        from {state} import TrainState

        width = int(sys.argv[2])
        state = TrainState.create(
            apply_fn=None, params=[jnp.eye(width) for _ in range(16)], tx=optax.adam(1e-5)
        )

        def update(state, x):
            def loss_of(matrices):
                y = x / x.std(1, keepdims=True)
                for matrix in matrices:
                    y = jnp.tanh(y @ matrix)
                return jnp.square(y).mean()

            loss, gradients = jax.value_and_grad(loss_of)(state.params)
            return state.apply_gradients(grads=gradients), loss

        x = jax.random.normal(jax.random.key(0), (64, width))
        with Guard(sys.argv[1]) as guard:
            state, step = guard.restore(state), guard.wrap(jax.jit(update, donate_argnums=0))
            for index in range(12):
                state, _ = step(state, x.at[2].set(0) if index == 8 else x)
    """
    python(code, tmp_path, 4096 if ON_GPU else 128)
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.step, incident.action, incident.origin.op) == (8, "skip", "div")


def test_a_scalers_own_overflows_are_no_incidents(tmp_path):
    model, scaler = GPT(), torch.GradScaler(DEVICE, 2.0**24)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    step = step_of(model, optimizer, scaler=scaler)
    train(tmp_path, model, optimizer, step, batches(bad=[BAD]), extra={"scaler": scaler})
    assert actions(tmp_path) == [(BAD, "skip")]


@gpu_only
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model(mode, tmp_path):
    assert assert_one_skip(tmp_path, partial(torch.compile, mode=mode)).rows == (BAD_ROW,)


@gpu_only
def test_a_step_that_is_one_cuda_graph(tmp_path):
    def captured(model, optimizer):
        step, inputs, stream = step_of(model, optimizer), list(batches(1)[0]), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                step(inputs)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            loss = step(inputs)

        def replay(batch):
            for static, given in zip(inputs, batch, strict=True):
                static.copy_(given)
            graph.replay()
            return loss

        return replay

    assert_one_skip(tmp_path, make_step=captured, adam={"capturable": True})


@pytest.fixture
def one_rank(tmp_path_factory, monkeypatch):
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    store = tmp_path_factory.mktemp("group") / "store"
    dist.init_process_group("nccl" if ON_GPU else "gloo", f"file://{store}", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    for part in (*model.blocks, model):
        fully_shard(part, mesh=dist.device_mesh.init_device_mesh(DEVICE, (1,)))
    return model


@pytest.mark.parametrize(
    "prepare",
    [partial(nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True), sharded],
    ids=["DDP", "FSDP2"],
)
def test_the_devices_own_collectives(prepare, one_rank, tmp_path):
    assert assert_one_skip(tmp_path, prepare).rows == (BAD_ROW,)


@gpu_only
def test_weights_on_two_devices(tmp_path):
    def split(model):
        model.embed.cpu()
        return model

    assert assert_one_skip(tmp_path, split, adam={"fused": None}).rows == (BAD_ROW,)


def test_a_recurrent_kernel_keeps_its_weights_in_one_block(tmp_path):
    torch.manual_seed(0)
    model = nn.LSTM(8, 32, 2, batch_first=True, dropout=0.1).to(DEVICE)
    optimizer, data = torch.optim.Adam(model.parameters()), torch.randn(40, 4, 6, 8).to(DEVICE)
    data[[5, *range(20, 26)], BAD_ROW] = 0

    def step(x):
        optimizer.zero_grad()
        model(x / x.std((1, 2), keepdim=True))[0].square().mean().backward()
        optimizer.step()

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*contiguous chunk")
        train(tmp_path, model, optimizer, step, data)
    assert lastgood.incidents(tmp_path)[0].origin.rows == (BAD_ROW,)
    assert actions(tmp_path)[-1] == (25, "rollback")


@gpu_only
def test_the_origin_in_a_triton_kernel_is_its_call(tmp_path):
    from tests.gpu.kernel import Normalize

    model = nn.Linear(16, 16, bias=False).to(DEVICE)
    optimizer, data = torch.optim.Adam(model.parameters()), torch.randn(9, 4, 16).to(DEVICE)
    data[5, BAD_ROW] = 0

    def step(x):
        optimizer.zero_grad()
        Normalize.apply(model(x)).mean().backward()
        optimizer.step()

    train(tmp_path, model, optimizer, step, data)
    assert "normalize" in lastgood.incidents(tmp_path)[0].origin.source.lower()


@gpu_only
def test_a_checkpoint_opens_without_a_gpu(tmp_path):
    model = GPT()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    train(tmp_path, model, optimizer, step_of(model, optimizer), batches(3))
    command = [sys.executable, "-c", "import sys, torch; torch.load(sys.argv[1])"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.run([*command, lastgood.latest(tmp_path)], env=hidden).returncode == 0
