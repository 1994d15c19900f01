"""Errors that NaN causes are bad steps. All other errors pass through."""

import math
import traceback

import lightning
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch.nn import functional as F

import lastgood
from lastgood.torch import Guard
from tests.support import actions
from tests.torch.support import assert_same, without

REFUSALS = {
    "normal": lambda out: torch.distributions.Normal(out, 1.0),
    "cross_entropy": lambda out: F.binary_cross_entropy(out.sigmoid(), torch.ones_like(out)),
    "multinomial": lambda out: torch.multinomial(out.softmax(1), 1),
    "cholesky": lambda out: torch.linalg.cholesky(out.T @ out + torch.eye(3)),
    "matcher": lambda out: linear_sum_assignment(out.detach().numpy()),
}


def data(bad=3):
    found = torch.randn(6, 5, 3, generator=torch.Generator().manual_seed(0))
    found[bad, 2, 0] = math.nan
    return list(found)


def train(folder, batches, check):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 3)
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        optimizer.zero_grad()
        out = model(x)
        check(out)
        loss = out.square().mean()
        loss.backward()
        optimizer.step()
        return {"loss": loss, "out": out}

    with Guard(folder, model, optimizer) as guard:
        results = list(map(guard.wrap(step), batches))
    return model.state_dict(), results


@pytest.mark.parametrize("bad", [0, 3])
@pytest.mark.parametrize("refusal", REFUSALS)
def test_the_step_is_skipped_and_returns_a_result_of_the_usual_form(refusal, bad, tmp_path):
    state, results = train(tmp_path / "a", data(bad), REFUSALS[refusal])
    assert_same(state, train(tmp_path / "b", without(data(bad), [bad]), REFUSALS[refusal])[0])
    (incident,) = lastgood.incidents(tmp_path / "a")
    assert (incident.step, incident.action, incident.origin.rows) == (bad, "skip", (2,))
    assert math.isnan(results[bad]["loss"].item())
    assert results[bad]["out"].shape == (5, 3)


@pytest.mark.parametrize("kind", [ValueError, RuntimeError, KeyError])
def test_an_error_that_only_comes_with_nan_passes_through(kind, tmp_path):
    calls = []

    def fails_from_the_fourth_call(out):
        calls.append(out)
        if len(calls) > 3:
            raise kind("found nan")

    with pytest.raises(kind, match="found nan") as raised:
        train(tmp_path, data(), fails_from_the_fourth_call)
    assert traceback.extract_tb(raised.tb)[-1].name == "fails_from_the_fourth_call"
    assert actions(tmp_path) == []


def test_fabrics_clipping(tmp_path):
    environment = lightning.fabric.plugins.environments.LightningEnvironment()
    fabric, net = lightning.Fabric(accelerator="cpu", plugins=environment), torch.nn.Linear(3, 1)
    model, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters()))

    def step(x):
        optimizer.zero_grad()
        fabric.backward(model(x).square().mean())
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()

    with Guard(tmp_path, model, optimizer) as guard:
        list(map(guard.wrap(step), data()))
    assert actions(tmp_path) == [(3, "skip")]
