"""Each set-up of the Trainer: untouched when healthy, one skip for a bad batch, an exact resume."""

import sys

import pytest
import transformers

import lastgood
from lastgood.transformers import LastGood
from tests.support import actions
from tests.torch.support import assert_same, is_finite
from tests.transformers.support import (
    SETUPS,
    At,
    guarded,
    in_steps,
    logged,
    samples,
    state_of,
    trained,
    trainer,
)

every_setup = pytest.mark.parametrize(
    "options",
    [
        pytest.param(options, id=name, marks=() if name == "accumulation" else pytest.mark.slow)
        for name, options in SETUPS.items()
    ],
)
SHUFFLED = {"shuffles": True, "num_train_epochs": 2}


@every_setup
def test_a_healthy_run_is_bit_equal_to_an_unguarded_one(options, tmp_path, said):
    plain = trainer(tmp_path / "plain", **options | SHUFFLED)
    expected = trained(plain)
    made = guarded(tmp_path, guard={"every_n_train_steps": 5}, **options | SHUFFLED)
    assert_same(trained(made), expected)
    for key in ("loss", "grad_norm", "learning_rate", "eval_loss", "train_loss"):
        assert logged(made, key) == logged(plain, key)
    assert not said()


@every_setup
def test_a_bad_batch_costs_one_skip_and_is_diagnosed(options, tmp_path):
    seen = []
    around = [At("on_step_end", step, lambda _: seen.append(state_of(made))) for step in (2, 3)]
    (bad,) = in_steps(2)
    made = guarded(tmp_path, samples(bad=[bad], gain=-1.0), *around, **options)
    assert is_finite(trained(made))
    assert_same(*seen)
    assert actions(tmp_path / "run") == [(2, "skip")]
    assert made.lr_scheduler.last_epoch == 5
    origin = lastgood.incidents(tmp_path / "run")[0].origin
    assert (origin.phase, origin.op, origin.rows) == ("forward", "sqrt", (1,))
    assert origin.samples == (bad,)
    assert "torch.sqrt(gain" in origin.source


@every_setup
@pytest.mark.parametrize("step", [2, 5])
def test_a_halt_resumes_exactly(options, step, tmp_path):
    """The second falls on the last step of an epoch."""
    data = samples(bad=in_steps(step))
    options = options | {"num_train_epochs": 2}
    whole = trained(guarded(tmp_path / "whole", data, guard={"diagnose": False}, **options))
    with pytest.raises(lastgood.TrainingHalted, match="resume_from_checkpoint=lastgood") as halt:
        guarded(tmp_path, data, guard={"policy": lastgood.Policy.halt()}, **options).train()
    assert halt.value.checkpoint == lastgood.latest(tmp_path / "run")
    resumed = guarded(tmp_path, data, guard={"diagnose": False}, **options)
    assert_same(trained(resumed, lastgood.latest(tmp_path / "run")), whole)
    assert actions(tmp_path / "run") == [(step, "halt"), (step + 6, "skip")]


@every_setup
def test_a_rollback_goes_back_and_backs_off(options, tmp_path):
    seen = []

    def note(model):
        seen.append(state_of(made)[0])

    hooks = [At("on_train_begin", 0, note), *(At("on_step_end", step, note) for step in (4, 5))]
    guard = {"policy": {"max_skips": 1, "lr_factor": 1e-30}, "diagnose": False}
    made = guarded(tmp_path, samples(bad=in_steps(2, 3), gain=-1.0), *hooks, guard=guard, **options)
    made.train()
    assert actions(tmp_path / "run") == [(2, "skip"), (3, "rollback")]
    start, restored, after_a_step = seen
    assert_same(restored, start)
    assert all((after_a_step[name] - start[name]).abs().max() < 1e-20 for name in start)


def test_a_version_that_lacks_a_patched_method_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "get_batch_samples")
    with pytest.raises(NotImplementedError, match=r"transformers \S+, which lacks .*get_batch"):
        guarded(tmp_path)


def test_a_version_that_is_too_old_is_called_that(tmp_path, monkeypatch):
    made = trainer(tmp_path)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.45.2")
    with pytest.raises(
        NotImplementedError, match=r"4\.45\.2 is too old for lastgood\. Install 4\.57"
    ):
        LastGood(made)
