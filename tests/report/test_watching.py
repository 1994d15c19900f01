"""What a person who is not watching can learn: `status` on live runs and sweeps, and the log."""

import errno
import json
import logging
import os
import shutil
import subprocess
import sys
import time
import uuid

import fsspec
import jax.numpy as jnp
import pytest
import torch
from lightning.pytorch.loggers import Logger

import lastgood
from lastgood.flax import Guard as FlaxGuard
from lastgood.lightning import LastGood
from lastgood.torch import Guard
from tests.lightning.support import Module, fit
from tests.report.support import command, status
from tests.support import ROOT
from tests.torch.support import batches, pushed

TRAINING = """
import sys, torch
from lastgood.torch import Guard

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
with Guard(sys.argv[1], model, optimizer, every_n_train_steps=4) as guard:
    step = guard.wrap(lambda x: (model(x).sum().backward(), optimizer.step()))
    for _ in range(10):
        step(torch.ones(1))
    print("waiting", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A killed run's folder, what `status` had said while it lived, and what it had logged."""
    folder = tmp_path_factory.mktemp("killed")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", TRAINING, folder], text=True, **pipes) as child:
        try:
            assert child.stdout.readline() == "waiting\n"
            asking = [sys.executable, "-m", "lastgood", "status", "--json", "--check", folder]
            live = json.loads(subprocess.check_output(asking, cwd=ROOT))
        finally:
            child.kill()
        return folder, live, child.stderr.read()


def halt(folder):
    with pytest.raises(lastgood.TrainingHalted):
        pushed(folder, [1.0, -1.0], policy=lastgood.Policy.halt())


def test_a_live_run_and_the_same_once_it_is_killed(killed, capsys):
    folder, live, _ = killed
    assert (live["state"], live["alive"], live["steps"]) == ("open", True, 10)
    assert live["saved_at"] <= live["heard_at"] + 1 <= time.time() + 1
    code, dead = status(capsys, folder)
    assert (code, dead["state"], dead["alive"], dead["steps"]) == (0, "open", False, 10)
    code, text, _ = command(capsys, "status", "--check", folder)
    assert code == 3 and "Dead after 10 steps" in text and "heard of" in text


def test_check_fails_for_a_halt_and_not_for_an_end(tmp_path, capsys):
    halt(tmp_path / "halted")
    pushed(tmp_path / "ended", [1.0, -1.0, 1.0])
    assert [status(capsys, tmp_path / name, "--check")[0] for name in ("halted", "ended")] == [3, 0]
    code, found = status(capsys, tmp_path / "halted")
    assert (code, found["alive"]) == (0, False)


def test_only_the_newest_run_of_a_folder_is_alive(killed, tmp_path, capsys):
    shutil.copytree(killed[0], tmp_path / "a")
    (old,) = tmp_path.glob("a/run-*")
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with Guard(tmp_path / "a", model, optimizer) as guard:
        guard.wrap(lambda: (model.weight.sum().backward(), optimizer.step()))()
        assert [status(capsys, path)[1]["alive"] for path in (old, old.parent)] == [False, True]


def test_a_live_run_is_not_taken_for_dead_from_its_own_folder(tmp_path, capsys, monkeypatch):
    def scandir(path, real=os.scandir):
        if path == tmp_path / "a":
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path)

    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with Guard(tmp_path / "a", model, optimizer) as guard:
        step = guard.wrap(lambda x: ((model.weight * x).sum().backward(), optimizer.step()))
        step(1.0)
        step(float("nan"))  # which starts the journal
        (run,) = tmp_path.glob("a/run-*")
        (tmp_path / "current").symlink_to(run)
        code, linked = status(capsys, tmp_path / "current", "--check")
        assert (code, linked["alive"], linked["other_runs"]) == (0, True, [])
        assert status(capsys, tmp_path, "--check")[0] == 0
        with monkeypatch.context() as patched:
            patched.setattr(os, "scandir", scandir)
            code, alone = status(capsys, run, "--check")
        assert (code, alone["alive"]) == (0, None)


@pytest.mark.parametrize(("age", "alive"), [(5, True), (60, False), (-3600, None)])
def test_behind_a_url_the_lease_tells(age, alive, killed, capsys):
    url = f"memory://{uuid.uuid4().hex}"
    memory = fsspec.filesystem("memory")
    memory.put(f"{killed[0]}/", url, recursive=True)
    memory.pipe(f"{url}/.lock", json.dumps({"format": 1, "time": time.time() - age}).encode())
    code, found = status(capsys, url, "--check")
    assert (code, found["state"], found["alive"]) == (3 if alive is False else 0, "open", alive)


