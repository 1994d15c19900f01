"""The run of `tests/run/support.py` under Hugging Face's Trainer too, and a store to break."""

import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from transformers import Trainer, TrainingArguments
from transformers.trainer_callback import PrinterCallback

from lastgood.transformers import LastGood
from tests.run.support import in_flax, in_lightning, in_torch


class Pushed(torch.nn.Module):
    def __init__(self, size=5):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(size))

    def forward(self, push):
        return {"loss": -self.weight.sum() * push.sum().sqrt() ** 2}


def pushing_trainer(output_dir, pushes, *callbacks, kind=Trainer, model=None, **options):
    """Its model's weight is the sum of the pushes, and a negative one gives NaN."""
    defaults = {
        "per_device_train_batch_size": 1,
        "max_steps": len(pushes),
        "optim": "sgd",
        "learning_rate": 1.0,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    data = [{"push": torch.tensor(push)} for push in pushes + [1.0] * 999]
    args = TrainingArguments(str(output_dir), **defaults | options)
    made = kind(model or Pushed(), args, train_dataset=data, callbacks=list(callbacks))
    made._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(data)
    made.remove_callback(PrinterCallback)
    return made


def in_trainer(folder, pushes, **options):
    """Call it in a temporary working directory, where its `output_dir` goes."""
    made = pushing_trainer("out", pushes)
    made.add_callback(LastGood(made, folder, resume=True, **options))
    made.train()
    return made.model.weight[-1].item()


every_guard = pytest.mark.parametrize("run", [in_torch, in_lightning, in_trainer, in_flax])


def ahead_of(monkeypatch, method, action):
    """Calls `action(path)` ahead of each such request to `memory://`."""
    real = getattr(MemoryFileSystem, method)

    def request(system, *args, **kwargs):
        action(args[method == "put_file"])
        return real(system, *args, **kwargs)

    monkeypatch.setattr(MemoryFileSystem, method, request)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
