"""What the guard adds to LoRA under Hugging Face's Trainer: python -m benchmarks.lora

On a GPU the model is a Llama of 1.1B parameters in bfloat16. On a CPU it is tiny, as a check.
The variants take turns, each with a new Trainer, and the first steps of each are left out.
"""

import tempfile
import time

import peft
import torch
import transformers

from lastgood.transformers import LastGood

ON_GPU = torch.cuda.is_available()
WARM, STEPS = (15, 120) if ON_GPU else (3, 20)


class Stopwatch(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step in (WARM, WARM + STEPS):
            torch.get_device_module("cuda" if ON_GPU else "cpu").synchronize()
            self.times.append(time.perf_counter())


def seconds(model, guarded):
    rows = torch.randint(model.config.vocab_size, (2048, 512 if ON_GPU else 8))
    data, stopwatch = [{"input_ids": row, "labels": row} for row in rows], Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        args = transformers.TrainingArguments(folder, max_steps=WARM + STEPS, bf16=ON_GPU, **quiet)
        trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=[stopwatch])
        if guarded:
            trainer.add_callback(LastGood(trainer))
        trainer.train()
    return stopwatch.times[1] - stopwatch.times[0]


def main():
    width, inner, layers, heads = (2048, 5632, 22, 32) if ON_GPU else (16, 16, 1, 4)
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=4,
    )
    with torch.device("cuda" if ON_GPU else "cpu"):
        base = transformers.LlamaForCausalLM(config).bfloat16()
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
    first, guarded, again = (seconds(model, guarded) for guarded in (False, True, False))
    print(f"unguarded {1000 * first / STEPS:.4g} ms a step; again {again / first:.3f}")
    print(f"lastgood {2 * guarded / (first + again):.3f}")


main()
