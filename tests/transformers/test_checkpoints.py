"""The guard's checkpoints are the Trainer's folders, and the Trainer's own are never corrupt."""

import errno
import fnmatch
import json
import signal
import threading
import uuid
from pathlib import Path
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import transformers.trainer
from transformers import TrainerCallback

import lastgood
from lastgood.cli.main import main
from lastgood.storage import layout
from lastgood.transformers import LastGood
from tests.support import actions, saved_steps
from tests.torch.support import assert_same, is_finite
from tests.transformers.support import (
    BATCH,
    BEST,
    At,
    Crash,
    Tiny,
    crash,
    guarded,
    in_steps,
    poison,
    samples,
    tiny,
    trained,
    trainer,
)
from tests.versions import has, needs

pytestmark = pytest.mark.slow

EACH_STEP = {"save_strategy": "steps", "save_steps": 1}


class Scores(TrainerCallback):
    """Makes the evaluation's loss change by `slope` with each step."""

    def __init__(self, slope):
        self.slope = slope

    def on_evaluate(self, args, state, control, metrics, **kwargs):
        metrics["eval_loss"] = self.slope * state.global_step


def own_folders(folder):
    return sorted(path.name for path in (folder / "out").iterdir() if path.is_dir())


def weights_in(folder):
    return safetensors.torch.load_file(Path(folder) / "model.safetensors")


# The guard's checkpoints.


@pytest.mark.parametrize("options", [{}, {"save_only_model": True}])
def test_a_trainer_with_no_guard_resumes_one_exactly(options, tmp_path):
    options = options | {"shuffles": True}
    whole = trained(trainer(tmp_path, **options))
    with pytest.raises(Crash):
        guarded(tmp_path, None, At("on_step_begin", 4, crash), **options).train()
    path = lastgood.latest(tmp_path / "run")
    assert_same(trained(trainer(tmp_path, **options), path), whole)
    assert torch.load(f"{path}/training_args.bin", weights_only=False).output_dir.endswith("out")


