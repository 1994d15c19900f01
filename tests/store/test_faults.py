"""Crashes, failing calls, damage and full disks, in the torch store and the Orbax one alike."""

import errno
import json
import os
import re
import shutil
import threading
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

import lastgood
from lastgood.cli.main import main
from lastgood.lightning import LastGood
from tests.lightning.support import Module, fit
from tests.run.support import in_flax, in_lightning, in_torch
from tests.support import ROOT, actions, copy_live, flip_a_bit, python, saved_steps
from tests.torch.support import batches

CALLS = ("mkdir", "fsync", "replace", "rename", "unlink", "rmdir")
OFTEN = {"every_n_train_steps": 1, "keep": 1}


@pytest.fixture(params=[in_torch, in_flax])
def run(request):
    return request.param


def intercept(monkeypatch, before):
    """Calls `before()` ahead of each call that changes the filesystem, but not of its own."""
    inside, one_at_a_time = threading.local(), threading.Lock()

    def spy(real):
        def call(*args, **kwargs):
            if not getattr(inside, "now", False):
                inside.now = True
                try:
                    with one_at_a_time:
                        before()
                finally:
                    inside.now = False
            return real(*args, **kwargs)

        return call

    for name in CALLS:
        monkeypatch.setattr(os, name, spy(getattr(os, name)))


def debris(folder):
    kept = {path.parent for path in folder.glob("run-*/checkpoint-*/manifest.json")}
    return [p for p in folder.glob("run-*/*") if p not in kept and not p.suffix.endswith("json")]


@pytest.mark.slow
def test_a_kill_ahead_of_any_call_of_a_save_loses_nothing(run, tmp_path, monkeypatch, said):
    live, left = tmp_path / "live", []
    run(live, [1.0] * 2, **OFTEN)

    def keep_what_a_kill_would_leave():
        left.append(copy_live(live, tmp_path / str(len(left))))

    with monkeypatch.context() as patched:
        intercept(patched, keep_what_a_kill_would_leave)
        run(live, [1.0] * 3, **OFTEN)
    resumed = []
    for folder in left:
        # Pushes of 100 count the steps that have to be made again.
        resumed.append(float(run(folder, [100.0] * 3, **OFTEN)))
        assert debris(folder) == []
    assert len(left) > 8
    assert resumed == sorted(resumed, reverse=True)
    assert set(resumed) == {102, 3}
    assert not said("damaged")


@pytest.mark.slow
def test_any_one_call_of_a_save_may_fail(run, tmp_path, monkeypatch, said):
    run(tmp_path / "start", [1.0] * 2, **OFTEN)
    for failing in range(500):
        folder, calls = shutil.copytree(tmp_path / "start", tmp_path / str(failing)), []

        def fail(calls=calls, failing=failing):
            if threading.current_thread() is not threading.main_thread():
                calls.append(None)
                if len(calls) == failing + 1:
                    raise OSError(errno.EIO, "Input/output error")

        with monkeypatch.context() as patched:
            intercept(patched, fail)
            assert run(folder, [1.0] * 3, **OFTEN) == 3
        # The failure in the background was not lost: the end of the run saved again.
        assert lastgood.latest(folder).split(os.sep)[-2].endswith("step-3")
        if len(calls) <= failing:
            break
    assert failing > 8
    assert said("Could not save")
    assert not said("damaged")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["in_torch", "in_flax"])
