"""A step that the ranks of a sharded model can only replay together."""

import pytest

import lastgood
from tests.support import python

CODE = """
import os, sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from lastgood.torch import Guard

def train(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=30), world_size=2, rank=rank)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    model = fully_shard(torch.nn.Linear(2, 2), mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters())

    def step(x):
        optimizer.zero_grad()
        loss = model(x.sqrt()).sum()
        dist.all_reduce(loss.detach().clone())  # as for a log
        loss.backward()
        optimizer.step()

    with Guard(f"{folder}/run", model, optimizer) as guard:
        guarded = guard.wrap(step)
        for value in (1.0, 1.0 - 2 * rank, 1.0):
            guarded(torch.full((4, 2), value))
    dist.barrier()
    os._exit(0)

torch.multiprocessing.start_processes(train, (sys.argv[1],), 2, start_method="fork")
"""


@pytest.mark.slow
def test_a_nan_that_a_rank_sends_to_the_others_ahead_of_backward_is_traced(tmp_path):
    python(CODE, tmp_path)
    (incident,) = lastgood.incidents(tmp_path / "run")
    assert (incident.action, incident.ranks, incident.origin.op) == ("skip", (1,), "sqrt")
