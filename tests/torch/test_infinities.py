"""An infinity that healthy code keeps on purpose is no fault. One from an overflow is."""

import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import lastgood
from lastgood.torch import Guard
from tests.support import actions
from tests.torch.support import assert_same

LENGTHS = [3] * 6 + [5] * 6 + [4] * 3 + [6] * 3


def causal(size):
    return torch.full((size, size), -math.inf).triu(1)


def with_slopes(size):
    distances = torch.arange(size)[None] - torch.arange(size)[:, None]
    return (0.1 * distances).masked_fill(distances > 0, -math.inf)


def as_a_logarithm(size):
    return (0.5 * torch.ones(size, size)).tril().log()


class Attention(nn.Module):
    """It makes its mask when it meets a longer sequence."""

    def __init__(self, make, persistent=False):
        super().__init__()
        torch.manual_seed(0)
        self.make, self.linear, self.size = make, nn.Linear(4, 4), 0
        self.register_buffer("mask", None, persistent)

    def forward(self, x):
        if len(x) > self.size:
            self.size, self.mask = len(x), self.make(len(x))
        scores = self.linear(x) @ x.T + self.mask[: len(x), : len(x)]
        return (scores.softmax(-1) @ x - 1).square().mean()


def train(folder, model, *, watch=False, bad=(), between=None, lengths=LENGTHS, **options):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    generator = torch.Generator().manual_seed(0)
    data = [torch.randn(length, 4, generator=generator) for length in lengths]
    for index in bad:
        data[index][1, 1] = math.nan
    guard = folder and Guard(folder, model, optimizer, **options)

    def step(x):
        optimizer.zero_grad()
        loss = model(x)
        (guard.watch(loss) if guard and watch else loss).backward()
        if guard or loss.isfinite():
            optimizer.step()

    with guard or nullcontext():
        if guard:
            guard.restore()
        guarded = guard.wrap(step) if guard and not watch else step
        for index, x in guard.steps(data) if guard else enumerate(data):
            guarded(x)
            if between:
                between(model, index)
    return dict(model.named_parameters())


@pytest.mark.parametrize(
    "options",
    [{}, {"watch": True}, {"low_memory": True}, {"watch": True, "diagnose": False}],
    ids=str,
)
@pytest.mark.parametrize("make", [causal, with_slopes, as_a_logarithm])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_mask_that_forward_builds_is_no_fault(persistent, make, options, tmp_path):
    expected = train(None, Attention(make))
    assert_same(
        train(tmp_path, Attention(make, persistent), every_n_train_steps=4, **options), expected
    )
    assert actions(tmp_path) == []


@pytest.mark.parametrize("bad", [0, 6, 8])
def test_a_bad_batch_beside_a_new_mask_is_one_skip_with_its_row(bad, tmp_path):
    expected = train(None, Attention(with_slopes), bad=[bad])
    assert_same(train(tmp_path, Attention(with_slopes), bad=[bad]), expected)
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.action, incident.origin.rows) == ("skip", (1,))
    assert "mask" not in [tensor.name for tensor in incident.tensors]


def test_a_run_resumes_though_its_mask_has_grown_since_it_was_built(tmp_path):
    def built():
        model = Attention(with_slopes)
        model.size, model.mask = 2, with_slopes(2)
        return model

    train(tmp_path, built(), lengths=LENGTHS[:9])
    assert_same(train(tmp_path, built()), train(None, built()))
    assert actions(tmp_path) == []


def test_a_mask_that_the_loop_builds_between_steps_is_no_fault(tmp_path):
    def grow(model, index):
        if index == 3:
            model.size, model.mask = 9, with_slopes(9)

    expected = train(None, Attention(causal), between=grow)
    assert_same(
        train(tmp_path, Attention(causal, True), between=grow, every_n_train_steps=1), expected
    )
    assert actions(tmp_path) == []


