"""A Trainer under DDP and FSDP2, in two real processes on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import lastgood
from tests.support import ROOT, actions, saved_steps
from tests.torch.support import is_finite
from tests.transformers.support import Tiny
from tests.versions import needs

pytestmark = pytest.mark.slow


def launch(module, folder):
    """Returns the finished launcher, and the results on which both ranks agree."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", port, "--local-addr", "127.0.0.1"]
    done = subprocess.run(
        [*command, "-m", f"tests.transformers.{module}", folder],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=400,
    )
    results = [json.loads(path.read_text()) for path in folder.glob("result-*")]
    assert len(results) == 2, done.stderr[-6000:]
    assert results[0] == results[1]
    return done, results[0]


def test_two_ranks_act_as_one(tmp_path):
    done, found = launch("ranks", tmp_path)
    assert found["healthy"] == found["unguarded"]
    assert found["skip"] == found["from the Trainer's"] == found["halt"] == found["sigterm"]

    assert found["synced"] == found["synced again"]
    assert found["buffers"] == [3, 6]
    assert len(list(Path(lastgood.latest(tmp_path / "own" / "run")).glob("notes-*"))) == 2

    (skip,) = lastgood.incidents(tmp_path / "skip" / "run")
    assert (skip.step, skip.action, skip.ranks, skip.origin.op) == (2, "skip", (1,), "sqrt")
    assert skip.origin.samples == (9,)
    assert actions(tmp_path / "halt" / "run") == [(2, "halt")]
    assert actions(tmp_path / "rollback" / "run") == [(2, "rollback")]
    assert actions(tmp_path / "refusal" / "run")[0] == (2, "refuse_save")
    assert not (tmp_path / "refusal" / "out" / "checkpoint-3").exists()
    (spike,) = lastgood.incidents(tmp_path / "spike" / "run")
    assert (spike.step, spike.action) == (20, "skip")
    assert "so the batch is the cause" in spike.reason

    assert done.returncode != 0
    assert saved_steps(tmp_path / "alone" / "run")[-1] == 3
    assert is_finite(Tiny.from_pretrained(lastgood.latest(tmp_path / "alone" / "run")).state_dict())


@needs("torch>=2.7")  # for FSDP2 on a CPU
def test_fsdp2_is_guarded_however_the_model_was_sharded(tmp_path):
    done, results = launch("sharded_ranks", tmp_path)
    assert done.returncode == 0 and {"SHARDED_STATE_DICT", "FULL_STATE_DICT"} < results.keys()
    for way, found in results.items():
        folder = tmp_path / way
        assert found["healthy"] == found["unguarded"] != found["skip"], way
        assert found["skip"] == found["halt"] == found.get("from the Trainer's", found["skip"]), way
        (skip,) = lastgood.incidents(folder / "skip" / "run")
        step = 5 if way == "accelerate" else 2  # its wrapped calls are micro-batches
        assert (skip.step, skip.action, skip.ranks, skip.origin.op) == (step, "skip", (1,), "sqrt")
        assert actions(folder / "rollback" / "run") == [(step, "rollback")]
        if way != "accelerate":
            assert found["crashed"] == found["healthy"] == found.get("no guard", found["healthy"])
            assert lastgood.incidents(folder / "restart" / "run")[0].action == "rollback"
    assert list(tmp_path.glob("SHARDED*/skip/run/*/*/*/optimizer_0/__1_0.distcp"))
    if "on load" in results:
        assert is_finite(
            Tiny.from_pretrained(lastgood.latest(tmp_path / "on load/skip/run")).state_dict()
        )
