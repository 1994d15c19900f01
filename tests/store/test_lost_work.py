"""Sequences of faults, and habits of a cluster, after which a run must still be there."""

import builtins
import errno
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lastgood
from lastgood.lightning import LastGood
from lastgood.recovery import snapshot_file
from lastgood.report import inventory, summary
from lastgood.runtime import checkpoint_writer, rest, save_schedule
from lastgood.storage import checkpoint, layout, runs
from lastgood.storage.owned import Owned
from tests.lightning.support import Module, fit
from tests.run.support import in_flax, in_lightning, in_torch
from tests.support import actions, python
from tests.torch.support import batches, linear_guard

every_guard = pytest.mark.parametrize("run", [in_torch, in_lightning, in_flax])


def state_of_run(folder):
    run = runs.newest(runs.locate(folder))
    return summary.read(run, inventory.take(run, "none")).state


# Rotation.


@every_guard
def test_after_a_resume_rotation_keeps_a_confirmed_way_back(run, tmp_path, said):
    options = {"every_n_train_steps": 50, "diagnose": False}
    run(tmp_path, [1.0] * 300, **options)
    run(tmp_path, [1.0] * 352 + [-1.0] * 6 + [1.0] * 30, **options)
    rollback = lastgood.incidents(tmp_path)[-1]
    assert (rollback.action, rollback.restored_step) == ("rollback", 250)
    assert not said("Could not")


@pytest.mark.parametrize("linked", ["run", "checkpoint", "file"])
@pytest.mark.parametrize("run", [in_torch, in_flax])
def test_rotation_never_deletes_through_a_link(run, linked, tmp_path):
    first, second = tmp_path / "pretrain", tmp_path / "branch"
    run(first, [1.0] * 2)
    entry = Path(lastgood.latest(first))
    original = {"run": entry.parent.parent, "checkpoint": entry.parent, "file": entry}[linked]
    link = second / original.relative_to(first)
    link.parent.mkdir(parents=True)
    link.symlink_to(original)
    if linked == "file":
        shutil.copytree(
            entry.parent, link.parent, ignore=lambda *_: [entry.name], dirs_exist_ok=True
        )
    before = {path: path.read_bytes() for path in first.rglob("*") if path.is_file()}

    pushes = [100.0] * 2 + [1.0] * 218
    assert run(second, pushes, every_n_train_steps=55, keep=1) == 220
    assert {path: path.read_bytes() for path in first.rglob("*") if path.is_file()} == before


# Which run is resumed.


@every_guard
def test_a_fresh_start_that_never_saved_hides_no_run(run, tmp_path, said):
    run(tmp_path / "live", [1.0] * 20)
    guard, step = linear_guard(tmp_path / "live")
    with guard:
        step()
        killed = shutil.copytree(tmp_path / "live", tmp_path / "killed")
    assert Path(lastgood.latest(killed)).parent.name.endswith("step-20")
    assert run(killed, [100.0] * 20 + [-1.0, 1.0]) == 21
    assert said("has no checkpoint, so the run before it is used")
    assert actions(killed) == [(20, "skip")]


def test_a_short_run_that_hides_a_long_one_says_so(tmp_path, said):
    in_torch(tmp_path, [1.0] * 20)
    guard, step = linear_guard(tmp_path)
    with guard:
        step()
    assert Path(lastgood.latest(tmp_path)).parent.name.endswith("step-1")
    assert said("hides one that reached step 20")


@every_guard
def test_a_run_under_another_name_is_read_and_resumed(run, tmp_path, said):
    run(tmp_path / "a", [1.0, -1.0, 1.0])
    (folder,) = tmp_path.glob("a/run-*")
    renamed = folder.rename(folder.with_name("baseline"))
    assert Path(lastgood.latest(renamed)).parent.parent == renamed
    assert actions(renamed) == [(1, "skip")]
    assert lastgood.latest(tmp_path / "a") is None
    assert said("is a run's folder under another name")
    assert run(renamed, [100.0] * 3 + [1.0]) == 3
    assert run(renamed, [100.0] * 4 + [1.0]) == 4


