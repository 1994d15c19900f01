"""Modules that a Trainer or a callback keeps beside the model."""

import copy
from pathlib import Path

import pytest
from transformers import Trainer, TrainerCallback

import lastgood
from lastgood.transformers import side_modules
from tests.support import DEVICE, actions
from tests.torch.support import assert_same
from tests.transformers.support import At, Crash, crash, guarded, in_steps, samples, tiny, trained

ROLLS_BACK = {"policy": {"max_skips": 0}, "diagnose": False, "resume": True}


@pytest.fixture(autouse=True)
def every_module_is_large(monkeypatch):
    monkeypatch.setattr(side_modules, "SMALL_FROZEN", 0)


def mix(other, model):
    for own, weight in zip(other.parameters(), model.parameters(), strict=True):
        own.data.lerp_(weight.data, 0.5)


class Referring(Trainer):
    """Its reference model is no copy of the one that it trains."""

    def __init__(self, model, *args, **kwargs):
        super().__init__(model, *args, **kwargs)
        self.other = self.make_other().requires_grad_(False).eval()

    def make_other(self):
        return tiny(initializer_range=0.1).to(DEVICE)

    def compute_loss(self, model, inputs, **kwargs):
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **kwargs)
        return loss + (outputs.logits - self.other(inputs["input_ids"]).logits).square().mean()


class Synced(Referring):
    """As TRL's trainers are with `sync_ref_model`."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.add_callback(Sync(self.other))


class Sync(TrainerCallback):
    def __init__(self, reference):
        self.reference = reference

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step % 3 == 0:
            mix(self.reference, model)


class Taught(Referring):
    """Its teacher follows the model within each step."""

    def make_other(self):
        return copy.deepcopy(self.model)

    def training_step(self, model, *args):
        mix(self.other, model)
        return super().training_step(model, *args)


def watched(folder, data, *moments, **options):
    """A guarded Trainer, and the states of its other module at those hooks and steps."""
    seen = []
    made = guarded(folder, data, **options)
    for hook, step in moments:
        note = At(hook, step, lambda _: seen.append(copy.deepcopy(made.other.state_dict())))
        made.add_callback(note)
    return made, seen


def stop_at(step, folder, data=None, **options):
    with pytest.raises(Crash):
        guarded(folder, data, At("on_step_begin", step, crash), **options).train()


@pytest.mark.parametrize("kind", [Synced, Taught])
def test_one_that_changes_is_resumed(kind, tmp_path, said):
    whole = guarded(tmp_path / "whole", kind=kind)
    expected = trained(whole), whole.other.state_dict()
    for step in (4, 5):
        stop_at(step, tmp_path, kind=kind, guard={"resume": True})
    made = guarded(tmp_path, kind=kind, guard={"resume": True})
    assert_same((trained(made), made.other.state_dict()), expected)
    assert not said("beside") + said("not loaded")


def test_one_that_never_changes_is_neither_copied_nor_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(side_modules, "TensorCopy", None)
    trained(guarded(tmp_path, kind=Referring))
    assert not list(Path(lastgood.latest(tmp_path / "run")).glob("*beside*"))


def test_a_skip_holds_a_teacher(tmp_path):
    moments = ("on_step_begin", 4), ("on_step_begin", 5)
    made, seen = watched(tmp_path, samples(bad=in_steps(4)), *moments, kind=Taught)
    made.train()
    assert actions(tmp_path / "run") == [(4, "skip")]
    assert_same(*seen)


@pytest.mark.parametrize("kind", [Synced, Taught])
def test_a_rollback_takes_it_back_to_before_its_first_change(kind, tmp_path):
    moments = ("on_step_begin", 0), ("on_step_begin", 5)
    data = samples(bad=in_steps(4), gain=-1.0)
    made, seen = watched(tmp_path, data, *moments, kind=kind, guard=ROLLS_BACK)
    made.train()
    assert lastgood.incidents(tmp_path / "run")[0].restored_step == 0
    assert_same(*seen)


@pytest.mark.parametrize("kind", [Synced, Taught])
def test_a_rollback_takes_it_back_to_a_later_snapshot(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("lastgood.recovery.snapshots.INTERVAL", 5)
    monkeypatch.setattr("lastgood.recovery.snapshots.CONFIRM_STEPS", 5)
    moments = ("on_step_begin", 5), ("on_step_begin", 13)
    data = samples(56, bad=in_steps(12), gain=-1.0)
    made, seen = watched(tmp_path, data, *moments, kind=kind, guard=ROLLS_BACK)
    made.train()
    assert lastgood.incidents(tmp_path / "run")[0].restored_step == 5
    assert_same(*seen)


def test_a_rollback_to_a_checkpoint_takes_it_back(tmp_path):
    data, options = samples(bad=in_steps(4), gain=-1.0), {"kind": Synced}
    options["guard"] = ROLLS_BACK | {"every_n_train_steps": 2}
    stop_at(4, tmp_path, data, **options)
    made, seen = watched(tmp_path, data, ("on_step_begin", 5), **options)
    first = copy.deepcopy(made.other.state_dict())
    made.train()
    assert lastgood.incidents(tmp_path / "run")[0].restored_step == 2
    assert_same(seen, [first])


def test_a_callbacks_average_is_resumed(tmp_path):
    class EMA(TrainerCallback):
        def on_train_begin(self, *args, model, **kwargs):
            self.shadow = {name: weight.data.clone() for name, weight in model.named_parameters()}

        def on_step_end(self, *args, model, **kwargs):
            for name, weight in model.named_parameters():
                self.shadow[name].lerp_(weight.data, 0.5)

    whole, resumed = EMA(), EMA()
    guarded(tmp_path / "whole", None, whole).train()
    with pytest.raises(Crash):
        guarded(tmp_path, None, EMA(), At("on_step_begin", 3, crash)).train()
    guarded(tmp_path, None, resumed, guard={"resume": True}).train()
    assert_same(resumed.shadow, whole.shadow)
