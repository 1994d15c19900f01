"""Safetensors, and the checkpoints that PyTorch spreads over several files."""

import json
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from tests.cli.support import INF, NAN, causal, cut, save, weights
from tests.cli.test_torch_files import Payload

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def sharded(folder, put=None, index=True):
    save_file({"a": weights()}, folder / SHARDS[0])
    save_file({"b": weights(put=put)}, folder / SHARDS[1])
    if index:
        places = {"weight_map": dict(zip("ab", SHARDS, strict=True))}
        (folder / "model.safetensors.index.json").write_text(json.dumps(places))


def test_safetensors_of_each_type(scan, tmp_path):
    kinds = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64]
    kinds += [torch.float8_e4m3fn, torch.float8_e5m2]
    bad = {str(kind): weights(put=NAN, dtype=kind) for kind in kinds}
    fine = {"i": torch.arange(3), "on": torch.ones(2).bool(), "none": torch.ones(0), "m": causal()}
    save_file(bad | fine, tmp_path / "unnamed", {"step": "7"})
    found = scan(tmp_path)
    assert found.bad == dict.fromkeys(bad, (1, 0))
    assert (list(found.healthy), found.checkpoints[0]["step"], found.cause) == (["m"], 7, None)


@pytest.mark.parametrize("keep", [0.1, 0.99])
def test_truncated_safetensors(keep, scan, tmp_path):
    save_file({"i": torch.arange(30)}, tmp_path / "a.safetensors")
    cut(tmp_path / "a.safetensors", keep)
    assert "truncated" in scan(tmp_path).cause


@pytest.mark.parametrize("index", [True, False])
def test_shards_are_one_checkpoint_and_all_are_needed(index, scan, tmp_path):
    sharded(tmp_path, INF, index)
    found = scan(tmp_path)
    assert (found.bad, len(found.checkpoints), found.newest) == ({"b": (0, 1)}, 1, None)
    (tmp_path / SHARDS[1]).unlink()
    found = scan(tmp_path)
    assert (found.code, found.cause) == (2, f"the shard {SHARDS[1]} is missing")


def test_a_shard_must_hold_what_the_index_says(scan, tmp_path):
    sharded(tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    assert scan(index).code == 0
    save_file({"other": weights()}, tmp_path / SHARDS[1])
    assert "lacks b" in scan(index).cause


def test_a_distributed_checkpoint_with_lightnings_notes(scan, tmp_path):
    state = {
        "model": {"a": weights(put=NAN, dtype=torch.bfloat16), "b": weights(), "m": causal()},
        "optimizer_0": {"param_groups": [{"lr": 0.1}], "state": {"b": {"exp_avg": causal()}}},
        "scheduler": {"best": INF},
    }
    dcp.save(state, checkpoint_id=tmp_path / "last.ckpt")
    save({"global_step": 12, "pytorch-lightning_version": "2"}, tmp_path / "last.ckpt" / "meta.pt")
    found = scan(tmp_path)
    assert found.bad == {"model.a": (1, 0), "optimizer_0.state.b.exp_avg": (0, 10)}
    assert set(found.healthy) == {"model.m", "scheduler.best"}
    assert [(c["kind"], c["step"], c["cause"]) for c in found.checkpoints] == [
        ("distributed", 12, None)
    ]


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda folder: (folder / ".metadata").unlink(), "did not finish"),
        (lambda folder: cut(folder / ".metadata"), "truncated"),
        (lambda folder: (folder / "__0_0.distcp").unlink(), "__0_0.distcp is missing"),
        (lambda folder: cut(folder / "__0_0.distcp"), "__0_0.distcp is truncated"),
    ],
)
def test_an_incomplete_distributed_checkpoint(harm, cause, scan, tmp_path):
    dcp.save({"w": weights(), "step": 5}, checkpoint_id=tmp_path)
    found = scan(tmp_path)
    assert (found.code, found.checkpoints[0]["step"]) == (0, 5)
    harm(tmp_path)
    found = scan(tmp_path)
    assert found.code == 2
    assert cause in found.cause


def test_distributed_metadata_is_not_run(scan, tmp_path):
    dcp.save({"w": weights()}, checkpoint_id=tmp_path / "a")
    (tmp_path / "a" / ".metadata").write_bytes(pickle.dumps(Payload(tmp_path / "marker")))
    assert scan(tmp_path / "a").code == 2
    assert not (tmp_path / "marker").exists()


def test_a_damaged_pickle_cannot_claim_gigabytes(scan, tmp_path):
    dcp.save({"w": weights()}, checkpoint_id=tmp_path)
    (tmp_path / ".metadata").write_bytes(b"\x80\x02}r" + (2**24).to_bytes(4, "little") + b".")
    assert "more objects than it has" in scan(tmp_path).cause
