"""Orbax folders and Flax's msgpack files."""

import shutil
import sys
from pathlib import Path

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

from lastgood.flax import Guard
from tests.cli.support import INF, NAN, cut


def state(put=0.0):
    kernel = jnp.arange(12.0).reshape(4, 3).at[3, 2].set(put)
    return {"params": {"kernel": kernel, "half": kernel.astype(jnp.bfloat16)}, "step": jnp.int32(7)}


def save(tree, path, **options):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as orbax:
        orbax.save(path, tree)
    return path


def save_msgpack(tree, path):
    path.write_bytes(serialization.to_bytes(tree))
    return path


@pytest.mark.parametrize("use_ocdbt", [True, False])
@pytest.mark.parametrize("use_zarr3", [True, False])
def test_each_orbax_layout_with_an_array_over_two_devices(use_ocdbt, use_zarr3, scan, tmp_path):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    tree = state(NAN) | {"key": jax.random.key(0), "name": "a", "none": None, "best_loss": INF}
    tree["params"] = jax.device_put(tree["params"], jax.NamedSharding(mesh, jax.P("x")))
    found = scan(save(tree, tmp_path / "a", use_ocdbt=use_ocdbt, use_zarr3=use_zarr3))
    assert found.bad == {"params.kernel": (1, 0), "params.half": (1, 0)}
    assert (list(found.healthy), found.cause) == (["best_loss"], None)
    assert found.checkpoints[0]["step"] == 7


def test_a_managers_folder(scan, tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step, put in [(9, 0.0), (10, 0.0), (11, INF)]:
            items = {"state": ocp.args.StandardSave(state(put)), "notes": ocp.args.JsonSave({})}
            manager.save(step, args=ocp.args.Composite(**items))
    unfinished = shutil.copytree(tmp_path / "10", tmp_path / "12.orbax-checkpoint-tmp-0")
    found = scan(tmp_path)
    assert [c["status"] for c in found.checkpoints] == ["finite", "finite", "corrupt"]
    assert set(found.bad) == {"state.params.kernel", "state.params.half"}
    assert found.newest == str(tmp_path / "10")
    assert found.folders[0]["unfinished"] == [str(unfinished)]
    assert "not finished" in scan(unfinished).cause
    shutil.rmtree(tmp_path / "10" / "state")
    assert scan(tmp_path / "10").cause == "the item state is missing"


@pytest.mark.parametrize(
    ("use_ocdbt", "pattern"),
    [
        (True, "manifest.ocdbt"),
        (True, "ocdbt.process_0/d/*"),
        (False, "params.kernel/0.0"),
        (False, "params.kernel/.zarray"),
    ],
)
@pytest.mark.parametrize("harm", [cut, lambda path: path.unlink()], ids=["cut", "lost"])
def test_an_orbax_folder_with_a_bad_file(use_ocdbt, pattern, harm, scan, tmp_path):
    tree = {"params": {"kernel": np.random.default_rng(0).normal(size=(50, 50))}}
    folder = save(tree, tmp_path / "a", use_ocdbt=use_ocdbt)
    for path in folder.glob(pattern):
        harm(path)
    found = scan(folder)
    assert found.code == 2
    assert "missing" in found.cause
    assert len(found.cause) < 200


def test_orbax_without_tensorstore_names_the_extra(scan, tmp_path, monkeypatch):
    save(state(), tmp_path / "a")
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    assert "lastgood[flax]" in scan(tmp_path).cause


def test_a_folder_behind_a_url(scan, tmp_path):
    save(state(), tmp_path / "1")
    save(state(NAN), tmp_path / "2")
    save_msgpack(state(), tmp_path / "a.msgpack")
    memory = fsspec.filesystem("memory")
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        memory.pipe_file(f"/scanned/[1]/{path.relative_to(tmp_path)}", path.read_bytes())
    try:
        found = scan("memory://scanned")
    finally:
        memory.rm("/scanned", recursive=True)
    assert [c["status"] for c in found.checkpoints] == ["finite", "finite", "corrupt"]
    assert found.newest.endswith("scanned/[1]/a.msgpack")


@pytest.mark.parametrize("write", [save, save_msgpack])
def test_optax_starts_with_healthy_infinities(write, scan, tmp_path):
    params = {"mask": jnp.ones(3), "temperature": jnp.float32(1)}
    chain = optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau())
    tree = {"params": params, "opt_state": chain.init(params), "other": optax.lbfgs().init(params)}
    found = scan(write(tree, tmp_path / "good"))
    assert found.code == 0
    assert {"opt_state.1.best_value", "other.2.value"} <= set(found.healthy)

    params["temperature"] = jnp.float32(INF)
    tree["opt_state"][0][0].nu["mask"] = jnp.full(3, -INF)
    found = scan(write(tree, tmp_path / "bad"))
    assert set(found.bad) == {"params.temperature", "opt_state.0.0.nu.mask"}


def test_a_guards_record_beside_an_nnx_state_is_exact(scan, tmp_path):
    class Model(nnx.Module):
        def __init__(self):
            self.weight = nnx.Param(jnp.array([1.0, INF, 2.0]))

    with Guard(tmp_path, diagnose=False) as guard:
        guard.wrap(lambda model: (model, 0.0))(guard.restore(Model()))
    found = scan(tmp_path)
    assert (found.code, found.healthy) == (0, {"weight.value": (0, 1)})
    for notes in tmp_path.glob("*/*/guard.json"):
        notes.unlink()
    assert scan(tmp_path).code == 1


def test_msgpack_files_without_an_extension(scan, tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 20)
    for step, put in [(11, NAN), (10, 0.0), (9, 0.0)]:
        tree = state(put) | {"step": step, "text": "x" * 300, "z": 1j, "best": np.float32(INF)}
        save_msgpack(tree, tmp_path / f"run_{step}")
    found = scan(tmp_path)
    assert found.bad == {"params.kernel": (1, 0), "params.half": (1, 0)}
    assert found.checkpoints[2]["bad"][0]["shape"] == [4, 3]
    assert found.newest == str(tmp_path / "run_10")


def test_a_truncated_msgpack_file(scan, tmp_path):
    cut(save_msgpack(state(), tmp_path / "checkpoint_1"))
    assert "truncated" in scan(tmp_path).cause
