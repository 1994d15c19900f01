"""A remote folder, on any supported version of fsspec."""

from lastgood.storage.folder import RemoteFolder


def test_creating_an_object_never_replaces_one(tmp_path):
    folder = RemoteFolder(f"memory://{tmp_path.name}")
    assert folder.create("lease", b"first")
    assert not folder.create("lease", b"second")
    assert folder.read("lease") == b"first"


def test_a_fetched_folder_has_every_file_under_its_own_name(tmp_path):
    folder = RemoteFolder(f"memory://{tmp_path.name}/a [1]")
    with folder.fetched() as copy:
        assert list(copy.iterdir()) == []
    names = ["state.pt", "shards/d/[0]*"]
    for name in names:
        folder.write(name, name.encode())
    with folder.fetched() as copy:
        assert [(copy / name).read_text() for name in names] == names
