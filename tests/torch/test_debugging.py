"""`diagnose`, `rerun`, a library's line, and the model's part of a step under `watch`."""

import copy
import importlib.util
import io
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import lastgood
from lastgood import Policy
from lastgood.torch import Guard, diagnose, rerun
from tests.torch.support import assert_same


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gain = nn.Parameter(torch.ones(2))
        self.root = Root()
        self.head = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(0.2), nn.Linear(2, 1))
        self.calls = 0

    def forward(self, x, targets=None):
        self.calls += 1
        guess = self.head(self.root(x * self.gain))
        return guess if targets is None else (guess, F.mse_loss(guess, targets))


def inputs(value=1.0):
    x = torch.arange(1.0, 9).view(4, 2)
    x[2, 1] = value
    return x


CASES = [(-1.0, "forward", "sqrt"), (0.0, "backward", "sqrt"), (math.nan, "input", None)]


@pytest.mark.parametrize(("value", "phase", "op"), [*CASES, (1.0, None, None)])
def test_diagnose_finds_the_origin_and_leaves_no_trace(value, phase, op):
    model = Net()
    model.gain.grad = gradient = torch.full((2,), 7.0)
    x = inputs(value).requires_grad_()
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state(), x.detach().clone()
    origin = diagnose(lambda x, y: F.mse_loss(model(x), y), x, y=torch.zeros(4, 1))
    if phase is None:
        assert origin is None
    else:
        assert (origin.phase, origin.op, origin.rows) == (phase, op, (2,))
        assert origin.module == (op and "root")
    assert_same((model.state_dict(), torch.get_rng_state()), before[:2])
    assert model.gain.grad is gradient and gradient.tolist() == [7, 7]
    assert (model.head[2].weight.grad, x.grad, model.calls) == (None, None, 0)


def test_an_origin_prints_as_the_halts_account(tmp_path):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters())

    def train_step(x):
        model(x).sum().backward()
        optimizer.step()

    guard = Guard(tmp_path, model, optimizer, policy=Policy.halt())
    with pytest.raises(lastgood.TrainingHalted) as halt, guard:
        guard.wrap(train_step)(inputs(0.0))
    model = Net()
    account = str(diagnose(lambda x: model(x).sum(), inputs(0.0)))
    assert "return x.sqrt()" in account and account in str(halt.value)


def test_diagnose_takes_a_model_a_bare_tensor_and_a_whole_step():
    assert diagnose(Net(), inputs(0.0), torch.zeros(4, 1)).module == "root"
    weight = torch.zeros(3, requires_grad=True)
    assert diagnose(lambda: checkpoint(torch.sqrt, weight, use_reentrant=True).sum()).op
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())

    def train_step(x):
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
        return loss.item()

    assert diagnose(train_step, inputs(0.0)).op == "sqrt"
    assert_same(model.state_dict(), Net().state_dict())
    assert not optimizer.state and weight.grad is None and model.gain.grad is None


def test_diagnose_explains_an_error_that_nan_caused_and_passes_any_other_on():
    def loss_fn(x):
        mean = x.log()
        return torch.distributions.Normal(mean, 1).log_prob(x).sum()

    assert diagnose(loss_fn, inputs(-1.0)).source == "mean = x.log()"
    with pytest.raises(RuntimeError, match="shapes"):
        diagnose(lambda x: x.log() @ x, inputs(-1.0))
    with pytest.raises(TypeError, match="returns its loss"):
        diagnose(lambda: None)


def test_diagnose_passes_on_an_error_that_it_cannot_test():
    weights = iter([1.0, 2.0])

    def loss_fn(x):
        # Any earlier `torch.compile` turns off the default of validating.
        normal = torch.distributions.Normal(x.log(), 1, validate_args=True)
        return normal.log_prob(x).sum() * next(weights)

    with pytest.raises(ValueError, match="Expected parameter loc"):
        diagnose(loss_fn, inputs(-1.0))


