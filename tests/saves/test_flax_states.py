"""Whatever `restore` is given comes back as it was at the save, or is refused."""

import enum
import re
import typing
from contextlib import nullcontext
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import lastgood
from lastgood.flax import Guard
from lastgood.flax import checkpoint as orbax_io
from tests.flax.support import line, line_step, train, values
from tests.saves.support import every_guard
from tests.support import saved_steps

pytestmark = pytest.mark.slow


@every_guard
@pytest.mark.parametrize("name", ["layers=[64,64]", "a*b?c{1,2}", "#1 50% 'x' &\n\\y"])
def test_any_folder_name_resumes(run, name, tmp_path):
    run(tmp_path / name, [1.0] * 2)
    assert run(tmp_path / name, [100.0] * 3) == 102


def test_a_checkpoint_that_was_written_with_no_index_of_its_arrays_resumes(tmp_path, monkeypatch):
    """As the first release wrote them under such a name."""
    folder = tmp_path / "layers=[64,64]"
    with monkeypatch.context() as patched:
        patched.setattr(orbax_io, "_PLAIN_PATH", re.compile(".*"))
        train(folder, line(0.0), line_step, [1.0] * 2)
    assert not Path(lastgood.latest(folder), "manifest.ocdbt").exists()
    assert train(folder, line(0.0), line_step, [100.0] * 3)["params"][0] == 102


@pytest.mark.parametrize("axes", [None, AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("memory", ["device", "pinned_host", "unpinned_host"])
def test_a_mesh_in_context_and_any_memory_kind_resume(axes, memory, tmp_path, said):
    mesh = jax.make_mesh((2,), ("x",), (axes or AxisType.Auto,), devices=jax.devices("cpu"))

    def initial():
        split, whole = (NamedSharding(mesh, spec) for spec in (P("x"), P()))
        kept = {"split": split, "whole": whole}
        return {
            "params": jax.device_put(jnp.zeros(4), split),
            "key": jax.device_put(jax.random.key(1), whole),
            "count": 0,
            "kept": {
                name: jax.device_put(np.arange(4.0), sharding.with_memory_kind(memory))
                for name, sharding in kept.items()
            },
        }

    def step(state, push):
        return state | {"params": state["params"] + push, "count": state["count"] + 1}, push

    with jax.set_mesh(mesh) if axes else nullcontext():
        train(tmp_path, initial(), step, [1.0] * 3, every_n_train_steps=1)
        resumed = train(tmp_path, initial(), step, [100.0] * 4, every_n_train_steps=1)
        expected = initial() | {"params": np.full(4, 103, "f4"), "count": 4}
        assert values(resumed) == values(expected)
    assert resumed["kept"]["split"].sharding == expected["kept"]["split"].sharding
    assert (saved_steps(tmp_path)[-3:], said()) == ([2, 3, 4], [])


@pytest.mark.parametrize(
    "keys",
    [
        {"a": {"b.c": 1.0}, "a.b": {"c": 2.0}, "a.b.c": 3.0},
        {"a": [1.0], "a.0": 2.0},
        {"a/b": 1.0, "a": {"b": 2.0}, "": 3.0, "..": 4.0},
    ],
)
def test_keys_that_read_alike_are_kept_apart(keys, tmp_path):
    def state(factor):
        return line(0.0, more=jax.tree.map(lambda number: jnp.full(2, factor * number), keys))

    saved = train(tmp_path, state(1), line_step, [1.0] * 2)
    assert values(train(tmp_path, state(0), line_step, [1.0] * 2)) == values(saved)
    plain = ocp.StandardCheckpointer().restore(lastgood.latest(tmp_path))
    assert sorted(values(plain)) == sorted(values(saved))


def test_a_string_comes_back(tmp_path):
    def step(state, push):
        return state | {"phase": "décroissance"}, push

    train(tmp_path, line(phase="warm-up"), step, [1.0])
    assert train(tmp_path, line(phase="warm-up"), step, [1.0])["phase"] == "décroissance"


class Moments(typing.NamedTuple):
    mean: typing.Any


@pytest.mark.parametrize(
    "make",
    [
        jax.random.key,
        jax.random.PRNGKey,
        lambda seed: jax.random.split(jax.random.key(seed, impl="rbg"), 3),
        lambda seed: jnp.full(2, seed, jnp.bfloat16),
        lambda seed: Moments(jnp.full(2, seed)),
    ],
)
def test_what_a_dict_in_extra_holds_comes_back_with_its_type(make, tmp_path):
    saved, resumed = ({"value": make(seed)} for seed in (1, 2))
    for loop in (saved, resumed):
        train(tmp_path, line(), line_step, [1.0], extra={"loop": loop})
    assert (values(resumed), type(resumed["value"])) == (values(saved), type(saved["value"]))


def beside_the_step(folder, update, steps=30):
    with Guard(folder) as guard:
        state, other = guard.restore(line(0.0), {"w": jnp.ones(5), "key": jax.random.key(0)})
        step = guard.wrap(line_step)
        for index in range(guard.step, steps):
            state, _ = step(state, 1.0)
            other = update(other, index)


@pytest.mark.parametrize("name", ["w", "key"])
def test_a_part_that_the_loop_replaces_out_of_sight_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match=r"the loop has replaced 1\.\w+.*`extra`"):
        beside_the_step(tmp_path, lambda other, _: other | {name: other[name].copy()})
    assert lastgood.latest(tmp_path) is None


@pytest.mark.parametrize("steps", [2, 30])
def test_a_part_that_stays_as_it_is_gets_one_warning(steps, tmp_path, said):
    beside_the_step(tmp_path, lambda other, _: other, steps)
    assert (saved_steps(tmp_path), len(said("No wrapped step has taken 1.key"))) == ([steps], 1)


def test_a_part_whose_turn_comes_late_is_resumed_with_no_warning(tmp_path, said):
    def run(steps):
        with Guard(tmp_path) as guard:
            first, second = guard.restore(line(0.0), line(0.0))
            step_first, step_second = guard.wrap(line_step), guard.wrap(line_step)
            for index in range(guard.step, steps):
                if index % 20 < 15:
                    first, _ = step_first(first, 1.0)
                else:
                    second, _ = step_second(second, 1.0)
        return first["params"][0], second["params"][0]

    assert (run(3), run(22), run(40), said()) == ((3, 0), (17, 5), (30, 10), [])


Phase = enum.Enum("Phase", "WARM_UP MAIN")
Level = enum.IntEnum("Level", "LOW HIGH")
Parts = enum.Flag("Parts", "HEAD BODY")


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (Phase.WARM_UP, Phase.MAIN),
        (Level.LOW, Level.HIGH),
        (Parts.HEAD, Parts.HEAD | Parts.BODY),
        (b"", b"\xff'"),
        (0j, 1 - 2j),
        (np.array(["a", "b"]), np.array(["longer", "\u00e9"])),
    ],
)
def test_a_leaf_that_orbax_does_not_take_resumes_with_its_value(first, later, tmp_path):
    def step(state):
        return {"params": state["params"] + 1, "leaf": later}, jnp.ones(())

    with Guard(tmp_path) as guard:
        guard.wrap(step)(guard.restore({"params": jnp.zeros(2), "leaf": first}))
    with Guard(tmp_path) as guard:
        resumed = guard.restore({"params": jnp.zeros(2), "leaf": first})["leaf"]
    assert type(resumed) is type(later)
    assert np.array_equal(resumed, later)
