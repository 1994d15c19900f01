"""Hints, and the experiments behind them."""

import math
from functools import partial

import pytest
import torch
from torch import nn

import lastgood
from lastgood import Policy
from lastgood.torch import diagnose
from tests.support import DEVICE
from tests.torch.support import assert_same
from tests.torch.test_diagnosis import column, incidents


def clamped(x):
    return -torch.log(1 - x.bfloat16().sigmoid().clamp(max=1 - 1e-6)).mean()


def normalised(x):
    weights = (-2 * x).half().sigmoid()
    return (weights / (weights.sum(1, keepdim=True) + 1e-8)).square().mean()


def clamped_too_finely(x):
    return -torch.log(1 - (2 * x).sigmoid().clamp(max=1 - 1e-9)).mean()


def hint_for(folder, loss_of, *values, **options):
    data = [column(1.0, value) for value in values]
    (incident,) = incidents(folder, lambda model, x: loss_of(model(x)), data, **options)
    return f"{incident.origin.hint} {incident.origin.tested}"


@pytest.mark.parametrize(
    ("loss_of", "narrow", "wide"),
    [
        (clamped, "bfloat16", "float32"),
        (normalised, "float16", "float32"),
        (clamped_too_finely, "float32", "float64"),
    ],
)
def test_a_margin_that_rounds_away_is_not_asked_for_again(loss_of, narrow, wide, tmp_path):
    hint = hint_for(tmp_path, loss_of, 0.1, 15.0)
    assert f"Rounding to {narrow} loses" in hint and f"The step is finite in {wide}" in hint
    assert "clamp" not in hint and "epsilon" not in hint


def test_a_division_by_a_count_of_zero_is_no_overflow(tmp_path):
    hint = hint_for(tmp_path, lambda x: (x / (x > 0).sum(1, keepdim=True)).sum(), 1.0, -1.0)
    assert "division by zero" in hint and "overflow" not in hint


def test_float32_is_not_advised_where_it_does_not_help(tmp_path):
    hint = hint_for(tmp_path, lambda x: x.bfloat16().log().sum(), 1.0, -1.0)
    assert "still fails in float32" in hint and "compute this part" not in hint


def test_narrow_weights_can_be_tried_in_float32(tmp_path):
    model = nn.Linear(1, 1, bias=False).half()
    nn.init.constant_(model.weight, 300)
    data = [column(1.0, 400).half()]
    (incident,) = incidents(tmp_path, lambda m, x: m(x).float().log().mean(), data, model=model)
    assert "The step is finite in float32" in incident.origin.tested
    assert model.weight.dtype == torch.float16


def test_an_epsilon_in_the_wrong_place_is_called_that(tmp_path):
    hint = hint_for(tmp_path, lambda x: (x.sqrt() + 1e-6).sum(), 1.0, 0.0)
    assert "must act on the argument of sqrt itself" in hint
    assert "finite with the argument kept 1e-06 off that point" in hint


def test_a_margin_is_not_advised_where_it_only_moves_the_fault(tmp_path):
    def loss_of(x):
        first = x.sqrt()
        return (first + x.log()).sum()

    hint = hint_for(tmp_path, loss_of, 1.0, -1.0)
    assert "still fails with the argument kept" in hint and "clamp" not in hint


def test_a_function_that_divides_inside_has_no_denominator_to_mend():
    x = torch.zeros(2, 3, requires_grad=True)
    hint = diagnose(lambda: torch.cov(x, correction=3).sum()).hint
    assert "cov divides by zero" in hint and "denominator" not in hint


def test_batch_norm_has_no_infinite_slope():
    norm = nn.BatchNorm1d(1)
    origin = diagnose(
        lambda x: (norm(x * 1e-3) * 1e37 * x).sum(), column(1.0, 2, 3).requires_grad_()
    )
    assert (origin.phase, origin.op.split()[0]) == ("backward", "BatchNorm1d")
    assert "slope" not in origin.hint


@pytest.mark.parametrize("garbage", [math.inf, -math.inf, 3e37])
def test_a_weight_that_was_never_initialised_is_named(garbage, tmp_path):
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    model.position_bias = nn.Parameter(torch.tensor([0.0, garbage, 0.0, 0.0]))
    before = {name: value.clone() for name, value in model.state_dict().items()}

    def loss_fn(model, x):
        query = model(x) + model.position_bias
        return -(query @ query.T).log_softmax(1).diag().mean()

    (incident,) = incidents(tmp_path, loss_fn, [torch.randn(5, 4, device=DEVICE)], model=model)
    assert "position_bias" in incident.origin.hint and "learning rate" not in incident.origin.hint
    assert_same(model.cpu().state_dict(), before)


