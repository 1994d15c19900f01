"""A resumed loop gets the batches and the rates that an unbroken one would have had."""

import os
import random
import weakref
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    Subset,
    TensorDataset,
)
from tqdm import tqdm

import lastgood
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


def resumed_and_unbroken(folder, set_up, stop, epochs=4):
    """`set_up` gives `extra`, and a function that makes each pass. The step draws numbers too."""

    def run(folder, stop=None):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        extra, make_pass = set_up()
        made = []
        with suppress(KeyboardInterrupt), Guard(folder, model, optimizer, extra=extra) as guard:
            guard.restore()
            step = guard.wrap(lambda x: (model(x[:, None]).mean().backward(), optimizer.step()))
            for epoch in range(epochs):
                for index, batch in guard.steps(make_pass()):
                    if (epoch, index) == stop:
                        raise KeyboardInterrupt
                    optimizer.zero_grad()
                    step(torch.as_tensor(batch).float())
                    made.append((torch.as_tensor(batch).tolist(), torch.rand(()).item()))
                if (epoch, 4) == stop:
                    break
        return made

    before = run(folder / "stopped", stop)
    return before + run(folder / "stopped"), run(folder / "unbroken")


def drawn_anew():
    return {}, lambda: torch.randperm(12).split(3)


def drawn_from_extra():
    generator = seeded()
    return {"order": generator}, lambda: torch.randperm(12, generator=generator).split(3)


def shuffled_in_place(shuffle):
    def set_up():
        def make_pass():
            shuffle(order)
            return order.reshape(4, 3).copy()

        order = np.arange(12)
        return {}, make_pass

    return set_up


def shuffled_in_a_generator():
    def batches():
        random.shuffle(order)
        yield from (order[start : start + 3] for start in range(0, 12, 3))

    order = list(range(12))
    return {}, batches


def subset_for_each_pass():
    return {}, lambda: DataLoader(SAMPLES[torch.randperm(12)[:9]], 3, True)


class OwnStream(IterableDataset):
    def __init__(self):
        self.random = random.Random(0)

    def __iter__(self):
        return iter(self.random.sample(range(12), 12))


class Noise:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, sample):
        return sample + self.generator.random()


class Augmented(TensorDataset):
    def __init__(self):
        super().__init__(SAMPLES)
        self.transforms = [Noise()]

    def __getitem__(self, index):
        return self.transforms[0](SAMPLES[index])


class SavedCount(CountedBatches):
    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


class SavedPlace(Sampler):
    """It keeps its place at the end of a pass until the next one begins."""

    place = start = 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        while self.place < 4:
            self.place += 1
            yield list(range(3 * self.place - 3, 3 * self.place))

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = self.start = state["place"]


def one_loader(make, in_extra=None):
    def set_up():
        loader = make()
        return {"part": getattr(loader, in_extra)} if in_extra else {}, lambda: loader

    return set_up


ORDERS = {
    "drawn anew": drawn_anew,
    "from a generator in extra": drawn_from_extra,
    "in place by NumPy": shuffled_in_place(np.random.shuffle),
    "in place by torch": shuffled_in_place(lambda a: np.copyto(a, a[torch.randperm(12).numpy()])),
    "in a generator": shuffled_in_a_generator,
    "a subset": subset_for_each_pass,
    "a stream's generator": one_loader(lambda: DataLoader(OwnStream(), 3)),
    "a transform's generator": one_loader(lambda: DataLoader(Subset(Augmented(), range(12)), 3)),
    "a saved count": one_loader(
        lambda: DataLoader(SAMPLES, batch_sampler=SavedCount()), "batch_sampler"
    ),
    "a saved place": one_loader(
        lambda: DataLoader(SAMPLES, batch_sampler=SavedPlace()), "batch_sampler"
    ),
}


@pytest.mark.parametrize("stop", [(0, 2), (2, 0), (2, 2)])
@pytest.mark.parametrize("order", ORDERS)
def test_a_resume_has_the_order_of_an_unbroken_run(order, stop, tmp_path, caplog):
    resumed, unbroken = resumed_and_unbroken(tmp_path, ORDERS[order], stop)
    assert resumed == unbroken
    assert "another order" not in caplog.text


def test_the_record_of_earlier_orders_is_bounded(tmp_path):
    def set_up():
        return {}, lambda: torch.randperm(4).split(2)

    resumed, unbroken = resumed_and_unbroken(tmp_path, set_up, (129, 1), epochs=130)
    assert resumed == unbroken
    assert os.path.getsize(lastgood.latest(tmp_path / "stopped")) < 2**18


def test_a_resume_says_so_if_the_loop_draws_its_order_in_another_way(tmp_path, caplog):
    def set_up():
        extra_draws = len(runs)
        runs.append(None)
        return {}, lambda: torch.randperm(12 + extra_draws).split(3)

    runs = []
    resumed_and_unbroken(tmp_path, set_up, (2, 2))
    assert "this pass has another order" in caplog.text


@pytest.mark.parametrize("wrap", [lambda loader: loader, lambda loader: tqdm(loader, disable=True)])
def test_other_draws_ahead_of_a_loader_are_no_reason_to_warn(wrap, tmp_path, caplog):
    def set_up():
        def make_pass():
            torch.rand(len(runs))
            return wrap(loader)

        runs.append(None)
        loader = DataLoader(SAMPLES, 3, True)
        return {}, make_pass

    runs = []
    resumed_and_unbroken(tmp_path, set_up, (2, 2))
    assert "another order" not in caplog.text


def test_a_data_set_may_hold_a_dead_proxy_and_a_module_that_is_saved_once(tmp_path):
    def set_up():
        samples = Augmented()
        samples.owner = weakref.proxy(Noise())
        samples.encoder = torch.nn.Sequential(torch.nn.Linear(512, 512))  # 1 MiB
        return {"encoder": samples.encoder}, lambda: DataLoader(samples, 3)

    resumed, unbroken = resumed_and_unbroken(tmp_path, set_up, (2, 2))
    assert resumed == unbroken
    assert os.path.getsize(lastgood.latest(tmp_path / "stopped")) < 2**21


@pytest.mark.parametrize("stop", [(0, 2), (1, 4), (2, 0), (2, 2)])
@pytest.mark.parametrize("in_extra", [False, True])
@pytest.mark.parametrize("seedable", [False, True])
def test_accelerates_stateful_loader_goes_on_where_it_was(seedable, in_extra, stop, tmp_path):
    def set_up():
        from accelerate import Accelerator, DataLoaderConfiguration

        config = DataLoaderConfiguration(
            use_stateful_dataloader=True, use_seedable_sampler=seedable
        )
        accelerator = Accelerator(cpu=True, dataloader_config=config)
        loader = accelerator.prepare(DataLoader(SAMPLES, 3, True))
        return {"loader": loader} if in_extra else {}, lambda: loader

    resumed, unbroken = resumed_and_unbroken(tmp_path, set_up, stop)
    assert resumed == unbroken


@pytest.mark.parametrize("stop", [(0, 2), (1, 4), (2, 0), (2, 2)])
@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": RandomSampler(SAMPLES)}])
def test_a_stateful_loader_keeps_its_order_with_either_sampler(order, stop, tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def set_up():
        loader = StatefulDataLoader(SAMPLES, 3, **order)
        return {"loader": loader}, lambda: loader

    resumed, unbroken = resumed_and_unbroken(tmp_path, set_up, stop)
    assert resumed == unbroken
