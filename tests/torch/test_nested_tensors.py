"""Nested tensors in the state and among a step's results."""

import pytest
import torch

import lastgood
from lastgood.torch import Guard
from tests.support import DEVICE, actions, names
from tests.torch.support import batches, network

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def train(folder, layout, kept_as, **options):
    """Eight steps, of which the sixth is bad. Each adds 1 to the table, which is returned."""
    model = network()
    rows = [torch.zeros(2), torch.zeros(3)]
    table = torch.nested.nested_tensor(rows, layout=layout, device=DEVICE)
    if kept_as == "attribute":
        model.table = table
    else:
        model.register_buffer("table", table, persistent=kept_as == "persistent buffer")
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch):
        optimizer.zero_grad()
        loss = model(batch[0]).square().mean()
        if kept_as == "attribute":
            model.table = model.table + (1 + 0 * loss.item())
        else:
            model.table.values().add_(1 + 0 * loss.item())
        loss.backward()
        optimizer.step()
        return loss, model.table

    with Guard(folder, model, optimizer, **options) as guard:
        guarded = guard.wrap(step)
        for batch in batches(bad=[5]):
            guarded(batch)
    return [row.tolist() for row in model.table.unbind()]


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@pytest.mark.parametrize("kept_as", ["buffer", "attribute"])
def test_a_nested_tensor_goes_back_in_a_skip(layout, kept_as, tmp_path):
    assert train(tmp_path, layout, kept_as) == [[7] * 2, [7] * 3]
    assert actions(tmp_path) == [(5, "skip")]
    assert ("table" in names(lastgood.incidents(tmp_path)[0])) == (kept_as == "buffer")


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_one_that_pytorch_could_not_load_is_refused_at_the_start(layout, tmp_path):
    with pytest.raises(ValueError, match="table does not come back"):
        train(tmp_path, layout, "persistent buffer")
