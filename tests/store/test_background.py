"""Periodic saves leave training alone, and two runs never share a folder."""

import os
import signal
import subprocess
import sys
import threading

import jax
import pytest
import torch

import lastgood
from lastgood import flax as with_flax
from lastgood.torch import Guard
from tests.flax.support import line, line_step
from tests.run.support import in_flax, in_lightning, in_torch
from tests.support import ROOT, python, saved_steps


@pytest.fixture
def stalled(monkeypatch):
    """Holds the background saves up at their first call, until it is set."""
    go, real = threading.Event(), os.mkdir

    def mkdir(*args, **kwargs):
        if threading.current_thread().name == "lastgood-save":
            assert go.wait(60)
        real(*args, **kwargs)

    monkeypatch.setattr(os, "mkdir", mkdir)
    return go


def test_torch_trains_on_while_a_consistent_copy_is_saved(tmp_path, stalled):
    model = torch.nn.ParameterDict({"a": torch.zeros(9)})
    model["tied"], notes = model["a"], {"seen": []}
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=1e-30)

    def step():
        optimizer.zero_grad()
        (-model["a"].sum()).backward()
        optimizer.step()
        notes["seen"].append(1)

    with Guard(tmp_path, model, optimizer, extra={"notes": notes}, every_n_train_steps=5) as guard:
        for _ in range(9):
            guard.wrap(step)()
        assert saved_steps(tmp_path) == []
        stalled.set()
        saved = torch.load(lastgood.latest(tmp_path))
    assert (saved["model"]["a"][0], len(saved["extra"]["notes"]["seen"])) == (5, 5)
    assert saved["model"]["a"].data_ptr() == saved["model"]["tied"].data_ptr()


def test_flax_trains_on_and_donates_while_a_consistent_copy_is_saved(tmp_path, stalled):
    with with_flax.Guard(tmp_path, every_n_train_steps=5) as guard:
        step, state = guard.wrap(jax.jit(line_step, donate_argnums=0)), line(0.0)
        for _ in range(9):
            state, _ = step(state, 1.0)
        assert saved_steps(tmp_path) == []
        stalled.set()
        assert (guard.restore(line())["params"][0], guard.step) == (5, 5)


@pytest.mark.slow
def test_a_save_that_is_under_way_outlasts_a_program_that_never_closes_its_guard(tmp_path):
    code = """
        import sys
        from tests.flax.support import Guard, line, line_step
        Guard(sys.argv[1], every_n_train_steps=1).wrap(line_step)(line(), 1.0)
    """
    python(code, tmp_path)
    assert saved_steps(tmp_path) == [1]


@pytest.mark.parametrize("run", [in_torch, in_lightning, in_flax])
def test_a_second_guard_in_the_process_is_refused_until_the_first_is_closed_or_gone(run, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    with with_flax.Guard(tmp_path), pytest.raises(RuntimeError, match="in use by another guard"):
        run(tmp_path / "link", [1.0])
    with_flax.Guard(tmp_path)
    assert run(tmp_path, [1.0]) == 1


def test_a_halt_frees_the_folder_of_a_guard_that_is_never_closed(tmp_path):
    guard = with_flax.Guard(tmp_path, policy=lastgood.Policy.halt())
    with pytest.raises(lastgood.TrainingHalted):
        guard.wrap(line_step)(line(), float("nan"))
    with with_flax.Guard(tmp_path) as successor:
        assert (successor.restore(line(0.0))["params"][0], successor.step) == (1, 1)


@pytest.mark.slow
def test_a_live_run_keeps_others_out_and_a_dead_one_does_not_even_by_its_workers(tmp_path):
    code = """if True:
        import os, sys, time, torch
        from lastgood.torch import Guard
        model = torch.nn.Linear(1, 1)
        guard = Guard(sys.argv[1], model, torch.optim.SGD(model.parameters()))
        if worker := os.fork():
            print(worker, flush=True)
        time.sleep(120)
    """
    command = [sys.executable, "-c", code, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as other:
        worker = int(other.stdout.readline())
        try:
            with pytest.raises(RuntimeError, match="in use by another live run"):
                in_torch(tmp_path, [1.0])
            other.kill()
            other.wait()
            assert in_torch(tmp_path, [1.0]) == 1
        finally:
            other.kill()
            os.kill(worker, signal.SIGKILL)
