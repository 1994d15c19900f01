"""In its first step a run shows that it can be resumed, or is refused."""

import dataclasses
import enum
import errno
import os
import typing
from collections import deque
from pathlib import Path

import jax
import jax.numpy as jnp
import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from lightning.pytorch.plugins import CheckpointIO

import lastgood
from lastgood import flax as with_flax
from lastgood.lightning import LastGood
from lastgood.storage import stage
from lastgood.torch import Guard
from lastgood.transformers import LastGood as TrainerLastGood
from tests.flax.support import line, line_step, train
from tests.lightning.support import fit
from tests.run.support import Line, in_torch
from tests.saves.support import Pushed, ahead_of, contents, every_guard, pushing_trainer
from tests.support import saved_steps
from tests.torch.support import linear_guard, pushed


class Phase(enum.Enum):
    WARM_UP = 1


class Pair(typing.NamedTuple):
    low: int
    high: int


@dataclasses.dataclass
class Settings:
    steps: int


@dataclasses.dataclass
class Checked:
    steps: int

    def __post_init__(self):
        assert self.steps


PLAIN = [Settings(4), Phase.WARM_UP, Pair(1, 2), Path("a/b")]


class Holder(pl.Callback):
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def hold_in_torch(folder, value, steps):
    holder = Holder(value)
    guard, step = linear_guard(folder, extra={"holder": holder})
    with guard:
        guard.restore()
        for _ in range(guard.step, steps):
            step()
    return holder.value


def hold_in_lightning(folder, value, steps):
    holder = Holder(value)
    fit(Line(), list(torch.ones(9)), LastGood(folder, resume=True), holder, max_steps=steps)
    return holder.value


def hold_in_trainer(folder, value, steps):
    made = pushing_trainer("out", [1.0] * steps)
    made.optimizer = torch.optim.SGD(made.model.parameters(), 1.0)
    made.lr_scheduler = torch.optim.lr_scheduler.ConstantLR(made.optimizer)
    made.lr_scheduler.value = value
    made.add_callback(TrainerLastGood(made, folder, resume=True))
    made.train()
    return made.lr_scheduler.value


every_holder = pytest.mark.parametrize("hold", [hold_in_torch, hold_in_lightning, hold_in_trainer])


@every_holder
def test_records_and_arrays_in_the_state_are_resumed(hold, tmp_path, said):
    allowed = set(torch.serialization.get_safe_globals())
    hold(tmp_path, [PLAIN, np.arange(3.0)], 2)
    records, array = hold(tmp_path, None, 3)
    assert (records, array.tolist(), said()) == (PLAIN, [0, 1, 2], [])
    assert set(torch.serialization.get_safe_globals()) <= allowed


@every_holder
@pytest.mark.parametrize(("value", "name"), [(Checked(4), "Checked"), (deque([1]), "deque")])
def test_a_class_that_would_not_load_is_refused_in_the_first_step(hold, value, name, tmp_path):
    hold(tmp_path, 1, 2)
    before = saved_steps(tmp_path)
    with pytest.raises(ValueError, match=rf"could not be resumed.*{name}.*add_safe_globals"):
        hold(tmp_path / "new", value, 5)
    assert lastgood.latest(tmp_path / "new") is None
    assert saved_steps(tmp_path) == before


@every_holder
def test_a_class_that_the_user_has_allowed_is_resumed(hold, tmp_path):
    with torch.serialization.safe_globals([Checked]):
        hold(tmp_path, Checked(4), 2)
        assert hold(tmp_path, None, 3) == Checked(4)


@every_holder
def test_a_state_that_cannot_be_pickled_is_refused(hold, tmp_path):
    with pytest.raises(ValueError, match=r"could not be resumed.*lambda"):
        hold(tmp_path, lambda: 0, 5)


def test_an_object_that_cannot_load_its_own_state_is_refused_and_left_as_it_is(tmp_path):
    class Misspelt:
        count = 3

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = 0
            self.count = state["counts"]

    value = Misspelt()
    guard, step = linear_guard(tmp_path, extra={"mine": value})
    with pytest.raises(ValueError, match=r"extra\['mine'\].*KeyError\('counts'\)"), guard:
        step()
    assert value.count == 3


def test_a_leaf_that_jax_does_not_look_into_is_refused(tmp_path):
    state = line(rng=np.random.default_rng(0))
    with pytest.raises(ValueError, match=r"rng is a Generator.*`extra`"):
        train(tmp_path, state, line_step.__wrapped__, [1.0] * 3)


@every_guard
def test_storage_that_changes_what_it_is_given_is_refused(run, url, monkeypatch):
    def put_file(system, source, path, **options):
        system.pipe_file(path, Path(source).read_bytes()[::-1])

    monkeypatch.setattr(MemoryFileSystem, "put_file", put_file)
    with pytest.raises(ValueError, match="does not match its checksum"):
        run(url, [1.0] * 3)
    assert not [name for name in MemoryFileSystem().find(url) if "checkpoint-" in name]


