"""A frozen base is copied once, and a rollback still brings back whatever has changed."""

import lightning.pytorch as pl
import pytest
import torch

import lastgood
from lastgood.lightning import LastGood
from lastgood.torch import Guard
from lastgood.torch.capture import copies, frozen
from tests.lightning.support import fit

pytestmark = pytest.mark.slow

BASE = 2**23  # elements, too many for the copy that is made ahead of each step
OPTIONS = {"policy": {"max_skips": 0, "spikes": False}, "diagnose": False, "every_n_train_steps": 0}


class Adapted(pl.LightningModule):
    """`between(module, index)` is called ahead of each step."""

    def __init__(self, between=lambda module, index: None):
        super().__init__()
        self.base = torch.nn.Parameter(torch.ones(BASE), requires_grad=False)
        self.adapter = torch.nn.Parameter(torch.zeros(()))
        self.between = between

    def training_step(self, batch):
        index, push = batch
        self.between(self, index)
        return -self.adapter * self.base[0] * torch.as_tensor(push).sqrt()

    def configure_optimizers(self):
        return torch.optim.SGD([self.adapter], lr=1.0)


def by_hand(folder, module, pushes):
    optimizer = module.configure_optimizers()

    def step(batch):
        optimizer.zero_grad()
        module.training_step(batch).backward()
        optimizer.step()

    with Guard(folder, module, optimizer, **OPTIONS) as guard:
        for batch in enumerate(pushes):
            guard.wrap(step)(batch)
    return guard


def in_lightning(folder, module, pushes):
    fit(module, list(enumerate(pushes)), LastGood(folder, **OPTIONS), accelerator="cpu")


@pytest.mark.parametrize("run", [by_hand, in_lightning])
def test_snapshots_share_one_copy_on_disk_and_checkpoints_stay_whole(run, tmp_path, monkeypatch):
    targets = []
    real = copies.TensorCopy.__init__

    def note(saved, tensor, target, *args):
        targets.extend([type(target).__name__] * (tensor.numel() == BASE))
        real(saved, tensor, target, *args)

    monkeypatch.setattr(copies.TensorCopy, "__init__", note)
    module = Adapted()
    run(tmp_path, module, [1.0] * 160 + [-1.0])
    assert targets == ["SnapshotFile"]
    assert module.adapter == lastgood.incidents(tmp_path)[0].restored_step == 50
    saved = torch.load(lastgood.latest(tmp_path))
    assert saved.get("model", saved.get("state_dict"))["base"].numel() == BASE


@pytest.mark.parametrize(("steps", "restored"), [(10, 0), (160, 50)])
def test_a_frozen_weight_that_moves_is_rolled_back(steps, restored, tmp_path):
    def drift(module, index):
        module.base.data[-1] += 1

    module = Adapted(drift)
    by_hand(tmp_path, module, [1.0] * steps + [-1.0])
    assert (module.adapter, module.base[-1]) == (restored, 1 + restored)


class Marked(torch.Tensor):
    """Its digest is taken by PyTorch, as on a GPU."""


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[::2],
        lambda t: t[1:],
        lambda t: t.as_subclass(Marked),
        lambda t: t[1:].as_subclass(Marked),
    ],
    ids=["strided", "unaligned", "subclass", "unaligned subclass"],
)
def test_so_is_one_of_bytes_in_any_layout(view, tmp_path):
    module = Adapted(lambda module, index: module.codes.data[-1].add_(1))
    codes = view(torch.zeros(5 * BASE, dtype=torch.uint8))
    module.codes = torch.nn.Parameter(codes, requires_grad=False)
    with torch.serialization.safe_globals([Marked]):
        by_hand(tmp_path, module, [1.0] * 10 + [-1.0])
    assert (module.adapter, module.codes[-1]) == (0, 0)


def test_a_weight_can_still_be_freed_after_its_digest(tmp_path):
    module = Adapted()
    by_hand(tmp_path, module, [1.0] * 2)
    assert module.base.untyped_storage().resize_(0).size() == 0


@pytest.mark.parametrize("count", [1, 1024])
def test_one_that_is_spoilt_is_brought_back(count, tmp_path):
    def spoil(module, index):
        if index == 3:
            module.base.data[:count] = torch.nan

    module = Adapted(spoil)
    guard = by_hand(tmp_path, module, [1.0] * 6)
    assert module.base[0] == 1
    counts = {"skips": 0, "rollbacks": 1, "refused_saves": 0, "lr_scale": 0.25}
    assert {name: guard.counters[f"lastgood/{name}"] for name in counts} == counts


def test_a_base_too_large_to_copy_gets_a_warning_if_it_has_moved(tmp_path, monkeypatch, said):
    monkeypatch.setattr(frozen, "_MAX_COPIED", 0)
    by_hand(tmp_path / "still", Adapted(), [1.0, -1.0])
    assert not said("were frozen")
    by_hand(tmp_path / "moved", Adapted(lambda m, _: m.base.data[-1].add_(1)), [1.0, -1.0])
    assert said("were frozen have changed, such as base")
