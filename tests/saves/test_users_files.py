"""The user's own saves are whole or as they were, and the guard removes nothing that is theirs."""

import errno
import os
import resource
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import flax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
import torch
from flax.errors import InvalidCheckpointError
from flax.training import checkpoints

from lastgood import flax as with_flax
from lastgood.runtime import user_saves
from lastgood.storage import layout, runs, twin
from lastgood.storage.owned import Owned, OwnedFiles
from tests.flax.support import line
from tests.flax.test_recovery import overflowing
from tests.saves.support import contents
from tests.store.test_faults import intercept
from tests.torch.support import linear_guard

OLD = {"config": b"old", "parts/1": b"old", "parts/2": b"old", "log": b"the user's"}
NEW = {"config": b"new", "parts/1": b"new", "extra/3": b"new", "log": b"the user's"}


def write(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)


def save_new(folder):
    os.remove(f"{folder}/parts/2")
    write(folder, {name: content for name, content in NEW.items() if name != "log"})


@pytest.fixture(params=["torch", "flax"])
def protect(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with linear_guard(folder)[0] if request.param == "torch" else with_flax.Guard(folder) as guard:
        yield guard.protect


@pytest.fixture
def model(tmp_path):
    write(tmp_path / "model", OLD)
    return tmp_path / "model"


@contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("form", [str, Path, "{}/".format])
def test_a_folder_ends_up_as_the_saver_would_have_left_it(form, protect, model):
    with open(model / "log", "ab", buffering=0) as log:
        protect(save_new)(form(model))
        log.write(b", still")
    assert contents(model.parent) == {
        f"model/{name}": content for name, content in (NEW | {"log": b"the user's, still"}).items()
    }


def test_a_kill_at_any_point_leaves_the_old_folder_or_the_new(protect, model, monkeypatch):
    seen = []
    with monkeypatch.context() as patched:
        intercept(patched, lambda: seen.append(contents(model)))
        protect(save_new)(model)
    assert (seen[0], seen[-1]) == (OLD, NEW)
    assert all(found in (OLD, NEW) for found in seen)


@pytest.mark.parametrize("by_keyword", [False, True])
def test_text_that_torch_saves_is_not_taken_for_a_path(by_keyword, tmp_path):
    path = tmp_path / "name.pt"
    with linear_guard(tmp_path / "run")[0] as guard:
        save = guard.protect(torch.save)
        for text in (str(tmp_path / "baseline"), str(tmp_path / "run")):
            save(obj=text, f=path) if by_keyword else save(text, path)
            assert torch.load(path) == text


def test_a_saver_that_fails_half_way_changes_nothing(protect, model):
    def save(folder):
        save_new(folder)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        protect(save)(model)
    assert (contents(model), os.listdir(model.parent)) == (OLD, ["model"])


def test_a_new_folder_that_was_half_written_is_not_left(protect, tmp_path):
    def save(folder):
        write(folder, NEW)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        protect(save)(tmp_path / "model")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["", "config"])
def test_a_full_disk_changes_nothing(name, protect, model):
    def save(path):
        (path / "config" if path.is_dir() else path).write_bytes(b"new")

    with full_disk(), pytest.raises(OSError, match="too large"):
        protect(save)(model / name)
    assert contents(model) == OLD


def test_without_a_swap_a_failed_move_brings_the_old_files_back(protect, model, monkeypatch):
    real = os.replace

    def replace(source, target):
        if Path(source).read_bytes() == b"new" and Path(target).name == "1":
            raise OSError(errno.EIO, "Input/output error")
        real(source, target)

    monkeypatch.setattr(Owned, "swap_with", lambda *args: False)
    with monkeypatch.context() as patched:
        patched.setattr(os, "replace", replace)
        with pytest.raises(OSError, match="Input/output"):
            protect(write)(model, {"config": b"new", "parts/1": b"new"})
    assert contents(model) == OLD
    protect(save_new)(model)
    assert contents(model) == NEW


