"""What each rank's process runs: python -m tests.ranks.scenes ENGINE FOLDER SCENE...

Each scene's result goes into a file, for the tests to judge.
"""

import faulthandler
import importlib
import json
import logging
import math
import multiprocessing
import os
import shutil
import signal
import sys
import time
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import lastgood
from lastgood.storage import atomic
from tests.ranks import data
from tests.support import DEVICE, flip_a_bit

ENGINE, ROOT = sys.argv[1], Path(sys.argv[2])
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
JAX = ENGINE in ("sharding", "shard_map", "pmap")
SHARDED = ENGINE in ("fsdp", "model_parallel", "lightning_fsdp", "sharding")

if JAX:
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
    jax.distributed.initialize(
        address,
        RANKS,
        RANK,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    from tests.ranks import in_flax

    train = partial(in_flax.train, ENGINE)
    barrier = partial(jax.experimental.multihost_utils.sync_global_devices, "scene")
else:
    import torch
    import torch.distributed as dist

    from lastgood.torch import Guard

    if DEVICE == "cuda":
        torch.cuda.set_device(0)
        torch.cuda.init()
    dist.init_process_group("gloo", timeout=timedelta(seconds=777))
    setting = "in_torch" if ENGINE in ("ddp", "fsdp") else "in_lightning"
    train = partial(importlib.import_module(f"tests.ranks.{setting}").train, ENGINE)
    barrier = dist.barrier


def skip(folder):
    return train(folder, "..n..z.."), train(f"{folder}-clean", "..-..-..")


def rollback(folder):
    """After a restart, so that the way back is a checkpoint. Then to a snapshot."""
    plan = "...." + "z" * 6 + "."
    train(folder, plan, stop=4, every_n_train_steps=2)
    return train(folder, plan, diagnose=False), train(f"{folder}-fresh", plan, diagnose=False)


def probe(folder):
    """Harder data, which probes show to be no collapse. Then a rate that is far too high."""
    plan = "." * 60 + "h" * 30
    off = lastgood.Policy(spikes=False)
    harder = train(f"{folder}-harder", plan), train(f"{folder}-off", plan, policy=off)
    return *harder, train(folder, "." * 110, lr=10.0)


def halt(folder):
    try:
        train(folder, "..n", policy=lastgood.Policy.halt())
    except lastgood.TrainingHalted as error:
        return str(error), error.checkpoint


def exact(folder):
    train(folder, "." * 9, random=True, stop=4)
    return train(folder, "." * 9, random=True), train(f"{folder}-whole", "." * 9, random=True)


def damage(folder):
    train(folder, ".....", stop=4, every_n_train_steps=2)
    if RANK == 0:
        files = [p for p in Path(lastgood.latest(folder)).parent.rglob("*") if p.is_file()]
        own = [p for p in files if "__1_" in p.name or "process_1/d/" in str(p)]
        flip_a_bit(max(own or files, key=os.path.getsize))
    barrier()
    return train(folder, "....."), train(f"{folder}-whole", ".....")


def failing_save(folder):
    """The last rank that writes cannot make its files durable."""
    real, writer = atomic.sync, (RANKS - 1 if SHARDED else 0) == RANK

    def sync(path):
        if writer and "step-2" in str(path) and path.is_file():
            raise OSError(28, "No space left on device")
        real(path)

    with mock.patch.object(atomic, "sync", sync):
        return train(folder, ".....", every_n_train_steps=2)


def lone_save(folder):
    saved = []

    def after(guard, state):
        if RANK == 0:
            good = state if JAX else state.state_dict()
            bad = {"x": jax.numpy.nan if JAX else torch.tensor([torch.nan])}
            save = guard.protect((lambda *args: None) if JAX else torch.save)
            saved.append([save(content, f"{folder}.pt") for content in (good, bad)])

    with mock.patch("lastgood.runtime.gate._BARRIER_TIMEOUT_S", 0.5):
        train(folder, "..", after=after)
    return saved


def trainer_saves(folder):
    """Rank 1 alone holds a NaN when the Trainer is about to save."""
    from lightning.pytorch.callbacks import ModelCheckpoint

    def after(guard, net):
        if RANK == 1 and guard.step == 3:
            # FSDPStrategy saves the weights of all ranks, but only rank 0's buffers.
            spoilt = net.last.weight if ENGINE == "lightning_fsdp" else net.norm.running_var
            spoilt.data[0] = torch.nan

    saver = ModelCheckpoint(f"{folder}-own", every_n_train_steps=1, save_top_k=-1)
    train(folder, "....", after=after, callbacks=[saver])
    return sorted(path.name for path in Path(f"{folder}-own").iterdir())


def sigterm(folder):
    def after(guard, state):
        if RANK == 1 and guard.step == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    try:
        train(folder, "." * 30, after=after)
    except SystemExit:
        return lastgood.latest(folder)


def collectives(folder):
    """How many the guard makes over 20 healthy steps."""
    seen = []
    module, names = (
        (sys.modules["lastgood.flax.distributed"], ["process_allgather"])
        if JAX
        else (dist, ["all_reduce", "all_gather_object"])
    )
    spies = {name: mock.Mock(wraps=getattr(module, name)) for name in names}
    with mock.patch.multiple(module, **spies):
        train(
            folder,
            "." * 23,
            after=lambda *_: seen.append(sum(s.call_count for s in spies.values())),
        )
    return seen[22] - seen[2]


def kill(folder):
    """Rank 1 dies while the checkpoint of step 4 is being written."""
    real = atomic.sync
    (ROOT / f"pid-{RANK}").write_text(str(os.getpid()))

    def sync(path):
        if "step-4" in str(path) and path.is_file() and (1 if SHARDED else 0) == RANK:
            for rank in sorted({1, RANK}, reverse=True):
                os.kill(int((ROOT / f"pid-{rank}").read_text()), signal.SIGKILL)
        real(path)

    with mock.patch.object(atomic, "sync", sync):
        train(folder, "." * 9, every_n_train_steps=2)


def revive(folder):
    steps = []
    first = train(ROOT / "kill", "...n..", stop=2)
    train(ROOT / "kill", "...n..", after=lambda guard, _: steps.append(guard.step))
    return first, steps


def raising(folder):
    """Rank 1 meets NaN in a check that raises: first with every rank, then alone."""
    from tests.ranks.in_torch import Net

    forward = Net.forward

    def checked(net, x, gain, y):
        loss = forward(net, x, gain, y)
        torch.distributions.Normal(loss, 1.0)
        return loss

    def nan_for_all(plan, rank):
        return data.batches(plan, 1)

    with mock.patch.object(Net, "forward", checked):
        with mock.patch("tests.ranks.in_torch.batches", nan_for_all):
            together = train(f"{folder}-all", "..n.."), train(f"{folder}-clean", "..-..")
        (ROOT / f"raising-{RANK}.json").write_text(json.dumps({"result": together}))
        with mock.patch("lastgood.torch.step.step_guard._ERROR_TIMEOUT_S", 1.0):
            train(folder, "..n..")


def past_the_error(folder):
    return train(ROOT / "raising", "..n.."), train(folder, "..-..")


def deaths(folder):
    """Rank 1's kernel dies of NaN. A death is a copy of the folder, from which all start again."""
    from tests.ranks.in_torch import Net

    forward, remains = Net.forward, Path(f"{folder}-remains")

    def deadly(net, x, gain, y):
        loss = forward(net, x, gain, y)
        if math.isnan(loss.item()) and not remains.exists():
            shutil.copytree(folder, remains)
        return loss

    for start in range(1, 9):
        with mock.patch.object(Net, "forward", deadly):
            weights = train(folder, "....n..")
        barrier()
        if not remains.exists():
            return start, weights, train(f"{folder}-clean", "....-..")
        barrier()
        if RANK == 0:
            shutil.rmtree(folder)
            remains.rename(folder)
        barrier()


def no_interface(folder):
    with mock.patch.dict(os.environ, {"GLOO_SOCKET_IFNAME": "absent0"}):
        try:
            train(folder, ".")
        except RuntimeError as error:
            return str(error)


def forked_child(folder):
    """The exit codes of children that are terminated."""
    codes = []

    def after(guard, state):
        context = multiprocessing.get_context("fork")
        started = context.Event()
        child = context.Process(target=lambda: (started.set(), time.sleep(99)))
        child.start()
        started.wait()
        child.terminate()
        child.join()
        codes.append(child.exitcode)

    return train(folder, "..", after=after), codes


def join(folder):
    """DDP's `join`, first with even inputs, and then with two more batches on rank 1."""
    endings = []
    for name, count in (("even", 3), ("uneven", 3 + 2 * RANK)):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        def step(model=model, optimizer=optimizer):
            model(torch.ones(3)).sum().backward()
            optimizer.step()

        try:
            with Guard(folder / name, model, optimizer) as guard, model.join():
                for _ in range(count):
                    guard.wrap(step)()
            endings.append("ended")
        except RuntimeError as error:
            endings.append(str(error))
    return endings


def timeout(folder):
    """That of each process group, the guard's among them, in seconds."""
    train(folder, ".")
    groups = dist.distributed_c10d._world.pg_map
    return [g._get_backend(torch.device("cpu")).options._timeout.total_seconds() for g in groups]


def late_death(folder):
    """Rank 1 dies after the last step. It leaves with 0, or the launcher would end the other."""

    def after(guard, state):
        if RANK == 1 and guard.step == 3:
            os._exit(0)

    train(folder, "...", after=after)
    os._exit(0)


def odd_name(folder):
    odd = folder / "layers=[64,64]"
    train(odd, "." * 4, stop=2)
    return train(odd, "." * 4), train(folder / "whole", "." * 4)


def own_state(folder):
    """Each rank's own buffers and `extra`, at the end of a run and as its resume begins."""
    seen = []

    def after(guard, net):
        seen.append([net.norm.running_mean.tolist(), net.order.tolist(), place["offset"]])
        place["offset"] += 1

    for name, stop in (("whole", None), ("resumed", 2), ("resumed", None)):
        place = {"offset": 100 * RANK}
        extra = {"extra": {"place": place}} if ENGINE in ("ddp", "fsdp") else {}
        with mock.patch("tests.ranks.in_torch.Net.has_own_buffers", True):
            train(folder / name, "....", stop=stop, after=after, **extra)
    return seen


def zero(folder):
    """Adam's state is sharded: a skip, a resume, and rollbacks to a snapshot and a checkpoint."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    real, plan = torch.optim.Adam, "..n." + "z" * 6 + ".."

    def sharded(weights, lr):
        return ZeroRedundancyOptimizer(weights, real, lr=lr)

    def runs(name):
        """A back-off rounds differently under an optimizer that wraps another."""
        options = {"diagnose": False, "policy": lastgood.Policy(lr_factor=1.0)}
        train(folder / f"{name}-resumed", plan, stop=4, every_n_train_steps=2, **options)
        resumed = train(folder / f"{name}-resumed", plan, **options)
        return resumed, train(folder / name, plan, **options)

    with mock.patch("tests.ranks.in_torch.moments_of", lambda optimizer: []):
        plain = runs("plain")
        with mock.patch.object(torch.optim, "Adam", sharded):
            train(folder / "slower", plan, stop=2)
            return plain, runs("zero"), train(folder / "slower", plan, diagnose=False)


def two_steps(folder):
    return train(folder, "..")


class Said(logging.Handler):
    def emit(self, record):
        said.append(record.getMessage())


logging.getLogger("lastgood").addHandler(Said(logging.WARNING))
for scene in sys.argv[3:]:
    said = []
    faulthandler.dump_traceback_later(150, exit=True)
    result = globals()[scene](ROOT / scene)
    (ROOT / f"{scene}-{RANK}.json").write_text(json.dumps({"result": result, "said": said}))
    barrier()
if not JAX:
    dist.destroy_process_group()
    # A device mesh keeps gloo's threads alive, and one that frees a tensor while Python exits
    # aborts the process (PyTorch issue 190489).
    os._exit(0)
