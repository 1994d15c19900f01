"""Which files in a folder are checkpoints, and which of them is the newest."""

import os
import zipfile

import pytest

from tests.cli.support import NAN, save, weights


def write(folder, names, **more):
    """Each file is a second older than the one before it."""
    for age, name in enumerate(names):
        os.utime(save({"w": weights(), **more}, folder / name), (1000 - age, 1000 - age))


@pytest.mark.parametrize(
    "names",
    [
        ["model_9.pt", "model_10.pt"],
        ["epoch=9-loss=0.9.ckpt", "epoch=10-loss=0.1.ckpt"],
        ["epoch=2-step=9.ckpt", "epoch=1-step=10.ckpt"],
        ["checkpoint-9/model.pt", "checkpoint-10/model.pt"],
        ["9.pt", "10.pt"],
        [
            "run-0001-0123abcd/checkpoint-000009-step-90/state.pt",
            "run-0002-0123abcd/checkpoint-000001-step-50/state.pt",
            "run-0002-0123abcd/checkpoint-000002-step-20/state.pt",
        ],
    ],
)
def test_a_count_in_the_name_outranks_the_time(names, scan, tmp_path):
    write(tmp_path, names)
    assert scan(tmp_path).newest == str(tmp_path / names[-1])


@pytest.mark.parametrize(
    "names", [["b.pt", "c.pt", "a.pt"], ["final.pt", "step_9.pt"], ["vgg16.pt", "resnet50.pt"]]
)
def test_the_time_decides_where_nothing_else_does(names, scan, tmp_path):
    write(tmp_path, names)
    assert scan(tmp_path).newest == str(tmp_path / names[0])


def test_the_stored_step_outranks_the_name(scan, tmp_path):
    write(tmp_path, ["step_99.ckpt"], global_step=5)
    write(tmp_path, ["step_98.ckpt", "last.ckpt"], global_step=6)
    write(tmp_path, ["a.ckpt", "b.ckpt", "best.ckpt"], global_step=1)
    write(tmp_path, ["c.ckpt"], global_step=7)
    write(tmp_path, ["d.ckpt"], global_step=8, bad=weights(put=NAN))
    found = scan(tmp_path)
    assert (found.code, found.newest) == (1, str(tmp_path / "c.ckpt"))


def test_a_steps_folder_is_finite_only_as_a_whole(scan, tmp_path):
    write(
        tmp_path, [f"checkpoint-{n}/{part}.pt" for n in (1, 2) for part in ("model", "optimizer")]
    )
    save({"w": weights(put=NAN)}, tmp_path / "checkpoint-2" / "model.pt")
    save({"lr": 0.1}, tmp_path / "training_args.bin")
    assert scan(tmp_path).newest == str(tmp_path / "checkpoint-1")
    assert scan(tmp_path / "checkpoint-2").newest is None


def test_what_is_not_a_checkpoint_is_passed_over(scan, tmp_path):
    run = tmp_path / "run-0001-0123abcd"
    for name in (
        "failed-step-3.batch",
        ".checkpoint-000003-step-3.tmp/state.pt",
        "checkpoint-000001-step-1/state.pt",
    ):
        save({"w": weights(put=NAN)}, run / name)
    for name in ("checkpoint-000001-step-1/retired.json", "a.yaml", "a.index.json", "a.bin"):
        (run / name).write_text("{}")
    with zipfile.ZipFile(run / "code.zip", "w") as archive:
        archive.writestr("a.py", "")
    (run / "empty.log").touch()
    (run / "loop").symlink_to(tmp_path)
    os.mkfifo(run / "pipe")
    found = scan(tmp_path)
    assert (found.code, found.cause) == (2, "there are no checkpoints in this folder")

    good = save({"w": weights()}, run / "checkpoint-000002-step-2" / "state.pt")
    found = scan(tmp_path)
    assert (found.code, [c["path"] for c in found.checkpoints]) == (0, [str(good)])


def test_corrupt_outranks_unreadable(scan, tmp_path):
    write(tmp_path, ["a.pt"])
    (tmp_path / "b.pt").touch()
    found = scan(tmp_path)
    assert (found.code, found.newest) == (2, str(tmp_path / "a.pt"))
    save(weights(put=NAN), tmp_path / "c.pt")
    assert scan(tmp_path).code == 1


@pytest.mark.parametrize("folder", ["12345", "warmup_steps100"])
def test_a_number_in_a_runs_name_does_not_make_it_one_save(folder, scan, tmp_path):
    write(tmp_path / folder, ["best.pt"])
    save(weights(put=NAN), tmp_path / folder / "last.pt")
    found = scan(tmp_path / folder)
    assert found.newest == str(tmp_path / folder / "best.pt")
    assert found.checkpoints[0]["step"] is None