@every_guard
def test_an_incident_that_a_kill_repeats_is_counted_once(run, tmp_path):
    run(tmp_path, [1.0] * 2)
    run(tmp_path, [1.0, 1.0, -1.0, 1.0])
    for lost in sorted(tmp_path.glob("run-*/checkpoint-*"))[1:]:
        shutil.rmtree(lost)
    assert run(tmp_path, [1.0, 1.0, -1.0, 1.0, -1.0]) == 3
    assert actions(tmp_path) == [(2, "skip"), (4, "skip")]


@every_guard
@pytest.mark.parametrize("last", [1.0, -1.0])
def test_a_finished_run_reads_as_ended_though_its_last_step_was_saved(run, last, tmp_path):
    run(tmp_path, [1.0, 1.0, 1.0, last], every_n_train_steps=2)
    assert state_of_run(tmp_path) == "ended"


def test_a_run_that_goes_on_after_its_end_reads_as_open(tmp_path):
    for _ in range(2):
        guard, step = linear_guard(tmp_path, every_n_train_steps=1)
        with guard:
            guard.restore()
            step()
            lastgood.latest(tmp_path)  # waits for the save
            assert state_of_run(tmp_path) == "open"
        assert state_of_run(tmp_path) == "ended"


# The time between checkpoints.


@pytest.fixture
def clock(monkeypatch):
    """The time that saves are scheduled by. It stands still unless a test moves it."""
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    for module in (save_schedule, checkpoint_writer, rest):
        monkeypatch.setattr(module, "time", clock)
    return clock


def times_of_saves(folder, clock, monkeypatch, outcomes, tick):
    """When each timed save begins. An outcome is its duration, and whether it then fails."""
    began, real = [], Owned.move_to

    def rename(source, target):
        is_commit = layout.CHECKPOINT.fullmatch(target.name) and target.parent.name[0] != "."
        if is_commit and len(began) < len(outcomes):
            duration, fails = outcomes[len(began)]
            began.append(clock.now)
            clock.now += duration
            if fails:
                raise TimeoutError(errno.ETIMEDOUT, "Connection timed out")
        real(source, target)

    monkeypatch.setattr(Owned, "move_to", rename)
    guard, step = linear_guard(folder)
    with guard:
        while len(began) < len(outcomes):
            clock.now += tick
            step()
            lastgood.latest(folder)  # waits for the save
    return began


def test_a_failed_save_is_tried_again_soon(tmp_path, clock, monkeypatch):
    first, second = times_of_saves(tmp_path, clock, monkeypatch, [(60, True), (0, False)], 1)
    assert second - (first + 60) <= 12


def test_slow_saves_put_the_next_off_by_half_an_hour_at_most(tmp_path, clock, monkeypatch):
    outcomes = [(600, False)] * 3
    first, second, third = times_of_saves(tmp_path, clock, monkeypatch, outcomes, 50)
    assert second - (first + 600) <= 400
    assert 1000 < third - (second + 600) <= 1900


def test_one_slow_save_among_quick_ones_changes_nothing(tmp_path, clock, monkeypatch):
    outcomes = [(0, False), (600, False), (0, False)]
    _, slow, after = times_of_saves(tmp_path, clock, monkeypatch, outcomes, 1)
    assert after - (slow + 600) <= 12


# Mounted buckets.


@pytest.fixture(params=["gcsfuse", "mountpoint"])
def mount(request, tmp_path, monkeypatch):
    """A folder in which no folder can be renamed. In Mountpoint no file can, nor be appended to."""
    root = tmp_path / "mount"
    root.mkdir()
    strict = request.param == "mountpoint"

    def refusing(real):
        def rename(source, target, **options):
            if root in Path(source).parents and (strict or os.path.isdir(source)):
                code = errno.ENOSYS if strict else errno.EMFILE
                raise OSError(code, os.strerror(code), str(source))
            return real(source, target, **options)

        return rename

    def open_once(file, mode="r", *args, real=builtins.open, **options):
        if "a" in mode and str(file).startswith(str(root)) and os.path.exists(file):
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM), str(file))
        return real(file, mode, *args, **options)

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    if strict:
        monkeypatch.setattr(builtins, "open", open_once)
    return root


@every_guard
def test_on_a_mount_that_cannot_rename_a_run_saves_rotates_and_resumes(run, mount, said):
    pushes = [1.0, -1.0, 1.0, 1.0, -1.0, 1.0]
    assert run(mount, pushes, every_n_train_steps=1, keep=1) == 4
    assert len(list(mount.glob("run-*/*checkpoint-*"))) == 2
    assert run(mount, [100.0] * 6 + [1.0]) == 5
    assert actions(mount) == [(1, "skip"), (4, "skip")]
    assert not said("Could not")


