"""A Trainer's steps under the guard: logs, errors, interruptions, and what is refused."""

import math
import pickle
import signal
import weakref

import pytest
import torch
from transformers import BatchEncoding, Trainer, TrainerCallback, default_data_collator
from transformers.trainer_utils import HPSearchBackend

import lastgood
from lastgood.transformers import LastGood
from tests.support import actions, names, saved_steps, unseen
from tests.torch.support import assert_same, is_finite
from tests.transformers.support import (
    BATCH,
    SETUPS,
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
    use_scaler,
)

pytestmark = pytest.mark.slow

ACCUMULATION = SETUPS["accumulation"]
SHUFFLED = {"shuffles": True, "num_train_epochs": 2}


# The logs.


def test_a_skipped_step_is_left_out_of_the_logged_loss(tmp_path):
    data = samples(bad=in_steps(1))
    each = guarded(tmp_path / "each", data, **ACCUMULATION)
    each.train()
    losses = logged(each)
    assert list(losses) == [1, 3, 4, 5, 6]
    assert logged(each, "lastgood/skips") == {1: 0, 2: 1, 3: 1, 4: 1, 5: 1, 6: 1}
    assert logged(each, "train_loss")[6] == pytest.approx(sum(losses.values()) / 5, abs=1e-4)

    pairs = guarded(tmp_path / "pairs", data, logging_steps=2, **ACCUMULATION)
    pairs.train()
    expected = {2: losses[1], 4: (losses[3] + losses[4]) / 2, 6: (losses[5] + losses[6]) / 2}
    assert logged(pairs) == pytest.approx(expected, abs=1e-4)  # transformers 4 rounds
    assert all(math.isfinite(v) for entry in pairs.state.log_history for v in entry.values())


