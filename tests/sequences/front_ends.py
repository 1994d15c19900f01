"""One life of a process in each guard. Attempt `i` adds to weight `i`, or gives NaN.

Each calls `director.started` once, and `before` and `after` around every attempt. It
then offers `save_own` a save of the user's own.
"""

import shutil
import tempfile
from pathlib import Path

import flax
import jax
import jax.numpy as jnp
import lightning.pytorch as pl
import numpy as np
import orbax.checkpoint as ocp
import torch
from flax.errors import InvalidCheckpointError
from flax.training import checkpoints

from lastgood import flax as with_flax
from lastgood.lightning import LastGood
from lastgood.torch import Guard
from tests.lightning.support import fit

SIZE = 1400  # more than the attempts of any sequence


def batches(director):
    """The index, and a number whose root is taken."""
    return [(index, -1.0 - index if index in director.bad else 1.0) for index in range(SIZE)]


def root(director, gain):
    value = torch.tensor(gain).sqrt()
    director.kernel(value.item())
    return value


def in_torch(director, folder, resume, options):
    model = torch.nn.ParameterDict({"weight": torch.zeros(SIZE)})
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    counts = {"attempts": 0}

    def step(index, gain):
        optimizer.zero_grad()
        (-model["weight"][index] * root(director, gain)).backward()
        director.inside()
        optimizer.step()

    def save_in_two_files(last):
        for name in ("first", "second"):
            (last / name).write_text(str(guard.step))

    def save(own):
        name = f"{len(director.log)}-{guard.step}.pt"
        guard.protect(torch.save)(model.state_dict(), own / name)
        (own / "last").mkdir(exist_ok=True)
        guard.protect(save_in_two_files)(own / "last")
        return name

    if own := director.own_save_to_load():
        model.load_state_dict(torch.load(own))
    extra = {"counts": counts} if director.loop_counts else None
    with Guard(folder, model, optimizer, extra=extra, **options) as guard:
        if resume:
            guard.restore()
        director.started(guard.step, model["weight"].detach().numpy())
        guarded = guard.wrap(step)
        for index, batch in guard.steps(batches(director)):
            assert not extra or counts["attempts"] == index
            if not director.before(index):
                break
            guarded(*batch)
            director.after(model["weight"].detach().numpy(), guard.last_incident)
            counts["attempts"] += 1
            director.save_own(save, is_resume_point=guard.last_incident is None)


def in_lightning(director, folder, resume, options):
    guard = LastGood(folder, resume=resume, **options)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(SIZE))

        def on_train_start(self):
            director.started(guard.step, self.weight.detach().numpy(), finds_own_saves=True)

        def training_step(self, batch):
            index, gain = batch
            if not director.before(index):
                self.trainer.should_stop = True
            director.inside()
            return -self.weight[index] * root(director, gain)

        def on_train_batch_end(self, *args):
            director.after(self.weight.detach().numpy(), guard.last_incident)
            director.save_own(self.save, is_resume_point=True)

        def save(self, own):
            name = f"{len(director.log)}-{guard.step}.ckpt"
            self.trainer.save_checkpoint(own / name)
            return name

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

    # With the same limit, a run that has stopped itself would count as finished.
    fit(Module(), batches(director), guard, accelerator="cpu", max_steps=SIZE + len(director.log))


def in_flax(director, folder, resume, options):
    @jax.jit
    def flax_step(state, index, gain):
        value = jnp.sqrt(gain)
        if director.nan_kills:
            value = jax.pure_callback(director.kernel, jax.typeof(value), value)
        return {"params": state["params"].at[index].add(value)}, value

    state = {"params": jnp.zeros(SIZE)}
    counts = {"attempts": 0}

    def save(own):
        """By the count of updates, which a skip repeats and a rollback rewinds."""
        saver = guard.protect(checkpoints.save_checkpoint)
        with flax.config.temp_flip_flag("use_orbax_checkpointing", False):
            try:
                return Path(saver(own, state, int(state["params"].sum()), keep=SIZE)).name
            except InvalidCheckpointError:
                return None

    own = director.own_save_to_load()
    if own:
        state = jax.device_put(flax.serialization.from_bytes(state, own.read_bytes()))
    extra = {"counts": counts} if director.loop_counts else None
    with with_flax.Guard(folder, extra=extra, **options) as guard:
        if resume:
            state = guard.restore(state)
        director.started(guard.step, np.asarray(state["params"]))
        guarded = guard.wrap(flax_step)
        for index, batch in guard.steps(batches(director)):
            assert not extra or counts["attempts"] == index
            if not director.before(index):
                break
            director.inside()
            state, _ = guarded(state, *batch)
            director.after(np.asarray(state["params"]), guard.last_incident)
            counts["attempts"] += 1
            director.save_own(save, is_resume_point=True)


def stored_weights(checkpoint):
    """Read with the framework alone."""
    if (checkpoint / "state.pt").exists():
        return torch.load(checkpoint / "state.pt")["model"]["weight"].numpy()
    if (checkpoint / "state.ckpt").exists():
        return torch.load(checkpoint / "state.ckpt")["state_dict"]["weight"].numpy()
    # Orbax by itself cannot read under every name.
    with ocp.StandardCheckpointer() as reader, tempfile.TemporaryDirectory() as temp:
        copy = shutil.copytree(checkpoint / "state", Path(temp, "state"))
        return reader.restore(copy, {"params": np.zeros(SIZE, "f4")})["params"]
