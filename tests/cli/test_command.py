"""The command's text, its bad input, and how it behaves as a process."""

import gzip
import os
import pickle
import pty
import random
import subprocess
import sys
from importlib import metadata

import pytest
import torch
from flax import serialization
from safetensors.torch import save_file

from lastgood.cli.main import main
from tests.cli.support import NAN, causal, save, weights
from tests.support import python

COMMAND = [sys.executable, "-m", "lastgood"]
WRITERS = {
    "zip": save,
    "legacy": lambda content, path: save(content, path, _use_new_zipfile_serialization=False),
    "safetensors": save_file,
    "msgpack": lambda content, path: path.write_bytes(
        serialization.to_bytes({name: tensor.numpy() for name, tensor in content.items()})
    ),
}


def test_the_text_for_a_folder(tmp_path, capsys, monkeypatch):
    save({"w": weights(), "mask": causal(), "step": 1}, tmp_path / "a.pt")
    save({"[red]\x1b[2J\nw": weights(put=NAN), "step": 2}, tmp_path / "b.pt")
    (tmp_path / "c.pt").touch()
    monkeypatch.chdir(tmp_path)
    assert main(["scan", "."]) == 1
    assert capsys.readouterr().out.splitlines() == [
        "finite      a.pt (torch, step 1, 2 tensors)",
        "  note      mask: 10 Inf in float32[5, 5], healthy: a mask",
        "corrupt     b.pt (torch, step 2, 1 tensor)",
        r"  bad       [red]\x1b[2J\nw: 1 NaN in float32[4, 3]",
        "unreadable  c.pt: it is empty",
        "3 checkpoints in .: 1 finite, 1 corrupt, 1 unreadable",
        "newest finite checkpoint: a.pt",
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "empty"),
        (b"<html>Not found</html>\n", "text"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (bytes(100), "zero bytes"),
        (gzip.compress(b"a", mtime=0), "compressed"),
        (pickle.dumps({"a": 1}), "plain pickle"),
        (b"\x89PNG\r\n\x1a\n" + bytes(50), "not a torch.save"),
        (b"\x81\xa1a\x01", "not a torch.save"),
    ],
)
def test_a_foreign_file_gets_one_line(content, cause, tmp_path, capsys):
    if content is not None:
        (tmp_path / "a").write_bytes(content)
    assert main(["scan", str(tmp_path / "a")]) == 2
    [line] = capsys.readouterr().out.splitlines()
    assert cause in line.partition(": ")[2]


@pytest.mark.parametrize("kind", WRITERS)
def test_no_prefix_of_a_file_passes_and_no_damage_raises(kind, scan, tmp_path):
    WRITERS[kind]({"w": weights(), "n": torch.arange(3)}, tmp_path / "whole")
    content, rng = (tmp_path / "whole").read_bytes(), random.Random(0)
    for length in range(0, len(content), 7):
        (tmp_path / f"cut-{length}").write_bytes(content[:length])
        changed = bytearray(content)
        changed[length] ^= 1 << rng.randrange(8)
        (tmp_path / f"flipped-{length}").write_bytes(changed)
    assert {c["status"] for c in scan(*tmp_path.glob("cut-*")).checkpoints} == {"unreadable"}
    flipped = list(tmp_path.glob("flipped-*"))
    assert len(scan(*flipped).checkpoints) == len(flipped)


def test_version_and_usage(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"lastgood {metadata.version('lastgood')}\n"
    assert main([]) == main(["scan"]) == 2
    assert "PATH" in capsys.readouterr().err


def test_json_may_come_before_the_subcommand(tmp_path, capsys):
    assert main(["--json", "scan", str(tmp_path)]) == 2
    assert '"format": 1' in capsys.readouterr().out


def test_the_start_is_light_and_a_scan_needs_no_framework(tmp_path):
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["torch", "jax", "flax", "safetensors", "msgpack"]))
        from lastgood.cli.main import main
        main(["--help"])
        assert not {"numpy", "rich"} & set(sys.modules)
        sys.exit(main(["scan", sys.argv[1]]))
    """
    for kind, write in WRITERS.items():
        write({"w": weights(put=NAN)}, tmp_path / kind)
    assert "4 corrupt" in python(code, tmp_path, returncode=1)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", WRITERS)
def test_memory_does_not_grow_with_the_file(kind, tmp_path):
    # Unlike ru_maxrss, this peak does not start from the parent's.
    code = """
        import re, sys
        from lastgood.cli.main import main
        for path in sys.argv[1:]:
            assert main(["scan", path]) == 0
            print(re.search(r"VmHWM.*", open("/proc/self/status").read())[0])
    """
    WRITERS[kind]({"w": weights()}, tmp_path / "small")
    WRITERS[kind]({f"w{i}": torch.ones(2**20) for i in range(32)}, tmp_path / "large")
    lines = python(code, tmp_path / "small", tmp_path / "large").splitlines()
    (tmp_path / "large").unlink()
    before, after = (int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
    assert after - before < 24 * 1024  # kB, for a file of 128 MB


def test_a_name_that_stdout_cannot_encode_is_escaped(tmp_path):
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([*COMMAND, "scan", tmp_path / "é"], capture_output=True, env=environment)
    assert done.stdout.endswith(b"\\xe9: it does not exist\n")


def test_a_closed_pipe_is_quiet(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, "scan", tmp_path], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_the_bar_goes_to_a_terminal_on_stderr(tmp_path):
    path = save({"w": weights()}, tmp_path / "[bold].pt")
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    done = subprocess.run(
        [*COMMAND, "scan", path], stdout=subprocess.PIPE, stderr=theirs, env=environment
    )
    os.close(theirs)
    shown = os.read(ours, 2**16)
    os.close(ours)
    assert b"1/1 [bold].pt" in shown
    assert done.stdout.decode() == f"finite      {path} (torch, 1 tensor)\n"