def test_the_counters_reach_a_reporter_that_comes_first(tmp_path):
    reported = []

    class Reporter(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            reported.append({k: v for k, v in logs.items() if k.startswith("lastgood/")})

    guarded(tmp_path, samples(bad=in_steps(4)), Reporter(), logging_steps=3).train()
    start = {"skips": 0, "rollbacks": 0, "refused_saves": 0, "lr_scale": 1.0}
    start |= {"steps_since_checkpoint": 3}
    assert reported[0].items() >= {f"lastgood/{name}": v for name, v in start.items()}.items()
    assert reported[0]["lastgood/gradient_norm"] > 0 and reported[0]["lastgood/weight_size"] > 0
    assert reported[1]["lastgood/skips"] == 1


# Bad steps.


def test_a_bad_gradient_is_named_from_before_clipping(tmp_path):
    guarded(tmp_path, samples(bad=in_steps(2), gain=0.0), **ACCUMULATION).train()
    (incident,) = lastgood.incidents(tmp_path / "run")
    assert names(incident) == ["transformer.wte.weight.grad"]
    assert (incident.origin.phase, incident.origin.op) == ("backward", "sqrt")


@pytest.mark.parametrize(("ignored", "expected"), [(BATCH // 2, []), (BATCH, [(2, "skip")])])
def test_only_a_whole_window_of_ignored_labels_is_bad(ignored, expected, tmp_path):
    data = samples()
    for sample in data[2 * BATCH :][:ignored]:
        sample["labels"] = torch.full_like(sample["labels"], -100)
    guarded(tmp_path, data, **ACCUMULATION).train()
    assert actions(tmp_path / "run") == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_samples_are_named_through_shuffling_and_a_resume(workers, tmp_path):
    data = samples(bad=[13], gain=-1.0)
    options = ACCUMULATION | SHUFFLED | {"dataloader_num_workers": workers}
    options |= {"remove_unused_columns": True, "guard": {"resume": True}}
    with pytest.raises(Crash):
        guarded(tmp_path, data, At("on_step_end", 1, crash), **options).train()
    guarded(tmp_path, data, **options).train()
    assert [i.origin.samples for i in lastgood.incidents(tmp_path / "run")] == [(13,)] * 2


def test_the_one_row_of_a_packed_batch_is_not_taken_for_its_first_sample(tmp_path):
    def pack(rows):
        tokens = torch.cat([row["input_ids"][:2] for row in rows])[None]
        gain = torch.stack([row["gain"] for row in rows]).min()[None]
        return {"input_ids": tokens, "labels": tokens, "gain": gain}

    guarded(tmp_path, samples(bad=[9], gain=-1.0), data_collator=pack).train()
    (incident,) = lastgood.incidents(tmp_path / "run")
    assert (incident.step, incident.origin.op) == (2, "sqrt")
    assert (incident.origin.rows, incident.origin.samples) == ((0,), None)


def test_a_diagnosis_leaves_no_activations_for_the_next_step(tmp_path):
    model, seen, alive = tiny(vocab_size=50_000), unseen(outputs=[]), []
    model.lm_head.register_forward_hook(lambda *args: seen.outputs.append(weakref.ref(args[-1])))
    hook = At("on_pre_optimizer_step", 3, lambda _: alive.extend(ref() for ref in seen.outputs))
    guarded(tmp_path, samples(bad=in_steps(2), gain=0.0), hook, model=model).train()
    assert len(alive) > 4
    assert all(output is None for output in alive)


def test_a_failing_batch_from_a_tokenizer_opens_with_weights_only(tmp_path):
    class Attributes(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            assert len(inputs.input_ids) == len(inputs.gain)
            return super().training_step(model, inputs, num_items_in_batch)

    def collate(rows):
        return BatchEncoding(default_data_collator(rows))

    data = samples(bad=in_steps(2), gain=-1.0)
    guarded(tmp_path, data, data_collator=collate, kind=Attributes).train()
    (incident,) = lastgood.incidents(tmp_path / "run")
    assert incident.origin.op == "sqrt"
    assert torch.load(incident.batch)["batch"]["gain"].tolist() == [1, -1, 1, 1]


@pytest.mark.parametrize("scaler", [False, True])
@pytest.mark.parametrize("step", [0, 2])
def test_an_error_that_nan_causes_is_a_bad_step(step, scaler, tmp_path):
    class Checks(Trainer):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            torch.distributions.Normal(loss, 1.0)
            return loss

    data = samples(bad=in_steps(step))
    expected = trained(guarded(tmp_path / "quiet", data, scaler=scaler))
    assert_same(trained(guarded(tmp_path, data, kind=Checks, scaler=scaler))[:3], expected[:3])
    assert actions(tmp_path / "run") == [(step, "skip")]


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_a_scalers_overflow_is_no_incident(optim, tmp_path):
    states = []
    for make in (trainer, guarded):
        made = make(tmp_path, optim=optim)
        use_scaler(made.accelerator, init_scale=2.0**30, backoff_factor=2.0**-4)
        weight = made.model.transformer.ln_f.weight
        weight.register_hook(lambda gradient: gradient.half().float())
        states.append(trained(made))
    assert 0 < made.optimizer.state[weight]["step"] < 6
    assert_same(*states)
    assert actions(tmp_path / "run") == []


def test_after_a_rollback_the_schedule_still_ends_with_the_run(tmp_path):
    data = samples(40 * BATCH, bad=in_steps(25), gain=-1.0)
    made = guarded(tmp_path, data, guard={"policy": {"max_skips": 0}, "diagnose": False})
    made.train()
    assert lastgood.incidents(tmp_path / "run")[0].restored_step == 0
    assert (made.state.global_step, made.lr_scheduler.last_epoch) == (40, 39)
    assert logged(made, "learning_rate")[27] == pytest.approx(0.01 * 15 / 40)


def test_a_callbacks_average_is_held_for_a_skipped_step(tmp_path):
    class EMA(TrainerCallback):
        def on_train_begin(self, *args, model, **kwargs):
            self.shadow = model.lm_head.weight.detach().clone()
            self.num_updates = 0

        def on_step_end(self, *args, model, **kwargs):
            self.shadow.lerp_(model.lm_head.weight.detach(), 0.5)
            self.num_updates += 1

    ema, seen = EMA(), []
    hooks = [
        At("on_step_begin", step, lambda _: seen.append(ema.shadow.clone())) for step in (2, 3)
    ]
    guarded(tmp_path, samples(bad=in_steps(2)), ema, *hooks).train()
    assert (torch.equal(*seen), ema.num_updates) == (True, 5)


# Interruptions.


def terminate(model):
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("hook", "step", "action", "saved"),
    [
        ("on_substep_end", 3, crash, 3),
        ("on_substep_end", 6, crash, 6),
        ("on_pre_optimizer_step", 3, crash, 3),
        ("on_optimizer_step", 3, crash, 4),
        ("on_step_end", 3, crash, 3),
        ("on_substep_end", 3, terminate, 4),
        ("on_step_end", 6, terminate, 6),
    ],
)
def test_an_interruption_saves_and_frees_the_folder(hook, step, action, saved, tmp_path):
    options = ACCUMULATION | SHUFFLED | {"eval_strategy": "epoch"}
    whole = trained(trainer(tmp_path, **options))
    with pytest.raises(Crash if action is crash else SystemExit):
        guarded(tmp_path, None, At(hook, step, action), **options).train()
    assert saved_steps(tmp_path / "run")[-1] == saved
    assert_same(trained(guarded(tmp_path, guard={"resume": True}, **options)), whole)


def test_a_later_callback_may_draw_random_numbers_as_an_epoch_begins(tmp_path):
    def run(build, *callbacks, **options):
        made = build(tmp_path, None, *callbacks, **SHUFFLED | options)
        made.add_callback(At("on_epoch_begin", 6, lambda _: torch.rand(1)))
        before = list(made.callback_handler.callbacks)
        state = trained(made)
        assert made.callback_handler.callbacks == before
        return state

    with pytest.raises(Crash):
        run(guarded, At("on_pre_optimizer_step", 6, crash))
    assert_same(run(guarded, guard={"resume": True}), run(trainer))


def test_a_halt_raises_although_it_falls_on_the_last_step(tmp_path):
    made = guarded(tmp_path, samples(bad=in_steps(5)), guard={"policy": lastgood.Policy.halt()})
    with pytest.raises(lastgood.TrainingHalted):
        made.train()
    assert not {"training_step", "log", "get_batch_samples"} & vars(made).keys()


def test_a_run_that_runs_out_of_memory_begins_again_under_the_guard(tmp_path):
    class Small(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            if len(inputs["labels"]) == BATCH:
                raise RuntimeError("CUDA out of memory.")
            return super().compute_loss(model, inputs, **kwargs)

    made = guarded(tmp_path, samples(bad=[7]), kind=Small, auto_find_batch_size=True)
    assert is_finite(trained(made))
    assert actions(tmp_path / "run") == [(2, "skip")]


def test_each_trial_of_a_search_has_its_own_model_and_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.integrations.hp_params", lambda trial: {})
    made = guarded(tmp_path, samples(bad=in_steps(2)), model_init=lambda: tiny())
    made.hp_search_backend = HPSearchBackend.OPTUNA
    made._hp_search_setup = made._report_to_hp_search = lambda *args: None
    for number in range(2):
        made.train(trial=type("Trial", (), {"number": number, "params": {}})())
        assert is_finite(made.model.state_dict())
        assert actions(tmp_path / "run" / f"run-{number}") == [(2, "skip")]


def test_a_second_call_to_train_is_guarded_too(tmp_path):
    made = guarded(tmp_path, samples(bad=in_steps(5)))
    for _ in range(2):
        assert is_finite(trained(made))
        assert (actions(tmp_path / "run"), made.lr_scheduler.last_epoch) == ([(5, "skip")], 5)


def test_a_callback_that_was_taken_off_guards_nothing(tmp_path):
    made = guarded(tmp_path, samples(bad=in_steps(2)))
    made.remove_callback(LastGood)
    assert not is_finite(trained(made))
    assert not (tmp_path / "run").exists()


def test_a_trainer_still_pickles_for_a_search_under_ray(tmp_path):
    copy = pickle.loads(pickle.dumps(guarded(tmp_path, samples(bad=in_steps(2)))))
    assert is_finite(trained(copy))
    assert actions(tmp_path / "run") == [(2, "skip")]


# What is refused.


@pytest.mark.parametrize(
    ("attribute", "value", "cause"),
    [
        ("optim", "lomo", "during the backward pass"),
        ("optim", "galore_adamw_layerwise", "during the backward pass"),
        ("is_deepspeed_enabled", True, "DeepSpeed"),
        ("is_fsdp_enabled", True, "FSDP"),
    ],
)
def test_a_set_up_that_cannot_be_protected_is_refused(attribute, value, cause, tmp_path):
    made = guarded(tmp_path)
    setattr(made.args if attribute == "optim" else made, attribute, value)
    for start in (lambda: LastGood(made), made.train):
        with pytest.raises(NotImplementedError, match=cause):
            start()


def test_the_trainer_must_be_given(tmp_path):
    with pytest.raises(TypeError, match=r"add_callback\(LastGood\(trainer\)\)"):
        LastGood("runs/a")
    with pytest.raises(RuntimeError, match="one for each Trainer"):
        trainer(tmp_path, None, LastGood(trainer(tmp_path))).train()
