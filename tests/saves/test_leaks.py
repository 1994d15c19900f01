"""No batch is published, no credential is shown, and no name acts on a terminal or a page."""

import logging
import subprocess
import traceback
from unittest import mock

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.utils import infer_storage_options
from huggingface_hub import HfApi

import lastgood
from lastgood.cli import reading
from lastgood.cli.main import main
from lastgood.core import display
from lastgood.torch import Guard
from lastgood.transformers import LastGood
from tests.run.support import in_torch
from tests.saves.support import every_guard, pushing_trainer

pytestmark = pytest.mark.slow

# Failing batches.


def uploaded(folder):
    """What Hugging Face's own client would send of a folder. It stops short of the network."""
    client = HfApi(endpoint="http://127.0.0.1:9", token="dummy")
    with (
        mock.patch.object(HfApi, "create_commit", side_effect=StopIteration) as commit,
        mock.patch("huggingface_hub.hf_api.is_xet_available", lambda: False, create=True),
        pytest.raises(StopIteration),
    ):
        client.upload_folder(repo_id="someone/model", folder_path=folder)
    return [operation.path_in_repo for operation in commit.call_args.kwargs["operations"]]


def committed(folder):
    for command in (["init", "--quiet"], ["add", "--all"], ["ls-files"]):
        done = subprocess.run(["git", *command], cwd=folder, capture_output=True, check=True)
    return done.stdout.decode().splitlines()


@every_guard
def test_neither_the_hub_nor_git_takes_a_failing_batch(run, tmp_path):
    run(tmp_path / "deep" / "run", [1.0, -1.0])
    (incident,) = lastgood.incidents(tmp_path / "deep" / "run")
    assert fsspec.filesystem("file").size(incident.batch)
    for names in (uploaded(tmp_path), committed(tmp_path)):
        assert any(name.endswith("incidents.jsonl") for name in names)
        assert not any(name.endswith(".batch") for name in names)


@pytest.mark.parametrize("inside", [None, ".", "a [b]/c"])
def test_a_trainers_output_dir_ignores_the_guards_folder(inside, tmp_path):
    (tmp_path / ".gitignore").write_bytes(b"# caf\xe9\r\n*.log")
    for _ in range(2):
        made = pushing_trainer(tmp_path, [1.0, -1.0])
        made.add_callback(LastGood(made, inside and tmp_path / inside))
        made.train()
    made.save_model()
    (tmp_path / "train.log").touch()
    kept = {".gitignore", "model.safetensors", "training_args.bin"}
    assert set(committed(tmp_path)) - {".lock"} == kept
    assert len((tmp_path / ".gitignore").read_bytes().splitlines()) == 3


# Credentials.

SECRET = "dummy-p4ss"


class Share(MemoryFileSystem):
    protocol = "share"
    store, pseudo_dirs = {}, [""]
    is_down = False

    @classmethod
    def _strip_protocol(cls, path):
        if "://" in path and (cls.is_down or SECRET not in path):
            raise RuntimeError(f"login failed for {path}")
        return super()._strip_protocol(infer_storage_options(path)["path"])


@pytest.fixture
def share(tmp_path):
    fsspec.register_implementation("share", Share, clobber=True)
    return f"share://user:{SECRET}@localhost/{tmp_path.name}"


@every_guard
def test_a_password_is_in_no_log_message_file_or_page(run, share, caplog, capsys):
    caplog.set_level(logging.INFO)
    run(share, [1.0])
    with pytest.raises(lastgood.TrainingHalted) as halt:
        run(share, [1.0, 1.0, -1.0], policy=lastgood.Policy.halt())
    assert fsspec.filesystem("share").exists(halt.value.checkpoint)
    assert fsspec.filesystem("share").exists(halt.value.incident.batch)
    assert run(share, [100.0] * 4) == 102
    for command in (["status"], ["status", "--json"], ["report"], ["report", "--json"], ["scan"]):
        assert main([*command, share]) == 0
    shown = [str(halt.value), repr(halt.value.incident), caplog.text, *capsys.readouterr()]
    files = [Share().cat_file(path).decode("latin-1") for path in Share().find(share)]
    assert "user:***@localhost" in str(halt.value)
    assert [text[:200] for text in shown + files if SECRET in text] == []


def test_nor_in_an_error_that_quotes_the_url(share, monkeypatch, capsys):
    monkeypatch.setattr(Share, "is_down", True)
    for action in (lambda: in_torch(share, [1.0]), lambda: lastgood.latest(share)):
        with pytest.raises(OSError, match="login failed") as error:
            action()
        assert SECRET not in "".join(traceback.format_exception(error.value))
    for command in ("status", "report", "scan"):
        assert main([command, share]) == main([command, "--json", share]) == 2
    assert SECRET not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("ftp://me:p@ss w/rd@host:21/a", "ftp://me:***@host:21/a"),
        ("simplecache::s3://KEY:se/cret@bucket/a", "simplecache::s3://KEY:***@bucket/a"),
        ("https://token@host/a?sv=1&sig=abc%3D", "https://***@host/a?sv=1&sig=***"),
        ("abfs://container@account/a", None),
        ("sftp://me@host:22/a@b", None),
        ("hdfs://host:8020/user/me@example", None),
    ],
)
def test_only_what_is_secret_is_left_out_of_a_url(url, shown):
    assert display.url_without_credentials(url) == (shown or url)


# Names.


def test_control_characters_in_names_stay_text(tmp_path, caplog):
    name = "é\x1b[2J\x07\nERROR forged\u202e\x00"
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 1)})
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        optimizer.zero_grad()
        (model[name](torch.ones(2)) * 0).sqrt().backward()
        optimizer.step()

    folder = tmp_path / "a\x1b[31m"
    with pytest.raises(lastgood.TrainingHalted) as halt:
        Guard(folder, model, optimizer, policy=lastgood.Policy.halt()).wrap(step)()
    page = next(folder.glob("run-*/report.html")).read_text()
    for text in (caplog.messages[-1], str(halt.value), page):
        assert r"é\x1b[2J\x07" in text
        assert not set(text) & set("\x1b\x07\u202e\x00")
    assert "\nERROR" not in caplog.text[1:] + str(halt.value)
    assert halt.value.incident.tensors[0].name.startswith(name)


# The command.


@pytest.mark.parametrize("command", ["status", "report"])
def test_the_command_says_so_when_it_runs_out_of_memory(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(reading, "locate", mock.Mock(side_effect=MemoryError))
    assert main([command, str(tmp_path)]) == 2
    assert "more memory than there is" in capsys.readouterr().err
