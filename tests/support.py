"""Helpers that need no framework."""

import json
import logging
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import lastgood

ROOT = Path(__file__).parent.parent
DEVICE = os.environ.get("TEST_DEVICE", "cpu")


def actions(folder):
    return [(incident.step, incident.action) for incident in lastgood.incidents(folder)]


def names(incident):
    return [tensor.name for tensor in incident.tensors]


def saved_steps(folder):
    """The attempt counts of the checkpoints on disk, in the order of their commits."""
    manifests = sorted(Path(folder).glob("run-*/checkpoint-*/manifest.json"))
    return [json.loads(path.read_text())["step"] for path in manifests]


def copy_live(folder, target):
    """What a kill would leave of a folder in which a background save may be moving files."""
    while True:
        try:
            return shutil.copytree(folder, target, ignore_dangling_symlinks=True)
        except shutil.Error as error:
            if not all("No such file" in cause for *_, cause in error.args[0]):
                raise
            shutil.rmtree(target)


def flip_a_bit(path):
    content = bytearray(Path(path).read_bytes())
    content[len(content) // 2] ^= 1
    Path(path).write_bytes(content)


def python(code, *args, returncode=0, cwd=ROOT):
    """Runs `code` in a new process, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=300)
    assert done.returncode == returncode, done.stderr[-3000:]
    return done.stdout + done.stderr


def unseen(**values):
    """State that the guard cannot reach, and so does not put back after a rerun."""
    hidden = logging.Filter()
    vars(hidden).update(values)
    return hidden
