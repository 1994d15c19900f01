"""Runs that were stored in a released format. Every later release must open them whole.

Never write these again. `format-1` came from `run(folder, [1.0, -1.0, 1.0, 1.0], keep=1)`, and so
did `format-1-trainer`.
"""

import shutil
from pathlib import Path

import pytest

import lastgood
from lastgood.cli.main import main
from tests.run import support
from tests.saves.support import in_trainer
from tests.support import actions


@pytest.mark.parametrize("guard", ["torch", "lightning", "flax"])
def test_format_1_resumes_and_rolls_back(guard, tmp_path, said):
    folder = shutil.copytree(Path(__file__).parent / "format-1" / guard, tmp_path / "run")
    (skip,) = lastgood.incidents(folder)
    assert (skip.step, skip.action, skip.origin.op[:4]) == (1, "skip", "sqrt")
    assert main(["report", str(folder)]) == 0
    run, pushes = getattr(support, f"in_{guard}"), [100.0] * 4 + [-1.0] * 6 + [1.0]
    assert run(shutil.copytree(folder, tmp_path / "copy"), [100.0] * 5) == 103
    assert run(folder, pushes, diagnose=False) == 1.25
    assert actions(folder)[-1] == (9, "rollback")
    assert not said("damaged")


def test_format_1_of_the_trainer_resumes(tmp_path, monkeypatch, said):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(Path(__file__).parent / "format-1-trainer", tmp_path / "run")
    assert actions(folder) == [(1, "skip")]
    assert Path(lastgood.incidents(folder)[0].batch).exists()
    assert in_trainer(folder, [100.0] * 5) == 103
    assert not said()