def test_from_pretrained_opens_one_and_the_command_reads_it(tmp_path, capsys):
    made = trainer(tmp_path)
    made.add_callback(LastGood(made))
    state = trained(made)
    path = lastgood.latest(tmp_path / "out" / "lastgood")
    assert_same(dict(Tiny.from_pretrained(path).state_dict()), state[0])
    assert main(["scan", str(tmp_path / "out" / "lastgood"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["folders"][0]["newest_finite"].startswith(path)
    main(["status", str(tmp_path / "out"), "--json"])
    assert "trainer.train(resume_from_checkpoint=lastgood.latest(" in capsys.readouterr().out


def test_with_lora_it_holds_the_adapter_alone(tmp_path):
    sizes = {"vocab_size": 50_000, "n_embd": 32}
    state = trained(guarded(tmp_path, model=tiny(**sizes), lora=True))
    path = Path(lastgood.latest(tmp_path / "run"))
    assert sum(file.stat().st_size for file in path.iterdir()) < 60_000 < 4 * 50_000 * 32
    assert_same(dict(peft.PeftModel.from_pretrained(tiny(**sizes), path).state_dict()), state[0])


@pytest.mark.parametrize("options", [{}, {"lora": True}, {"scaler": True}])
def test_after_a_resume_a_rollback_goes_to_a_checkpoint(options, tmp_path):
    data = samples(8 * BATCH, bad=in_steps(5), gain=-1.0)
    guard = {"resume": True, "every_n_train_steps": 2, "policy": {"max_skips": 0}}
    seen = []

    def note(model):
        seen.append({name: tensor.clone() for name, tensor in model.state_dict().items()})

    hooks = At("on_step_end", 2, note), At("on_step_begin", 4, crash)
    with pytest.raises(Crash):
        guarded(tmp_path, data, *hooks, guard=guard, **options).train()
    made = guarded(tmp_path, data, At("on_step_end", 6, note), guard=guard, **options)
    final = trained(made)[0]
    assert lastgood.incidents(tmp_path / "run")[0].restored_step == 2
    assert_same(*seen)
    assert made.lr_scheduler.last_epoch == 7
    assert any(not torch.equal(final[name], seen[1][name]) for name in final)


@pytest.mark.parametrize("schedule", ["constant", "reduce_lr_on_plateau"])
def test_a_rollback_to_a_checkpoint_keeps_the_rate_of_the_resume(schedule, tmp_path):
    data = samples(8 * BATCH, bad=in_steps(5), gain=-1.0)
    guard = {"resume": True, "every_n_train_steps": 2, "policy": {"max_skips": 0}}
    options = {"lr_scheduler_type": schedule, "eval_strategy": "epoch"}
    with pytest.raises(Crash):
        guarded(tmp_path, data, At("on_step_begin", 4, crash), guard=guard, **options).train()
    made = guarded(tmp_path, data, guard=guard | {"resume_lr": 0.001}, **options)
    made.train()
    assert lastgood.incidents(tmp_path / "run")[0].restored_step == 2
    assert made.optimizer.param_groups[0]["lr"] == pytest.approx(0.001)


def test_a_resume_from_an_object_store(tmp_path):
    url = f"memory://{uuid.uuid4().hex}"
    whole = trained(trainer(tmp_path))
    made = trainer(tmp_path, None, At("on_step_begin", 4, crash))
    made.add_callback(LastGood(made, url))
    with pytest.raises(Crash):
        made.train()
    made = trainer(tmp_path)
    made.add_callback(LastGood(made, url, resume=True))
    assert_same(trained(made), whole)


def test_a_finished_run_makes_no_further_step_and_says_so(tmp_path, said):
    first, second = (
        trained(guarded(tmp_path, guard={"resume": True}, max_steps=4)) for _ in range(2)
    )
    assert_same(first, second)
    assert said("had already finished")


def test_a_new_rate_is_overridden_with_a_warning_unless_it_is_asked_for(tmp_path, said):
    options = {"lr_scheduler_type": "constant", "learning_rate": 0.001}
    guarded(tmp_path, lr_scheduler_type="constant", max_steps=2).train()
    made = guarded(tmp_path, guard={"resume": True}, max_steps=3, **options)
    made.train()
    assert made.lr_scheduler.get_last_lr() == [0.01, 0.01]
    (warning,) = said()
    made = trainer(tmp_path, **options)
    made.add_callback(eval(warning.partition(" use ")[2].rstrip("."), globals(), {"trainer": made}))
    made.train()
    assert made.lr_scheduler.get_last_lr() == pytest.approx([0.001, 0.001])


def test_the_last_one_has_the_last_weights_and_not_the_best(tmp_path):
    options = BEST | {"eval_steps": 2, "save_steps": 2}
    made = guarded(tmp_path, None, Scores(+1), **options)
    made.train()
    assert made.state.best_model_checkpoint == str(tmp_path / "out" / "checkpoint-2")
    last = tmp_path / "out" / "checkpoint-6"
    assert_same(weights_in(lastgood.latest(tmp_path / "run")), weights_in(last))
    stored = json.loads((tmp_path / "out/checkpoint-2/trainer_state.json").read_text())
    assert stored["best_model_checkpoint"] == made.state.best_model_checkpoint


# The Trainer's own.


@pytest.mark.parametrize("restores_callbacks", [False, True])
def test_one_written_on_a_skipped_step_resumes_with_the_guards_state(restores_callbacks, tmp_path):
    data = samples(bad=in_steps(2))
    options = EACH_STEP | {"restore_callback_states_from_checkpoint": restores_callbacks}
    whole = trained(guarded(tmp_path, data, **options))
    made = guarded(tmp_path / "again", data, **options)
    assert_same(trained(made, str(tmp_path / "out" / "checkpoint-3")), whole)
    assert made.state.log_history[-2]["lastgood/skips"] == 1


def test_a_run_adopts_the_guard_midway(tmp_path):
    data = samples(bad=in_steps(4))
    trainer(tmp_path, data, **EACH_STEP).train()
    assert is_finite(trained(guarded(tmp_path, data), str(tmp_path / "out" / "checkpoint-3")))
    assert (actions(tmp_path / "run"), saved_steps(tmp_path / "run")) == ([(4, "skip")], [5, 6])


@pytest.mark.parametrize("strategy", ["steps", "epoch", "best"])
def test_a_corrupt_one_is_refused_and_costs_no_good_one(strategy, tmp_path):
    saves = []
    hooks = [At("on_save", step, lambda _, step=step: saves.append(step)) for step in (6, 12)]
    hooks += [Scores(-1), At("on_evaluate", 12, poison)]
    options = {"save_strategy": strategy, "save_steps": 6, "eval_steps": 6, "save_total_limit": 1}
    options |= {"eval_strategy": "epoch" if strategy == "epoch" else "steps"}
    made = guarded(
        tmp_path, None, *hooks, num_train_epochs=2, load_best_model_at_end=True, **options
    )
    made.train()
    assert (own_folders(tmp_path), saves) == (["checkpoint-6"], [6])
    assert made.state.best_metric == -6
    assert actions(tmp_path / "run")[0] == (11, "refuse_save")
    if strategy != "best" or has("transformers>=5"):  # or it notes and loads no best model
        assert made.state.best_global_step == 6 and is_finite(made.model.state_dict())


def test_one_that_fails_half_way_leaves_nothing(tmp_path):
    def fill_disk(model):
        made._save_rng_state = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left"))

    whole = trained(trainer(tmp_path / "whole"))
    made = guarded(tmp_path, None, At("on_step_end", 3, fill_disk), save_total_limit=1, **EACH_STEP)
    with pytest.raises(OSError, match="No space left"):
        made.train()
    assert own_folders(tmp_path) == ["checkpoint-2"]
    assert_same(trained(guarded(tmp_path), True), whole)


def test_what_a_kill_left_of_one_is_passed_over_and_cleared(tmp_path):
    whole = trained(guarded(tmp_path, save_strategy="steps", save_steps=4))
    staged = tmp_path / "out" / layout.new_temp_file()
    staged.mkdir()
    (tmp_path / "out" / "checkpoint-6").rename(staged / "checkpoint-6")
    (staged / "checkpoint-6" / "trainer_state.json").unlink()
    assert_same(trained(guarded(tmp_path), True), whole)
    assert own_folders(tmp_path) == ["checkpoint-4"]


@needs("transformers>=5")
def test_one_saved_just_in_time_within_a_step_resumes_exactly(tmp_path):
    def request(model):
        (jit,) = (c for c in made.callback_handler.callbacks if hasattr(c, "jit_manager"))
        jit.jit_manager.is_checkpoint_requested = True

    options = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": BATCH // 2}
    whole = trained(trainer(tmp_path / "whole", **options))
    handler = signal.getsignal(signal.SIGTERM)
    hook = At("on_substep_end", 3, request)
    made = guarded(tmp_path, None, hook, enable_jit_checkpoint=True, **options)
    made.train()
    assert signal.getsignal(signal.SIGTERM) == handler
    assert own_folders(tmp_path) == ["checkpoint-3"]
    assert_same(trained(trainer(tmp_path, **options), True), whole)


def test_save_model_writes_a_finite_model_and_keeps_it_from_a_corrupt_one(tmp_path):
    made = guarded(tmp_path)
    made.model.save_pretrained(tmp_path / "model", max_shard_size=2000)
    made.save_model(tmp_path / "model")
    made.train()
    made.save_model(tmp_path / "model")
    good = weights_in(tmp_path / "model")
    assert [p.name for p in tmp_path.glob("model/*safetensors*")] == ["model.safetensors"]
    poison(made.model)
    with pytest.raises(ValueError, match=r"Refused to save .* transformer.wte.weight"):
        made.save_model(tmp_path / "model")
    assert_same(weights_in(tmp_path / "model"), good)
    assert actions(tmp_path / "run") == [(5, "refuse_save")]


@pytest.fixture
def uploads(monkeypatch):
    """The files of each upload to a mock of the Hub."""
    found = []

    def upload_folder(folder_path, ignore_patterns=(), **options):
        files = (p for p in Path(folder_path).rglob("*") if p.is_file())
        names = (path.relative_to(folder_path).as_posix() for path in files)
        found.append([n for n in names if not any(fnmatch.fnmatch(n, p) for p in ignore_patterns)])
        assert is_finite(weights_in(folder_path))
        return mock.Mock()

    client = mock.Mock(upload_folder=upload_folder)
    client.create_repo.return_value.repo_id = "someone/tiny"
    stand_ins = {"hf_api": lambda: client, "upload_folder": upload_folder}
    for name, stand_in in (stand_ins | {"create_repo": client.create_repo}).items():
        if hasattr(transformers.trainer, name):
            monkeypatch.setattr(transformers.trainer, name, stand_in)
    return found


def test_the_hub_gets_no_corrupt_model_and_nothing_of_the_guards(uploads, tmp_path):
    options = {"push_to_hub": True, "hub_token": "dummy", "save_strategy": "steps", "save_steps": 3}
    made = trainer(tmp_path, samples(bad=in_steps(1)), **options)
    made.create_model_card = mock.Mock()
    made.add_callback(LastGood(made))
    made.train()
    made.push_to_hub()
    assert len(uploads) == 3
    assert all("model.safetensors" in files for files in uploads)
    assert not any("/" in name for files in uploads for name in files)
    poison(made.model)
    for push in (made.push_to_hub, made.save_model):
        with pytest.raises(ValueError, match="Refused to save"):
            push()
    assert len(uploads) == 3


@pytest.mark.parametrize("options", [{}, {"lora": True}, {"scaler": True}], ids=str)
def test_a_periodic_save_is_written_while_training_goes_on(options, tmp_path, monkeypatch):
    """It ends up with the tensors of a save that blocks, from a run that has stopped there."""
    has_moved_on, real = threading.Event(), torch.save

    def save(content, path, *args, **kwargs):
        if threading.current_thread() is not threading.main_thread():
            assert has_moved_on.wait(30)
            in_background.append(Path(path).name)
        return real(content, path, *args, **kwargs)

    in_background = []
    monkeypatch.setattr(torch, "save", save)
    moving_on = At("on_step_end", 6, lambda model: has_moved_on.set())
    trained(guarded(tmp_path / "on", None, moving_on, guard={"every_n_train_steps": 4}, **options))
    with pytest.raises(Crash):
        trained(guarded(tmp_path / "off", None, At("on_step_begin", 4, crash), **options))
    assert in_background == ["optimizer.pt"]
    (deferred,), (blocking,) = (
        (tmp_path / run).glob("run/run-*/checkpoint-*/checkpoint-4") for run in ("on", "off")
    )
    assert {path.name for path in deferred.iterdir()} == {path.name for path in blocking.iterdir()}
    for path in blocking.iterdir():
        load = {".safetensors": safetensors.torch.load_file, ".pt": torch.load}.get(path.suffix)
        if load:
            assert_same(load(deferred / path.name), load(path))
