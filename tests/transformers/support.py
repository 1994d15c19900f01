"""A tiny GPT-2, its data, and a Trainer for each set-up."""

import copy
import math

import peft
import torch
import transformers
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_callback import PrinterCallback

from lastgood.transformers import LastGood
from tests.support import DEVICE

transformers.logging.disable_progress_bar()

BATCH = 4
STEPS = 6  # in an epoch


class Tiny(GPT2LMHeadModel):
    """Each sample has a gain. A negative one gives NaN, and 0 does in the backward pass."""

    def forward(self, input_ids=None, labels=None, gain=None, inputs_embeds=None, **kwargs):
        embedded = self.transformer.wte(input_ids)
        if gain is not None:
            embedded = embedded * torch.sqrt(gain[:, None, None] * (1 + embedded**2))
        return super().forward(inputs_embeds=embedded, labels=labels, **kwargs)


def tiny(dropout=0.1, **sizes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2} | sizes
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return Tiny(GPT2Config(bos_token_id=0, eos_token_id=0, use_cache=False, **sizes, **dropouts))


def with_lora(model):
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    )


def samples(count=BATCH * STEPS, bad=(), gain=math.nan):
    tokens = torch.randint(32, (count, 6), generator=torch.Generator().manual_seed(1))
    return [
        {"input_ids": row, "labels": row, "gain": torch.tensor(gain if index in bad else 1.0)}
        for index, row in enumerate(tokens)
    ]


def counting(steps):
    """Samples that can be learnt, for `Weighted`: each token is the one before it plus 1."""
    starts = torch.randint(8, (steps * BATCH, 1), generator=torch.Generator().manual_seed(1))
    rows = starts + torch.arange(6)
    return [{"input_ids": row, "labels": row, "weight": torch.tensor(1.0)} for row in rows]


def in_steps(*steps):
    """The index of one sample in each of these steps, if the data is read in order."""
    return [step * BATCH + 1 for step in steps]


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = torch.nn.functional.cross_entropy(outputs.logits.mT, labels, label_smoothing=0.1)
        return (loss, outputs) if return_outputs else loss


class Weighted(Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        return inputs.pop("weight").mean() * super().compute_loss(model, inputs, **kwargs)


BEST = {"load_best_model_at_end": True, "eval_strategy": "steps", "save_strategy": "steps"}
SETUPS = {
    "plain": {"max_grad_norm": 0.0},
    "accumulation": {"gradient_accumulation_steps": 2, "per_device_train_batch_size": BATCH // 2},
    "clipping": {"max_grad_norm": 0.01},
    "bf16": {"bf16": True},
    "scaler": {"scaler": True, "optim": "adamw_torch"},
    "fused scaler": {"scaler": True},
    "checkpointing": {"gradient_checkpointing": True},
    "lora": {"lora": True},
    "seq2seq": {"kind": Seq2SeqTrainer},
    "own loss": {"kind": OwnLoss},
    "best model": BEST | {"eval_steps": 3, "save_steps": 3, "save_total_limit": 1},
    "epochs": {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch"},
    "adafactor": {"optim": "adafactor"},
}


def trainer(
    folder, data=None, *callbacks, model=None, kind=Trainer, lora=False, scaler=False, **options
):
    defaults = {
        "per_device_train_batch_size": BATCH,
        "num_train_epochs": 1,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "save_strategy": "no",
        "remove_unused_columns": False,
        "label_names": ["labels"],
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": DEVICE == "cpu",
    }
    given = {key: options.pop(key) for key in ("data_collator", "model_init") if key in options}
    shuffles = options.pop("shuffles", False)
    arguments = Seq2SeqTrainingArguments if kind is Seq2SeqTrainer else TrainingArguments
    args = arguments(str(folder / "out"), **defaults | options)
    model = None if "model_init" in given else model or tiny()
    made = kind(
        with_lora(model) if lora else model,
        args,
        train_dataset=samples() if data is None else data,
        eval_dataset=samples(BATCH),
        callbacks=list(callbacks),
        **given,
    )
    if not shuffles:
        made._get_train_sampler = torch.utils.data.SequentialSampler
    made.remove_callback(PrinterCallback)
    if scaler:
        use_scaler(made.accelerator)
    return made


def use_scaler(accelerator, **options):
    """As fp16 does on a GPU. On a CPU, Accelerate makes none by itself."""
    accelerator.scaler = torch.amp.GradScaler(DEVICE, **options)

    def unscale(optimizer=None):
        accelerator.scaler.unscale_(accelerator._optimizers[0].optimizer)

    accelerator.unscale_gradients = unscale


def guarded(folder, data=None, *callbacks, guard=None, **options):
    """A Trainer whose guard writes to `folder / "run"`."""
    made = trainer(folder, data, *callbacks, **options)
    made.add_callback(LastGood(made, folder / "run", **guard or {}))
    return made


def trained(made, resume=None):
    made.train(resume)
    return state_of(made)


def state_of(made):
    scaler = made.accelerator.scaler
    parts = [made.optimizer, made.lr_scheduler, *([scaler] if scaler else [])]
    return copy.deepcopy([dict(made.model.state_dict()), *(part.state_dict() for part in parts)])


def logged(made, key="loss"):
    return {entry["step"]: entry[key] for entry in made.state.log_history if key in entry}


class At(TrainerCallback):
    """Calls `action(model)` in one hook, when `global_step` is `step`."""

    def __init__(self, hook, step, action):
        def call(args, state, control, model, **kwargs):
            if state.global_step == step:
                action(model)

        setattr(self, hook, call)


class Crash(Exception):
    pass


def crash(model):
    raise Crash


def poison(model):
    next(weight for weight in model.parameters() if weight.requires_grad).data[0, 0] = math.nan
