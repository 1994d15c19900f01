"""What a run stores today has the keys of format 1, and means the same by them."""

import io
import json
import math
import typing
from pathlib import Path

import numpy as np
import pytest
import torch

import lastgood
from lastgood.core import stats
from lastgood.storage import schema
from lastgood.torch import Guard
from tests.run import support

RELEASED = Path(__file__).parent / "format-1"
GUARDS = ["torch", "lightning", "flax"]
NOTES = {"torch": schema.TorchNotes, "lightning": schema.LightningNotes, "flax": schema.FlaxNotes}
# The keys that have been added within the format. A reader does without them.
OPTIONAL = (
    "/journal/origin/samples",
    "/journal/origin/tested",
    "/journal/origin/library_",
    "/batch/batch_idx",
    "/batch/pickled",
    *("/notes/guard/settings", "/journal/start", "/notes/passes"),
    *("/notes/ranks/passes", "/notes/ranks/loop", "/notes/guard/trend/from_zero"),
)


def notes_of(guard, checkpoint):
    if guard == "flax":
        return json.loads((checkpoint / "guard.json").read_text())
    if guard == "torch":
        return torch.load(checkpoint / "state.pt")["lastgood"]
    return torch.load(checkpoint / "state.ckpt")["callbacks"]["LastGood"]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def stored(guard, folder):
    """All that the guard itself wrote in the only run in `folder`."""
    (run,) = folder.glob("run-*")
    checkpoint, batch = run / "checkpoint-000002-step-4", next(run.rglob("failed-step-1.batch"))
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    paths = [*run.iterdir(), *checkpoint.iterdir(), batch]
    return {
        "names": {path.name for path in paths if path.name != ".cache"},
        # Orbax gives its files random names.
        "manifest": manifest | {"files": {"one": manifest["files"].popitem()[1]}},
        "notes": notes_of(guard, checkpoint),
        "journal": lines(run / "incidents.jsonl"),
        "history": lines(run / "history.ndjson"),
        "batch": dict(np.load(batch)) if guard == "flax" else torch.load(batch),
    }


def key_paths(value, path=""):
    if isinstance(value, bytes):
        return key_paths(torch.load(io.BytesIO(value)), path)
    if isinstance(value, dict):
        below = (key_paths(item, f"{path}/{key}") for key, item in value.items())
        return {path}.union(*below)
    items = value if isinstance(value, list | tuple) else ()
    return {path}.union(*(key_paths(item, path) for item in items))


def assert_declared(value, kind):
    """Each dict in `value` has the keys that its place in `kind` declares."""
    if typing.is_typeddict(kind):
        hints = typing.get_type_hints(kind)
        assert kind.__required_keys__ <= value.keys() <= hints.keys(), kind
        for key, item in value.items():
            assert_declared(item, hints[key])
    elif typing.get_origin(kind) in (list, dict):
        for item in value.values() if isinstance(value, dict) else value:
            assert_declared(item, typing.get_args(kind)[-1])
    elif value is not None:
        for option in filter(typing.is_typeddict, typing.get_args(kind)):
            assert_declared(value, option)


@pytest.mark.parametrize("guard", GUARDS)
def test_a_new_run_stores_what_the_released_one_did(guard, tmp_path):
    getattr(support, f"in_{guard}")(tmp_path, [1.0, -1.0, 1.0, 1.0], keep=1)
    new, old = stored(guard, tmp_path), stored(guard, RELEASED / guard)
    assert new["names"] == old["names"]
    accelerators = {path for path in key_paths(new) if path.endswith("/cuda")}
    added = {path for path in key_paths(new) if path.startswith(OPTIONAL)}
    assert key_paths(new) - accelerators - added == key_paths(old)
    assert_declared(new["notes"], NOTES[guard])

    state, released = new["notes"]["guard"], old["notes"]["guard"]
    released["ladder"]["recent"] = [[1, False, True, "nonfinite"]]
    blocks = [guard["trend"]["spikes"].pop("block") for guard in (state, released)]
    assert blocks[0] == [pytest.approx(stats) for stats in blocks[1]]
    del state["settings"]
    state["trend"].pop("from_zero", None)
    assert state | {"run": ""} == released | {"run": ""}


@pytest.mark.parametrize("guard", GUARDS)
def test_the_schema_declares_the_released_keys(guard):
    old = stored(guard, RELEASED / guard)
    assert_declared(old["notes"], NOTES[guard])
    assert_declared(old["manifest"], schema.Manifest)
    for line in old["history"]:
        assert {"format", *schema.StepsLine.__required_keys__} == line.keys()
    if guard != "flax":
        assert_declared(old["batch"], schema.TorchFailedBatch)


def test_the_keys_that_the_released_runs_had_no_use_for(tmp_path):
    model = torch.nn.Linear(1, 1)
    model.register_buffer("mask", torch.tensor([0.0, -math.inf]))
    optimizer = torch.optim.SGD(model.parameters())
    with Guard(tmp_path, model, optimizer, policy=lastgood.Policy(max_skips=0)) as guard:
        for push in (1.0, math.nan):
            guard.watch(model.weight.sum() * push).backward()
            optimizer.step()
    checkpoint = torch.load(lastgood.latest(tmp_path))
    assert_declared(checkpoint, schema.TorchCheckpoint)
    assert list(checkpoint) == ["model", "optimizer", "extra", "params", "lastgood"]
    assert checkpoint["lastgood"]["guard"]["infinities"] == {
        "mask": {"shape": [2, 1], "signs": "eJxj+A8AAQEBAA=="}
    }
    (history,) = tmp_path.glob("run-*/history.ndjson")
    assert lines(history)[-1].keys() == {"format", "step", "steps", "norms"}


def test_the_statistics_keep_the_names_that_checkpoints_hold_them_under():
    assert [stats.LOSS, stats.GRADIENT_NORM, stats.OPTIMIZER_STATE_NORM, stats.WEIGHT_NORM] == [
        "loss",
        "gradient norm",
        "optimizer state's norm",
        "weights' norm",
    ]


def test_public_records_keep_the_paths_that_pickles_name():
    """A `Policy` among a module's hyper-parameters goes into its checkpoints."""
    paths = [
        f"{kind.__module__}.{kind.__name__}"
        for kind in (lastgood.Policy, lastgood.Incident, lastgood.TrainingHalted)
    ]
    assert paths == [
        "lastgood.core.policy.Policy",
        "lastgood.core.incident.Incident",
        "lastgood.core.errors.TrainingHalted",
    ]
