import shutil

import pytest

from tests.report.support import diverge


@pytest.fixture(scope="session")
def diverged(tmp_path_factory):
    """A halted run's `dirpath`, which tests must not change, and its error."""
    folder = tmp_path_factory.mktemp("diverged") / "<b>a&b"
    return folder, diverge(folder)


@pytest.fixture
def copy(diverged, tmp_path):
    return shutil.copytree(diverged[0], tmp_path / "copy")
