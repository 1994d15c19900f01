"""Real processes on loopback, for each engine. Every launch is under a time-out."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

import lastgood
from tests.support import DEVICE, ROOT, actions, python, saved_steps

pytestmark = pytest.mark.slow

TORCH, LIGHTNING = ["ddp", "fsdp"], ["lightning_ddp", "model_parallel"]
LIGHTNING += ["lightning_fsdp"] * (DEVICE == "cuda")  # it refuses to run on a CPU
JAX = ["sharding", "shard_map", "pmap"]
SCENES = ["skip", "rollback", "probe", "halt", "exact", "collectives"]
SAVES = ["damage", "failing_save", "sigterm"]
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def launch(engine, folder, scenes, ranks=2):
    """Returns the exit status. As a job's launcher does, it ends all once one rank has died."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    scenes = ["-m", "tests.ranks.scenes", engine, folder, *scenes]
    env = (
        os.environ
        | LOOPBACK
        | {"JAX_NUM_CPU_DEVICES": "2", "MASTER_PORT": port, "WORLD_SIZE": str(ranks)}
    )
    jobs = [(scenes, env | {"RANK": str(r), "LOCAL_RANK": str(r)}) for r in range(ranks)]
    if engine in TORCH:
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
        address = ["--master-addr", "127.0.0.1", "--master-port", port, "--local-addr", "127.0.0.1"]
        jobs = [([*torchrun, *address, *scenes], env)]
    with open(folder / "output", "w") as output:
        options = {"cwd": ROOT, "stdout": output, "stderr": output, "start_new_session": True}
        started = [subprocess.Popen([sys.executable, *job], env=e, **options) for job, e in jobs]
    deadline = time.monotonic() + 240
    try:
        while None in (codes := [process.poll() for process in started]) and not any(codes):
            assert time.monotonic() < deadline, (
                f"It hangs.\n{(folder / 'output').read_text()[-5000:]}"
            )
            time.sleep(0.1)
        return next(filter(None, codes), 0)
    finally:
        for process in started:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(5 if engine in TORCH else 0)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def results(folder, scene, ranks=2):
    paths = [folder / f"{scene}-{rank}.json" for rank in range(ranks)]
    assert all(path.exists() for path in paths), (folder / "output").read_text()[-5000:]
    return [json.loads(path.read_text()) for path in paths]


def agreed(folder, scene, ranks=2):
    first, *others = (found["result"] for found in results(folder, scene, ranks))
    assert others == [first] * (ranks - 1)
    return first


def said(folder, scene, text):
    return [line for line in results(folder, scene)[0]["said"] if text in line]


def check_skip(engine, folder):
    guarded, clean = agreed(folder, "skip")
    assert guarded == clean
    assert actions(folder / "skip") == [(2, "skip"), (5, "skip")]
    forward, backward = lastgood.incidents(folder / "skip")
    assert (forward.ranks, forward.origin.phase, forward.origin.rows) == ((1,), "input", (2,)) or (
        engine in ("pmap", "lightning_fsdp") and forward.ranks == (1,)
    )
    assert "It began on rank 1." in said(folder, "skip", "step 2")[0]
    if engine in ("pmap", "lightning_fsdp"):
        assert ("global arrays" if engine == "pmap" else "FSDPStrategy") in backward.diagnosis
        return
    assert backward.ranks == (1,)
    assert backward.origin.rows == (None if engine in ("fsdp", "model_parallel") else (3,))
    if engine != "shard_map":
        assert (backward.origin.phase, backward.origin.op[:4]) == ("backward", "sqrt")
        assert "sqrt(" in backward.origin.source


def check_rollback_and_halt(folder):
    resumed, fresh = agreed(folder, "rollback")
    assert resumed != fresh
    for run, step in (("rollback", 2), ("rollback-fresh", 0)):
        last = lastgood.incidents(folder / run)[-1]
        assert (last.step, last.action, last.restored_step) == (9, "rollback", step)
    (message, path), (_, theirs) = (found["result"] for found in results(folder, "halt"))
    assert path == theirs == lastgood.latest(folder / "halt")
    assert "on rank 1" in message
    assert actions(folder / "halt") == [(2, "halt")]


