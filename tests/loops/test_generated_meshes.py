"""Flax loops on four devices, from seeds. Each has a skip, a rollback, a kill and a resume."""

import os
import shutil

import jax
import numpy as np
import pytest

import lastgood
from lastgood.flax import Guard
from lastgood.storage import runs
from tests.loops.mesh_recipe import BAD_ROW, DEVICES, STREAK, MeshLoop, draw_mesh, mesh_batches
from tests.support import actions

LOOPS = int(os.environ.get("LOOPS", "60"))
ORIGINS = {
    "nan_input": ("input", ""),
    "negative_root": ("forward", "jnp.sqrt("),
    "root_of_zero": ("backward", "jnp.sqrt("),
    "loss_alone": ("forward", "jnp.log("),
}

pytestmark = pytest.mark.skipif(jax.device_count() < DEVICES, reason="needs four devices")


def values(loop):
    return {name: np.array(jax.device_get(leaf)) for name, leaf in loop.leaves().items()}


def places(loop):
    """Each leaf's kind of memory, and the part of it that each device has."""
    return {
        name: (leaf.sharding.memory_kind, leaf.sharding.devices_indices_map(leaf.shape))
        for name, leaf in loop.leaves().items()
    }


def train(recipe, data, folder, killed=None, diagnose=True):
    """The loop, and its state after each step. A kill is a copy of the folder as it then is."""
    loop, seen = MeshLoop(recipe), {}
    mode = dict.fromkeys({recipe.mode} - {"default"}, True)
    with loop.settings(), Guard(folder, every_n_train_steps=7, diagnose=diagnose, **mode) as guard:
        loop.begin(guard, data[0])
        seen[guard.step - 1] = values(loop)
        for index, batch in guard.steps(data):
            if killed and index == recipe.kill_step:
                for thread in list(runs.saving):
                    thread.join()
                shutil.copytree(folder, killed)
            loop.step(batch)
            seen[index] = values(loop)
    return loop, seen


def unguarded(recipe, data):
    loop, seen = MeshLoop(recipe), []
    with loop.settings():
        loop.begin(None, data[0])
        for batch in data:
            loop.step(batch)
            seen.append(values(loop))
    return loop, seen


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(LOOPS // 4))
def test_every_promise_holds_on_four_devices(seed, tmp_path, said, monkeypatch):
    # Only the first bad step is diagnosed.
    monkeypatch.setattr("lastgood.diagnosis.diagnoser._ALLOWANCE_S", 0)
    monkeypatch.setattr("lastgood.diagnosis.diagnoser._SHARE", 0)
    recipe = draw_mesh(seed)
    print(recipe)
    data, bad, first, killed = mesh_batches(recipe), recipe.bad_step, tmp_path / "a", tmp_path / "b"
    loop, seen = train(recipe, data, first, killed)
    assert actions(first) == [(i, "skip") for i in (bad, *STREAK[:-1])] + [(STREAK[-1], "rollback")]
    assert not said("could not")

    incident = lastgood.incidents(first)[0]
    phase, source = ORIGINS[recipe.fault]
    assert (incident.origin.phase, incident.diagnosis) == (phase, None)
    assert source in (incident.origin.source or "")
    assert incident.origin.rows == (BAD_ROW,)

    # Up to the streak it is an unguarded run without the bad batch.
    healthy = [i for i in range(STREAK.start) if i != bad]
    twin, twin_seen = unguarded(recipe, [data[i] for i in healthy])
    for index, expected in zip(healthy, twin_seen, strict=True):
        np.testing.assert_equal(seen[index], expected)
    assert places(loop) == places(twin)
    assert loop.traces == twin.traces

    # A bad step changes nothing. A late verdict on the loss is not the hook's to act on.
    if not (recipe.mode == "late" and recipe.fault == "loss_alone"):
        np.testing.assert_equal(seen[bad], seen[bad - 1])
    for index in STREAK[:-1]:
        np.testing.assert_equal(seen[index], seen[STREAK.start - 1])

    # The rollback goes to the start, from where the weights move a quarter as far.
    if recipe.mode != "late":
        np.testing.assert_equal(seen[STREAK[-1]], seen[-1])
    weights = next(name for name in seen[0] if "'w'" in name)
    moved = np.abs(seen[STREAK[-1] + 1 + recipe.accumulates][weights] - seen[-1][weights])
    np.testing.assert_allclose(moved, 0.05 / 4, rtol=0.01)

    # A resume is exact. Ahead of the streak it has no snapshot of the start, but a checkpoint.
    resumed, resumed_seen = train(recipe, data, killed, diagnose=False)
    start = min(resumed_seen) + 1
    assert start >= (recipe.kill_step - 1) // 7 * 7
    rollback = lastgood.incidents(killed)[-1]
    assert (rollback.step, rollback.action) == (STREAK[-1], "rollback")
    for index in range(start, STREAK[-1] if rollback.restored_step else len(data)):
        if recipe.mode != "late" or index not in (bad, STREAK[-1]):
            np.testing.assert_equal(resumed_seen[index], seen[index])
    if rollback.restored_step and recipe.mode != "late":
        np.testing.assert_equal(resumed_seen[STREAK[-1]], seen[rollback.restored_step - 1])
    assert places(resumed) == places(loop)