def test_with_writes_failing_training_goes_on_and_no_old_file_is_touched(name, tmp_path):
    code = """
        import pathlib, random, resource, sys, lastgood
        from unittest import mock
        from lastgood.runtime import save_schedule
        from lastgood.runtime.proof import ResumeProof
        from tests.run import support

        run, folder = getattr(support, sys.argv[1]), pathlib.Path(sys.argv[2])
        contents = lambda: {p: p.read_bytes() for p in folder.glob("*/check*/**/*") if p.is_file()}
        run(folder, [1.0] * 2, every_n_train_steps=1, keep=1)
        before = contents()
        real = ResumeProof.make

        def fill_the_disk_after(proof):
            real(proof)
            resource.setrlimit(resource.RLIMIT_FSIZE, (40, -1))

        # Under that limit, Python would cache a cut-off .pyc of what is first imported there.
        sys.dont_write_bytecode = True
        save_schedule.RETRY_PAUSES_S = ()
        with mock.patch.object(ResumeProof, "make", fill_the_disk_after):
            try:
                run(folder, [1.0] * 6, every_n_train_steps=1, keep=1)
            except OSError as error:
                print(error)
            resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
            try:
                run(folder, [1.0] * 3 + [-1.0], policy=lastgood.Policy.halt())
            except lastgood.TrainingHalted as halt:
                print(halt, halt.checkpoint == lastgood.latest(folder))
        assert contents() == before
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        assert run(folder, [1.0] * 6) == 6
    """
    output = python(code, name, tmp_path)
    assert output.count("Could not save") >= 5
    assert "last state could not be saved" in output
    assert f"saved    nothing: OSError({errno.EFBIG}, 'File too large')" in output
    assert "step-2/state" in output
    assert " True" in output


def test_an_incident_is_journaled_once_the_disk_takes_it(tmp_path, monkeypatch, said):
    real, broken = os.fsync, [True]

    def fsync(descriptor):
        if broken:
            raise PermissionError(errno.EACCES, "Permission denied")
        real(descriptor)

    def pushes():
        yield 1.0
        monkeypatch.setattr(os, "fsync", fsync)
        yield from (-1.0, 1.0, -1.0)

    in_torch(tmp_path, pushes(), on_incident=lambda i: i.step == 3 and broken.clear())
    assert said("Could not write to the journal")
    assert actions(tmp_path) == [(1, "skip"), (3, "skip")]


def test_damage_to_any_file_of_an_orbax_checkpoint_falls_back(tmp_path, said):
    in_flax(tmp_path, [1.0] * 4, every_n_train_steps=2)
    older, newer = sorted(tmp_path.glob("*/checkpoint-*"))
    paths = [path for path in newer.rglob("*") if path.is_file() and path.stat().st_size]
    for path in paths:
        content = path.read_bytes()
        for damage in (flip_a_bit, lambda path: os.truncate(path, 1), os.unlink):
            damage(path)
            assert lastgood.latest(tmp_path) == str(older / "state")
            path.write_bytes(content)
    assert len(said("damaged")) == 3 * len(paths) > 15
    flip_a_bit(max(paths, key=os.path.getsize))
    assert in_flax(tmp_path, [100.0] * 3) == 102


def test_a_damaged_key_in_the_record_of_the_users_saves_stops_no_resume(tmp_path):
    saver = ModelCheckpoint(tmp_path / "own", every_n_train_steps=1)
    fit(Module(), batches(2), LastGood(tmp_path / "run"), saver)
    newest = lastgood.latest(tmp_path / "run")
    (record,) = tmp_path.glob("run/run-*/passed.json")
    saves = json.loads(record.read_text())["saves"]
    # As if the user's had come after the guard's last one.
    record.write_text(json.dumps({"format": 1, "saves": [saves[-1] | {"after": 9}]}))
    assert Path(lastgood.latest(tmp_path / "run")).parent == tmp_path / "own"
    content = record.read_text()
    for key in set(re.findall(r'"\w+":', content)) - {'"sha256":'}:
        record.write_text(content.replace(key, key.upper()))
        assert lastgood.latest(tmp_path / "run") == newest, key
        assert main(["status", str(tmp_path / "run")]) == 0, key


@pytest.mark.parametrize("run", [in_torch, in_lightning, in_flax])
def test_a_copy_resumes_through_a_symlink_with_spaces_and_accents(run, tmp_path):
    run(tmp_path / "first", [1.0] * 2)
    (tmp_path / "lien é").symlink_to(shutil.copytree(tmp_path / "first", tmp_path / "déjà vu"))
    assert run(tmp_path / "lien é", [100.0] * 3) == 102
    assert (saved_steps(tmp_path / "first")[-1], saved_steps(tmp_path / "déjà vu")[-1]) == (2, 3)


@pytest.mark.slow
@pytest.mark.parametrize("store", ["torch", "orbax"])
def test_real_kills_at_random_times_lose_nothing(store, tmp_path):
    code = (ROOT / "benchmarks" / "soak.py").read_text()
    assert "4 kills" in python(code, store, "--kills", 4, "--folder", tmp_path)
