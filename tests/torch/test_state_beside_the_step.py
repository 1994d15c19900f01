"""What a loop keeps or edits beside its step comes through a skip as it should."""

import copy

import pytest
import torch

from lastgood.torch import Guard
from tests.support import DEVICE, actions
from tests.torch.support import assert_same, batches, network


def loss_of(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


@pytest.mark.parametrize("earlier_passes", [0, 1])
def test_a_watched_skip_keeps_what_the_loop_has_loaded_ahead_of_the_pass(earlier_passes, tmp_path):
    def train(data):
        for _, batch in guard.steps(data) if earlier_passes else enumerate(data):
            optimizer.zero_grad()
            guard.watch(loss_of(model, batch)).backward()
            optimizer.step()

    model, pretrained = network(), network(seed=1)
    pretrained(batches()[0][0])
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters())
    with Guard(tmp_path, model, optimizer) as guard:
        guard.restore()
        train(batches(3 * earlier_passes))
        model.load_state_dict(pretrained.state_dict())
        train(batches(1, bad=[0]))
    assert actions(tmp_path) == [(3 * earlier_passes, "skip")]
    assert_same(model.state_dict(), pretrained.state_dict())
