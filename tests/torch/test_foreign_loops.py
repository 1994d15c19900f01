"""Loops that update past the guard, keep state in odd places, or step at their own rhythm."""

import copy
import gc
import math
import pickle
from contextlib import suppress

import pytest
import torch
from torch import nn

import lastgood
from lastgood.torch import Guard
from tests.support import actions, names
from tests.torch.support import assert_same, is_finite


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Linear(3, 1)


def inputs(count, bad=()):
    found = torch.randn(count, 5, 3, generator=torch.Generator().manual_seed(0))
    found[list(bad), 2, 0] = math.nan
    return list(found)


def plain_step(model, optimizer, update=None):
    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        update() if update else optimizer.step()
        return loss

    return step


def moves(model, step, batches):
    """How far each call moves the weights."""
    found = []
    for batch in batches:
        before = model.weight.detach().clone()
        step(batch)
        found.append((model.weight - before).abs().max().item())
    return found


@pytest.mark.parametrize("max_skips", [5, 0])
def test_an_update_past_the_patch_is_undone_and_backed_off(max_skips, model, tmp_path, caplog):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    step = plain_step(model, optimizer, update=optimizer.step)
    (good,) = inputs(1)
    model.register_forward_hook(lambda _, args, out: out / args[0].abs().max())
    with Guard(tmp_path, model, optimizer, policy=lastgood.Policy(max_skips=max_skips)) as guard:
        first, failed, after = moves(model, guard.wrap(step), [good, 0 * good, good])
    assert "with no call to the guarded optimizer.step()" in caplog.text
    if max_skips:
        assert (actions(tmp_path), failed) == ([(1, "skip")], 0)
    else:
        assert actions(tmp_path) == [(1, "rollback")]
        assert after == pytest.approx(first / 4, rel=1e-3)


class SharpnessAware(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})
        self.inner = torch.optim.SGD(self.param_groups, lr=0.05, momentum=0.9)

    @torch.no_grad()
    def shift(self, offsets, sign):
        for weight, offset in zip(self.param_groups[0]["params"], offsets, strict=True):
            weight += sign * offset


def test_a_two_step_optimizer_loses_only_the_bad_batch(tmp_path):
    def train(folder, batches):
        torch.manual_seed(0)
        model = nn.Linear(3, 1)
        optimizer = SharpnessAware(model.parameters())

        def step(x):
            offsets = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
            optimizer.shift(offsets, 0.05)
            model.zero_grad()
            model(x).square().mean().backward()
            optimizer.shift(offsets, -0.05)
            optimizer.inner.step()

        with Guard(folder, model, optimizer) as guard:
            list(map(guard.wrap(step), batches))
        return model.state_dict(), optimizer.inner.state_dict()

    batches = inputs(6, bad=[3])
    assert_same(train(tmp_path / "a", batches), train(tmp_path / "b", batches[:3] + batches[4:]))
    assert actions(tmp_path / "a") == [(3, "skip")]


class Iterate(torch.optim.Optimizer):
    """Like a schedule-free optimizer, it moves an iterate of its own that the weights follow."""

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            iterate = self.state[weight].setdefault("z", weight.clone())
            iterate -= 0.01 * weight.grad.sign()
            weight.copy_(iterate)


def test_a_back_off_reaches_an_optimizers_own_iterate(model, tmp_path):
    optimizer = Iterate(model.parameters(), {})
    model.register_forward_hook(lambda _, args, out: (out + 100) / args[0].abs().max())
    (good,) = inputs(1)
    with Guard(tmp_path, model, optimizer, policy=lastgood.Policy(max_skips=0)) as guard:
        step = guard.wrap(plain_step(model, optimizer))
        first, _, *later = moves(model, step, [good, 0 * good, *[good] * 4])
    assert later == pytest.approx([first / 4] * 4, rel=1e-3)


class RunningMean:
    mean = torch.zeros(3)

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


