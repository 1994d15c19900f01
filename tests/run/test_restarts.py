"""A scheduler restarts a job that keeps dying. A death is a copy of the folder at that moment.

Each run fits a line. A batch whose gain is negative gives NaN, and its missing label is masked.
"""

import math
import os
import shutil
import tempfile
from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from transformers import Trainer

import lastgood
from lastgood import flax as with_flax
from lastgood import lightning as with_lightning
from lastgood import transformers as with_transformers
from lastgood.torch import Guard
from tests.lightning.support import fit
from tests.support import actions, copy_live, python
from tests.transformers.support import trainer

RATES = np.full(220, 0.05)  # by step
SPIKED = np.where(np.arange(220) == 150, 60.0, RATES)
RAISED = np.where(np.arange(220) >= 150, 1.5, RATES)


class Job:
    """One process's life. `dies(index, prediction)` says whether its kernel ends it there."""

    def __init__(self, folder, dies, rates=RATES):
        self.rates = rates
        self.folder = folder
        self.dies = dies
        self.remains = f"{folder}.remains"

    def kernel(self, index, prediction):
        if not os.path.exists(self.remains) and self.dies(int(index), float(prediction)):
            copy_live(self.folder, self.remains)
        return prediction


def restarted(front_end, folder, data, dies, starts=8, rates=RATES, **options):
    """The count of starts that it takes to finish, and the weight then."""
    options = {"every_n_train_steps": 10} | options
    for start in range(1, starts + 1):
        job = Job(folder / "run", dies, rates)
        weight = front_end(job, data, options)
        if not os.path.exists(job.remains):
            return start, weight
        shutil.rmtree(job.folder)
        os.rename(job.remains, job.folder)
    pytest.fail("No start has finished.")


def batches(count=30, bad=()):
    return [
        {
            "at": np.int32(index),
            "gain": np.float32(-1.0 if index in bad else 1.0),
            "y": np.float32([2 + 0.1 * math.sin(index), math.nan]),
        }
        for index in range(count)
    ]


def as_tensors(data):
    return [{key: torch.as_tensor(value) for key, value in batch.items()} for batch in data]


class Line(torch.nn.Module):
    def __init__(self, job):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.job = job
        self.optimizer = torch.optim.SGD(self.parameters())

    def forward(self, at, gain, y):
        self.optimizer.param_groups[0]["lr"] = float(self.job.rates[at.item()])
        prediction = self.weight * gain.sqrt()
        self.job.kernel(at.item(), prediction.item())
        return {"loss": (prediction - y[~y.isnan()]).square().mean()}


def in_loop(job, data, options, watch=False):
    model = Line(job)
    optimizer = model.optimizer

    def step(batch):
        optimizer.zero_grad()
        loss = model(**batch)["loss"]
        (guard.watch(loss) if watch else loss).backward()
        optimizer.step()

    with Guard(job.folder, model, optimizer, **options) as guard:
        guard.restore()
        guarded = step if watch else guard.wrap(step)
        for _, batch in guard.steps(as_tensors(data)):
            guarded(batch)
    return model.weight.item()


def in_lightning(job, data, options):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.line = Line(job)

        def training_step(self, batch):
            return self.line(**batch)

        def configure_optimizers(self):
            return self.line.optimizer

    module = Module()
    guard = with_lightning.LastGood(job.folder, resume=True, **options)
    fit(module, as_tensors(data), guard, accelerator="cpu", max_steps=len(data))
    return module.line.weight.item()


def in_trainer(job, data, options):
    model = Line(job)
    made = trainer(
        job.folder.parent,
        as_tensors(data),
        model=model,
        kind=partial(Trainer, optimizers=(model.optimizer, None)),
        per_device_train_batch_size=1,
        lr_scheduler_type="constant",
        max_grad_norm=0.0,
        use_cpu=True,
    )
    made.add_callback(with_transformers.LastGood(made, job.folder, resume=True, **options))
    made.train()
    return model.weight.item()