def check_probes(engine, folder):
    probed, unprobed, _ = agreed(folder, "probe")
    assert (probed, actions(folder / "probe-harder")) == (unprobed, [])
    assert not said(folder, "probe", "could not be run again")
    if engine != "lightning_fsdp":
        assert any("the weights of step" in i.reason for i in lastgood.incidents(folder / "probe"))


def check_faults(engine, folder):
    resumed, whole = agreed(folder, "damage")
    assert resumed == whole
    assert len(said(folder, "damage", "damaged")) == 1
    assert len(said(folder, "failing_save", "No space left")) == 1
    assert saved_steps(folder / "failing_save") == [4, 5]
    assert saved_steps(folder / "sigterm") == [11 if engine in JAX[:2] else 4]
    assert agreed(folder, "sigterm") == lastgood.latest(folder / "sigterm")


def check_state_by_rank(engine, folder, scenes):
    if "own_state" in scenes:
        first, second = (found["result"] for found in results(folder, "own_state"))
        assert first[3][1] != second[3][1]
        compared = 2 if engine in LIGHTNING else 3  # only a loop has an `extra`
        for seen in (first, second):
            assert [step[:compared] for step in seen[4:]] == [step[:compared] for step in seen[:4]]
    if "zero" in scenes:
        plain, sharded, _ = agreed(folder, "zero")
        assert sharded == plain
        assert actions(folder / "zero" / "zero")[-1] == (9, "rollback")


def check_resume_and_own_saves(engine, folder):
    resumed, whole = agreed(folder, "exact")
    assert resumed == whole
    assert not results(folder, "exact")[0]["said"]
    if engine in LIGHTNING:
        assert "epoch=0-step=3.ckpt" not in agreed(folder, "trainer_saves")
        assert "epoch=0-step=2.ckpt" in agreed(folder, "trainer_saves")
        assert actions(folder / "trainer_saves")[0] == (2, "refuse_save")
    else:
        assert results(folder, "lone_save")[0]["result"] == [[None, False]] * 2


@pytest.mark.parametrize("engine", TORCH + LIGHTNING + JAX)
def test_two_ranks_act_as_one_and_resume_after_a_kill(engine, tmp_path):
    """One test for each engine, since starting the processes takes most of the time."""
    own = "trainer_saves" if engine in LIGHTNING else "lone_save"
    # These two save as another engine does.
    more = [] if engine in ("shard_map", "lightning_ddp") else SAVES
    by_rank = [] if engine in JAX else ["own_state"] + ["zero"] * engine.endswith("ddp")
    assert (
        launch(engine, tmp_path, [*SCENES, *more, own, *by_rank, "odd_name", "two_steps", "kill"])
        != 0
    )
    check_skip(engine, tmp_path)
    check_rollback_and_halt(tmp_path)
    check_probes(engine, tmp_path)
    check_resume_and_own_saves(engine, tmp_path)
    check_state_by_rank(engine, tmp_path, by_rank)
    assert len(set(agreed(tmp_path, "odd_name"))) == 1
    if more:
        check_faults(engine, tmp_path)
    assert agreed(tmp_path, "collectives") == (2 if engine in JAX[:2] else 20)

    before = agreed(tmp_path, "two_steps")
    assert saved_steps(tmp_path / "kill") == [2]
    ranks = 4 if engine in ("fsdp", "sharding") else 2
    assert launch(engine, tmp_path, ["revive"], ranks) == 0, (tmp_path / "output").read_text()
    assert agreed(tmp_path, "revive", ranks) == [before, [3, 4, 5, 6]]
    assert actions(tmp_path / "kill") == [(3, "skip")]
    assert not list(tmp_path.glob("kill/*/.checkpoint-*"))