def test_an_object_in_extra_is_undone(model, tmp_path):
    optimizer, centre = torch.optim.SGD(model.parameters(), 0.01), RunningMean()
    centre.mean = torch.zeros(3)

    def step(x):
        centre.mean = 0.9 * centre.mean + 0.1 * x.mean(0)
        plain_step(model, optimizer)(x - centre.mean)

    with Guard(tmp_path, model, optimizer, extra={"centre": centre}) as guard:
        list(map(guard.wrap(step), inputs(8, bad=[3])))
    assert actions(tmp_path) == [(3, "skip")]
    assert all(is_finite(torch.load(path)) for path in tmp_path.rglob("state.pt"))


def test_a_checkpoint_is_refused_for_nan_in_extra(model, tmp_path):
    optimizer, centre = torch.optim.SGD(model.parameters(), 0.01), RunningMean()
    with Guard(
        tmp_path, model, optimizer, extra={"centre": centre}, every_n_train_steps=1
    ) as guard:
        step = guard.wrap(plain_step(model, optimizer))
        step(*inputs(1))
        step(*inputs(1))
        centre.mean = torch.full((3,), math.nan)
        step(*inputs(1))
    saved = [torch.load(path) for path in tmp_path.rglob("state.pt")]
    assert saved and all(map(is_finite, saved))
    assert "centre.mean" in names(lastgood.incidents(tmp_path)[0])[0]


def test_a_frozen_weight_that_the_forward_pass_spoils_costs_one_skip(model, tmp_path):
    optimizer = torch.optim.Adam(model.parameters())
    model.centre = nn.Parameter(torch.zeros(3), requires_grad=False)

    def step(x, rows):
        with torch.no_grad():
            model.centre.lerp_(x[:rows].mean(0), 0.1)
        plain_step(model, optimizer)(x)

    with Guard(tmp_path, model, optimizer) as guard:
        for index, x in enumerate(inputs(6)):
            guard.wrap(step)(x, 0 if index == 4 else 2)
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.action, incident.origin.op, names(incident)) == ("skip", "mean", ["centre"])


@pytest.mark.parametrize("where", [1, "cost", lambda result: result[1]])
def test_loss_says_where_a_loss_is_that_goes_into_no_backward_pass(where, model, tmp_path):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(x, cost):
        model.weight.grad = torch.ones(1, 3)
        optimizer.step()
        metric, cost = torch.tensor(math.nan), torch.tensor(cost)
        return {"metric": metric, "cost": cost} if where == "cost" else (metric, cost)

    with Guard(tmp_path, model, optimizer) as guard:
        guarded = guard.wrap(step, loss=where)
        for x, cost in zip(inputs(4), [1.0, 1.0, math.inf, 1.0], strict=True):
            guarded(x, cost)
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.step, incident.action, names(incident)) == (2, "skip", ["loss"])


def test_bad_data_is_blamed_when_every_batch_comes_in_one_buffer(model, tmp_path):
    optimizer, buffer = torch.optim.SGD(model.parameters(), 0.01), torch.empty(5, 3)
    with pytest.raises(lastgood.TrainingHalted), Guard(tmp_path, model, optimizer) as guard:
        step = guard.wrap(plain_step(model, optimizer))
        for x in inputs(40, bad=range(20, 40)):
            step(buffer.copy_(x))
    assert {action for _, action in actions(tmp_path)} == {"skip", "halt"}


def test_a_bad_rollout_that_is_used_sixteen_times_costs_only_skips(model, tmp_path):
    optimizer = torch.optim.Adam(model.parameters())
    with Guard(tmp_path, model, optimizer) as guard:
        step = guard.wrap(plain_step(model, optimizer))
        for rollout in inputs(4, bad=[2]):
            for _ in range(16):
                step(rollout[torch.randperm(5)])
    assert actions(tmp_path) == [(step, "skip") for step in range(32, 48)]


@pytest.fixture
def players():
    nets = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)])
    return nets, [torch.optim.Adam(net.parameters()) for net in nets]


def test_a_rare_optimizer_that_always_fails_escalates(players, tmp_path):
    nets, optimizers = players

    def step(x, index):
        plain_step(nets[0], optimizers[0])(x)
        if index % 6 == 0:
            plain_step(nets[1], optimizers[1])(x / (index < 10))

    with suppress(lastgood.TrainingHalted), Guard(tmp_path, nets, optimizers) as guard:
        for index, x in enumerate(inputs(50)):
            guard.wrap(step)(x, index)
    assert [action for _, action in actions(tmp_path)][:6] == ["skip"] * 5 + ["rollback"]