def test_a_value_that_comes_back_changed_is_refused(tmp_path, monkeypatch):
    real = torch.load

    def load(*args, **options):
        saved = real(*args, **options)
        saved["model"]["weight"][0, -1] += 1
        return saved

    monkeypatch.setattr(torch, "load", load)
    with pytest.raises(ValueError, match=r"model\.weight does not come back"):
        in_torch(tmp_path, [1.0] * 3)


@every_guard
def test_a_full_disk_is_found_at_the_start_and_costs_no_checkpoint(run, tmp_path, monkeypatch):
    def seal(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run(tmp_path, [1.0] * 2)
    before = {name: content for name, content in contents(tmp_path).items() if "check" in name}
    with monkeypatch.context() as patched:
        patched.setattr(stage.Stage, "seal", seal)
        with pytest.raises(OSError, match=r"cannot write checkpoints.*No space left"):
            run(tmp_path, [1.0] * 9)
    assert {n: content for n, content in contents(tmp_path).items() if "check" in n} == before
    assert run(tmp_path, [100.0] * 3) == 102


@every_guard
def test_a_short_outage_at_the_start_is_waited_out(run, url, monkeypatch, said):
    failures = [None] * 3

    def fail(path):
        if failures:
            raise ConnectionError(failures.pop())

    ahead_of(monkeypatch, "put_file", fail)
    assert run(url, [1.0] * 3) == 3
    assert (failures, said()) == ([], [])


@every_guard
def test_the_trial_leaves_no_file_and_hides_no_run(run, tmp_path):
    run(tmp_path, [1.0] * 3)
    assert saved_steps(tmp_path) == [3]
    assert not list(tmp_path.rglob("*lastgood-tmp*"))


def test_it_is_made_again_once_the_optimizer_has_a_state(tmp_path):
    class Keeps(torch.optim.SGD):
        def step(self):
            self.state[model.weight]["history"] = deque([1])

    model = torch.nn.Linear(1, 1)
    optimizer = Keeps(model.parameters())
    with Guard(tmp_path, model, optimizer, diagnose=False) as guard:
        guard.watch(model.weight.sum() * torch.nan).backward()
        optimizer.step()
        optimizer.zero_grad()
        guard.watch(model.weight.sum()).backward()
        with pytest.raises(ValueError, match="deque"):
            optimizer.step()


def test_a_lazy_layer_whose_turn_has_not_come_is_no_ground_for_a_refusal(tmp_path):
    model = torch.nn.ModuleList([torch.nn.Linear(1, 1), torch.nn.LazyLinear(1)])
    optimizer = torch.optim.SGD(model.parameters())
    with Guard(tmp_path, model, optimizer) as guard:
        for layer in model:
            optimizer.zero_grad()
            guard.watch(layer(torch.ones(1)).sum()).backward()
            optimizer.step()
    assert saved_steps(tmp_path) == [2]


def large_in_torch(folder):
    pushed(folder, [1.0], size=2**23)


def large_in_lightning(folder):
    module = Line()
    module.weight = torch.nn.Parameter(torch.zeros(2**23))
    fit(module, list(torch.ones(1)), LastGood(folder))


def large_in_trainer(folder):
    model = Pushed(2**23)
    model.bias = torch.nn.Parameter(torch.zeros(2))
    made = pushing_trainer("out", [1.0], model=model, optim="adamw_torch")
    made.add_callback(TrainerLastGood(made, folder))
    made.train()


def large_in_flax(folder):
    weights = jax.random.normal(jax.random.key(0), (2**23,))
    train(folder, {"params": weights, "scale": jnp.ones(2)}, line_step, [1.0])


@pytest.mark.parametrize(
    "run", [large_in_torch, large_in_lightning, large_in_trainer, large_in_flax]
)
def test_the_trial_of_a_large_state_is_small(run, url, monkeypatch):
    sizes = {True: 0, False: 0}
    real = MemoryFileSystem.put_file

    def put_file(system, source, path, **options):
        sizes["lastgood-tmp" in path] += os.path.getsize(source)
        real(system, source, path, **options)

    monkeypatch.setattr(MemoryFileSystem, "put_file", put_file)
    run(url)
    MemoryFileSystem().rm(url, recursive=True)
    assert 0 < sizes[True] < 2**17 < 2**24 < sizes[False]


def test_lightning_resumes_beside_a_checkpoint_plugin_with_a_format_of_its_own(tmp_path):
    class Elsewhere(CheckpointIO):
        def save_checkpoint(self, *args, **options):
            raise NotImplementedError

        load_checkpoint = remove_checkpoint = save_checkpoint

    for steps, push in ((2, 1.0), (3, 100.0)):
        module, guard = Line(), LastGood(tmp_path, resume=True)
        fit(module, list(torch.full((9,), push)), guard, max_steps=steps, plugins=[Elsewhere()])
    assert module.weight[0] == 102


def test_a_guard_that_was_refused_frees_its_folder(tmp_path):
    with with_flax.Guard(tmp_path) as guard, pytest.raises(ValueError, match="Generator"):
        guard.wrap(line_step.__wrapped__)(line(rng=np.random.default_rng(0)), 1.0)
    assert train(tmp_path, line(0.0), line_step, [1.0])["params"][0] == 1
