"""Hugging Face's Trainer as it is subclassed, and the weights that its own resume would lose."""

import os
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM, Trainer

import lastgood
from lastgood.torch import Guard
from lastgood.transformers import LastGood
from tests.saves.support import pushing_trainer
from tests.torch.support import assert_same
from tests.transformers.support import (
    At,
    Crash,
    crash,
    guarded,
    samples,
    tiny,
    trained,
    trainer,
    with_lora,
)

pytestmark = pytest.mark.slow

EVERY_OTHER = {"save_strategy": "steps", "save_steps": 2}


class Extends(Trainer):
    """Writes into its `output_dir` and into the checkpoint there, as subclasses do."""

    def _save_checkpoint(self, model, trial):
        self.seen.add(self.args.output_dir)
        super()._save_checkpoint(model, trial)
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        (folder / "more.txt").write_text(str(self.state.global_step))
        with open(Path(self.args.output_dir, "saves.txt"), "a") as saves:
            print(self.state.global_step, file=saves)

    def _save(self, output_dir=None, state_dict=None):
        self.seen.add(output_dir)
        super()._save(output_dir, state_dict)


@pytest.mark.parametrize("has_links", [True, False])
def test_a_subclass_sees_its_own_output_dir_and_adds_to_each_checkpoint(
    has_links, tmp_path, monkeypatch
):
    def symlink(*args, **options):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "symlink", symlink)
    out = tmp_path / "out"
    made = pushing_trainer(out, [1.0] * 7, kind=Extends, save_total_limit=2, **EVERY_OTHER)
    made.seen = set()
    made.add_callback(LastGood(made, tmp_path / "run", every_n_train_steps=3, keep=9))
    made.train()
    assert sorted(os.listdir(out)) == ["checkpoint-6", "checkpoint-7", "saves.txt"]
    assert set((out / "saves.txt").read_text().split()) >= set("23467")
    for folder in (*out.glob("checkpoint-*"), *tmp_path.glob("run/*/*/checkpoint-*")):
        assert f"checkpoint-{(folder / 'more.txt').read_text()}" == folder.name
    assert str(out) in made.seen
    # Only the guard's save of a step that the Trainer has saved too has no place in there.
    hidden = {Path(path).name for path in made.seen if not path.startswith(str(out / "check"))}
    assert hidden <= {"out", "checkpoint-6", "checkpoint-7"} or not has_links


def test_the_link_that_a_kill_leaves_is_not_resumed(tmp_path):
    pushing_trainer(tmp_path, [1.0] * 2, **EVERY_OTHER).train()
    (tmp_path / ".0123456789ab.lastgood-tmp" / "checkpoint-4").mkdir(parents=True)
    (tmp_path / "checkpoint-4").symlink_to(tmp_path / ".0123456789ab.lastgood-tmp" / "checkpoint-4")
    made = pushing_trainer(tmp_path, [100.0] * 3)
    made.add_callback(LastGood(made))
    made.train(resume_from_checkpoint=True)
    assert made.model.weight[0] == 102


def test_a_subclass_that_saves_no_optimizer_is_refused(tmp_path):
    class OnlyTheModel(Trainer):
        def _save_checkpoint(self, model, trial):
            self.save_model(f"{self.args.output_dir}/checkpoint-{self.state.global_step}")

    made = pushing_trainer(tmp_path, [1.0] * 3, kind=OnlyTheModel)
    made.add_callback(LastGood(made))
    with pytest.raises(ValueError, match=r"OnlyTheModel writes no optimizer\.pt"):
        made.train()


def renamed_on_disk():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=32, num_hidden_layers=1, **sizes))


def unfrozen_beside_an_adapter():
    model = with_lora(tiny())
    model.base_model.model.transformer.ln_f.requires_grad_(True)
    return model


@pytest.mark.parametrize("make", [renamed_on_disk, unfrozen_beside_an_adapter])
@pytest.mark.parametrize("source", ["the guard's", "the Trainer's"])
def test_weights_that_the_trainer_would_not_load_are_resumed(make, source, tmp_path):
    data = [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in samples()]
    whole = trained(trainer(tmp_path / "whole", data, model=make()))
    with pytest.raises(Crash):
        guarded(tmp_path, data, At("on_step_begin", 3, crash), model=make(), **EVERY_OTHER).train()
    paths = {"the guard's": lastgood.latest(tmp_path / "run")}
    path = paths.get(source, str(tmp_path / "out" / "checkpoint-2"))
    assert_same(trained(guarded(tmp_path / "again", data, model=make()), path), whole)
    if make is renamed_on_disk and source == "the guard's":
        assert_same(trained(trainer(tmp_path, data, model=make()), path), whole)
        opened = GPTNeoXForCausalLM.from_pretrained(path).state_dict()
        assert_same(dict(opened), load_file(f"{path}/model.safetensors"))


@pytest.mark.parametrize(("limit", "kept"), [(1, [0]), (2, [0, 2]), (3, None)])
def test_accelerates_rotation_keeps_what_a_restarted_job_has_saved(limit, kept, tmp_path):
    def job(saves):
        project = ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True)
        project.total_limit = limit
        accelerator = Accelerator(cpu=True, project_config=project)
        model = torch.nn.Linear(1, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        with Guard(tmp_path / "run", model, optimizer) as guard:
            paths = [guard.protect(accelerator.save_state)() for _ in range(saves)]
        assert torch.equal(load_file(paths[-1] / "model.safetensors")["weight"], model.weight)

    job(saves=3)
    job(saves=1)  # with a limit of 3, its own name is among those that expire
    numbers = sorted(int(name[-1]) for name in os.listdir(tmp_path / "checkpoints"))
    assert numbers == (kept or [0, 1, 2])