def test_a_watched_step_lasts_until_every_optimizer_has_stepped(players, tmp_path):
    nets, optimizers = players
    with Guard(tmp_path, nets, optimizers) as guard:
        for index, x in enumerate(inputs(12, bad=[5])):
            for turn in range(2 if index % 4 == 3 else 1):
                nets.zero_grad()
                guard.watch(nets[turn](x).square().mean()).backward()
                optimizers[turn].step()
        assert guard.step == 3
    assert [o.state_dict()["state"][0]["step"] for o in optimizers] == [8, 2]


def test_a_resume_within_a_window_of_wrapped_micro_batches_is_exact(tmp_path):
    def train(folder, stop=None):
        torch.manual_seed(0)
        model = nn.Linear(3, 1)
        optimizer = torch.optim.Adam(model.parameters())

        def micro_step(x, index):
            model(x).square().mean().backward()
            if index % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()

        with suppress(KeyboardInterrupt), Guard(folder, model, optimizer) as guard:
            guard.restore()
            for index, x in guard.steps(inputs(12)):
                if index == stop:
                    raise KeyboardInterrupt
                guard.wrap(micro_step)(x, index)
        return model.state_dict()

    train(tmp_path / "a", stop=6)
    assert_same(train(tmp_path / "a"), train(tmp_path / "b"))


def test_a_saver_with_no_tensors_is_judged_by_the_live_state(model, tmp_path):
    optimizer, path = torch.optim.SGD(model.parameters(), 0.1), tmp_path / "model.pt"
    with Guard(tmp_path / "run", model, optimizer) as guard:
        guard.restore()
        save = guard.protect(lambda where: torch.save(model.state_dict(), where))
        save(path)
        model.bias.data[0] = math.nan
        assert save(path) is False
        model.bias.data[0] = 0
    assert is_finite(torch.load(path))


def test_a_protected_save_that_is_cut_short_leaves_the_older_file(model, tmp_path):
    class Interrupt:
        def __reduce__(self):
            raise KeyboardInterrupt

    optimizer, path = torch.optim.SGD(model.parameters(), 0.1), tmp_path / "own" / "model.pt"
    path.parent.mkdir()
    with Guard(tmp_path / "run", model, optimizer) as guard:
        guard.restore()
        guard.protect(torch.save)(model.state_dict(), path)
        with pytest.raises(KeyboardInterrupt):
            guard.protect(torch.save)([model.state_dict(), Interrupt()], path)
    assert_same(torch.load(path), model.state_dict())
    assert list(path.parent.iterdir()) == [path]


def test_a_notebook_cell_can_be_run_twice(model, tmp_path, caplog):
    caplog.set_level("INFO", "lastgood")
    optimizer, guards = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(2):
        guards.append(Guard(tmp_path, model, optimizer))
        guards[-1].restore()
        guards[-1].wrap(plain_step(model, optimizer))(*inputs(1))
    assert guards[1].step == 2
    assert "earlier guard" in caplog.text
    with guards[1], pytest.raises(lastgood.FolderInUse):
        Guard(tmp_path, model, optimizer)


def test_a_dropped_guard_frees_its_folder(model, tmp_path, caplog):
    caplog.set_level("INFO", "lastgood")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    Guard(tmp_path, model, optimizer).wrap(plain_step(model, optimizer))(*inputs(1))
    gc.collect()
    assert "step" not in vars(optimizer)
    Guard(tmp_path, model, optimizer).close()
    assert "earlier guard" not in caplog.text


class Agent:
    def __init__(self):
        self.net = torch.nn.Linear(2, 1)
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.1)

    def train(self, x):
        self.optimizer.zero_grad()
        self.net(x).sum().backward()
        self.optimizer.step()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))])
def test_an_object_with_a_wrapped_method_still_saves(duplicate, tmp_path):
    agent = Agent()
    with Guard(tmp_path, agent.net, agent.optimizer) as guard:
        agent.train = guard.wrap(agent.train)
        agent.train(torch.ones(2))
        twin = duplicate(agent)
        twin.train(torch.ones(2))
    assert guard.step == 1 and (twin.net.bias - agent.net.bias).item() == pytest.approx(-0.1)
