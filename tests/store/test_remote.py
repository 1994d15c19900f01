"""A remote folder, on any supported version of fsspec."""

from lastgood.storage.remote import RemoteFolder


def test_creating_an_object_never_replaces_one(tmp_path):
    folder = RemoteFolder(f"memory://{tmp_path.name}")
    assert folder.create("lease", b"first")
    assert not folder.create("lease", b"second")
    assert folder.read("lease") == b"first"
