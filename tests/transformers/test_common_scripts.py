"""Features of everyday fine-tuning scripts: compilation, adapters, evaluation, the best model."""

import copy
from collections import defaultdict
from pathlib import Path

import peft
import pytest
import torch
from transformers import EarlyStoppingCallback, Trainer

from tests.saves.test_trainers import unfrozen_beside_an_adapter
from tests.support import DEVICE, actions
from tests.torch.support import assert_same
from tests.transformers.support import (
    BEST,
    At,
    Crash,
    crash,
    guarded,
    in_steps,
    logged,
    samples,
    tiny,
    trained,
    trainer,
    with_lora,
)


@pytest.mark.slow
def test_a_compiled_model_is_guarded_and_resumed(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "eager")  # or older versions leave it set
    options = {"torch_compile": True, "torch_compile_backend": "eager"}
    data = samples(bad=in_steps(1))
    whole = trained(guarded(tmp_path / "whole", data, **options))
    assert actions(tmp_path / "whole" / "run") == [(1, "skip")]
    with pytest.raises(Crash):
        guarded(tmp_path, data, At("on_step_begin", 3, crash), **options).train()
    assert_same(trained(guarded(tmp_path, data, guard={"resume": True}, **options)), whole)


def with_trained_embeddings(model):
    config = peft.LoraConfig(
        r=2, target_modules=["c_attn"], fan_in_fan_out=True, modules_to_save=["wte"]
    )
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("adapt", [lambda model: model, with_trained_embeddings])
def test_the_abridged_trial_of_a_resume_is_the_only_one(adapt, tmp_path, monkeypatch):
    sizes = []
    save = Trainer._save_optimizer_and_scheduler

    def measure(self, folder):
        save(self, folder)
        sizes.append(Path(folder, "optimizer.pt").stat().st_size)

    monkeypatch.setattr(Trainer, "_save_optimizer_and_scheduler", measure)
    monkeypatch.setattr("lastgood.torch.checkpoint.trial.KEPT_BYTES", 0)
    model = adapt(tiny(vocab_size=2**13))
    guarded(tmp_path, model=model, guard={"every_n_train_steps": 0}).train()
    trial, last = sizes
    assert trial < 2**16 < last


def test_the_users_own_logs_of_a_loss_are_left_alone(tmp_path):
    seen = []

    def log(model):
        seen.append(made.evaluate(metric_key_prefix="train")["train_loss"])
        seen.append(made.evaluate()["eval_loss"])
        made.log({"loss": 7.0, "own": 1.0})

    made = guarded(tmp_path, samples(bad=in_steps(1)), At("on_step_end", 4, log), logging_steps=3)
    made.train()
    assert seen[0] == seen[1] == logged(made, "train_loss")[4]
    assert (logged(made)[4], logged(made, "own")[4]) == (7.0, 1.0)


@pytest.mark.parametrize(("interval", "expected"), [(1, [1, None, 1, 1, 1, 1]), (3, [1, 1])])
def test_a_subclasss_own_figures_leave_a_skipped_step_out(interval, expected, tmp_path):
    class Averaging(Trainer):
        """As TRL's trainers do."""

        def compute_loss(self, model, inputs, **kwargs):
            self.figures["train"]["gain"].append(inputs["gain"].mean().item())
            return super().compute_loss(model, inputs, **kwargs)

        def log(self, logs, *args):
            means = {key: sum(own) / len(own) for key, own in self.figures["train"].items()}
            super().log(logs | means, *args)
            self.figures["train"].clear()

    made = guarded(tmp_path, samples(bad=in_steps(1)), kind=Averaging, logging_steps=interval)
    made.figures = {"train": defaultdict(list)}
    made.train()
    assert [logs.get("gain") for logs in made.state.log_history[:-1]] == expected


def test_early_stopping_has_no_more_patience_after_a_resume(tmp_path):
    options = BEST | {"eval_steps": 1, "save_steps": 1, "metric_for_best_model": "loss"}
    fails = At("on_step_begin", 3, crash)
    with pytest.raises(Crash):
        guarded(tmp_path, None, EarlyStoppingCallback(3, 10.0), fails, **options).train()
    made = guarded(
        tmp_path, None, EarlyStoppingCallback(3, 10.0), guard={"resume": True}, **options
    )
    assert made.train().global_step == 4


def test_the_guards_saves_leave_the_users_readme_alone(tmp_path):
    class WritesCard(Trainer):
        """As TRL's trainers do."""

        def _save_checkpoint(self, model, trial):
            self.create_model_card()
            super()._save_checkpoint(model, trial)

        def create_model_card(self):
            readme.write_text("generated")

    made = guarded(tmp_path, kind=WritesCard)
    readme = tmp_path / "out" / "README.md"
    readme.write_text("mine")
    made.train()
    assert readme.read_text() == "mine"


