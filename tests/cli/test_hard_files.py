"""Floats in unusual places, views far larger than their data, and saves that were cut short."""

import json
import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from lastgood.scan.readers import arrays
from tests.cli.support import INF, NAN, save, weights
from tests.support import python
from tests.versions import needs

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:.*quantiz")

either_format = pytest.mark.parametrize(
    "options", [{}, {"_use_new_zipfile_serialization": False}], ids=["zip", "legacy"]
)


@either_format
def test_the_scales_of_quantized_tensors(options, scan, tmp_path):
    values = torch.ones(3, 2, dtype=torch.int8)

    def by_channel(last):
        scales = torch.tensor([0.1, 0.2, last], dtype=torch.float64)
        return torch._make_per_channel_quantized_tensor(values, scales, torch.zeros(3).long(), 0)

    content = {
        "whole": torch._make_per_tensor_quantized_tensor(values, NAN, 0),
        "channels": by_channel(NAN),
        "sound": [torch._make_per_tensor_quantized_tensor(values, 0.1, 0), by_channel(0.3)],
    }
    found = scan(save(content, tmp_path / "a.pt", **options))
    assert (found.bad, found.cause) == ({"whole.scale": (1, 0), "channels.scale": (1, 0)}, None)


@pytest.mark.parametrize("protocol", [2, 5])
def test_the_fields_of_structured_arrays(protocol, scan, tmp_path):
    kind = [("done", "?"), ("reward", ">f8"), ("seen", [("at", "i2"), ("x", "f4", (2, 3))])]
    buffer = np.zeros((4, 2), kind)
    sound = buffer.copy()
    buffer["reward"][3, 1] = NAN
    buffer["seen"]["x"][2, 0, 1] = INF
    content = {"c": buffer, "f": np.asfortranarray(buffer), "record": buffer.view(np.recarray)}
    content |= {"sound": sound, "empty": sound[:0], "names": np.zeros(2, [("name", "U3")])}
    found = scan(save(content, tmp_path / "a.pt", pickle_protocol=protocol))
    expected = {"reward": (1, 0), "seen.x": (0, 3)}
    assert found.bad == {f"{a}.{b}": n for a in ("c", "f", "record") for b, n in expected.items()}
    assert found.cause is None


@either_format
def test_views_cost_what_their_storage_does(options, scan, tmp_path, monkeypatch):
    real = arrays.is_finite
    seen = []
    monkeypatch.setattr(arrays, "is_finite", lambda v: seen.append(v.size) or real(v))
    flat = weights(100_000)
    content = {"windows": flat.as_strided((25_000,) * 4, (1,) * 4)}
    content["tails"] = [flat[start:] for start in range(300)]
    assert scan(save(content, tmp_path / "a.pt", **options)).code == 0
    assert sum(seen) <= 3 * len(flat)


def test_a_view_that_overlaps_itself_is_judged_by_the_values_that_it_holds(scan, tmp_path):
    flat = weights(200_000)
    flat[1001] = NAN
    views = {
        name: flat.as_strided((25_000,) * 3, (2,) * 3, offset)
        for name, offset in (("even", 0), ("odd", 1), ("later", 1003))
    }
    assert scan(save(views, tmp_path / "a.pt")).bad == {"odd": (1, 0)}


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_more_shards_than_files_may_be_open(suffix, tmp_path):
    for number in range(1, 301):
        write = save_file if suffix == "safetensors" else torch.save
        content = {f"w{number}": weights(put=NAN if number == 290 else None)}
        write(content, tmp_path / f"model-{number:05d}-of-00300.{suffix}")
    code = """
        import resource, sys
        from lastgood.cli.main import main

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        sys.exit(main(["scan", "--json", sys.argv[1]]))
    """
    (found,) = json.loads(python(code, tmp_path, returncode=1))["checkpoints"]
    assert (found["checked"], found["bad"][0]["name"], found["cause"]) == (300, "w290", None)


# In the order in which the Trainer writes them.
TRAINER_FILES = {
    "model.safetensors": lambda path: save_file({"w": weights()}, path),
    "training_args.bin": lambda path: save({"lr": 0.1}, path),
    "optimizer.pt": lambda path: save({"exp_avg": weights()}, path),
    "trainer_state.json": lambda path: path.write_text('{"global_step": 1}'),
}


def trainer_folder(folder, files=None):
    folder.mkdir()
    for name in list(TRAINER_FILES)[:files]:
        TRAINER_FILES[name](folder / name)
    return folder


@pytest.mark.parametrize("files", [1, 2, 3, 4])
def test_a_half_written_trainer_folder_is_not_the_newest(files, scan, tmp_path):
    whole = trainer_folder(tmp_path / "checkpoint-10")
    half = trainer_folder(tmp_path / "checkpoint-20", files)
    if files == len(TRAINER_FILES):
        (half / "trainer_state.json").write_text('{"global_')
    staged = trainer_folder(tmp_path / "tmp-checkpoint-30")
    found = scan(tmp_path)
    assert (found.newest, found.folders[0]["unfinished"]) == (str(whole), [str(half), str(staged)])
    assert (scan(half).newest is None) == (files > 1)


def test_folders_from_save_pretrained_need_no_trainer_state(scan, tmp_path):
    trainer_folder(tmp_path / "checkpoint-10", files=1)
    newest = trainer_folder(tmp_path / "checkpoint-20", files=1)
    assert scan(tmp_path).newest == str(newest / "model.safetensors")


@needs("torch>=2.10")
def test_a_format_that_is_not_supported_is_not_called_damage(scan, tmp_path):
    writer = dcp.FileSystemWriter(
        tmp_path / "shards", serialization_format=dcp.filesystem.SerializationFormat.SAFETENSORS
    )
    dcp.save({"weight": weights()}, storage_writer=writer, no_dist=True)
    np.savez(tmp_path / "arrays.npz", weight=np.ones(3))
    (tmp_path / "model.onnx").write_bytes(b"\x08\x07\x12\x07pytorch\x1a\x03" + bytes(range(200)))
    (tmp_path / "plain.ckpt").write_bytes(pickle.dumps({"weight": 1.0}))
    header = json.dumps({"w": {"dtype": "F12", "shape": [2], "data_offsets": [0, 3]}}).encode()
    (tmp_path / "new.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"123")
    for path in tmp_path.iterdir():
        cause = scan(path).cause
        assert "not supported" in cause
        assert "damage" not in cause
