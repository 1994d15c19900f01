"""The pause, total time and extra memory of one save: python benchmarks/saves.py

Each save is made in a process of its own. The pause is how long the training thread waits, and the
memory is the peak rise of the resident size during the save.
"""

import logging
import subprocess
import sys
import tempfile
import threading
import time
import warnings

import psutil

import lastgood

TENSORS = 32


def with_lightning(guarded, values, folder, measured):
    import lightning.pytorch as pl
    import torch
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from lastgood.lightning import LastGood

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.ParameterList(torch.randn(values) for _ in range(TENSORS))

        def training_step(self, batch):
            return self.weights[0][0]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def on_train_batch_end(self, outputs, batch, index):
            # The guard's save, like ModelCheckpoint's, follows this hook.
            if index == 1:
                measured.begin()
                if not guarded:
                    self.trainer.save_checkpoint(f"{folder}/stock.ckpt")

        def transfer_batch_to_device(self, batch, *args):
            if batch == 2:
                measured.resume(guard_is_done)
            return batch

    pl.Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=[LastGood(folder, every_n_train_steps=2)] * guarded,
        plugins=[LightningEnvironment()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), torch.utils.data.DataLoader(range(3), batch_size=None))


def with_orbax(guarded, values, folder, measured):
    import jax
    import orbax.checkpoint as ocp

    from lastgood.flax import Guard

    state = {"params": list(jax.random.normal(jax.random.key(0), (TENSORS, values)))}
    jax.block_until_ready(state)
    if guarded:
        step = Guard(folder, every_n_train_steps=5).wrap(lambda state: (state, 1.0))
        for _ in range(4):
            step(state)
        measured.begin()
        step(state)
        measured.resume(guard_is_done)
    else:
        manager = ocp.CheckpointManager(folder)
        measured.begin()
        manager.save(0, args=ocp.args.StandardSave(state))
        measured.resume(manager.wait_until_finished)


def guard_is_done():
    for thread in threading.enumerate():
        if thread.name == "lastgood-save":
            thread.join()


class Measurement:
    def begin(self):
        self.process, self.over = psutil.Process(), threading.Event()
        self.base = self.peak = self.process.memory_info().rss
        threading.Thread(target=self.watch, daemon=True).start()
        self.began = time.perf_counter()

    def watch(self):
        while not self.over.wait(0.005):
            self.peak = max(self.peak, self.process.memory_info().rss)

    def resume(self, wait):
        self.pause = time.perf_counter() - self.began
        wait()
        self.total = time.perf_counter() - self.began
        self.over.set()


SAVERS = {
    "Lightning, `save_checkpoint`": (with_lightning, False),
    "Lightning, lastgood": (with_lightning, True),
    "Orbax, `CheckpointManager`": (with_orbax, False),
    "Orbax, lastgood": (with_orbax, True),
}

if len(sys.argv) == 1:
    print("| saver | state, MB | pause, s | total, s | extra memory, MB |")
    for megabytes in (100, 1000):
        for name in SAVERS:
            subprocess.run([sys.executable, __file__, name, str(megabytes)], check=True)
else:
    logging.disable()
    warnings.simplefilter("ignore")
    (run, guarded), megabytes, found = SAVERS[sys.argv[1]], int(sys.argv[2]), Measurement()
    with tempfile.TemporaryDirectory() as folder:
        run(guarded, megabytes * 10**6 // 4 // TENSORS, folder, found)
        assert not guarded or lastgood.latest(folder)
    extra = (found.peak - found.base) / 10**6
    print(f"| {sys.argv[1]} | {megabytes} | {found.pause:.2f} | {found.total:.2f} | {extra:.0f} |")