def test_a_saver_reads_lists_renames_and_links_as_it_would_in_the_real_folder(protect, model):
    def save(folder):
        count = len(os.listdir(folder / "parts"))
        (folder / "parts" / str(count + 1)).write_bytes((folder / "config").read_bytes() + b"er")
        (folder / "config").rename(folder / "previous")
        (folder / "latest").symlink_to(folder / "parts" / "3")
        return folder / "parts" / "3"

    assert protect(save)(model) == model / "parts" / "3" == (model / "latest").resolve()
    left = {name: content for name, content in OLD.items() if name != "config"}
    assert contents(model) == left | {"previous": b"old", "parts/3": b"older", "latest": b"older"}


def test_a_folder_that_holds_the_guards_own_is_saved_into(model):
    guard, step = linear_guard(model / "run", every_n_train_steps=1)
    with guard:
        step()
        guard.protect(save_new)(model)
        step()
    assert {n: content for n, content in contents(model).items() if n[:3] != "run"} == NEW
    assert "step-2" in runs.latest(model / "run")


def test_the_working_directory_stays_the_same_folder(protect, model, monkeypatch):
    monkeypatch.chdir(model)
    protect(save_new)(".")
    assert contents(Path()) == NEW


@pytest.mark.parametrize("way", ["thread", "future"])
def test_a_saver_that_works_in_the_background_is_waited_for(way, protect, model):
    def slowly(folder):
        time.sleep(0.1)
        save_new(folder)

    with ThreadPoolExecutor() as pool:
        savers = {
            "thread": lambda folder: threading.Thread(target=slowly, args=[folder]).start(),
            "future": lambda folder: pool.submit(slowly, folder),
        }
        protect(savers[way])(model)
    assert contents(model) == NEW


def test_a_thread_that_is_only_about_to_start_is_not(protect, model, monkeypatch):
    def save(folder):
        listed = [*threading.enumerate(), threading.Thread()]
        monkeypatch.setattr(threading, "enumerate", lambda: listed)
        save_new(folder)

    protect(save)(model)
    monkeypatch.undo()
    assert contents(model) == NEW


def test_past_its_limits_a_folder_is_written_in_place_with_a_warning(
    protect, model, monkeypatch, said
):
    monkeypatch.setattr(user_saves, "_COPIED_BYTES", 0)
    monkeypatch.setattr(user_saves, "_COPIED_STATES", 0)
    protect(save_new)(model)
    assert (contents(model), len(said("too large to copy"))) == (NEW, 1)
    monkeypatch.setattr(user_saves, "_MAX_FILES", 2)
    protect(write)(model, OLD)
    assert (contents(model), len(said("holds over 2 files"))) == (NEW | OLD, 1)


def test_what_an_earlier_process_left_of_a_save_is_cleared(protect, model, monkeypatch):
    ours, anothers = (model.parent / layout.new_temp_file() for _ in range(2))
    shutil.copytree(model, ours / "model")
    shutil.copytree(model, anothers / "other")
    monkeypatch.setattr(twin, "_PROCESS_BEGAN", time.time() + 1)
    protect(save_new)(model)
    assert (ours.exists(), anothers.exists()) == (False, True)


def test_nothing_that_the_guard_did_not_make_can_be_removed(model):
    with pytest.raises(ValueError, match="not made by lastgood"):
        Owned(model / "config")
    with pytest.raises(ValueError, match="not made by lastgood"):
        OwnedFiles(runs.locate(model), ["log"]).remove("config")
    assert contents(model) == OLD


# Flax's and Orbax's savers.


def test_orbax_keeps_the_old_checkpoint_until_the_one_that_it_forces_is_whole(tmp_path):
    with with_flax.Guard(tmp_path / "run") as guard:
        saver = guard.protect(ocp.StandardCheckpointer())
        saver.save(tmp_path / "last", line(1.0))
        saver.wait_until_finished()
        with pytest.raises((TypeError, ValueError)):
            saver.save(tmp_path / "last", line(2.0, empty=jnp.zeros(0)), force=True)
        assert saver.restore(tmp_path / "last", line())["params"][0] == 1
        saver.save(tmp_path / "last", line(3.0), force=True)
        assert saver.restore(tmp_path / "last", line())["params"][0] == 3


