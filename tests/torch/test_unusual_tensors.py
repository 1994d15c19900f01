"""Buffers and frozen weights that few kernels take, or that count no writes."""

import pytest
import torch
from torch import nn

from lastgood.torch import Guard
from tests.support import DEVICE, actions
from tests.torch.support import batches

LARGE = 2**22 + 2**10  # elements of a frozen weight that is too large to copy at each step


def train(folder, model, after_forward=lambda x: None):
    """Ten steps, of which the eighth is bad."""
    optimizer = torch.optim.Adam([model.weight, model.bias])

    def step(batch):
        optimizer.zero_grad()
        loss = (model(batch[0]) - batch[1]).square().mean()
        after_forward(batch[0])
        loss.backward()
        optimizer.step()

    with Guard(folder, model, optimizer) as guard:
        guarded = guard.wrap(step)
        for batch in batches(10, bad=[7]):
            guarded(batch)
    return actions(folder)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_bad_step_is_skipped_beside_a_float8_buffer(dtype, tmp_path):
    model = nn.Linear(4, 1, device=DEVICE)
    model.register_buffer("table", torch.ones(3, device=DEVICE).to(dtype))
    assert train(tmp_path, model) == [(7, "skip")]


@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, of its own quantized tensors
def test_a_bad_step_is_skipped_beside_a_quantized_buffer(tmp_path):
    model = nn.Linear(4, 1, device=DEVICE)
    model.register_buffer("table", torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8))
    assert train(tmp_path, model) == [(7, "skip")]


def test_a_cache_may_be_made_in_inference_mode(tmp_path):
    @torch.inference_mode()
    def validate(x):
        model.cache = torch.ones(4, device=DEVICE)

    model = nn.Linear(4, 1, device=DEVICE)
    model.register_buffer("cache", torch.ones(2, device=DEVICE), persistent=False)
    assert train(tmp_path, model, validate) == [(7, "skip")]


@pytest.mark.parametrize("size", [4, LARGE])
def test_a_teacher_may_be_made_in_inference_mode(size, tmp_path):
    model = nn.Linear(4, 1, device=DEVICE)
    with torch.inference_mode():
        model.teacher = nn.Parameter(torch.ones(size, device=DEVICE), requires_grad=False)
    assert train(tmp_path, model) == [(7, "skip")]


def test_a_weight_that_is_written_in_inference_mode_goes_back_in_a_skip(tmp_path):
    @torch.inference_mode()
    def count(x):
        model.total.add_(1 + 0 * x.sum())

    model = nn.Linear(4, 1, device=DEVICE)
    with torch.inference_mode():
        model.total = nn.Parameter(torch.zeros(1, device=DEVICE), requires_grad=False)
    assert train(tmp_path, model, count) == [(7, "skip")]
    assert model.total == 9
