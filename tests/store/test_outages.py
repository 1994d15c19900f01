"""An object store that is down, does not answer, or is claimed twice at once."""

import json
import math
import threading
import uuid

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import lastgood
from lastgood.runtime import bounded_io
from lastgood.storage import lock, runs
from tests.support import actions
from tests.torch.support import linear_guard


@pytest.fixture
def url():
    return f"memory://{uuid.uuid4().hex}"


def ahead_of_requests(monkeypatch, action, names=("ls", "info", "_open", "pipe_file", "put_file")):
    def spy(real):
        def request(*args, **kwargs):
            action()
            return real(*args, **kwargs)

        return request

    for name in names:
        monkeypatch.setattr(MemoryFileSystem, name, spy(getattr(MemoryFileSystem, name)))


def test_a_halt_during_an_outage_names_the_last_checkpoint(url, monkeypatch):
    def refuse():
        raise ConnectionError("the store is down")

    guard, step = linear_guard(url, policy=lastgood.Policy.halt(), every_n_train_steps=2)
    step()
    step()
    saved = lastgood.latest(url)
    ahead_of_requests(monkeypatch, refuse)
    with pytest.raises(lastgood.TrainingHalted, match="the store is down") as halt, guard:
        step(math.nan)
    assert halt.value.checkpoint == saved
    assert f"The newest checkpoint is {saved}" in str(halt.value)


def test_skips_do_not_wait_for_a_store_that_does_not_answer(url, monkeypatch):
    answers = threading.Event()
    answers.set()

    def stall():
        assert answers.is_set() or threading.current_thread() is not threading.main_thread()
        answers.wait()

    monkeypatch.setattr(bounded_io, "PATIENCE_S", 0.05)
    ahead_of_requests(monkeypatch, stall)
    guard, step = linear_guard(url)
    with guard:
        step()
        answers.clear()
        try:
            for value in (math.nan, 1.0, 1.0, 1.0, math.nan, 1.0):
                step(value)
        finally:
            answers.set()
    assert actions(url) == [(1, "skip"), (5, "skip")]
    assert "step-7" in lastgood.latest(url)


@pytest.mark.parametrize("after_a_kill", [False, True])
def test_of_two_runs_that_claim_a_folder_at_once_one_wins(after_a_kill, url, monkeypatch):
    """The rival takes the lease just ahead of this run's first write that would succeed."""
    root = runs.locate(url)
    if after_a_kill:
        fsspec.filesystem("memory").pipe(f"{url}/.lock", json.dumps({"token": "t"}).encode())
    writes, rivals = [], []

    def let_the_rival_in():
        writes.append(None)
        if len(writes) == 1 + after_a_kill:
            rivals.append(lock.Lease(root))

    monkeypatch.setattr(lock, "BEAT", 0.1)
    monkeypatch.setattr(lock, "_MISSED", 1000)
    ahead_of_requests(monkeypatch, let_the_rival_in, ["pipe_file"])
    with pytest.raises(lastgood.FolderInUse):
        lock.Lease(root)
    assert not rivals[0].lost
    rivals[0].end()
    assert root.entries() == {}