@pytest.mark.parametrize("name", ["default", "other"])
def test_an_adapter_that_the_model_has_added_itself_is_resumed(name, tmp_path):
    def make():
        model = tiny()
        config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        model.add_adapter(config, name)
        return model

    whole = trained(trainer(tmp_path / "whole", model=make()))
    with pytest.raises(Crash):
        guarded(tmp_path, None, At("on_step_begin", 3, crash), model=make()).train()
    assert_same(trained(guarded(tmp_path, model=make(), guard={"resume": True})), whole)


def plain_samples():
    return [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in samples()]


def noting(seen):
    return lambda model: seen.append(copy.deepcopy(dict(model.state_dict())))


def test_an_earlier_callback_begins_with_the_whole_resumed_model(tmp_path):
    seen = []
    hooks = At("on_step_end", 3, noting(seen)), At("on_step_begin", 3, crash)
    with pytest.raises(Crash):
        guarded(tmp_path, None, *hooks, model=unfrozen_beside_an_adapter()).train()
    begin = At("on_train_begin", 3, noting(seen))
    model = unfrozen_beside_an_adapter()
    guarded(tmp_path, None, begin, model=model, guard={"resume": True}).train()
    assert_same(*seen)


@pytest.mark.parametrize(("strategy", "step"), [("steps", 4), ("epoch", 6), ("epoch", 12)])
def test_an_evaluation_that_has_raised_is_made_after_the_resume(strategy, step, tmp_path):
    options = BEST | {"eval_strategy": strategy, "save_strategy": strategy}
    options |= {"eval_steps": 4, "save_steps": 4, "num_train_epochs": 2}
    whole = trainer(tmp_path / "whole", **options)
    expected = trained(whole)
    with pytest.raises(Crash):
        guarded(tmp_path, None, At("on_prediction_step", step, crash), **options).train()
    made = guarded(tmp_path, guard={"resume": True}, **options)
    assert_same(trained(made), expected)
    assert logged(made, "eval_loss") == logged(whole, "eval_loss")
    saved = tmp_path / "out" / f"checkpoint-{step}"
    assert_same(trained(trainer(tmp_path / "again", **options), str(saved)), expected)


@pytest.mark.slow
def test_a_model_that_was_given_compiled_is_resumed(tmp_path):
    def make():
        return torch.compile(tiny(), backend="eager")

    whole = trained(trainer(tmp_path / "whole", model_init=make))
    with pytest.raises(Crash):
        guarded(tmp_path, None, At("on_step_begin", 3, crash), model_init=make).train()
    assert_same(trained(guarded(tmp_path, model_init=make, guard={"resume": True})), whole)


def test_a_trained_weight_outside_of_the_model_is_resumed(tmp_path):
    class Tempered(Trainer):
        def __init__(self, model, *args, **kwargs):
            self.scale = torch.nn.Parameter(torch.ones((), device=DEVICE))
            optimizer = torch.optim.AdamW([*model.to(DEVICE).parameters(), self.scale], 0.01)
            super().__init__(model, *args, optimizers=(optimizer, None), **kwargs)

        def compute_loss(self, *args, **kwargs):
            self.scale.grad = None  # the Trainer clears only the model's
            return self.scale * super().compute_loss(*args, **kwargs) - self.scale.log()

    whole = trainer(tmp_path / "whole", kind=Tempered)
    expected = trained(whole)
    with pytest.raises(Crash):
        guarded(tmp_path, None, At("on_step_begin", 3, crash), kind=Tempered).train()
    made = guarded(tmp_path, kind=Tempered, guard={"resume": True})
    assert_same([trained(made), made.scale], [expected, whole.scale])


@pytest.mark.slow
def test_a_peft_model_that_was_given_compiled_is_refused_at_the_start(tmp_path):
    made = guarded(tmp_path, model_init=lambda: torch.compile(with_lora(tiny()), backend="eager"))
    with pytest.raises(ValueError, match="torch_compile=True"):
        made.train()
    assert made.state.global_step <= 1


@pytest.mark.parametrize("own", ["the guard's", "the Trainer's"])
def test_an_evaluation_that_has_ended_is_not_made_again(own, tmp_path):
    steps = []

    class Scores(Trainer):
        def evaluate(self, **kwargs):
            steps.append(self.state.global_step)
            return {}

    options = {"kind": Scores, "eval_strategy": "steps", "eval_steps": 4}
    options |= {"save_strategy": "steps", "save_steps": 4}
    guard = {"every_n_train_steps": 4}
    with pytest.raises(Crash):
        guarded(tmp_path, None, At("on_step_begin", 4, crash), guard=guard, **options).train()
    saved = str(tmp_path / "out" / "checkpoint-4")
    path = next(tmp_path.glob("run/*/*/checkpoint-4")) if own == "the guard's" else saved
    guarded(tmp_path, **options).train(str(path))
    assert steps.count(4) == 1


def test_an_evaluation_that_has_raised_can_be_turned_off(tmp_path):
    fails = At("on_prediction_step", 4, crash)
    with pytest.raises(Crash):
        guarded(tmp_path, None, fails, eval_strategy="steps", eval_steps=4).train()
    assert guarded(tmp_path, None, fails, guard={"resume": True}).train().global_step == 6
