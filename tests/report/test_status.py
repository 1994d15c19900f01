"""`lastgood status`, on real runs."""

import json
import math
import uuid

import pytest
import torch

import lastgood
from lastgood.flax import Guard as FlaxGuard
from lastgood.lightning import LastGood
from lastgood.storage.checkpoint import Checkpoint
from lastgood.torch import Guard
from tests.lightning.support import Module, fit
from tests.report.support import command, only_run, report, status
from tests.support import flip_a_bit, python
from tests.torch.support import batches, pushed


def resume_line(halt):
    return str(halt).splitlines()[-1].removeprefix("  resume   ")


def files(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def test_a_halted_run(diverged, capsys):
    folder, halt = diverged
    before = files(folder)
    code, found = status(capsys, folder)
    assert (code, found["format"], found["state"], found["steps"]) == (0, 1, "halted", 206)
    assert {saved["status"] for saved in found["checkpoints"]} == {"verified"}
    assert found["resume"] == {"path": halt.checkpoint, "step": 206, "line": resume_line(halt)}
    [group] = found["incidents"]
    assert (group["origin"]["op"], group["actions"]) == ("log", {"skip": 6, "halt": 1})
    assert group["steps"] == [20, *range(200, 206)]
    text = command(capsys, "status", folder)[1]
    assert text.count("loss = x.log().sum()") == 1
    assert "6 skips, 1 halt, at steps 20, 200" in text
    assert text.endswith(resume_line(halt) + "\n")
    assert files(folder) == before


def test_lightning_in_its_default_root_dir(tmp_path, capsys):
    guard = LastGood(policy=lastgood.Policy.halt(), diagnose=False)
    with pytest.raises(lastgood.TrainingHalted) as halt:
        fit(Module(), batches(bad=[3]), guard, default_root_dir=tmp_path)
    assert status(capsys, tmp_path)[1]["resume"]["line"] == resume_line(halt.value)
    assert len(report(capsys, tmp_path).lines("curve")) == 2


def test_flax(tmp_path, capsys):
    import jax.numpy as jnp

    state = {"params": jnp.ones(2)}
    with (
        pytest.raises(lastgood.TrainingHalted) as halt,
        FlaxGuard(tmp_path, policy=lastgood.Policy.halt(), diagnose=False) as guard,
    ):
        step = guard.wrap(lambda state, x: ({"params": state["params"] + x}, x * 2))
        for x in (1.0, 1.0, math.nan):
            state, _ = step(state, jnp.float32(x))
    assert status(capsys, tmp_path)[1]["resume"]["line"] == resume_line(halt.value)
    assert "the weights' norm stands in" in report(capsys, tmp_path).text


def test_a_run_that_went_on_after_its_halt(tmp_path, capsys):
    with pytest.raises(lastgood.TrainingHalted):
        pushed(tmp_path, [1.0, -1.0], policy=lastgood.Policy.halt())
    pushed(tmp_path, [1.0, -1.0, 1.0])
    _, found = status(capsys, tmp_path)
    assert (found["state"], found["steps"], found["counts"]) == ("ended", 3, {"halt": 1})


def test_during_a_run_and_beside_an_older_one(tmp_path, capsys):
    pushed(tmp_path, [1.0])
    old, model = only_run(tmp_path), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with Guard(tmp_path, model, optimizer) as guard:
        guard.wrap(lambda: (model.weight.sum().backward(), optimizer.step()))()
        code, live = status(capsys, tmp_path)
    assert (code, live["state"], live["resume"]) == (0, "open", None)
    assert live["other_runs"] == [str(old)]
    assert repr(str(tmp_path)) in status(capsys, live["run"])[1]["resume"]["line"]
    # That line would resume the newer run.
    assert repr(str(tmp_path)) not in status(capsys, old)[1]["resume"]["line"]


def test_a_checkpoint_rotated_away_is_not_damage(tmp_path, capsys, monkeypatch):
    pushed(tmp_path, [1.0], keep=1)
    verify = Checkpoint.verify

    def overtaken(stored, **options):
        monkeypatch.undo()
        pushed(tmp_path, [1.0] * 3, keep=1)
        if stored.folder.entries():
            stored.remove()
        return verify(stored, **options)

    monkeypatch.setattr(Checkpoint, "verify", overtaken)
    code, found = status(capsys, tmp_path)
    assert (code, [(c["step"], c["status"]) for c in found["checkpoints"]]) == (
        0,
        [(3, "verified")],
    )


@pytest.mark.parametrize("name", ["state.pt", "manifest.json"])
def test_damaged_checkpoints(name, copy, capsys):
    newest, *older = sorted(copy.glob("*/checkpoint-*"), reverse=True)
    flip_a_bit(newest / name)
    code, found = status(capsys, copy)
    assert (code, found["resume"]["path"]) == (1, lastgood.latest(copy))
    assert str(newest / name) in found["checkpoints"][0]["cause"]
    assert status(capsys, copy, "--no-verify")[0] == (name == "manifest.json")
    for folder in older:
        (folder / name).unlink()
    code, text, _ = command(capsys, "status", copy)
    assert (code, text.endswith("not possible: every checkpoint is damaged\n")) == (1, True)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("\0\0\n", 1),
        ('{"format": 1, "step": "x", "action": "skip", "tensors": [], "origin": null}\n', 1),
        ('{"format": 1, "st', 0),
    ],
)
def test_a_damaged_or_unfinished_journal_line(line, expected, copy, capsys):
    with open(only_run(copy) / "incidents.jsonl", "a") as file:
        file.write(line)
    code, found = status(capsys, copy)
    assert (code, found["incidents"][0]["count"]) == (expected, 7)
    assert [problem[:9] for problem in found["problems"]] == ["Line 8 of"]


@pytest.mark.parametrize("name", ["status", "report"])
def test_what_cannot_be_read_gets_one_line(name, copy, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    (tmp_path / "other" / "data").mkdir(parents=True)
    (only_run(copy) / "incidents.jsonl").write_text('{"format": 99}\n')
    causes = {
        tmp_path / "absent": "does not exist",
        tmp_path / "empty": "is empty",
        tmp_path / "other": "holds no run",
        only_run(copy) / "report.html": "is a file",
        copy: "Upgrade lastgood",
        "nonesuch://a": "nonesuch",
        "": "is empty",
    }
    for folder, cause in causes.items():
        code, out, err = command(capsys, name, folder)
        assert (code, out, err.count("\n"), cause in err) == (2, "", 1, True), err
        assert cause in json.loads(command(capsys, name, folder, "--json")[1])["error"]
    assert not (tmp_path / "absent").exists()


def test_a_url(capsys):
    url = f"memory://{uuid.uuid4().hex}/a"
    pushed(url, [1.0, -1.0, 1.0])
    code, found = status(capsys, url)
    assert (code, found["resume"]["path"]) == (0, lastgood.latest(url))
    assert repr(url) in found["resume"]["line"]
    assert command(capsys, "report", url)[:2] == (0, f"{found['run']}/report.html\n")


def test_status_loads_nothing_heavy_and_report_no_framework(copy):
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["torch", "jax", "flax", "lightning"]))
        from lastgood.cli.main import main
        assert main(["status", sys.argv[1]]) == 0
        assert not {"numpy", "matplotlib", "fsspec"} & set(sys.modules)
        assert main(["report", sys.argv[1]]) == 0
        assert "matplotlib.pyplot" not in sys.modules
    """
    assert python(code, copy).endswith("report.html\n")
