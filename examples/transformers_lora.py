"""Fine-tunes distilgpt2 with LoRA through a bad batch, with and without the guard: make gpt2

Each sample has a weight in the loss, and one weight is NaN. The two runs are processes of their
own, which take turns step by step, so that whatever else loads the machine slows both alike.
"""

import argparse
import multiprocessing
import random
import resource
import statistics
import tempfile
import time
from pathlib import Path

import peft
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import lastgood
from lastgood.transformers import LastGood

NAME = "distilbert/distilgpt2"
BATCH = 4
LENGTH = 64  # tokens


class WeightedTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        tokens = inputs["input_ids"]
        logits = model(input_ids=tokens).logits[:, :-1].flatten(0, 1)
        losses = torch.nn.functional.cross_entropy(logits, tokens[:, 1:].ravel(), reduction="none")
        return (losses.view(len(tokens), -1).mean(1) * inputs["weight"]).mean()


class Turns(TrainerCallback):
    """Lets the other run make a step after each of this one's, and counts this one's time."""

    def __init__(self, own, other):
        self.own = own
        self.other = other
        self.seconds = 0.0
        self.cpu_seconds = []

    def take(self):
        self.own.acquire()
        self.began = time.perf_counter()
        self.cpu_began = time.process_time()

    def give(self):
        self.seconds += time.perf_counter() - self.began
        self.cpu_seconds.append(time.process_time() - self.cpu_began)
        self.other.release()

    def on_step_end(self, *args, **kwargs):
        self.give()
        self.take()


def samples(count):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    draw = random.Random(0)
    for index in range(count):
        numbers = [draw.randrange(20) for _ in range(LENGTH)]
        text = " ".join(f"Twice {number} is {2 * number}." for number in numbers)
        tokens = tokenizer(text, truncation=True, max_length=LENGTH).input_ids
        weight = float("nan") if index == count // 3 else 1.0
        yield {"input_ids": torch.tensor(tokens), "weight": torch.tensor(weight)}


def fine_tune(guarded, steps, turns, results):
    torch.manual_seed(0)
    adapter = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), adapter)
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            num_train_epochs=1,
            learning_rate=2e-3,
            logging_steps=0.2,
            save_steps=0.5,
            save_total_limit=1,
            remove_unused_columns=False,
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        data = list(samples(steps * BATCH))
        trainer = WeightedTrainer(model, args, train_dataset=data, callbacks=[turns])
        if guarded:
            trainer.add_callback(LastGood(trainer))
        turns.take()
        trainer.train()
        turns.give()

        run = Path(folder, "lastgood")
        saved = Path(lastgood.latest(run) or f"{folder}/checkpoint-{steps}")
        found = {
            "seconds": turns.seconds,
            "CPU seconds": sum(turns.cpu_seconds),
            "median step, CPU ms": 1000 * statistics.median(turns.cpu_seconds),
            "first step, CPU ms": 1000 * turns.cpu_seconds[0],
            "worst step, CPU ms": 1000 * max(turns.cpu_seconds),
            "peak memory, MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000,
            "last logged loss": [e["loss"] for e in trainer.state.log_history if "loss" in e][-1],
            "weights with NaN": sum(bool(w.isnan().any()) for w in model.parameters()),
            "checkpoint, MB": sum(path.stat().st_size for path in saved.iterdir()) / 1e6,
        }
        results.put((guarded, found))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    steps = parser.parse_args().steps
    context = multiprocessing.get_context("spawn")
    first, second, results = context.Semaphore(1), context.Semaphore(0), context.Queue()
    runs = [
        context.Process(target=fine_tune, args=(guarded, steps, turns, results), daemon=True)
        for guarded, turns in ((False, Turns(first, second)), (True, Turns(second, first)))
    ]
    for run in runs:
        run.start()
    while any(run.is_alive() for run in runs):
        if any(run.exitcode for run in runs):
            for run in runs:
                run.kill()  # the guard would put SIGTERM off until a turn that never comes
            raise SystemExit("A run has failed.")
        time.sleep(1)
    found = dict(results.get(timeout=10) for _ in runs)
    print(f"{'':20}{'unguarded':>10}{'guarded':>10}")
    for name in found[True]:
        print(f"{name:20}{found[False][name]:10.2f}{found[True][name]:10.2f}")
    for name in ("seconds", "CPU seconds", "median step, CPU ms", "peak memory, MB"):
        print(f"{name}: {found[True][name] / found[False][name]:.3f} times")


if __name__ == "__main__":
    main()
