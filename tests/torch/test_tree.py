"""Tensors are found in every kind of container: in a batch, in a state and in a save."""

import collections
import dataclasses
import math
import types

import pytest
import torch
from torch import nn

import lastgood
from lastgood.torch import Guard, tree
from tests.support import actions, names

Pair = collections.namedtuple("Pair", "x note")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor


class Slotted:
    __slots__ = ("unset", "x")

    def __init__(self, x):
        self.x = x


class Store(collections.abc.MutableMapping):
    """A shallow copy of it shares its items."""

    def __init__(self, **items):
        self.content = items

    def __getitem__(self, key):
        return self.content[key]

    def __setitem__(self, key, value):
        self.content[key] = value

    def __delitem__(self, key):
        del self.content[key]

    def __iter__(self):
        return iter(self.content)

    def __len__(self):
        return len(self.content)


def circular(x):
    node = types.SimpleNamespace(x=x, links={})
    node.links |= {"self": node, "links": node.links}
    return node


# How to put a tensor in a container, how to get it out, and its name there.
KINDS = {
    "named tuple": (lambda x: Pair(x, "text"), lambda c: c.x, "0"),
    "deque": (lambda x: collections.deque([x], 3), lambda c: c[0], "0"),
    "dataclass": (Frozen, lambda c: c.x, "x"),
    "slots": (Slotted, lambda c: c.x, "x"),
    "user dict": (lambda x: collections.UserDict(x=x), lambda c: c["x"], "x"),
    "own mapping": (lambda x: Store(x=x), lambda c: c["x"], "x"),
    "read-only mapping": (lambda x: types.MappingProxyType({"x": x}), lambda c: c["x"], "x"),
    "cycle": (circular, lambda c: c.x, "x"),
    "nested objects": (
        lambda x: types.SimpleNamespace(views=[Slotted(x)]),
        lambda c: c.views[0].x,
        "views.0.x",
    ),
}
kinds = pytest.mark.parametrize(("pack", "unpack", "name"), KINDS.values(), ids=KINDS)


@kinds
def test_a_map_gives_the_same_kind_and_leaves_the_original(pack, unpack, name):
    tensor = torch.ones(2)
    container = pack(tensor)
    assert tree.named_tensors({"in": container}) == [(f"in.{name}", tensor)]
    doubled = tree.map_leaves(container, tree.is_tensor, lambda _, leaf: 2 * leaf)
    assert (type(doubled), unpack(doubled).tolist()) == (type(container), [2, 2])
    assert unpack(container) is tensor


@kinds
def test_the_bad_row_of_a_batch_is_found(pack, unpack, name, tmp_path):
    model, x = nn.Linear(2, 1), torch.ones(4, 2)
    optimizer = torch.optim.SGD(model.parameters())
    x[2, 1] = math.nan

    def step(batch):
        model(unpack(batch)).sum().backward()
        optimizer.step()

    with Guard(tmp_path, model, optimizer) as guard:
        guard.wrap(step)(pack(x))
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.origin.phase, incident.origin.rows) == ("input", (2,))


@kinds
def test_a_protected_save_is_refused(pack, unpack, name, tmp_path):
    model = nn.Linear(1, 1)
    with Guard(tmp_path, model, torch.optim.SGD(model.parameters())) as guard:
        assert guard.protect(print)({"in": pack(torch.tensor([math.nan]))}) is False
    assert names(lastgood.incidents(tmp_path)[0]) == [f"in.{name}"]


def test_an_object_in_an_optimizers_state_is_checked_and_restored_in_place(tmp_path):
    class Projected(torch.optim.SGD):
        def step(self):
            (weight,) = self.param_groups[0]["params"]
            projector = self.state[weight].setdefault("projector", kept)
            projector.x, projector.calls = projector.x + 1 / weight.grad, projector.calls + 1

    model = nn.Linear(1, 1, bias=False)
    kept, optimizer = types.SimpleNamespace(x=torch.zeros(1, 1), calls=0), Projected([model.weight])
    with Guard(tmp_path, model, optimizer, diagnose=False) as guard:
        for push in (1.0, 0.0, 0.5):
            optimizer.zero_grad()
            guard.watch(model.weight.sum() * push).backward()
            optimizer.step()
    assert actions(tmp_path) == [(1, "skip")]
    assert names(lastgood.incidents(tmp_path)[0]) == ["weight.projector.x"]
    assert optimizer.state[model.weight]["projector"] is kept
    assert (kept.x.item(), kept.calls) == (3, 2)


def test_the_walk_stays_out_of_the_rest_of_the_program():
    model, tensor = nn.Linear(1, 1), torch.ones(1)
    deep = tensor
    for _ in range(3):
        deep = types.SimpleNamespace(inner=deep)
    trainer = types.SimpleNamespace(
        model=model,
        optimizer=torch.optim.SGD(model.parameters()),
        data=torch.utils.data.TensorDataset(tensor),
        samples=[tensor] * 5000,
        deep=deep,
    )
    assert tree.named_tensors(trainer) == []
    assert tree.map_leaves([trainer], tree.is_tensor, lambda _, leaf: 2 * leaf)[0] is trainer
