"""Lightning under its strategies."""

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel

from lastgood.lightning import LastGood
from tests.lightning.support import At, trainer
from tests.ranks.in_torch import Net, digest, loader, shard
from tests.support import DEVICE


class Module(pl.LightningModule):
    def __init__(self, sharded=False, random=False, plan="", lr=0.01):
        super().__init__()
        self.net, self.sharded, self.random, self.plan = Net(0.3 * random), sharded, random, plan
        self.lr = lr

    def configure_model(self):
        if self.sharded:
            shard(self.net)

    def train_dataloader(self):
        return loader(self.plan, self.random)

    def training_step(self, batch):
        return self.net(*batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


def train(
    engine, folder, plan, random=False, stop=None, after=None, callbacks=(), lr=0.01, **options
):
    sharded, guard = engine == "model_parallel", LastGood(folder, resume=True, **options)
    ranks, module = dist.get_world_size(), Module(sharded, random, plan, lr)
    if after:
        callbacks = [*callbacks, At("on_train_batch_end", -1, None)]
        callbacks[-1].on_train_batch_end = lambda *args: after(guard, module.net)
    strategy = (
        ModelParallelStrategy(ranks, 1)
        if sharded
        else DDPStrategy(broadcast_buffers=not Net.has_own_buffers)
    )
    if engine == "lightning_fsdp":
        strategy = FSDPStrategy()
    if DEVICE == "cuda":
        strategy.parallel_devices = [torch.device("cuda", 0)] * ranks  # they share one
    made = trainer(
        guard,
        *callbacks,
        strategy=strategy,
        devices=ranks if DEVICE == "cpu" else 1,
        max_steps=stop or -1,
        use_distributed_sampler=False,
    )
    made.fit(module)
    if engine == "lightning_fsdp":
        with FullyShardedDataParallel.summon_full_params(strategy.model.to(DEVICE)):
            return digest(module, torch.optim.SGD(module.parameters()))
    return digest(module, made.optimizers[0])
