"""The arguments that all three guards share are checked when the guard is made."""

import pytest
import torch
from omegaconf import OmegaConf

import lastgood.flax
import lastgood.lightning
import lastgood.torch
from tests.run.support import in_flax, in_lightning, in_torch


def torch_guard(dirpath, **options):
    model = torch.nn.Linear(1, 1)
    return lastgood.torch.Guard(dirpath, model, torch.optim.SGD(model.parameters()), **options)


@pytest.mark.parametrize("guard", [torch_guard, lastgood.flax.Guard, lastgood.lightning.LastGood])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dirpath", 3),
        ("dirpath", ""),
        ("dirpath", "s3:/bucket/run"),
        ("policy", "halt"),
        ("policy", lastgood.Policy.halt),
        ("policy", {"max_skip": 1}),
        ("diagnose", "no"),
        ("ignore", [1]),
        ("ignore", None),
        ("every_n_train_steps", -1),
        ("every_n_train_steps", 0.5),
        ("keep", 0),
        ("on_incident", "print"),
    ],
)
def test_a_bad_argument_is_named(guard, name, value, tmp_path):
    with pytest.raises((TypeError, ValueError), match=f"`{name}`"):
        guard(**{"dirpath": tmp_path / "run", name: value})
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("guard", [torch_guard, lastgood.flax.Guard])
def test_a_folder_that_cannot_be_written_is_named(guard, tmp_path):
    (tmp_path / "file").touch()
    for dirpath in (tmp_path / "file", tmp_path / "file" / "below"):
        with pytest.raises(OSError, match=f"cannot write checkpoints to {dirpath}"):
            guard(dirpath)


@pytest.mark.parametrize("run", [in_torch, in_flax, in_lightning])
def test_a_policy_may_be_a_mapping_from_hydra(run, tmp_path):
    with pytest.raises(lastgood.TrainingHalted):
        run(tmp_path, [1.0, -1.0], policy=OmegaConf.create({"max_skips": 0, "max_rollbacks": 0}))
