"""What each of two Trainer processes runs: python -m tests.transformers.ranks FOLDER"""

import hashlib
import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
from transformers import Trainer

import lastgood
from lastgood.torch.tree import named_tensors
from tests.transformers.support import (
    BEST,
    At,
    Crash,
    Weighted,
    counting,
    crash,
    guarded,
    poison,
    samples,
    tiny,
    trained,
    trainer,
)
from tests.transformers.test_loaders import masking
from tests.transformers.test_side_modules import Synced

ROOT = Path(sys.argv[1])
RANK = int(os.environ["RANK"])
OPTIONS = {
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 2,
    "ddp_backend": "gloo",
    "ddp_find_unused_parameters": False,
}
BAD = samples(bad=[9], gain=-1.0)  # rank 1's first micro-batch of step 2

# Older Trainers load their optimizer to "cpu:0", a device that `torch.load` does not know.
torch.serialization.register_package(
    99, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
)


def digest(made, resume=None):
    content = b"".join(t.numpy().tobytes() for _, t in named_tensors(trained(made, resume)))
    return hashlib.sha256(content).hexdigest()


def on_rank_one(action):
    return action if RANK == 1 else lambda model: None


class Notes(Trainer):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        (folder / f"notes-{RANK}").touch()


def together():
    found = {}
    best = OPTIONS | BEST | {"eval_steps": 2, "save_steps": 2, "save_total_limit": 1}
    found["unguarded"] = digest(trainer(ROOT / "unguarded", **best))
    found["healthy"] = digest(guarded(ROOT / "healthy", guard={"every_n_train_steps": 3}, **best))
    each_step = OPTIONS | {"save_strategy": "steps", "save_steps": 1}
    found["skip"] = digest(guarded(ROOT / "skip", BAD, **each_step))
    own = str(ROOT / "skip" / "out" / "checkpoint-3")
    found["from the Trainer's"] = digest(guarded(ROOT / "again", BAD, **OPTIONS), own)

    with suppress(lastgood.TrainingHalted):
        guarded(ROOT / "halt", BAD, guard={"policy": lastgood.Policy.halt()}, **OPTIONS).train()
    found["halt"] = digest(guarded(ROOT / "halt", BAD, guard={"resume": True}, **OPTIONS))
    hook = At("on_step_end", 4, on_rank_one(lambda _: signal.raise_signal(signal.SIGTERM)))
    with suppress(SystemExit):
        guarded(ROOT / "sigterm", BAD, hook, **OPTIONS).train()
    found["sigterm"] = digest(guarded(ROOT / "sigterm", BAD, guard={"resume": True}, **OPTIONS))

    policy = {"policy": {"max_skips": 0}}
    found["rollback"] = digest(guarded(ROOT / "rollback", BAD, guard=policy, **OPTIONS))
    hook = At("on_step_end", 3, on_rank_one(poison))
    found["refusal"] = digest(guarded(ROOT / "refusal", None, hook, **each_step))

    def buffered(name, *hooks):
        """Each rank counts in a buffer of its own."""
        model = tiny()
        model.register_buffer("count", torch.zeros(()))
        adds = [At("on_step_end", step, lambda m: m.count.add_(1 + RANK)) for step in range(9)]
        options = OPTIONS | {"ddp_broadcast_buffers": False, "kind": Notes, "model": model}
        with suppress(Crash):
            guarded(ROOT / name, None, *adds, *hooks, guard={"resume": True}, **options).train()
        return model.count.item() / (1 + RANK)

    found["buffers"] = [buffered("own", At("on_step_begin", 3, crash)), buffered("own")]

    synced = OPTIONS | {"kind": Synced, "data_collator": masking, "shuffles": True}
    found["synced"] = digest(trainer(ROOT / "unbroken", **synced))
    with suppress(Crash):
        guarded(ROOT / "synced", None, At("on_step_begin", 4, crash), **synced).train()
    found["synced again"] = digest(guarded(ROOT / "synced", guard={"resume": True}, **synced))

    data = counting(30)
    data[20 * 4 + 1]["weight"] *= 1e9  # on rank 1
    found["spike"] = digest(guarded(ROOT / "spike", data, kind=Weighted, **OPTIONS))
    (ROOT / f"result-{RANK}.json").write_text(json.dumps(found))


def alone():
    """NaN makes rank 1 raise, while rank 0 waits for its gradients."""

    class Checks(Trainer):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            torch.distributions.Normal(loss, 1.0)
            return loss

    with mock.patch("lastgood.torch.step.step_guard._ERROR_TIMEOUT_S", 1.0):
        guarded(ROOT / "alone", BAD, kind=Checks, **OPTIONS).train()


together()
alone()