def test_a_sweep_has_a_row_for_each_run_and_the_troubled_come_first(killed, tmp_path, capsys):
    pushed(tmp_path / "a", [1.0])
    pushed(tmp_path / "b" / "seed [1]" / "lastgood", [1.0, -1.0, 1.0])
    shutil.copytree(killed[0], tmp_path / "c")
    halt(tmp_path / "d")
    (tmp_path / "data").mkdir()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    code, found = status(capsys, tmp_path)
    rows = [(run["state"], run["alive"], run["steps"], run["counts"]) for run in found["runs"]]
    assert code == 0 and rows == [
        ("halted", False, 2, {"halt": 1}),
        ("open", False, 10, {}),
        ("ended", False, 3, {"skip": 1}),
        ("ended", False, 1, {}),
    ]
    code, text, _ = command(capsys, "status", "--check", tmp_path)
    assert [line.split()[:2] for line in text.splitlines()[1:3]] == [["halted", "d"], ["dead", "c"]]
    assert code == 3 and text.endswith("4 runs: 1 halted, 1 dead, 2 ended\n")


def test_one_unreadable_run_does_not_hide_the_others(tmp_path, capsys):
    for name in "ab":
        pushed(tmp_path / name, [1.0])
    (manifest,) = tmp_path.glob("b/run-*/checkpoint-*/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    code, found = status(capsys, tmp_path)
    assert code == 1 and len(found["runs"]) == 2
    assert str(tmp_path / "b") in found["runs"][0]["run"]
    assert found["runs"][1]["state"] == "ended"


# The line at the start.


def announced(caplog):
    return [(r.levelname, r.getMessage()) for r in caplog.records if "lastgood guards" in r.msg]


def test_one_line_says_how_a_run_is_guarded(tmp_path, caplog):
    caplog.set_level(logging.INFO, "lastgood")
    pushed(tmp_path, [1.0] * 3)
    pushed(tmp_path, [1.0] * 5, diagnose=False, policy={"max_rollbacks": 0})
    (level, first), (_, second) = announced(caplog)
    assert level == "INFO" and f"saves in {tmp_path}, and has started afresh" in first
    assert "has resumed at step 3. Off: rollbacks (max_rollbacks=0);" in second
    assert "diagnosis (diagnose=False)" in second and "diagnosis" not in first


def test_that_line_shows_in_a_program_that_has_set_up_no_logging(killed):
    (line,) = [line for line in killed[2].splitlines() if line.startswith("lastgood guards")]
    assert line.endswith("All protections are on.")


def test_that_line_says_when_a_step_cannot_be_probed(tmp_path, caplog):
    caplog.set_level(logging.INFO, "lastgood")
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with Guard(tmp_path, model, optimizer) as guard:
        loss = model(torch.ones(1)).sum()
        guard.watch(loss)
        loss.backward()
        optimizer.step()
    ((_, line),) = announced(caplog)
    assert "Off: probes, so only an unmistakable collapse is rolled back" in line


# Gauges.


def test_the_gauges_of_a_pytorch_loop(tmp_path):
    model = torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def train_step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    with Guard(tmp_path, model, optimizer, every_n_train_steps=0) as guard:
        step = guard.wrap(train_step)
        for _ in range(7):
            step(torch.tensor([3.0, 4.0]))
        gauges = guard.counters
    assert gauges["lastgood/gradient_norm"] == pytest.approx(5 * 2**0.5)
    assert gauges["lastgood/weight_size"] == pytest.approx(2, 1e-3)
    assert gauges["lastgood/steps_since_checkpoint"] == 7
    assert guard.counters["lastgood/steps_since_checkpoint"] == 0


def test_the_gauges_of_a_flax_loop(tmp_path):
    state = {"params": jnp.ones((2, 2))}
    with FlaxGuard(tmp_path, every_n_train_steps=0) as guard:
        step = guard.wrap(lambda state, x: (state, x * 2))
        for _ in range(3):
            state, _ = step(state, jnp.float32(1))
        assert guard.counters["lastgood/weight_size"] == pytest.approx(2)
        assert guard.counters["lastgood/steps_since_checkpoint"] == 3


def test_lightnings_loggers_get_the_gauges_at_their_interval(tmp_path):
    class Recorder(Logger):
        name, version, rows = "recorder", 0, []

        def log_hyperparams(self, params):
            pass

        def log_metrics(self, metrics, step=None):
            self.rows.append(metrics)

    guard = LastGood(tmp_path, every_n_train_steps=0)
    fit(Module(), batches(9), guard, logger=Recorder(), log_every_n_steps=4)
    rows = [row for row in Recorder.rows if "lastgood/gradient_norm" in row]
    assert [row["lastgood/steps_since_checkpoint"] for row in rows][-2:] == [4, 8]
    assert all(row["lastgood/gradient_norm"] > 0 < row["lastgood/weight_size"] for row in rows)
