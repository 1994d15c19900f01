"""What each of two processes runs under FSDP2: python -m tests.transformers.sharded_ranks FOLDER"""

import hashlib
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState, PartialState

import lastgood.transformers
from lastgood.torch import Guard
from lastgood.torch.tree import named_tensors
from tests.transformers.support import At, Crash, Tiny, crash, samples, tiny, trainer
from tests.versions import has

ROOT = Path(sys.argv[1])
RANK = int(os.environ["RANK"])
OPTIONS = {
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 2,
    "ddp_backend": "gloo",
}
BAD = samples(bad=[9], gain=-1.0)  # rank 1's first micro-batch of step 2
HALT = {"policy": lastgood.Policy.halt()}
AT_ONCE = {"policy": {"max_skips": 0}}


def digest(model, optimizer):
    tensors = (t for _, t in named_tensors([model.state_dict(), optimizer.state_dict()["state"]]))
    whole = (t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors)
    return hashlib.sha256(b"".join(t.numpy().tobytes() for t in whole)).hexdigest()


def use_fsdp2(accelerator, kind):
    """As Accelerate does on a GPU. On a CPU it takes DDP in its place."""
    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, state_dict_type=kind, auto_wrap_policy="transformer_based_wrap"
    )


def forget_fsdp2():
    AcceleratorState._reset_state()
    GradientState._reset_state()
    PartialState().distributed_type = DistributedType.MULTI_CPU


def with_trainer(way):
    def run(name, data=None, *hooks, guard=None, resume=None, **options):
        model = None
        if way == "on load":
            config = transformers.distributed.DistributedConfig(fsdp_size=2)
            model = Tiny.from_pretrained(ROOT / "pretrained", distributed_config=config)
        made = trainer(ROOT / way / name, data, *hooks, model=model, **OPTIONS | options)
        if model is None:
            use_fsdp2(made.accelerator, way)
            made.is_fsdp_enabled = True
        if guard is not None:
            made.add_callback(
                lastgood.transformers.LastGood(made, ROOT / way / name / "run", **guard)
            )
        with suppress(Crash, lastgood.TrainingHalted):
            made.train(resume)
            if guard is not None:
                made.save_model()
        found = digest(made.model, made.optimizer)
        forget_fsdp2()
        return found

    saves = {"save_strategy": "steps", "save_steps": 3, "save_only_model": way == "on load"}
    found = {"unguarded": run("unguarded")}
    found["healthy"] = run("healthy", guard={"every_n_train_steps": 2})
    found["skip"] = run("skip", BAD, guard={}, **saves)
    run("halt", BAD, guard=HALT)
    found["halt"] = run("halt", BAD, guard={"resume": True})
    run("rollback", BAD, guard=AT_ONCE)
    run("restart", BAD, At("on_step_begin", 2, crash), guard={"every_n_train_steps": 1})
    run("restart", BAD, guard=AT_ONCE | {"resume": True})
    run("crashed", None, At("on_step_begin", 4, crash), guard={})
    if way != "on load":
        bare = run("bare", resume=lastgood.latest(ROOT / way / "crashed" / "run"))
        if way == "FULL_STATE_DICT" or has("accelerate>=1.14"):  # or that drops the moments
            found["no guard"] = bare
        own = str(ROOT / way / "skip" / "out" / "checkpoint-3")
        found["from the Trainer's"] = run("again", BAD, guard={}, resume=own)
    found["crashed"] = run("crashed", guard={"resume": True})
    return found


def with_accelerate():
    def run(name, data, guard=None):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        use_fsdp2(accelerator, "SHARDED_STATE_DICT")
        model = tiny()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
        batches = list(torch.utils.data.DataLoader(data[RANK::2]))

        def step(batch):
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()

        if guard is None:
            list(map(step, batches))
        else:
            folder = ROOT / "accelerate" / name / "run"
            with suppress(lastgood.TrainingHalted), Guard(folder, model, optimizer, **guard) as own:
                own.restore()
                guarded = own.wrap(step)
                for _, batch in own.steps(batches):
                    guarded(batch)
        forget_fsdp2()
        return digest(model, optimizer.optimizer)

    run("rollback", BAD, AT_ONCE)
    run("halt", BAD, HALT)
    found = {"unguarded": run("", samples()), "healthy": run("healthy", samples(), {})}
    return found | {name: run(name, BAD, {}) for name in ("skip", "halt")}


results = {way: with_trainer(way) for way in ("SHARDED_STATE_DICT", "FULL_STATE_DICT")}
results["accelerate"] = with_accelerate()
if has("transformers>=5.27"):
    tiny().save_pretrained(ROOT / "pretrained")
    torch.distributed.barrier()
    results["on load"] = with_trainer("on load")
(ROOT / f"result-{RANK}.json").write_text(json.dumps(results))
