"""Plain PyTorch under DDP and FSDP2, and Lightning under its strategies."""

import hashlib

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader

from lastgood.lightning import LastGood
from lastgood.torch import Guard
from tests.lightning.support import At, trainer
from tests.ranks.data import batches
from tests.support import DEVICE


class Net(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)
        self.drop = nn.Dropout(dropout)
        self.bounds = nn.Parameter(torch.tensor([0, 1, 2, -torch.inf]), requires_grad=False)

    def forward(self, x, gain, y):
        hidden = torch.sqrt((1 + self.norm(self.first(x)) ** 2) * gain)
        return (self.last(self.drop(hidden)) - y).square().mean()


def digest(model, optimizer):
    """Of the weights and Adam's state, whole."""
    moments = [t for state in optimizer.state.values() for _, t in sorted(state.items())]
    return hashlib.sha256(b"".join(map(content, (*model.parameters(), *moments)))).hexdigest()


def content(tensor):
    if not hasattr(tensor, "to_local"):
        return tensor.numpy(force=True).tobytes()
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, content(tensor.to_local()))
    return b"".join(parts)


def loader(plan, shuffle):
    rank = dist.get_rank()
    torch.manual_seed(rank)
    return DataLoader(batches(plan, rank), batch_size=None, shuffle=shuffle)


def shard(net):
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (dist.get_world_size(),))
    fully_shard(net.first, mesh=mesh)
    return fully_shard(net, mesh=mesh)


def plain(engine, folder, plan, random=False, stop=None, after=None, **options):
    """`random` adds dropout and shuffling. `after(guard, model)` is called after each step."""
    net = Net(0.3 * random).to(DEVICE)
    model = shard(net) if engine == "fsdp" else nn.parallel.DistributedDataParallel(net)
    optimizer, data = torch.optim.Adam(model.parameters(), 0.01), loader(plan, random)

    def step(batch):
        optimizer.zero_grad()
        model(*batch).backward()
        optimizer.step()

    with Guard(folder, model, optimizer, **options) as guard:
        guard.restore()
        for index, batch in guard.steps(data):
            if index == stop:
                break
            guard.wrap(step)([part.to(DEVICE) for part in batch])
            if after:
                after(guard, net)
    return digest(model, optimizer)


class Module(pl.LightningModule):
    def __init__(self, sharded=False, random=False, plan=""):
        super().__init__()
        self.net, self.sharded, self.random, self.plan = Net(0.3 * random), sharded, random, plan

    def configure_model(self):
        if self.sharded:
            shard(self.net)

    def train_dataloader(self):
        return loader(self.plan, self.random)

    def training_step(self, batch):
        return self.net(*batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def lightning(engine, folder, plan, random=False, stop=None, after=None, callbacks=(), **options):
    sharded, guard = engine == "model_parallel", LastGood(folder, resume=True, **options)
    ranks, module = dist.get_world_size(), Module(sharded, random, plan)
    if after:
        callbacks = [*callbacks, At("on_train_batch_end", -1, None)]
        callbacks[-1].on_train_batch_end = lambda *args: after(guard, module.net)
    strategy = ModelParallelStrategy(ranks, 1) if sharded else DDPStrategy()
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