def test_a_librarys_line_is_given_beside_the_users(tmp_path):
    path = tmp_path / "site-packages" / "zoo" / "layers.py"
    path.parent.mkdir(parents=True)
    path.write_text("def scaled(x):\n    return x / x.amin(1, keepdim=True)\n")
    spec = importlib.util.spec_from_file_location("layers", path)
    layers = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(layers)
    origin = diagnose(lambda x: layers.scaled(x).sum(), inputs(0.0))
    assert (origin.file, origin.library_file, origin.library_line) == (__file__, str(path), 2)
    assert "  library  zoo/layers.py:2\n           return x / x.amin(" in str(origin)
    assert diagnose(lambda x: F.normalize(x, eps=0).sum(), torch.zeros(2, 2)).library_file is None


def test_rerun_loads_the_halts_weights_and_random_numbers(tmp_path):
    def make():
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        def train_step(x, *, scale):
            guess = model(x)
            (guess * scale).sum().backward()
            optimizer.step()
            return guess

        return model, optimizer, train_step

    model, optimizer, train_step = make()
    guesses = []
    guard = Guard(tmp_path, model, optimizer, policy=Policy.halt())
    with pytest.raises(lastgood.TrainingHalted) as halt, guard:
        step = guard.wrap(lambda x, scale: guesses.append(train_step(x, scale=scale)))
        for scale in (1.0, math.inf):
            step(inputs(), scale=scale)
    for failure in (halt.value, tmp_path):
        model, _, train_step = make()
        assert torch.equal(rerun(train_step, failure, model=model), guesses[1])
    with pytest.raises(ValueError, match="needs a halt"):
        rerun(train_step, halt.value.incident.batch, model=model)
    with pytest.raises(ValueError, match="No batch"):
        rerun(train_step, tmp_path / "empty")


def test_rerun_refuses_a_folder_that_lacks_the_models_weights(tmp_path):
    (incident,), *_ = watched(tmp_path, [inputs(-1.0)], LOSSES["outside"])
    (tmp_path / "checkpoint-1").mkdir()
    halt = lastgood.TrainingHalted("halted", incident, str(tmp_path / "checkpoint-1"))
    with pytest.raises(ValueError, match="does not fit `model=`"):
        rerun(Net(), halt, model=Net())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("key", ["model", "state_dict"])
def test_rerun_loads_a_folder_of_shards(key, tmp_path):
    (incident,), weights, _ = watched(tmp_path, [inputs(-1.0)], LOSSES["outside"])
    weights = {name: tensor + 1 for name, tensor in weights.items()}
    dcp.save({key: weights}, checkpoint_id=tmp_path / "shards")
    torch.save({}, tmp_path / "shards" / "meta.pt")
    model = Net()
    halt = lastgood.TrainingHalted("halted", incident, str(tmp_path / "shards"))
    rerun(lambda x: None, halt, model=model)
    assert_same(dict(model.state_dict()), weights)


def test_rerun_opens_a_batch_of_a_local_class_that_holds_a_local_function(tmp_path):
    class Sample:
        def __init__(self, x):
            self.x = x
            self.transform = lambda x: x * 2

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train_step(sample):
        model(sample.x).sum().backward()
        optimizer.step()

    with Guard(tmp_path, model, optimizer) as guard:
        guard.wrap(train_step)(Sample(inputs(-1.0)))
    sample = rerun(lambda sample: sample, tmp_path)
    assert type(sample) is Sample
    assert torch.equal(sample.transform(sample.x), inputs(-1.0) * 2)


def watched(folder, data, loss_of, model=None, given=None, **options):
    model = model or Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    with Guard(folder, given or model, optimizer, **options) as guard:
        for x in data:
            guard.watch(loss_of(model, x)).backward()
            optimizer.step()
            optimizer.zero_grad()
    return lastgood.incidents(folder), model.state_dict(), torch.get_rng_state()


