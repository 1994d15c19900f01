"""A script that Lightning's `ddp` launches again: python -m tests.ranks.launched FOLDER RANKS

Each rank named in RANKS gets SIGTERM in its sixth step. All write down how `fit` ended.
"""

import signal
import sys
from pathlib import Path

from lastgood.lightning import LastGood
from tests.lightning.support import At, trainer
from tests.ranks.in_lightning import Module

FOLDER = Path(sys.argv[1])


def terminate(fitting):
    if str(fitting.global_rank) in sys.argv[2]:
        signal.raise_signal(signal.SIGTERM)


callbacks = LastGood(FOLDER, every_n_train_steps=0), At("on_train_batch_start", 5, terminate)
made = trainer(
    *callbacks, strategy="ddp", accelerator="cpu", devices=2, use_distributed_sampler=False
)
try:
    made.fit(Module(plan="." * 30))
except BaseException as error:
    (FOLDER / f"ending-{made.global_rank}").write_text(type(error).__name__)