def in_flax(job, data, options, form="callback"):
    def update(state, batch):
        def loss_of(weight):
            prediction = weight * jnp.sqrt(batch["gain"])
            seen = jax.lax.stop_gradient(prediction)
            if form == "callback":
                seen = jax.pure_callback(job.kernel, jax.typeof(seen), batch["at"], seen)
                prediction += seen - jax.lax.stop_gradient(prediction)
            elif form == "log":
                jax.debug.callback(job.kernel, batch["at"], seen)
            return jnp.square(prediction - jnp.nanmean(batch["y"])), seen

        (loss, seen), gradient = jax.value_and_grad(loss_of, has_aux=True)(state["params"])
        new = {"params": state["params"] - jnp.asarray(job.rates)[batch["at"]] * gradient}
        return new, {"loss": loss, "seen": seen}

    compiled = jax.jit(update)

    def around(state, batch):
        state, metrics = compiled(state, batch)
        job.kernel(batch["at"], metrics["seen"])
        return state, metrics

    with with_flax.Guard(job.folder, **options) as guard:
        state = guard.restore({"params": jnp.float32(1)})
        if options.get("ignore"):
            rest = jax.tree.map(lambda *rows: np.stack(rows), *data[guard.step :])
            return float(guard.scan(update, state, rest)[0]["params"])
        step = guard.wrap(around if form == "python" else compiled)
        for _, batch in guard.steps(data):
            state, _ = step(state, batch)
    return float(state["params"])


def in_scan(job, data, options):
    return in_flax(job, data, options | {"ignore": ["nothing"]})


def in_late_flax(job, data, options):
    return in_flax(job, data, options | {"late": True})


WITH_A_STEP = {
    "wrap": in_loop,
    "lightning": in_lightning,
    "trainer": in_trainer,
    "flax": in_flax,
    "flax, in Python": partial(in_flax, form="python"),
}
FRONT_ENDS = WITH_A_STEP | {
    "watch": partial(in_loop, watch=True),
    "flax, a log": partial(in_flax, form="log"),
    "flax, late": in_late_flax,
    "scan": in_scan,
}
in_each = pytest.mark.parametrize("front_end", FRONT_ENDS.values(), ids=FRONT_ENDS)
with_a_step = pytest.mark.parametrize("front_end", WITH_A_STEP.values(), ids=WITH_A_STEP)
pytestmark = pytest.mark.filterwarnings("ignore:You're resuming")


def of_nan(index, prediction):
    return math.isnan(prediction)


def never(index, prediction):
    return False


@in_each
def test_the_third_start_skips_the_step_whose_nan_kills(front_end, tmp_path):
    data = batches(bad=[17])
    _, expected = restarted(front_end, tmp_path / "spared", data, never)
    assert restarted(front_end, tmp_path, data, of_nan) == (3, expected)
    assert actions(tmp_path / "run") == [(17, "skip")]
    (incident,) = lastgood.incidents(tmp_path / "run")
    assert incident.origin, incident.diagnosis
    assert incident.origin.phase == "forward"
    assert "sqrt" in incident.origin.source
    assert not (tmp_path / "run" / ".under-way").exists()


def test_once_nan_is_known_to_kill_a_bad_batch_costs_one_start_and_its_neighbour_none(tmp_path):
    starts, _ = restarted(in_loop, tmp_path, batches(50, bad=[17, 18, 19, 43]), of_nan)
    assert starts == 4
    assert actions(tmp_path / "run") == [(step, "skip") for step in (17, 18, 19, 43)]


@pytest.mark.parametrize("front_end", [in_loop, in_flax, FRONT_ENDS["flax, in Python"]])
def test_a_process_may_die_in_its_very_first_step(front_end, tmp_path):
    data = [batch | {"y": batch["y"][:1]} for batch in batches(bad=[20])]
    try:
        restarted(front_end, tmp_path, data, of_nan)
    except FloatingPointError:  # nothing has shown yet what the step returns
        restarted(front_end, tmp_path, data, of_nan, starts=1)
    assert actions(tmp_path / "run") == [(20, "skip")]


@in_each
def test_preemptions_on_one_step_drop_no_data(front_end, tmp_path):
    left = [True] * 3

    def preempted(index, prediction):
        return index == 17 and bool(left) and left.pop()

    _, expected = restarted(front_end, tmp_path / "spared", batches(), never)
    assert restarted(front_end, tmp_path, batches(), preempted) == (4, expected)
    assert actions(tmp_path / "run") == []


def test_an_error_that_is_no_number_s_fault_drops_no_data(tmp_path):
    def broken(index, prediction):
        if index == 17:
            raise KeyError("column")

    for _ in range(3):
        with pytest.raises(KeyError):
            restarted(in_loop, tmp_path, batches(), broken)
    _, expected = restarted(in_loop, tmp_path / "spared", batches(), never)
    assert restarted(in_loop, tmp_path, batches(), never) == (1, expected)