LOSSES = {
    "in the model": lambda model, x: model(x, targets=torch.zeros(4, 1))[1],
    "outside": lambda model, x: model(x).square().mean(),
    "through its parts": lambda model, x: model.head(model.root(x * model.gain)).square().mean(),
}


@pytest.mark.parametrize(("value", "phase", "op"), CASES)
@pytest.mark.parametrize("where", list(LOSSES)[:2])
def test_watch_traces_the_model_from_its_inputs(where, value, phase, op, tmp_path):
    data = [inputs(), inputs(value), inputs()]
    (incident,), *after = watched(tmp_path / "on", data, LOSSES[where])
    origin = incident.origin
    assert (origin.phase, origin.op, origin.rows, incident.diagnosis) == (phase, op, (2,), None)
    assert_same(after, list(watched(tmp_path / "off", data, LOSSES[where], diagnose=False)[1:]))


def test_watch_traces_the_parts_of_a_model_that_is_never_called(tmp_path):
    (incident,), *_ = watched(tmp_path, [inputs(), inputs(-1.0)], LOSSES["through its parts"])
    assert (incident.origin.op, incident.origin.module) == ("sqrt", "root")


def test_watch_replays_under_the_loops_autocast(tmp_path):
    def loss_of(model, x):
        with torch.autocast("cpu", torch.float16):
            return model(x).float().mean() * 1e-3

    model = nn.Linear(2, 1)
    nn.init.constant_(model.weight, 10)
    (incident,), *_ = watched(tmp_path, [inputs(), inputs(6e4)], loss_of, model)
    assert "finite in float32" in incident.origin.tested
    assert rerun(model, incident).isinf().any()


def test_watch_says_when_the_fault_is_outside_of_the_model(tmp_path):
    (incident,), *_ = watched(tmp_path, [inputs()], lambda model, x: model(x).sum() / 0)
    assert (incident.origin.phase, incident.origin.op) == ("forward", None)
    assert "look at the loss" in incident.origin.hint


@pytest.mark.parametrize("gives_compiled", [False, True])
def test_watch_leaves_a_compiled_model_in_one_graph(gives_compiled, tmp_path):
    graphs = []
    raw = nn.Sequential(nn.Linear(2, 2, bias=False), Root())
    nn.init.eye_(raw[0].weight)
    model = torch.compile(raw, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    data = [inputs(), inputs(), inputs(-1.0), inputs()]
    given = model if gives_compiled else raw
    (incident,), *_ = watched(tmp_path, data, LOSSES["outside"], model, given)
    assert len(graphs) == 1
    assert incident.origin.op == ("sqrt" if gives_compiled else None)
    assert gives_compiled or "compiled model" in incident.diagnosis


def test_a_model_that_is_saved_whole_under_watch_loads_without_lastgood(tmp_path):
    file = io.BytesIO()
    model = nn.Linear(2, 1)
    with Guard(tmp_path, model, torch.optim.SGD(model.parameters())):
        torch.save(model, file)
    assert b"lastgood" not in file.getvalue() and not model._forward_pre_hooks
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False)(inputs()), model(inputs()))


@pytest.mark.parametrize("form", ["bin", "named adapter"])
def test_rerun_loads_the_other_files_that_a_trainer_may_leave(form, tmp_path):
    import peft

    def build():
        plain = nn.Sequential(nn.Linear(2, 2))
        config = peft.LoraConfig(r=1, target_modules=["0"], init_lora_weights=False)
        return plain if form == "bin" else peft.get_peft_model(plain, config, "own")

    (incident,), *_ = watched(tmp_path, [inputs(-1.0)], LOSSES["outside"])
    saved, model, folder = build(), build(), tmp_path / "checkpoint-1"
    folder.mkdir()
    if form == "bin":
        torch.save(saved.state_dict(), folder / "pytorch_model.bin")
    else:
        saved.save_pretrained(folder)
    rerun(lambda x: None, lastgood.TrainingHalted("halted", incident, str(folder)), model=model)
    assert_same(*([w for w in each.parameters() if w.requires_grad] for each in (model, saved)))
