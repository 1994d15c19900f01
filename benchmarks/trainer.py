"""A Trainer for one epoch which does nothing but train."""

import lightning.pytorch as pl
from lightning.pytorch.plugins.environments import LightningEnvironment


def bare_trainer(callbacks, device="cpu"):
    return pl.Trainer(
        accelerator=device,
        devices=1,
        max_epochs=1,
        callbacks=callbacks,
        plugins=[LightningEnvironment()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