def stiff(index, prediction):
    """As a solver does that has reached its limit of steps."""
    if abs(prediction - 2) > 3:
        raise RuntimeError("too many steps")


@with_a_step
def test_an_error_from_diverged_weights_is_a_rollback(front_end, tmp_path):
    starts, weight = restarted(front_end, tmp_path, batches(220), stiff, rates=SPIKED)
    assert (starts, weight) == (1, pytest.approx(2, abs=0.1))
    (incident,) = lastgood.incidents(tmp_path / "run")
    assert (incident.step, incident.action) == (151, "rollback")
    assert "it raised" in incident.reason


@with_a_step
def test_an_error_that_other_weights_get_too_passes_through_a_divergence(front_end, tmp_path):
    def broken(index, prediction):
        if index == 156:
            raise KeyError("column")

    with pytest.raises(Exception, match="column"):
        restarted(front_end, tmp_path, batches(220), broken, rates=RAISED)
    assert "rollback" not in dict(actions(tmp_path / "run")).values()


@pytest.mark.parametrize("front_end", [in_loop, in_lightning, in_trainer, in_flax])
def test_a_run_that_dies_twice_while_it_diverges_goes_back(front_end, tmp_path):
    def out_of_memory(index, prediction):
        return abs(prediction - 2) > 1 and index >= 162

    policy = lastgood.Policy(max_skips=50, max_skip_rate=0.9)
    starts, weight = restarted(
        front_end, tmp_path, batches(220), out_of_memory, rates=RAISED, policy=policy
    )
    assert (starts, weight) == (3, pytest.approx(2, abs=0.5))
    (rollback,) = [i for i in lastgood.incidents(tmp_path / "run") if i.action == "rollback"]
    assert "two processes ended while it was diverging" in rollback.reason
    assert rollback.restored_step < 150


def test_an_error_that_cannot_be_tested_leaves_a_way_back(tmp_path):
    """Under `watch` there is no step to run again, and this run has made no checkpoint."""
    run = partial(restarted, FRONT_ENDS["watch"], tmp_path, rates=RAISED, every_n_train_steps=0)

    def solver(index, prediction):
        if abs(prediction - 2) > 1 and index >= 162:
            raise RuntimeError("too many steps")

    policy = lastgood.Policy(max_skips=50, max_skip_rate=0.9)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="too many steps"):
            run(batches(220), solver, policy=policy)
    assert run(batches(220), solver, policy=policy) == (1, pytest.approx(2, abs=0.5))


@pytest.mark.parametrize("content", [b"\xff\x00", b'{"format": 2, "step": 3}\n', b"[1]\n{"])
def test_a_damaged_record_is_passed_over(content, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / ".under-way").write_bytes(content)
    assert restarted(in_loop, tmp_path, batches(bad=[17]), of_nan)[0] == 3


def test_behind_a_url_the_record_goes_with_the_run(tmp_path, monkeypatch):
    """As after an assert on a GPU, the host lives to raise. Each start is on a new machine."""

    def unusable(*args, **kwargs):
        raise RuntimeError("device-side assert triggered")

    def asserts(index, prediction):
        if math.isnan(prediction):
            device.setattr(torch, "hstack", unusable)
            unusable()

    url = f"memory://{tmp_path.name}"
    for start in range(2):
        (tmp_path / str(start)).mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / str(start)))
        with monkeypatch.context() as device, suppress(*[RuntimeError] * (start == 0)):
            in_loop(Job(url, asserts), batches(bad=[17]), {})
        assert not list((tmp_path / str(start)).iterdir())
    assert actions(url) == [(17, "skip")]


@pytest.mark.slow
def test_a_real_process_gets_past_its_nan(tmp_path):
    code = """
        import os, sys, torch
        from lastgood.torch import Guard

        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters())

        def step(x):
            optimizer.zero_grad()
            chances = model(x.log()).sigmoid()
            if chances.isnan().any():
                os._exit(134)
            chances.mean().backward()
            optimizer.step()

        with Guard(sys.argv[1], model, optimizer) as guard:
            guard.restore()
            guarded = guard.wrap(step)
            for _, x in guard.steps([torch.full((3, 2), x) for x in (1.0, 2.0, -1.0, 3.0)]):
                guarded(x)
    """
    for status in (134, 134, 0):
        python(code, tmp_path, returncode=status)
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.step, incident.action, incident.origin.op) == (2, "skip", "log")