def test_of_the_weights_that_start_at_zero_the_one_that_matters_is_named(tmp_path):
    model = nn.ParameterDict({name: torch.zeros(3) for name in "abcde"})
    data = [column(1.0, 2)]

    def loss_fn(model, x):
        return (x * model["d"] / model["d"].norm() + model["a"]).sum()

    (incident,) = incidents(tmp_path, loss_fn, data, model=model)
    assert "The weight d is all zeros" in incident.origin.hint


@pytest.mark.parametrize("trained", [False, True])
def test_a_lower_rate_is_advised_only_if_the_updates_are_at_fault(trained, tmp_path):
    def loss_fn(model, x):
        y = model(x)
        return (0 * y.exp() - y).mean()

    data = [column(1.0, 1)] * 9 if trained else [column(100.0, 100)]
    (incident,) = incidents(tmp_path, loss_fn, data, lr=20.0, policy=Policy.halt())
    hint, tested = incident.origin.hint, incident.origin.tested
    assert ("learning rate" in hint, "finite from the weights of step 0" in tested) == (
        trained,
    ) * 2


def test_a_repeat_says_on_which_step_its_hint_was_tested(tmp_path):
    data = [column(1.0, value) for value in (1, -1, 1, -2)]
    _, again = incidents(tmp_path, lambda model, x: model(x).log().sum(), data)
    assert "The log of -2" in again.origin.hint and "At step 1," in again.origin.tested


def test_a_limited_diagnosis_is_said_once(tmp_path):
    data = iter([column(math.nan)])
    with pytest.raises(lastgood.TrainingHalted) as halt:
        model = nn.Linear(1, 1).to(DEVICE)
        optimizer = torch.optim.SGD(model.parameters())
        with lastgood.torch.Guard(tmp_path, model, optimizer, policy=Policy.halt()) as guard:
            guard.wrap(lambda: (model(next(data)).sum().backward(), optimizer.step()))()
    assert str(halt.value).count("Diagnosis is limited") == 1


# A NaN that is gone before the loss.


def through_a_mask(x, root):
    return x[root.mean() > x.new_zeros(len(x))].mean()


def through_a_branch(x, root):
    count = 1.0 if root.sum() >= 0 else 0.0
    return x.sum() / count


def through_a_loop(x, root):
    residual = root.sum().item()
    steps = 0
    while residual > 0.1:
        residual /= 2
        steps += 1
    return x.sum() / steps


def through_a_high_threshold(x, root):
    return x.sum() / (root.min() > 0.9).sum()


@pytest.mark.parametrize(
    "way", [through_a_mask, through_a_branch, through_a_loop, through_a_high_threshold]
)
def test_a_nan_that_acts_through_a_comparison_is_the_origin(way, tmp_path):
    def loss_fn(model, x):
        decoy = torch.where(x > 9, (x - 9).log(), 0)
        return way(model(x)[:, 0], x.sqrt()) + decoy.sum()

    (incident,) = incidents(tmp_path, loss_fn, [column(1.0, 2, 3), column(1.0, -2, 3)])
    assert (incident.origin.op, incident.origin.rows) == ("sqrt", (1,))
    assert len(incident.origin.chain) == 2 and "lost in a comparison" in incident.origin.hint
    assert incident.origin.iteration is None


@pytest.mark.parametrize(
    ("keep", "phase"), [(lambda y: ~y.isnan(), "forward"), (partial(torch.gt, other=0), "input")]
)
def test_a_missing_label_is_blamed_only_if_the_step_does_not_test_for_it(keep, phase):
    origin = diagnose(lambda y: y[keep(y)].mean(), column(math.nan, math.nan))
    assert origin.phase == phase


def test_a_maximum_over_masked_values_alone_is_the_origin():
    def pooled(x):
        masked = x.masked_fill(x == 0, -math.inf)
        return (masked.amax(1) * 0).sum()

    origin = diagnose(pooled, torch.tensor([[1.0, 0], [0, 0], [0, 2]]))
    assert (origin.op, origin.rows) == ("amax", (1,))
    assert "over nothing" in origin.hint
