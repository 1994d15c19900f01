"""Spikes and collapses under the Trainer, whose window a probe has to run again."""

import copy

import pytest
import torch
from transformers import TrainerCallback

import lastgood
from lastgood.torch.step.probe import TorchProbe
from tests.support import actions
from tests.torch.support import assert_same
from tests.transformers.support import (
    BATCH,
    SETUPS,
    Weighted,
    counting,
    guarded,
    in_steps,
    logged,
    tiny,
    trained,
    trainer,
)

pytestmark = pytest.mark.slow

OPTIONS = SETUPS["accumulation"] | {"kind": Weighted, "lr_scheduler_type": "constant"}


@pytest.fixture
def probes(monkeypatch):
    """For each probe, the step's own loss, and the one that the probe found."""
    found = []
    loss_on = TorchProbe.loss_on

    def note(probe, batch):
        found.append((probe.loss, loss_on(probe, batch)))
        return found[-1][1]

    monkeypatch.setattr(TorchProbe, "loss_on", note)
    return found


@pytest.mark.parametrize("options", [{"scaler": True}, {"lora": True}], ids=["scaler", "lora"])
def test_probes_of_a_healthy_run_change_nothing(options, probes, tmp_path):
    data = counting(50)
    data[in_steps(40)[0]]["weight"] *= 200  # an odd batch, which raises a doubt
    plain = trainer(tmp_path, data, **OPTIONS | options)
    expected = trained(plain)
    made = guarded(tmp_path, data, **OPTIONS | options)
    assert_same(trained(made), expected)
    assert logged(made) == logged(plain)
    assert probes
    assert actions(tmp_path / "run") == []


class Heat(TrainerCallback):
    """Gives the steps from 120 to 124 a rate that is far too high."""

    def __init__(self, rate):
        self.rate = rate

    def on_step_begin(self, args, state, control, optimizer, **kwargs):
        for group in optimizer.param_groups if 120 <= state.global_step < 125 else ():
            group["lr"] = self.rate


def test_a_collapse_is_probed_and_undone_with_the_base_in_no_snapshot(tmp_path):
    model = tiny(n_embd=16, n_positions=20_000)  # over 1 MiB
    model.lm_head.weight.data *= 30  # or the adapter could not make it confident
    states = {}

    class States(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 100 or callback.last_incident:
                states[state.global_step] = copy.deepcopy(model.state_dict())

    made = guarded(tmp_path, counting(190), Heat(30.0), States(), model=model, lora=True, **OPTIONS)
    callback = made.callback_handler.callbacks[-1]
    made.train()
    (incident,) = lastgood.incidents(tmp_path / "run")
    assert (incident.action, incident.restored_step) == ("rollback", 100)
    assert "recent batches the weights of step 100" in incident.reason
    assert_same(states[incident.step + 1], states[100])


def test_a_probe_divides_an_earlier_window_by_its_own_count_of_labels(probes, tmp_path):
    data = counting(30)
    for sample in data[20 * BATCH :][:BATCH]:
        sample["labels"] = sample["labels"].index_fill(0, torch.arange(2, 6), -100)
        sample["weight"] *= 1e4
    made = guarded(tmp_path, data, model=tiny(dropout=0.0), learning_rate=1e-9, **OPTIONS)
    made.train()
    assert probes[0][1] == pytest.approx(logged(made)[1], rel=0.05)


def test_the_warn_policy_reports_finite_trouble_and_still_skips_nan(tmp_path, said):
    data = counting(150)
    spike, bad = in_steps(110, 145)
    data[spike]["weight"] *= 1e9
    data[bad]["weight"] *= torch.nan
    off = guarded(tmp_path / "off", data, Heat(1.0), guard={"policy": {"spikes": False}}, **OPTIONS)
    expected = trained(off)
    warn = guarded(tmp_path, data, Heat(1.0), guard={"policy": {"spikes": "warn"}}, **OPTIONS)
    assert_same(trained(warn), expected)
    for key in ("loss", "grad_norm"):
        assert logged(warn, key) == logged(off, key)
    found = actions(tmp_path / "run")
    assert (found[0], found[-1]) == ((110, "warn"), (145, "skip"))
    assert said("it would have been rolled back")
