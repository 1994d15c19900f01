"""A rerun starts from the state before the step, and leaves no trace."""

import itertools
import threading

import pytest
import torch
from torch import nn
from transformers import Trainer, TrainerCallback

import lastgood
from tests.lightning.python_state import Masking, Mover
from tests.support import actions, names, unseen
from tests.torch.support import assert_same, batches, network
from tests.transformers.support import At, guarded, logged, trained, trainer


class Regression(nn.Module):
    """A batch's `scale` multiplies its loss. A negative one gives NaN."""

    def __init__(self):
        super().__init__()
        self.net = network().append(Masking())

    def forward(self, x, labels, scale):
        return {"loss": nn.functional.mse_loss(self.net(x), labels) * scale.sqrt() ** 2}


def weighted(count, odd=None):
    return [
        {"x": x.cpu(), "labels": y.cpu(), "scale": torch.tensor((odd or {}).get(index, 1.0))}
        for index, (x, y) in enumerate(batches(count))
    ]


def make(build, folder, data, *callbacks, window=1, **options):
    """Each sample is a whole micro-batch."""
    options = {"learning_rate": 1e-3, "lr_scheduler_type": "constant"} | options
    options |= {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
    options |= {"gradient_accumulation_steps": window, "data_collator": lambda rows: dict(rows[0])}
    made = build(folder, data, *callbacks, model=Regression(), **options)
    made.eval_dataset = data[:1]
    return made


def run_with_state(build, folder, data, window, **options):
    mover = Mover()
    callback = TrainerCallback()

    class Stateful(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            factor = mover.move(self.calls, self, model, callback)
            self.calls += 1
            self.log({"factor": factor})
            return super().compute_loss(model, inputs, **kwargs) * factor

    made = make(build, folder, data, callback, window=window, kind=Stateful, **options)
    made.calls = 0
    mover.equip(made, made.model, callback)
    state = trained(made)
    return [state, logged(made), logged(made, "factor"), len(made.state.log_history)], mover


@pytest.mark.parametrize("window", [1, 2])
def test_probes_find_the_state_of_the_step_and_change_nothing(window, tmp_path, said):
    data = weighted(45 * window, {41 * window - 1: 200.0})
    expected, unguarded = run_with_state(trainer, tmp_path, data, window)
    state, mover = run_with_state(guarded, tmp_path, data, window)
    assert len(mover.rerun_calls()) >= window
    assert mover.first_found() == unguarded.first_found()
    assert_same(state, expected)
    assert (actions(tmp_path / "run"), said()) == ([], [])


@pytest.mark.parametrize("window", [1, 2])
def test_a_diagnosis_finds_the_state_of_the_step_and_changes_nothing(window, tmp_path):
    data = weighted(16, {11: -1.0})
    off = {"diagnose": False}
    expected, quiet = run_with_state(guarded, tmp_path / "quiet", data, window, guard=off)
    state, mover = run_with_state(guarded, tmp_path, data, window)
    assert mover.rerun_calls() == [10, 11][-window:]
    assert mover.first_found() == quiet.first_found()
    assert_same(state, expected)
    assert lastgood.incidents(tmp_path / "run")[0].origin.op == "sqrt"


def test_a_step_that_draws_from_an_iterator_is_not_rerun(tmp_path, said):
    seen = unseen(drawn=[])

    class Drawing(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            seen.drawn.append(next(model.numbers))
            return super().compute_loss(model, inputs, **kwargs)

    made = make(guarded, tmp_path, weighted(45, {5: -1.0, 40: 200.0}), kind=Drawing)
    made.model.numbers = itertools.count()
    made.train()
    assert seen.drawn == list(range(45))
    assert actions(tmp_path / "run")[0] == (5, "skip")
    assert "numbers`, an iterator" in lastgood.incidents(tmp_path / "run")[0].diagnosis
    assert len(said("numbers`, an iterator")) == 2  # for the diagnosis, and for the probes


def test_a_callback_with_a_thread_is_no_obstacle(tmp_path):
    class Uploader(TrainerCallback):
        def __init__(self):
            self.worker = threading.Thread()

    make(guarded, tmp_path, weighted(4, {2: -1.0}), Uploader()).train()
    assert lastgood.incidents(tmp_path / "run")[0].origin.op == "sqrt"


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize(
    ("hook", "step"), [("on_step_begin", 0), ("on_step_begin", 3), ("on_step_end", 2)]
)
def test_a_mask_that_is_built_in_forward_is_no_fault(hook, step, window, tmp_path, said):
    """The last is built by the evaluation that follows that hook."""

    def run(build):
        want = At(hook, step, lambda model: setattr(model.net[-1], "wanted", True))
        options = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps"}
        data = weighted(5 * window)
        return trained(make(build, tmp_path, data, want, window=window, save_steps=2, **options))

    state = run(guarded)
    assert state[0]["net.5.mask"].isinf().any()
    assert_same(state, run(trainer))
    assert (actions(tmp_path / "run"), said()) == ([], [])


@pytest.mark.parametrize("window", [1, 2])
def test_a_running_variance_that_overflows_is_a_skip(window, tmp_path):
    data = weighted(8)
    data[4]["x"] *= 1e20
    state = trained(make(guarded, tmp_path, data, window=window))
    assert actions(tmp_path / "run") == [(4 // window, "skip")]
    assert "net.1.running_var" in names(lastgood.incidents(tmp_path / "run")[0])
    assert state[0]["net.1.running_var"].isfinite().all()


@pytest.mark.parametrize(("window", "max_grad_norm"), [(1, 0.0), (2, 1.0)])
def test_a_spike_is_skipped_under_a_fused_optimizer_with_a_scaler(window, max_grad_norm, tmp_path):
    options = {"optim": "adamw_torch_fused", "scaler": True, "max_grad_norm": max_grad_norm}
    data = weighted(31 * window, {30 * window: 1e9})
    state = trained(make(guarded, tmp_path, data, window=window, **options))
    (incident,) = lastgood.incidents(tmp_path / "run")
    assert (incident.step, incident.action, incident.cause) == (30, "skip", "spike")
    assert_same(state, trained(make(trainer, tmp_path, data[:-window], window=window, **options)))
