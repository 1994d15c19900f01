"""The lock on a local folder."""

import errno
import fcntl
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import lastgood
from lastgood.storage import runs
from tests.support import python


def claim(folder):
    return runs.claim(runs.locate(folder))[1]


def is_locked(folder):
    with open(folder / ".lock") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_it_is_a_flock_on_a_file_that_stays(tmp_path):
    """A run with another version of this package, or of filelock, must take the same lock."""
    with open(tmp_path / ".lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.raises(lastgood.FolderInUse, match="another live run"):
            claim(tmp_path)
    lock = claim(tmp_path)
    assert is_locked(tmp_path)
    lock.release()
    assert not is_locked(tmp_path)


def test_it_ends_when_another_thread_releases_it_or_when_it_is_dropped(tmp_path):
    lock = claim(tmp_path)
    with ThreadPoolExecutor() as thread:
        thread.submit(lock.release).result()
    assert not is_locked(tmp_path)
    claim(tmp_path)
    assert not is_locked(tmp_path)


def test_a_forked_child_that_exits_leaves_it_held(tmp_path):
    code = """
        import fcntl, os, sys
        from lastgood.storage import runs
        held = runs.claim(runs.locate(sys.argv[1]))
        if not os.fork():
            sys.exit()
        assert os.wait()[1] == 0
        try:
            fcntl.flock(open(sys.argv[1] + "/.lock"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("held")
    """
    assert python(code, tmp_path) == "held\n"


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_filesystem_without_locks_gets_a_warning(code, tmp_path, monkeypatch, said):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(code, os.strerror(code))))
    claim(tmp_path).release()
    assert len(said("cannot be locked")) == 1


def test_a_lock_file_that_cannot_be_opened_refuses_the_run(tmp_path):
    (tmp_path / ".lock").mkdir()
    with pytest.raises(OSError, match="cannot write checkpoints"):
        claim(tmp_path)


def test_the_lock_file_may_be_a_link(tmp_path):
    (tmp_path / "real").touch()
    (tmp_path / ".lock").symlink_to("real")
    lock = claim(tmp_path)
    assert is_locked(tmp_path)
    lock.release()
