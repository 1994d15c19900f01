"""Resumes of a Trainer whose loader draws random numbers."""

import dataclasses
import random

import pytest
import torch
import transformers
from transformers import Trainer
from transformers.trainer_pt_utils import LengthGroupedSampler

from tests.torch.support import assert_same
from tests.transformers.support import BATCH, At, Crash, crash, guarded, samples, trained, trainer


def masking(rows):
    """Draws as a masked-LM collator does."""
    batch = transformers.default_data_collator(rows)
    masked = torch.rand(batch["input_ids"].shape) < random.uniform(0.2, 0.4)
    return batch | {"input_ids": batch["input_ids"].masked_fill(masked, 0)}


class ByLength(Trainer):
    """Each version has another argument for this sampler."""

    def _get_train_sampler(self, dataset):
        return LengthGroupedSampler(BATCH, dataset)


@dataclasses.dataclass
class Stream(torch.utils.data.IterableDataset):
    rows: list

    def __iter__(self):
        return iter(self.rows)


MASKED = {"data_collator": masking}
WORKERS = {"dataloader_num_workers": 1}
PERSISTENT = WORKERS | {"dataloader_persistent_workers": True}
EVALUATES = {"eval_strategy": "steps", "eval_steps": 3}
HALVES = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": BATCH // 2}


def require_exact(folder, data, stops, **options):
    """One run is stopped at each of `stops` in turn."""
    options = {"shuffles": True, "num_train_epochs": 2} | options
    whole = trained(trainer(folder / "whole", data, **options))
    guard = {"resume": True, "every_n_train_steps": 0}
    for hook, step in stops:
        with pytest.raises(Crash):
            guarded(folder, data, At(hook, step, crash), guard=guard, **options).train()
    assert_same(trained(guarded(folder, data, guard=guard, **options)), whole)


@pytest.mark.parametrize("options", [MASKED, {"kind": ByLength}, MASKED | HALVES])
def test_masks_and_groups_are_those_of_an_unbroken_run(options, tmp_path):
    stops = [("on_step_begin", 1), ("on_step_end", 2), ("on_step_begin", 5), ("on_step_begin", 9)]
    require_exact(tmp_path, None, stops, **options)


def test_so_are_the_masks_of_a_stream(tmp_path):
    require_exact(tmp_path, Stream(samples()), [("on_step_begin", 3)], max_steps=6, **MASKED)


def test_so_they_are_from_the_trainers_own_checkpoint(tmp_path):
    options = MASKED | {"kind": ByLength, "shuffles": True, "save_strategy": "steps"}
    whole = trained(guarded(tmp_path, save_steps=4, **options))
    resumed = guarded(tmp_path / "again", **options)
    assert_same(trained(resumed, str(tmp_path / "out" / "checkpoint-4")), whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "steps"),
    [
        (MASKED | WORKERS, [9]),
        (MASKED | PERSISTENT, [4]),
        (PERSISTENT | EVALUATES | {"kind": ByLength}, [4, 10]),
    ],
)
def test_workers_go_on_as_they_would_have(options, steps, tmp_path, monkeypatch):
    # A loader that is collected as garbage waits this long for each persistent worker.
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.1)
    require_exact(tmp_path, None, [("on_step_begin", step) for step in steps], **options)