class Keeping(nn.Module):
    """`change(module, x)` is its work on a buffer, at the eighth call."""

    def __init__(self, change):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.kept = nn.Linear(4, 1), nn.Buffer(torch.ones(4))
        self.change, self.calls = change, 0

    def forward(self, x):
        self.calls += 1
        if self.calls == 8:
            self.change(self, x)
        return self.linear(x).square().mean()


def running_minimum(module, x):
    module.kept.fill_(math.inf)
    module.kept[:2] = torch.minimum(module.kept[:2], x[0, :2])


@pytest.mark.parametrize(
    "change",
    [
        running_minimum,
        lambda m, x: m.kept.data.copy_(torch.tensor([math.inf, 1, 2, 3])),
        lambda m, x: setattr(m, "kept", x[0].masked_fill(x[0] == x[0].max(), -math.inf)),
    ],
)
def test_so_is_one_that_is_written_into_a_buffer_that_was_finite(change, tmp_path):
    model = Keeping(change)
    assert_same(train(tmp_path, model), train(None, Keeping(change)))
    assert (actions(tmp_path), bool(model.kept.isinf().any())) == ([], True)


@pytest.mark.parametrize("options", [{}, {"watch": True}, {"low_memory": True}], ids=str)
@pytest.mark.parametrize(
    "change",
    [
        lambda m, x: m.kept.mul_((x[0].abs() + 100).exp()),
        lambda m, x: m.kept.copy_((x[0] * 0).abs().log()),
        lambda m, x: setattr(m, "kept", torch.cat([m.kept, 1 / (x[0] * 0)])),
    ],
    ids=["overflow", "logarithm of data", "of another shape"],
)
def test_an_infinity_that_comes_from_the_data_is_a_bad_step(change, options, tmp_path):
    def once(module, x):
        if torch.equal(x, seen.setdefault("x", x)):
            change(module, x)

    seen, model = {}, Keeping(once)
    train(tmp_path, model, **options)
    (incident,) = lastgood.incidents(tmp_path)
    assert (incident.step, incident.action, incident.tensors[0].name) == (7, "skip", "kept")
    assert model.kept.tolist() == [1] * 4


def test_batch_norms_variance_that_overflows_is_a_bad_step(tmp_path):
    class Normed(nn.Sequential):
        def forward(self, x):
            return super().forward(x * (1e30 if len(x) == 7 else 1)).square().mean()

    model = Normed(nn.BatchNorm1d(4), nn.Linear(4, 1))
    train(tmp_path, model, lengths=[3, 3, 3, 3, 7, 3])
    assert actions(tmp_path) == [(4, "skip")]
    assert model[0].running_var.isfinite().all()


class Banning(Attention):
    """It has trained scores for its keys, of which `ban` sets the first in the fifth call."""

    def __init__(self, ban=None):
        super().__init__(causal)
        self.scores, self.ban, self.calls = nn.Parameter(torch.zeros(3)), ban, 0

    def forward(self, x):
        self.calls += 1
        if self.ban and self.calls == 5:
            self.ban(self.scores)
        return super().forward(x) + self.scores.softmax(0)[1]


@torch.no_grad()
def ban_in_place(scores):
    scores[0] = -math.inf


def ban_through_data(scores):
    scores.data[0] = -math.inf


@pytest.mark.parametrize("in_step", [False, True])
@pytest.mark.parametrize("ban", [ban_in_place, ban_through_data])
def test_a_loop_may_ban_a_part_of_a_trained_weight(ban, in_step, tmp_path):
    def run(folder):
        def between(model, index):
            if index == 4 and not in_step:
                ban(model.scores)

        return train(folder, Banning(ban if in_step else None), between=between, bad=[9])

    assert_same(run(tmp_path), run(None))
    assert actions(tmp_path) == [(9, "skip")]


def test_minus_infinity_in_a_weight_that_spoils_the_loss_is_a_fault(tmp_path):
    def between(model, index):
        if index == 4:
            model.linear.weight.data[0, 0] = -math.inf

    weights = train(tmp_path, Attention(causal), between=between)
    assert actions(tmp_path) == [(5, "rollback")]
    assert all(weight.isfinite().all() for weight in weights.values())