def test_under_ddp_spawn_the_parent_gets_the_reason_and_the_path(tmp_path, monkeypatch):
    code = """
        import sys, lastgood
        from lastgood.lightning import LastGood
        from tests.lightning.support import trainer
        from tests.ranks.in_lightning import Module

        guard = LastGood(sys.argv[1], policy=lastgood.Policy(1, max_rollbacks=1), resume=True)
        options = {"strategy": "ddp_spawn", "devices": 2, "use_distributed_sampler": False}
        options["accelerator"] = "cpu"
        try:
            trainer(guard, **options).fit(Module(plan=".n..zz.zz."))
        except Exception as error:
            print("PARENT", error)
            trainer(guard, **options).fit(Module(plan="." * 11))
    """
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    message = python(code, tmp_path).partition("PARENT")[2]
    assert "Training halted at step 8" in message
    assert str(tmp_path / "run-0001-") in message
    assert [action for _, action in actions(tmp_path)] == ["skip"] * 2 + [
        "rollback",
        "skip",
        "halt",
    ]
    assert Path(lastgood.latest(tmp_path)).parent.name.endswith("step-11")


@pytest.mark.parametrize("engine", ["ddp", "lightning_ddp"])
def test_nan_that_raises_is_skipped_by_all_ranks_or_stepped_over_by_a_resume(engine, tmp_path):
    assert launch(engine, tmp_path, ["raising"]) != 0
    guarded, clean = agreed(tmp_path, "raising")
    assert guarded == clean
    assert actions(tmp_path / "raising-all") == [(2, "skip")]
    (incident,) = lastgood.incidents(tmp_path / "raising")
    assert (incident.step, incident.ranks, incident.origin.rows) == (2, (1,), (2,))

    assert launch(engine, tmp_path, ["past_the_error", "deaths"]) == 0
    starts, guarded, clean = agreed(tmp_path, "deaths")
    assert (starts, guarded) == (3, clean)
    (incident,) = lastgood.incidents(tmp_path / "deaths")
    assert (incident.step, incident.ranks, incident.origin.rows) == (4, (1,), (2,))
    resumed, clean = agreed(tmp_path, "past_the_error")
    assert resumed == clean


def test_a_join_a_fork_and_a_late_death_hang_no_rank(tmp_path):
    scenes = ["no_interface", "forked_child", "join", "timeout", "late_death"]
    assert launch("ddp", tmp_path, scenes) == 0
    assert "Set GLOO_SOCKET_IFNAME" in agreed(tmp_path, "no_interface")
    assert agreed(tmp_path, "forked_child")[1] == [-signal.SIGTERM] * 2
    even, uneven = agreed(tmp_path, "join")
    assert (even, "uneven inputs under DDP's join()" in uneven) == ("ended", True)
    assert saved_steps(tmp_path / "join" / "even") == saved_steps(tmp_path / "join" / "uneven")
    assert saved_steps(tmp_path / "join" / "even") == [3]
    assert agreed(tmp_path, "timeout") == [777, 777]
    assert saved_steps(tmp_path / "late_death") == [3]


def test_a_forked_child_of_a_lightning_rank_ends_at_sigterm(tmp_path):
    assert launch("lightning_ddp", tmp_path, ["forked_child"]) == 0
    assert agreed(tmp_path, "forked_child")[1] == [-signal.SIGTERM] * 2


@pytest.mark.parametrize("receivers", ["0", "01"])
def test_sigterm_under_lightnings_own_launcher_stops_all_at_one_step(receivers, tmp_path):
    command = [sys.executable, "-m", "tests.ranks.launched", tmp_path, receivers]
    # The pipes stay open until the rank that Lightning started has ended too.
    done = subprocess.run(
        command, env=os.environ | LOOPBACK, cwd=ROOT, capture_output=True, text=True, timeout=240
    )
    endings = [path.read_text() for path in sorted(tmp_path.glob("ending-*"))]
    assert endings == ["SIGTERMException"] * 2, done.stderr[-3000:]
    assert saved_steps(tmp_path) == [6]
