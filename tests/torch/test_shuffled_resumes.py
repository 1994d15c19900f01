"""A resumed loop gets the batches and the rates that an unbroken one would have had."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, Sampler
from tqdm import tqdm

from lastgood.torch import Guard
from tests.support import DEVICE

SAMPLES = torch.arange(12.0)


def train(folder, make_loader, stop=None, begin_epoch=lambda optimizer, epoch: None):
    """Four epochs of four batches. Returns the samples and the rate of each step that it made."""
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1, device=DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = make_loader()
    made = []

    def step(batch):
        optimizer.zero_grad()
        model(batch[:, None].to(DEVICE)).mean().backward()
        optimizer.step()

    with suppress(KeyboardInterrupt), Guard(folder, model, optimizer) as guard:
        guard.restore()
        guarded = guard.wrap(step)
        for epoch in range(4):
            begin_epoch(optimizer, epoch)
            for index, batch in guard.steps(loader):
                if (epoch, index) == stop:
                    raise KeyboardInterrupt
                guarded(batch)
                made.append((batch.tolist(), optimizer.param_groups[0]["lr"]))
    return made


def assert_resumes(folder, make_loader, stop, **options):
    before = train(folder / "stopped", make_loader, stop, **options)
    after = train(folder / "stopped", make_loader, **options)
    assert before + after == train(folder / "unbroken", make_loader, **options)


def seeded():
    return torch.Generator().manual_seed(1)


def test_a_stop_in_an_epochs_first_step_keeps_the_loaders_generator_in_step(tmp_path):
    assert_resumes(tmp_path, lambda: DataLoader(SAMPLES, 3, True, generator=seeded()), (2, 0))


class OwnShuffling(Sampler):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.generator.permutation(len(SAMPLES)).tolist())


class CountedBatches(Sampler):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        yield from np.random.default_rng(self.epoch).permutation(12).reshape(4, 3).tolist()


LOADERS = {
    "own generator": lambda: DataLoader(SAMPLES, 3, sampler=OwnShuffling()),
    "own count of epochs": lambda: DataLoader(SAMPLES, batch_sampler=CountedBatches()),
    "batches as samples": lambda: DataLoader(
        SAMPLES, None, sampler=BatchSampler(RandomSampler(SAMPLES, generator=seeded()), 3, False)
    ),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_a_sampler_that_shuffles_by_itself_goes_on_where_it_was(loader, tmp_path):
    assert_resumes(tmp_path, LOADERS[loader], (2, 2))


@pytest.mark.slow
def test_fabric_goes_on_counting_its_samplers_epochs(tmp_path):
    def make_loader():
        from lightning.fabric import Fabric

        loader = DataLoader(SAMPLES, 3, sampler=DistributedSampler(SAMPLES, 1, 0))
        return Fabric(accelerator="cpu").setup_dataloaders(loader)

    assert_resumes(tmp_path, make_loader, (2, 2))


def test_a_generator_in_extra_may_both_shuffle_and_serve_the_step(tmp_path):
    def draws(folder, stop=None):
        generator = seeded()
        loader = DataLoader(SAMPLES, 3, True, generator=generator)
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        made = []
        with Guard(folder, model, optimizer, extra={"generator": generator}) as guard:
            guard.restore()
            for index, batch in guard.steps(loader):
                if index == stop:
                    break
                made.append((batch + torch.rand(3, generator=generator)).tolist())
                guard.watch(model(batch[:, None]).mean()).backward()
                optimizer.step()
        return made

    assert draws(tmp_path / "a", stop=2) + draws(tmp_path / "a") == draws(tmp_path / "b")


def halve(optimizer, epoch):
    optimizer.param_groups[0]["lr"] /= 2


def set_by_epoch(optimizer, epoch):
    optimizer.param_groups[0]["lr"] = 0.01 / (1 + epoch)


@pytest.mark.parametrize("stop", [(1, 2), (2, 0), (2, 2)])
@pytest.mark.parametrize("decay", [halve, set_by_epoch])
def test_a_rate_that_the_loop_decays_by_hand_decays_once_an_epoch(decay, stop, tmp_path):
    assert_resumes(tmp_path, lambda: SAMPLES.split(3), stop, begin_epoch=decay)


def test_a_stop_in_an_epochs_first_step_comes_after_the_work_for_that_epoch(tmp_path):
    def decay_once(optimizer, epoch):
        torch.rand(1)  # as a validation's loader does
        if epoch == 3:
            halve(optimizer, epoch)

    assert_resumes(tmp_path, lambda: DataLoader(SAMPLES, 3, True), (3, 0), begin_epoch=decay_once)


class Loaded(list):
    """A data set that counts its reads."""

    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def test_a_loader_in_a_progress_bar_loads_no_finished_epoch(tmp_path):
    def make_loader():
        samples.reads = 0
        return tqdm(DataLoader(samples, 3, True, generator=seeded()), disable=True)

    samples = Loaded(SAMPLES)
    before = train(tmp_path / "stopped", make_loader, (3, 1))
    after = train(tmp_path / "stopped", make_loader)
    assert samples.reads == len(SAMPLES)
    assert before + after == train(tmp_path / "unbroken", make_loader)