@pytest.mark.parametrize("orbax", [False, True])
def test_flaxs_saver_loses_no_checkpoint_to_skips_and_rollbacks(orbax, tmp_path):
    def stored():
        paths = (tmp_path / "own").rglob("checkpoint_*")
        return sorted(checkpoints.restore_checkpoint(path, None)["params"][0] for path in paths)

    with (
        flax.config.temp_flip_flag("use_orbax_checkpointing", orbax),
        with_flax.Guard(tmp_path / "run", policy={"max_skips": 1}, diagnose=False) as guard,
    ):
        step, save = guard.wrap(overflowing), guard.protect(checkpoints.save_checkpoint)
        for number in (4, 6):
            save(tmp_path / "own", line(float(number)), number, keep=9)
        state, _ = step(line(0.0), 1.0)
        state, _ = step(state, -1.0)
        with pytest.raises((InvalidCheckpointError, ValueError)):
            save(tmp_path / "own", line(40.0), 4, keep=9)
        for value in (60.0, 61.0):
            save(tmp_path / "own", line(value), 6, keep=9)
        step(state, -1.0)
        assert guard.last_incident.action == "rollback"
        save(tmp_path / "own", line(2.0), 2, keep=9)
        assert stored() == [2, 4, 6, 60, 61]
        assert checkpoints.latest_checkpoint(tmp_path / "own").endswith("checkpoint_2")


@pytest.mark.slow
def test_the_users_orbax_saves_while_the_guards_does_in_the_background(tmp_path, said):
    state = {"params": [jnp.zeros(4)] * 8}
    with with_flax.Guard(tmp_path / "run", every_n_train_steps=1) as guard:
        step = guard.wrap(lambda state: (state, 1.0))
        for index in range(30):
            with ocp.CheckpointManager(tmp_path / str(index)) as manager:
                state, _ = step(state)
                time.sleep(index % 10 / 1000)
                manager.save(1, args=ocp.args.StandardSave(state))
                manager.wait_until_finished()
                assert len(manager.restore(1, args=ocp.args.StandardRestore(state))["params"]) == 8
    assert not said()


def test_paths_that_a_saver_only_records_reach_it_as_they_are(protect, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"data/rows": b"", "best/old": b"", "run.yaml": b"", "model.txt": b"old"})

    def save(path, data_dir, config_path, tag):
        Path(path).write_text(f"{data_dir} {config_path} {tag}")

    protect(save)("model.txt", "data", Path("run.yaml"), tag="best")
    assert Path("model.txt").read_text() == "data run.yaml best"


def test_a_second_file_beside_the_destination_is_atomic_too(protect, tmp_path):
    write(tmp_path, {"model.pt": b"old", "moments.pt": b"old"})

    def save(path, moments):
        for file in (path, moments):
            Path(file).write_bytes(b"half")
        raise OSError

    with pytest.raises(OSError):
        protect(save)(tmp_path / "model.pt", tmp_path / "moments.pt")
    assert contents(tmp_path) == {"model.pt": b"old", "moments.pt": b"old"}


def test_a_file_name_beside_a_folder_leaves_its_namesake_alone(protect, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"model.pt": b"another", "out/model.pt": b"old"})

    def save(directory, filename):
        Path(directory, filename).write_bytes(b"new")

    protect(save)("out", "model.pt")
    assert contents(tmp_path) == {"model.pt": b"another", "out/model.pt": b"new"}


def test_a_folder_beside_a_file_name_is_atomic_whatever_its_parameter_is_called(protect, model):
    def save(root, filename):
        Path(root, filename).write_bytes(b"half")
        raise OSError

    with pytest.raises(OSError):
        protect(save)(model, "config")
    assert contents(model) == OLD
