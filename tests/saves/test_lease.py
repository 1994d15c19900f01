"""A job that has lost its lease changes nothing more, and no conflict ends in an overwrite."""

import errno
import json
import math
import threading

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import lastgood
from lastgood.storage import lock, runs
from lastgood.storage.folder import RemoteFolder
from tests.saves.support import ahead_of
from tests.torch.support import linear_guard

STORE = fsspec.filesystem("memory")


@pytest.mark.parametrize("successor", ["lives", "has ended"])
def test_a_job_that_was_taken_over_writes_and_deletes_nothing(successor, url, tmp_path):
    guard, step = linear_guard(url, every_n_train_steps=1, keep=1)
    with pytest.raises(OSError, match="another run has taken over"), guard:
        for _ in range(3):
            step()
        lastgood.latest(url)  # waits for the save
        STORE.pipe(f"{url}/.lock", json.dumps({"token": "successor"}).encode())
        if successor == "has ended":
            STORE.rm(f"{url}/.lock")
        before = STORE.cat(STORE.find(url))
        for value in (1.0, math.nan, 1.0, 1.0):
            step(value)
        with pytest.raises(lastgood.FolderInUse):
            guard.protect(torch.save)({}, tmp_path / "own.pt")
    assert (STORE.cat(STORE.find(url)), list(tmp_path.iterdir())) == (before, [])


@pytest.fixture
def asleep(url, monkeypatch):
    """A lease whose holder has been silent for long enough to be taken for dead."""
    monkeypatch.setattr(lock.Lease, "_keep", lambda _: None)
    monkeypatch.setattr(lock, "BEAT", 0.01)
    held = lock.Lease(runs.locate(url))
    threading.Event().wait(0.03)
    return held


def test_a_holder_that_wakes_goes_on_if_nobody_has_come(asleep, url):
    asleep.require()
    asleep.end()
    assert STORE.find(url) == []


def test_a_renewal_that_arrives_late_does_not_win_the_folder_back(asleep, url):
    late = STORE.cat(f"{url}/.lock")
    successor = lock.Lease(runs.locate(url))
    STORE.pipe(f"{url}/.lock", late)
    with pytest.raises(OSError, match="taken over"):
        asleep.require()
    asleep.end()
    successor.require()
    successor.end()
    assert STORE.find(url) == []


@pytest.mark.parametrize("code", [errno.EIO, errno.EBUSY, errno.ETIMEDOUT])
def test_a_conflict_is_tried_again_and_never_answered_by_overwriting(code, url, monkeypatch):
    real, modes = MemoryFileSystem.pipe_file, []

    def pipe_file(system, path, value, mode="overwrite"):
        modes.append(mode)
        if len(modes) < 3:
            raise OSError(code, "A conflicting conditional operation is in progress.")
        real(system, path, b"the rival's")
        raise FileExistsError(path)

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", pipe_file)
    assert not RemoteFolder(url).create(".lock", b"ours")
    assert (modes, STORE.cat(f"{url}/.lock")) == (["create"] * 3, b"the rival's")


def test_a_store_that_says_it_has_no_conditional_writes_is_used_without(url, monkeypatch):
    requests = []

    def refuse_the_first(path):
        requests.append(path)
        if len(requests) == 1:
            raise OSError(errno.ENOSYS, "A header implies functionality that is not implemented")

    ahead_of(monkeypatch, "pipe_file", refuse_the_first)
    assert RemoteFolder(url).create(".lock", b"ours")
    assert STORE.cat(f"{url}/.lock") == b"ours"
