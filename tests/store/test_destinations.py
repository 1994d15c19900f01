"""Which of a protected saver's paths are made atomic, and which reach it as they are."""

import os
from pathlib import Path

import pytest

from tests.torch.support import linear_guard


@pytest.fixture
def protect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("corpus/rows", "gpt2/weights", "last/weights", "last/model.pt", "moments/state"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("old")
    with linear_guard(tmp_path / "run")[0] as guard:
        yield guard.protect


def record(folder, *paths):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "weights").write_text(" ".join(paths))
    if "fail" in paths:
        raise OSError


@pytest.mark.parametrize(
    ("save", "paths"),
    [
        (lambda a, b, c: record(a, b, c), ["last", "corpus"]),
        (lambda *args: record(*args), ["last", "corpus"]),
        (lambda data, into, c: record(into, data, c), ["corpus", "last"]),
        (lambda base_ckpt, into, c: record(into, base_ckpt, c), ["corpus", "last"]),
    ],
)
def test_the_destination_is_atomic_and_a_recorded_path_is_real(save, paths, protect, said):
    with pytest.raises(OSError):
        protect(save)(*paths, "fail")
    assert Path("last/weights").read_text() == "old"
    protect(save)(*paths, "gpt2")
    assert Path("last/weights").read_text() == "corpus gpt2"
    assert not said("saver")


def test_a_new_destination_leaves_an_existing_path_as_it_is(protect):
    protect(lambda a, b: Path(a).write_text(b))("step-5.pt", "corpus")
    assert Path("step-5.pt").read_text() == "corpus"


def test_a_recorded_folder_stays_real_although_the_destination_lies_in_it(protect, said):
    def save(path, run_folder):
        Path(path).write_text(run_folder)

    for path in ("last/model.pt", "last/new.pt", "last/model.pt"):
        protect(save)(path, "last")
        assert Path(path).read_text() == "last"
    assert not said("saver")


def test_a_folder_behind_its_files_name_is_atomic(protect):
    def save(name, root):
        Path(root, name).write_text("half")
        raise OSError

    with pytest.raises(OSError):
        protect(save)("model.pt", "last")
    assert Path("last/model.pt").read_text() == "old"


@pytest.mark.parametrize(("second", "warnings"), [("moments", 1), ("new", 0)])
def test_a_second_destination_is_atomic_once_a_call_has_shown_it(
    second, warnings, protect, said, monkeypatch
):
    def save(one, other, text):
        record(one, "new")
        record(other, text)

    monkeypatch.setattr("lastgood.runtime.destinations._shown", {})
    protect(save)("last", second, "whole")
    with pytest.raises(OSError):
        protect(save)("last", second, "fail")
    assert Path(second, "weights").read_text() == "whole"
    assert len(said("in place")) == warnings


def test_a_hidden_path_that_was_recorded_is_reported_and_never_given_again(protect, said):
    def save(one, other):
        record(other, one)

    protect(save)("corpus", "last")
    assert len(said("hidden copy")) == 1
    protect(save)("corpus", "last")
    assert Path("last/weights").read_text() == "corpus"
    assert os.listdir("corpus") == ["rows"]


def test_two_files_of_one_checkpoint_are_both_atomic_from_the_first_call(protect):
    def save(weights, moments):
        Path(weights).write_text("whole")
        Path(moments).write_text("half")
        raise OSError

    Path("last/moments.bin").write_text("old")
    with pytest.raises(OSError):
        protect(save)("last/model.pt", "last/moments.bin")
    assert Path("last/model.pt").read_text() == Path("last/moments.bin").read_text() == "old"
