"""Commits, checksums, retention and the journal, through a real guard on real files."""

import fcntl
import json
import math
import os
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import lastgood
from lastgood.storage import atomic
from tests.support import actions, flip_a_bit, saved_steps
from tests.torch.support import pushed as train


def test_a_folder_with_no_run_has_nothing(tmp_path):
    for folder in (tmp_path, tmp_path / "absent"):
        assert (lastgood.latest(folder), lastgood.incidents(folder)) == (None, [])
    assert list(tmp_path.iterdir()) == []


DAMAGE = {
    "flipped bit": lambda folder: flip_a_bit(folder / "state.pt"),
    "truncated": lambda folder: os.truncate(folder / "state.pt", 100),
    "missing": lambda folder: (folder / "state.pt").unlink(),
    "flipped manifest": lambda folder: flip_a_bit(folder / "manifest.json"),
    "empty manifest": lambda folder: (folder / "manifest.json").write_text(""),
    "foreign manifest": lambda folder: (folder / "manifest.json").write_text("[1]"),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_falls_back_with_a_warning_and_then_raises(name, tmp_path, said):
    train(tmp_path, [1.0] * 4, every_n_train_steps=2)
    older, newer = sorted(tmp_path.glob("*/checkpoint-*"))
    DAMAGE[name](newer)
    assert lastgood.latest(tmp_path) == str(older / "state.pt")
    assert len(said("damaged")) == 1
    DAMAGE[name](older)
    with pytest.raises(RuntimeError, match="Every checkpoint"):
        train(tmp_path, [1.0] * 4)


def test_a_newer_format_is_refused(tmp_path):
    train(tmp_path, [1.0, math.nan])
    for pattern, read in (("manifest.json", lastgood.latest), ("*.jsonl", lastgood.incidents)):
        (path,) = tmp_path.rglob(pattern)
        # A later format has a checksum of its own kind.
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2, "sha256": "0"}))
        with pytest.raises(RuntimeError, match="Upgrade lastgood"):
            read(tmp_path)


def test_a_torn_journal_line_costs_only_itself(tmp_path):
    pushes = [1.0, math.nan, 1.0, math.nan, 1.0, math.nan]
    train(tmp_path, pushes[:4])
    (journal,) = tmp_path.rglob("*.jsonl")
    os.truncate(journal, journal.stat().st_size - 20)
    train(tmp_path, pushes)
    assert actions(tmp_path) == [(1, "skip"), (5, "skip")]


@pytest.mark.parametrize(("keep", "expected"), [(1, [10, 300]), (3, [160, 240, 290, 300])])
def test_the_newest_stay_and_a_confirmed_one_besides(keep, expected, tmp_path):
    train(tmp_path, [1.0] * 300, every_n_train_steps=10, keep=keep)
    assert saved_steps(tmp_path) == expected


def test_resume_points_are_ordered_by_commit(tmp_path):
    assert train(tmp_path, [1.0] * 170 + [-1.0] * 6, every_n_train_steps=10) == 50
    assert torch.load(lastgood.latest(tmp_path))["model"]["weight"].item() == 50


def test_a_burst_of_skips_is_saved_once_and_journaled_whole(tmp_path):
    train(tmp_path, [1.0, math.nan] * 4 + [1.0] * 10 + [math.nan, 1.0], keep=9)
    assert saved_steps(tmp_path) == [2, 19, 20]
    assert len(actions(tmp_path)) == 5


def test_timed_checkpoints_come_by_default_and_not_with_zero(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])

    def a_step_a_second():
        for _ in range(25):
            lastgood.latest(tmp_path / "timed")  # waits for a save in the background
            now[0] += 1
            yield 1.0

    train(tmp_path / "timed", a_step_a_second())
    train(tmp_path / "none", a_step_a_second(), every_n_train_steps=0)
    assert (saved_steps(tmp_path / "timed"), saved_steps(tmp_path / "none")) == ([10, 21, 25], [25])


def test_files_that_are_not_ours_are_never_deleted(tmp_path):
    train(tmp_path, [1.0] * 2, every_n_train_steps=1)
    folder = max(tmp_path.glob("*/checkpoint-*"))
    theirs = [folder / "notes.txt", folder.parent / "best.ckpt", tmp_path / "config.yaml"]
    [path.touch() for path in theirs]
    assert train(tmp_path, [1.0] * 9, every_n_train_steps=1) == 9
    assert all(path.exists() for path in theirs)
    assert not (folder / "state.pt").exists()


def test_a_moved_folder_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    train("~/first", [1.0, math.nan])
    shutil.move(tmp_path / "first", tmp_path / "déjà [vu]")
    assert train(f"file://{tmp_path}/déjà [vu]", [9.0, 9.0, 1.0]) == 2
    assert actions(tmp_path / "déjà [vu]") == [(1, "skip")]


def test_a_halt_that_cannot_save_says_so_and_names_what_exists(tmp_path, monkeypatch, said):
    def full(*args):
        raise OSError(28, "No space left on device")

    def pushes():
        yield 1.0
        lastgood.latest(tmp_path)  # waits for the save
        monkeypatch.setattr(torch, "save", full)
        yield from (1.0, math.nan)

    with pytest.raises(lastgood.TrainingHalted, match=r"nothing: .*No space left") as halt:
        train(tmp_path, pushes(), policy=lastgood.Policy.halt(), every_n_train_steps=1)
    assert halt.value.checkpoint == lastgood.latest(tmp_path)
    assert halt.value.checkpoint in str(halt.value)
    assert len(said("Could not save")) >= 2


def test_on_macos_a_sync_reaches_the_disk(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: calls.append(command))
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    atomic.sync(tmp_path)
    monkeypatch.setattr(fcntl, "fcntl", mock.Mock(side_effect=OSError("not on this filesystem")))
    atomic.sync(tmp_path)
    assert calls == [51, "fsync"]
