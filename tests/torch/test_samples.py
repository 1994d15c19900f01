"""Rows of batches of any form, and the data set's own indices of them."""

import json
import math
from collections import UserDict
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import lastgood
from lastgood import Policy
from lastgood.cli.main import main
from lastgood.torch import Guard, diagnose, rerun

BAD = 13
LENIENT = Policy(max_skip_rate=1.0, spikes=False)


class Encoding(UserDict):
    def __getattr__(self, name):
        try:
            return self.data[name]
        except KeyError:
            raise AttributeError(name) from None


class Forwarding:
    """Its `__getattr__` recurses when the object is copied or unpickled in the usual way."""

    def __init__(self, **fields):
        self.fields = fields

    def __getattr__(self, name):
        return self.fields[name]


@dataclass
class Utterance:
    frames: torch.Tensor
    length: int


def padded(items):
    return rnn.pad_sequence(items, batch_first=True, padding_value=1.0)


def local_object(items):
    class Local:
        x = None

    batch = Local()
    batch.x = padded(items)
    return batch


# How a list of samples is made into a batch, and how a step gets all of its values.
FORMS = {
    "list": (list, torch.cat),
    "dicts": (lambda xs: [{"x": x} for x in xs], lambda b: torch.cat([one["x"] for one in b])),
    "objects": (
        lambda xs: [Utterance(x, len(x)) for x in xs],
        lambda b: torch.cat([one.frames.view(one.length, 2) for one in b]),
    ),
    "lengths beside": (
        lambda xs: {"x": xs, "n": [len(x) for x in xs]},
        lambda b: torch.cat([x.view(n, 2) for x, n in zip(b["x"], b["n"], strict=True)]),
    ),
    "packed": (lambda xs: rnn.pack_sequence(xs, enforce_sorted=False), lambda b: b.data),
    "nested": (
        lambda xs: torch.nested.nested_tensor(xs, layout=torch.jagged),
        lambda b: b.values(),
    ),
    "offsets": (
        lambda xs: (torch.cat(xs), torch.tensor([0, *map(len, xs)]).cumsum(0)),
        lambda b: b[0],
    ),
    "encoding": (lambda xs: Encoding(x=padded(xs)), lambda b: b.x),
    "forwarding": (lambda xs: Forwarding(x=padded(xs)), lambda b: b.x),
    "local": (local_object, lambda b: b.x),
}


def sequences(count, bad, value):
    generator = torch.Generator().manual_seed(0)
    items = [1 + torch.rand(3 + i * 5 % 7, 2, generator=generator) for i in range(count)]
    for index in bad:
        items[index][1, 0] = value
    return items


def training(values_of=lambda batch: batch):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def train_step(batch):
        optimizer.zero_grad()
        loss = model(values_of(batch).log()).mean()
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, train_step


@pytest.mark.parametrize(("value", "phase"), [(-1.0, "forward"), (math.nan, "input")])
@pytest.mark.parametrize("form", FORMS)
def test_the_row_is_the_sample_and_its_step_can_be_run_again(form, value, phase, tmp_path):
    collate, values_of = FORMS[form]
    model, optimizer, train_step = training(values_of)
    with Guard(tmp_path, model, optimizer) as guard:
        guard.wrap(train_step)(collate(sequences(6, [], 1)[1:]))
        guard.wrap(train_step)(collate(sequences(5, [3], value)))
    incident = guard.last_incident
    assert (incident.origin.phase, incident.origin.rows, incident.diagnosis) == (phase, (3,), None)
    assert rerun(train_step, incident).isnan()


def test_a_nested_tensor_is_traced_through_its_own_operations():
    nested = torch.nested.nested_tensor(sequences(4, [2], -1.0), layout=torch.jagged)
    origin = diagnose(lambda x: x.sqrt().values().sum(), nested)
    assert (origin.op, origin.rows) == ("sqrt", (2,))


def longest_first(items):
    return padded(sorted(items, key=len, reverse=True))


def run(folder, loader, epochs=3, watch=False, **options):
    model, optimizer, train_step = training()
    model.register_forward_pre_hook(lambda module, args: args[0].log() if watch else None)
    torch.manual_seed(0)
    seen = []
    with Guard(folder, model, optimizer, policy=LENIENT, **options) as guard:
        for epoch in range(epochs):
            getattr(loader.sampler, "set_epoch", int)(epoch)
            for _, batch in guard.steps(loader):
                seen.append(batch.nan_to_num().tolist())
                if watch:
                    guard.watch(model(batch).mean()).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                else:
                    guard.wrap(train_step)(batch)
    return [incident.origin for incident in lastgood.incidents(folder)], seen


def stacked(bad=(BAD,), value=-1.0):
    return [item[:3] for item in sequences(24, bad, value)]


LOADERS = {
    "shuffled": lambda: DataLoader(stacked(), 4, shuffle=True),
    "marked": lambda: DataLoader(stacked(value=math.nan), 5, shuffle=True),
    "workers": lambda: DataLoader(stacked(), 4, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(stacked(), 4, True, num_workers=1, persistent_workers=True),
    "stateful": lambda: StatefulDataLoader(stacked(), 4, shuffle=True),
    "sorted": lambda: DataLoader(sequences(24, [BAD], -1.0), 6, True, collate_fn=longest_first),
    "one by one": lambda: DataLoader(stacked(), None, shuffle=True),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", LOADERS)
def test_a_bad_sample_has_one_index_in_every_epoch(name, tmp_path):
    torch.manual_seed(0)
    origins, seen = run(tmp_path / "on", LOADERS[name]())
    assert [origin.samples for origin in origins] == [(BAD,)] * 3
    torch.manual_seed(0)
    assert seen == run(tmp_path / "off", LOADERS[name](), diagnose=False)[1]


def test_a_distributed_samplers_index_is_the_data_sets(tmp_path):
    found = []
    for rank in range(2):
        loader = DataLoader(stacked(), 4, sampler=DistributedSampler(stacked(), 2, rank))
        found += run(tmp_path / str(rank), loader)[0]
    assert [origin.samples for origin in found] == [(BAD,)] * 3


def test_samples_are_named_under_watch(tmp_path):
    origins, _ = run(tmp_path, LOADERS["shuffled"](), watch=True)
    assert [(origin.op, origin.samples) for origin in origins] == [("log", (BAD,))] * 3


def test_the_loader_is_left_as_it_was(tmp_path):
    loader = LOADERS["shuffled"]()
    before = dict(vars(loader))
    run(tmp_path, loader, epochs=1)
    assert vars(loader) == before


def test_status_and_the_report_list_the_samples_that_keep_failing(tmp_path, capsys):
    origins, _ = run(tmp_path, DataLoader(stacked([2, BAD, 20]), 4, shuffle=True), epochs=6)
    assert all(origin.samples for origin in origins)
    main(["status", str(tmp_path), "--json"])
    listed = json.loads(capsys.readouterr().out)["samples"]
    assert [(entry["index"], entry["count"]) for entry in listed] == [(2, 6), (BAD, 6), (20, 6)]
    main(["status", str(tmp_path)])
    assert "keep failing: [2, 13, 20]" in capsys.readouterr().out
    main(["report", str(tmp_path), "-o", str(tmp_path / "page.html")])
    assert "[2, 13, 20]" in (tmp_path / "page.html").read_text()
