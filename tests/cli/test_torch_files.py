"""Files from `torch.save` and from a Trainer."""

import argparse
import collections
import enum
import sys
import types
import zipfile

import cloudpickle
import lightning.pytorch as pl
import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

from tests.cli.support import INF, NAN, cut, save, weights
from tests.lightning.support import Module, loader, trainer
from tests.support import flip_a_bit

Pair = collections.namedtuple("Pair", "first second")
either_format = pytest.mark.parametrize(
    "options", [{}, {"_use_new_zipfile_serialization": False}], ids=["zip", "legacy"]
)


class Colour(enum.Enum):
    RED = 1


class Tagged(torch.Tensor):
    pass


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")


class Tuned(Module):
    def __init__(self, settings):
        super().__init__()
        self.save_hyperparameters()


@either_format
def test_each_float_type_is_counted_as_torch_counts_it(options, scan, tmp_path):
    kinds = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64]
    kinds += [torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz]
    values = torch.tensor([1, NAN, INF, -INF, NAN, 2])
    bad = {str(kind): values.to(kind) for kind in kinds}
    good = {f"good {kind}": weights(dtype=kind) for kind in [*kinds, torch.int64, torch.bool]}
    found = scan(save(bad | good, tmp_path / "a.pt", **options))
    wide = {name: tensor.to(torch.complex128) for name, tensor in bad.items()}
    assert found.bad == {name: (t.isnan().sum(), t.isinf().sum()) for name, t in wide.items()}
    assert (found.code, found.cause) == (1, None)


@either_format
def test_a_view_is_judged_by_its_own_elements(options, scan, tmp_path):
    base = weights(1500, 1000, put=NAN)
    views = {
        "head": base[:-1],
        "columns": base[:, :-1],
        "stepped": base[::2],
        "empty": base[:0],
        "transposed": base.T,
        "last_column": base[:, -1],
        "corner": base[-1, -1],
        "expanded": base[-1].expand(10**9, 1000),
    }
    found = scan(save(views, tmp_path / "a.pt", **options))
    assert found.bad == dict.fromkeys(["transposed", "last_column", "corner", "expanded"], (1, 0))
    assert found.cause is None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("protocol", [2, 5])
def test_tensors_are_found_in_any_wrapping(protocol, scan, tmp_path):
    bad = weights(put=NAN)
    content = {
        "parameter": nn.Parameter(bad),
        "subclass": bad.as_subclass(Tagged),
        "coo": bad.to_sparse(),
        "csr": bad.to_sparse_csr(),
        "nested": torch.nested.nested_tensor([bad, bad[:1]]),
        "half_complex": bad.to(torch.complex32),
        "numpy": bad.numpy(),
        "fortran": np.asfortranarray(bad.numpy()),
        "big_endian": bad.numpy().astype(">f8"),
        "bfloat16": bad.numpy().astype(ml_dtypes.bfloat16),
        "space": argparse.Namespace(w=bad),
        "pair": Pair(1, [bad]),
        "queue": collections.deque([bad]),
    }
    fine = {
        "quantized": torch.quantize_per_channel(
            weights(), torch.ones(4), torch.zeros(4).long(), 0, torch.qint8
        ),
        "meta": torch.empty(3, device="meta"),
        "other": [np.arange(3), np.array(["a"]), np.float32(1), Colour.RED, {1}, b"x", len],
        "rng": (np.random.get_state(), np.random.default_rng(0), torch.get_rng_state()),
    }
    fine["cycle"] = fine
    found = scan(save(content | fine, tmp_path / "a.pt", pickle_protocol=protocol))
    inner = {"space": "space.w", "pair": "pair.1.0", "queue": "queue.0"}
    assert found.bad == {inner.get(name, name): (1, 0) for name in content}
    assert found.cause is None


@either_format
def test_a_whole_module_has_the_names_of_its_state_dict(options, scan, tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[0].weight.data[0, 0] = model[1].running_var[0] = INF
    found = scan(save(model, tmp_path / "model", **options))
    assert found.bad == {"0.weight": (0, 1), "1.running_var": (0, 1)}


@either_format
def test_pickled_code_never_runs(options, scan, tmp_path):
    content = {"hook": Payload(tmp_path / "marker"), "w": weights(put=NAN)}
    assert scan(save(content, tmp_path / "a.pt", **options)).bad == {"w": (1, 0)}
    assert not (tmp_path / "marker").exists()


def test_a_class_that_was_pickled_by_value_is_no_obstacle(scan, tmp_path):
    class Local:
        def method(self):
            return lambda: 1

    holder = Local()
    holder.w = weights(put=NAN)
    path = save({"holder": holder}, tmp_path / "a.pt", pickle_module=cloudpickle, pickle_protocol=4)
    assert scan(path).bad == {"holder.w": (1, 0)}


def test_a_trainers_file_with_objects_from_an_absent_module(scan, tmp_path, monkeypatch):
    module = types.ModuleType("gone")
    module.Settings = type("Settings", (), {"__module__": "gone"})
    settings = module.Settings()
    settings.limits = torch.tensor([NAN, INF])
    saver = pl.callbacks.ModelCheckpoint(tmp_path)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "gone", module)
        stopper = pl.callbacks.EarlyStopping("absent", strict=False)
        data = loader([(torch.ones(2, 4), torch.ones(2, 1))] * 3)
        trainer(saver, stopper).fit(Tuned(settings), data)
        content = torch.load(saver.best_model_path, weights_only=False)
        content["callbacks"][saver.state_key]["current_score"] = torch.tensor(NAN)
        content["optimizer_states"][0]["state"][0]["exp_avg_sq"].fill_(INF)
        damaged = save(content, tmp_path / "damaged" / "a.ckpt")

    found = scan(saver.best_model_path)
    assert (found.code, found.checkpoints[0]["kind"]) == (0, "lightning")
    assert found.checkpoints[0]["step"] == 3
    assert f"callbacks.{stopper.state_key}.best_score" in found.healthy
    assert list(scan(damaged).bad) == ["optimizer_states.0.state.0.exp_avg_sq"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_a_flipped_bit_fails_the_checksum(dtype, scan, tmp_path):
    path = save({"w": torch.zeros(10_000, dtype=dtype)}, tmp_path / "a.pt")
    flip_a_bit(path)
    found = scan(path)
    assert found.code == 2
    assert "checksum" in found.cause


def test_a_file_without_checksums_is_read(scan, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        path = save({"w": weights()}, tmp_path / "a.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert scan(path).code == 0


def test_a_recompressed_file_is_read(scan, tmp_path):
    with (
        zipfile.ZipFile(save({"w": weights(put=INF)}, tmp_path / "a.pt")) as old,
        zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    found = scan(tmp_path / "b.pt")
    assert (found.bad, found.cause) == ({"w": (0, 1)}, None)


@either_format
@pytest.mark.parametrize("keep", [0.1, 0.5, 0.999])
def test_a_truncated_file_says_so(options, keep, scan, tmp_path):
    path = save({"w": weights(20, 20), "n": torch.arange(9)}, tmp_path / "a.pt", **options)
    cut(path, keep)
    found = scan(path)
    assert found.code == 2
    assert "truncated" in found.cause
