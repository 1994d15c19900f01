"""Kills a run at random times, and checks that each resume has lost nothing.

python benchmarks/soak.py {torch,orbax} [--kills 200] [--folder FOLDER_OR_URL]

The run saves at every step, so most kills land in a save. Each of its weights equals its count of
steps. Every run is forked from this process, which has only imported the framework.
"""

import argparse
import itertools
import os
import random
import signal
import tempfile
import time
import traceback
from pathlib import Path

import lastgood

SIZE, OPTIONS = 500_000, {"every_n_train_steps": 1, "keep": 1}


def with_torch(folder):
    """Yields the step and the weights, first as restored and then after each step."""
    import torch

    from lastgood.torch import Guard

    yield
    model = torch.nn.ParameterList([torch.zeros(SIZE)])
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    guard = Guard(folder, model, optimizer, policy=lastgood.Policy(spikes=False), **OPTIONS)
    guard.restore()

    @guard.wrap
    def step():
        optimizer.zero_grad()
        (-model[0].sum()).backward()
        optimizer.step()

    while True:
        yield guard.step, model[0].detach().numpy()
        step()


def with_orbax(folder):
    import jax
    import numpy as np

    from lastgood.flax import Guard

    yield
    guard = Guard(folder, policy=lastgood.Policy(spikes=False), **OPTIONS)
    state = guard.restore({"params": jax.numpy.zeros(SIZE)})
    step = guard.wrap(jax.jit(lambda s: ({"params": s["params"] + 1}, 1.0), donate_argnums=0))
    while True:
        yield guard.step, np.array(state["params"])
        state, _ = step(state)


def debris(folder):
    runs = list(Path(folder).glob("run-*"))
    unfinished = (p for run in runs for p in run.iterdir() if p.is_dir())
    return [path for path in unfinished if not (path / "manifest.json").exists()]


def victim(run, folder, durable, report):
    """Reports each step that is known to be on disk: a save begins once the last has ended."""
    start, weights = next(run)
    assert start >= durable, f"resumed at step {start}, although step {durable} was saved"
    assert (weights == start).all(), f"the weights of step {start} are wrong"
    assert not debris(folder), f"debris is left: {debris(folder)}"
    for step, _ in run:
        os.write(report, f"{step - 1}\n".encode())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", choices=["torch", "orbax"])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--folder")
    given, rng = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as temp:
        folder, durable, torn = given.folder or temp, 0, 0
        run = {"torch": with_torch, "orbax": with_orbax}[given.store](folder)
        next(run)
        for kill in itertools.count():
            reading, writing = os.pipe()
            if not (pid := os.fork()):
                try:
                    victim(run, folder, durable, writing)
                except BaseException:
                    traceback.print_exc()
                os._exit(1)
            os.close(writing)
            with open(reading) as reports:
                first = reports.readline()
                time.sleep(rng.uniform(0, 0.4))
                os.kill(pid, signal.SIGKILL)
                if os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) != -signal.SIGKILL or not first:
                    raise SystemExit(f"The run after kill {kill} failed.")
                durable = int([first, *reports][-1])
            # The last run only checks the resume after the last kill.
            if kill == given.kills:
                break
            torn += bool(debris(folder))
    print(f"{given.store}: {kill} kills, {torn} in mid-save, {durable} steps, nothing lost")


main()