def test_on_such_a_mount_the_users_own_saves_still_work(mount):
    guard, _ = linear_guard(mount / "a")
    with guard:
        for value in (1.0, 2.0):
            guard.protect(torch.save)(torch.tensor(value), mount / "own.pt")
    assert torch.load(mount / "own.pt") == 2
    fit(Module(), batches(2), LastGood(mount / "b"), ModelCheckpoint(mount / "own"))
    assert [path.name for path in (mount / "own").iterdir()] == ["epoch=0-step=2.ckpt"]


# The lock.


def test_the_lock_outlasts_a_backup_made_by_the_training_process(tmp_path):
    code = """
        import sys
        from lastgood.storage import runs
        runs.claim(runs.locate(sys.argv[1]))
    """
    guard, step = linear_guard(tmp_path / "a")
    with guard:
        step()
        shutil.copytree(tmp_path / "a", tmp_path / "backup")
        assert "FolderInUse" in python(code, tmp_path / "a", returncode=1)
    python(code, tmp_path / "a")


# What is not damage, and what is.


@pytest.mark.parametrize("name", ["manifest.json", "state.pt"])
def test_an_io_error_is_not_damage(name, tmp_path, monkeypatch, said):
    in_torch(tmp_path, [1.0] * 4, every_n_train_steps=2)
    newest = Path(lastgood.latest(tmp_path))
    failures = [2]

    def flaky(file, *args, real=builtins.open, **options):
        if file == newest.with_name(name) and failures[0]:
            failures[0] -= 1
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(file, *args, **options)

    monkeypatch.setattr(builtins, "open", flaky)
    monkeypatch.setattr(checkpoint, "_RETRY_PAUSES_S", (0, 0, 0))
    assert lastgood.latest(tmp_path) == str(newest)
    failures[0] = 99
    with pytest.raises(OSError, match="cannot be reached: Stale file handle"):
        lastgood.latest(tmp_path)
    assert not said("damaged")


def test_a_flipped_format_digit_is_damage(tmp_path, said):
    in_torch(tmp_path, [1.0, -1.0, 1.0, -1.0], every_n_train_steps=2)
    manifest = Path(lastgood.latest(tmp_path)).with_name("manifest.json")
    (journal,) = tmp_path.glob("run-*/incidents.jsonl")
    for path in (manifest, journal):
        path.write_text(path.read_text().replace('"format": 1', '"format": 3', 1))
    assert Path(lastgood.latest(tmp_path)).parent.name.endswith("step-2")
    assert actions(tmp_path) == [(3, "skip")]
    assert len(said("damaged")) == 2


def test_blank_lines_in_the_journal_are_no_damage_and_deep_ones_are_passed_over(tmp_path, said):
    in_torch(tmp_path, [1.0, -1.0, 1.0, -1.0])
    (journal,) = tmp_path.glob("run-*/incidents.jsonl")
    journal.write_text(journal.read_text().replace("\n", "\n \r\n\n"))
    assert (actions(tmp_path), said("damaged")) == ([(1, "skip"), (3, "skip")], [])
    journal.write_text("[" * 100_000 + "\n" + journal.read_text())
    assert (actions(tmp_path), len(said("damaged"))) == ([(1, "skip"), (3, "skip")], 1)


# The snapshot budget.


@pytest.mark.parametrize(
    ("own", "limit_file"),
    [
        ("0::/slurm/job_7/step_0/task_0", "slurm/job_7/memory.max"),
        ("4:cpu,memory:/slurm/job_7/step_0", "memory/slurm/job_7/memory.limit_in_bytes"),
    ],
)
def test_the_snapshot_budget_goes_by_the_jobs_own_cgroup(own, limit_file, tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text(f"{own}\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / limit_file).parent.mkdir(parents=True)
    (tmp_path / limit_file).write_text("4000000\n")
    monkeypatch.setattr(snapshot_file, "_OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(snapshot_file, "_CGROUP_ROOT", tmp_path)
    assert snapshot_file.default_budget() == 1_000_000
