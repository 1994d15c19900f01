"""The trainers of TRL and sentence-transformers, and a hyper-parameter search, on tiny models."""

import json
import math

import pytest
import tokenizers
import torch
import transformers
from transformers.trainer_callback import PrinterCallback

import lastgood
from lastgood.transformers import LastGood
from tests.support import DEVICE, actions
from tests.torch.support import assert_same, is_finite
from tests.transformers import support
from tests.transformers.support import At, Crash, crash, trained
from tests.versions import needs

pytestmark = pytest.mark.slow

WORDS = ["<pad>", "<eos>", "poison", *"abcdefghijklm"]
STEPS = 6


def tokenizer():
    words = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<pad>",
        eos_token="<eos>",
        model_max_length=32,
        model_input_names=["input_ids", "attention_mask"],
    )


def poisonable(model):
    """The word "poison" gives NaN wherever gradients are taken, and is never generated."""

    def root(module, args, output):
        is_poison = (args[0] == 2)[..., None] & torch.is_grad_enabled()
        return output * torch.sqrt(1 - 2.0 * is_poison)

    model.get_input_embeddings().register_forward_hook(root)
    if model.can_generate():
        model.generation_config.suppress_tokens = [2]
    return model


SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "vocab_size": len(WORDS), "pad_token_id": 0}


def language_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, eos_token_id=1, bos_token_id=None)
    return poisonable(transformers.LlamaForCausalLM(config))


def texts(bad, count=2 * STEPS):
    ids = torch.randint(3, len(WORDS), (3, count, 4), generator=torch.Generator().manual_seed(0))
    ids[0, 5, 1] = 2 if bad else 3
    return [[" " + " ".join(WORDS[i] for i in row) for row in column] for column in ids]


def table(**columns):
    return pytest.importorskip("datasets").Dataset.from_dict(columns)


def sft(common, bad):
    trl = pytest.importorskip("trl")
    data, args = table(text=texts(bad)[0]), trl.SFTConfig(**common)
    return trl.SFTTrainer(language_model(), args, train_dataset=data, processing_class=tokenizer())


def dpo(common, bad):
    trl = pytest.importorskip("trl")
    data = table(**dict(zip(("prompt", "chosen", "rejected"), texts(bad), strict=True)))
    models, args = (language_model(), language_model()), trl.DPOConfig(**common)
    return trl.DPOTrainer(*models, args, train_dataset=data, processing_class=tokenizer())


def grpo(common, bad):
    trl = pytest.importorskip("trl")

    def reward(completions, **_):
        return [float(text.count("a") + len(text)) for text in completions]

    args = trl.GRPOConfig(**common, num_generations=2, max_completion_length=4)
    data = table(prompt=texts(bad, STEPS)[0])
    return trl.GRPOTrainer(
        language_model(), reward, args, train_dataset=data, processing_class=tokenizer()
    )


def embeddings(common, bad):
    """Its loss is computed in chunks, and their gradients are cached."""
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import losses

    torch.manual_seed(0)
    folder = f"{common['output_dir']}-base"
    transformers.BertModel(transformers.BertConfig(**SIZES)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    model = library.SentenceTransformer(folder, device=DEVICE)
    poisonable(model[0].auto_model)
    data = table(**dict(zip(("anchor", "positive"), texts(bad), strict=False)))
    loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=1)
    args = library.SentenceTransformerTrainingArguments(**common)
    return library.SentenceTransformerTrainer(model, args, data, loss=loss)


# The TRL that installs beside torch 2.6 needs Triton.
TRL = [pytest.param(kind, marks=needs("torch>=2.7")) for kind in (sft, dpo, grpo)]


@pytest.fixture(params=[*TRL, embeddings])
def make(request, tmp_path):
    def make(name, *callbacks, bad=False, guard=None):
        common = {"output_dir": str(tmp_path / name / "out"), "per_device_train_batch_size": 2}
        common |= {"num_train_epochs": 1, "logging_steps": 1, "save_strategy": "no", "bf16": False}
        common |= {"report_to": "none", "disable_tqdm": True, "use_cpu": DEVICE == "cpu"}
        made = request.param(common | {"learning_rate": 0.01}, bad)
        made.remove_callback(PrinterCallback)
        for callback in callbacks:
            made.add_callback(callback)
        if guard is not None:
            made.add_callback(LastGood(made, tmp_path / name / "run", **guard))
        return made

    return make


def metrics(made):
    ignored = ("lastgood", "time", "second")
    logs = made.state.log_history
    return [{k: v for k, v in log.items() if not any(w in k for w in ignored)} for log in logs]


def test_a_healthy_run_is_the_unguarded_one_and_its_loss_is_recorded_once(make, tmp_path, said):
    plain = make("plain")
    expected = trained(plain)
    made = make("guarded", guard={"every_n_train_steps": 2})
    assert_same(trained(made), expected)
    assert json.dumps(metrics(made)) == json.dumps(metrics(plain)) and not said()
    (path,) = tmp_path.glob("guarded/run/run-*/history*")
    recorded = json.loads(path.read_text().splitlines()[-1])["columns"]
    assert recorded["loss"] == pytest.approx(list(support.logged(plain).values()), 1e-3, 1e-4)


def test_a_bad_batch_costs_one_skip_and_has_an_origin(make, tmp_path):
    made = make("bad", bad=True, guard={})
    assert is_finite(trained(made))
    assert "NaN" not in json.dumps(metrics(made))
    (skip,) = lastgood.incidents(tmp_path / "bad" / "run")
    assert skip.action == "skip" and skip.origin.op == "sqrt", skip


def test_a_killed_run_resumes(make, tmp_path):
    whole = trained(make("whole"))
    with pytest.raises(Crash):
        make("killed", At("on_step_begin", 3, crash), guard={}).train()
    assert_same(trained(make("killed", guard={"resume": True})), whole)


def test_a_halted_trial_fails_and_the_search_goes_on(tmp_path):
    optuna = pytest.importorskip("optuna")

    def space(trial):
        rate = trial.suggest_float("learning_rate", *[[0.01, 1e30, 0.02][trial.number]] * 2)
        return {"learning_rate": rate}

    storage = optuna.storages.InMemoryStorage()
    guard = {"policy": lastgood.Policy.halt(), "diagnose": False}
    made = support.guarded(tmp_path, guard=guard, model_init=lambda: support.tiny())
    best = made.hyperparameter_search(space, n_trials=3, storage=storage, study_name="rates")
    trials = optuna.load_study(study_name="rates", storage=storage).trials
    assert [trial.state.name for trial in trials] == ["COMPLETE", "FAIL", "COMPLETE"]
    assert best.run_id != "1" and math.isfinite(best.objective)
    assert actions(tmp_path / "run" / "run-1")[-1][1] == "halt"
