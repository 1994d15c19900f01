"""What the trial of a resume costs, beside one whole save: python -m benchmarks.trial

Each front end makes two steps on a state of 1 GB, in a process of its own. The memory is the peak
rise of the resident size during the trial.
"""

import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any
from unittest import mock

import psutil

from lastgood.runtime.checkpointing import CheckpointManager
from lastgood.runtime.proof import ResumeProof

LAYERS, WIDTH = 80, 1024  # with Adam's moments, 1 GB


def network() -> Any:
    import torch

    class Network(torch.nn.Sequential):
        def forward(self, x: Any) -> Any:
            return {"loss": super().forward(x).square().mean()}

    return Network(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))


def in_torch(folder: str) -> None:
    import torch

    from lastgood.torch import Guard

    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    with Guard(folder, model, optimizer, every_n_train_steps=0) as guard:
        for _ in range(2):
            guard.watch(model(torch.ones(WIDTH))["loss"]).backward()
            optimizer.step()


def in_trainer(folder: str) -> None:
    import torch
    from transformers import Trainer, TrainingArguments

    from lastgood.transformers import LastGood

    args = TrainingArguments(folder, max_steps=2, use_cpu=True, disable_tqdm=True, report_to="none")
    trainer = Trainer(network(), args, train_dataset=[{"x": torch.ones(WIDTH)}] * 16)
    trainer.add_callback(LastGood(trainer, every_n_train_steps=0))
    trainer.train()


def in_flax(folder: str) -> None:
    import jax

    from lastgood.flax import Guard

    keys = jax.random.split(jax.random.key(0), 3 * LAYERS)
    state = {"params": [jax.random.normal(key, (WIDTH, WIDTH)) for key in keys]}
    with Guard(folder, every_n_train_steps=0) as guard:
        step = guard.wrap(lambda state: (state, 1.0))
        for _ in range(2):
            state, _ = step(state)


def measured(method: Callable[..., Any], found: list[tuple[float, float]]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        process, over = psutil.Process(), threading.Event()
        sizes = [process.memory_info().rss]

        def watch() -> None:
            while not over.wait(0.005):
                sizes.append(process.memory_info().rss)

        threading.Thread(target=watch, daemon=True).start()
        began = time.perf_counter()
        result = method(*args)
        over.set()
        found.append((time.perf_counter() - began, (max(sizes) - sizes[0]) / 10**6))
        return result

    return call


RUNS = {"PyTorch": in_torch, "Hugging Face's Trainer": in_trainer, "Flax": in_flax}

if len(sys.argv) == 1:
    print("| front end | trial, s | as a share of the last save | extra memory, MB |")
    for name in RUNS:
        subprocess.run([sys.executable, "-m", "benchmarks.trial", name], check=True)
else:
    results: list[tuple[float, float]] = []
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(ResumeProof, "make", measured(ResumeProof.make, results)),
        mock.patch.object(CheckpointManager, "save", measured(CheckpointManager.save, results)),
        redirect_stdout(sys.stderr),
    ):
        RUNS[sys.argv[1]](folder)
    (trial, memory), (save, _) = results
    print(f"| {sys.argv[1]} | {trial:.2f} | {trial / save:.2f} | {memory:.0f} |")
