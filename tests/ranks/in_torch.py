"""Plain PyTorch under DDP and FSDP2."""

import hashlib
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from lastgood.torch import Guard
from tests.ranks.data import batches
from tests.support import DEVICE


class Net(nn.Module):
    has_own_buffers = False

    def __init__(self, dropout):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)
        self.drop = nn.Dropout(dropout)
        self.bounds = nn.Parameter(torch.tensor([0, 1, 2, -torch.inf]), requires_grad=False)
        if self.has_own_buffers:
            self.register_buffer("order", torch.arange(5))

    def forward(self, x, gain, y):
        if self.has_own_buffers:
            self.order.copy_(self.order.roll(1 + dist.get_rank()))
        hidden = torch.sqrt((1 + self.norm(self.first(x)) ** 2) * gain)
        return (self.last(self.drop(hidden)) - y).square().mean()


def moments_of(optimizer):
    return [t for state in optimizer.state.values() for _, t in sorted(state.items())]


def digest(model, optimizer):
    """Of the weights and Adam's state, whole."""
    moments = moments_of(optimizer)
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


def train(engine, folder, plan, random=False, stop=None, after=None, lr=0.01, **options):
    """`random` adds dropout and shuffling. `after(guard, model)` is called after each step."""
    net = Net(0.3 * random).to(DEVICE)
    ddp = partial(nn.parallel.DistributedDataParallel, broadcast_buffers=not Net.has_own_buffers)
    model = shard(net) if engine == "fsdp" else ddp(net)
    optimizer, data = torch.optim.Adam(model.parameters(), lr), loader(plan, random)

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
