"""A Trainer for one epoch on the CPU, which does nothing but train."""

import lightning.pytorch as pl
from lightning.pytorch.plugins.environments import LightningEnvironment


def bare_trainer(callbacks):
    return pl.Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=callbacks,
        plugins=[LightningEnvironment()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
