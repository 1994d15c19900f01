"""Hand-written loops under Accelerate."""

import copy
import errno
import gc
import math
from contextlib import nullcontext, suppress
from unittest import mock

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import ProjectConfiguration
from torch.utils.data import DataLoader

import lastgood
from lastgood.torch import Guard
from tests.support import DEVICE, actions
from tests.torch.support import assert_same, batches, is_finite, network
from tests.transformers.support import Crash, Tiny, poison, tiny, use_scaler

pytestmark = pytest.mark.slow

WINDOW = 3
styles = pytest.mark.parametrize("style", ["wrap", "wrap inside", "watch"])
scalers = pytest.mark.parametrize("scaler", [False, True])


def train(folder, data, style="wrap", scaler=False, shuffle=False, stop=None, check=False, **kw):
    """Two epochs, each of which ends in a short window. With no `folder` there is no guard."""
    accelerator = Accelerator(
        cpu=DEVICE == "cpu",
        gradient_accumulation_steps=WINDOW,
        dataloader_config=DataLoaderConfiguration(use_seedable_sampler=shuffle == "seedable"),
    )
    accelerator.step = kw.pop("counted", 0)  # as by an earlier try in this process
    if scaler:
        use_scaler(accelerator)
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    loader = DataLoader(data, shuffle=bool(shuffle), collate_fn=lambda rows: rows[0])
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    guard = folder and Guard(folder, model, optimizer, extra={"scheduler": scheduler}, **kw)

    def update(batch):
        loss = (model(batch[0]) - batch[1]).square().mean()
        if check:
            torch.distributions.Normal(loss, 1.0)
        accelerator.backward(guard.watch(loss) if guard and style == "watch" else loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    inner = guard.wrap(update) if guard and style == "wrap inside" else update

    def accumulate(batch):
        with accelerator.accumulate(model):
            inner(batch)

    step = guard.wrap(accumulate) if guard and style == "wrap" else accumulate
    with suppress(Crash), guard or nullcontext():
        if guard:
            guard.restore()
        for epoch in range(2):
            for index, batch in guard.steps(loader) if guard else enumerate(loader):
                if (epoch, index) == stop:
                    raise Crash
                step(batch)
    scheduled = scheduler.state_dict()["last_epoch"], scheduler.get_last_lr()
    return copy.deepcopy([model.state_dict(), optimizer.state_dict(), scheduled])


@styles
@scalers
def test_a_healthy_run_is_bit_equal(style, scaler, tmp_path, said):
    expected = train(None, batches(), scaler=scaler, shuffle=True)
    assert_same(train(tmp_path, batches(), style, scaler, shuffle=True), expected)
    assert not said()


@styles
@scalers
@pytest.mark.parametrize("bad", [3, 5])
def test_a_bad_micro_batch_costs_its_window_and_no_more(style, scaler, bad, tmp_path, said):
    data = batches(bad=[bad])
    expected = train(None, data[:3] + data[6:], scaler=scaler)
    assert_same(train(tmp_path, data, style, scaler), expected)
    first, _ = lastgood.incidents(tmp_path)
    assert first.action == "skip"
    assert style == "watch" or (first.origin.phase, first.origin.rows) == ("input", (2,))
    assert said() == said("Skipped step")


def test_a_frozen_garbage_collector_hides_nothing(tmp_path):
    class Freezing(list):
        def __getitem__(self, index):
            gc.freeze()
            return super().__getitem__(index)

    data = batches(bad=[4])
    try:
        assert_same(train(tmp_path, Freezing(data)), train(None, data[:3] + data[6:]))
    finally:
        gc.unfreeze()
        gc.collect()
        gc.freeze()  # as conftest.py has left it


@scalers
@pytest.mark.parametrize("bad", [0, 4, 5])
def test_so_does_one_that_raises(scaler, bad, tmp_path):
    data = batches(bad=[bad])
    first = bad - bad % WINDOW
    expected = train(None, data[:first] + data[first + WINDOW :], scaler=scaler)
    assert_same(train(tmp_path, data, scaler=scaler, check=True), expected)


@styles
@pytest.mark.parametrize("shuffle", [True, "seedable"])
@pytest.mark.parametrize("stop", [(0, 4), (1, 0), (1, 7)])
def test_a_stop_within_a_window_resumes_exactly(style, shuffle, stop, tmp_path):
    whole = train(None, batches(), scaler=True, shuffle=shuffle)
    train(tmp_path, batches(), style, True, shuffle, stop)
    assert_same(train(tmp_path, batches(), style, True, shuffle), whole)


@pytest.mark.parametrize("style", ["wrap", "wrap inside"])
@pytest.mark.parametrize("counted", [1, 2])
def test_a_resume_begins_a_window_wherever_the_accelerator_stood(style, counted, tmp_path):
    whole = train(None, batches())
    train(tmp_path, batches(), style, stop=(0, 4))
    assert_same(train(tmp_path, batches(), style, counted=counted), whole)


def test_a_checkpoint_from_before_the_scaler_was_found_still_resumes(tmp_path):
    train(tmp_path, batches(), stop=(0, 3))
    assert_same(train(tmp_path, batches(), scaler=True), train(None, batches()))


def prepared(folder, **options):
    project = ProjectConfiguration(str(folder), **options)
    accelerator = Accelerator(cpu=DEVICE == "cpu", project_config=project)
    model = network()
    return accelerator, *accelerator.prepare(model, torch.optim.Adam(model.parameters()))


@pytest.mark.parametrize("automatic", [False, True])
def test_save_state_never_costs_a_good_folder(automatic, tmp_path):
    options = {"automatic_checkpoint_naming": automatic, "total_limit": 1}
    accelerator, model, optimizer = prepared(tmp_path / "own", **options)
    target = None if automatic else tmp_path / "own" / "last"

    def files():
        return {p: p.read_bytes() for p in (tmp_path / "own").rglob("*") if p.is_file()}

    with Guard(tmp_path / "run", model, optimizer) as guard:
        save = guard.protect(accelerator.save_state)
        save(target)
        model[0].bias.data.fill_(7)
        saved = save(target)
        good = files()
        assert {path.parent for path in good} == {saved}

        model[0].bias.data.fill_(8)
        full = mock.patch("torch.save", side_effect=OSError(errno.ENOSPC, "No space left"))
        with full, pytest.raises(OSError, match="No space left"):
            save(target)
        model[0].bias.data.fill_(math.nan)
        assert save(target) is False
        assert files() == good
        accelerator.load_state(target)
    assert model[0].bias.tolist() == [7] * 8
    assert actions(tmp_path / "run") == [(0, "refuse_save")]


def test_a_protected_save_pretrained_is_judged_by_the_live_model(tmp_path):
    model = tiny()
    with Guard(tmp_path / "run", model, torch.optim.SGD(model.parameters())) as guard:
        save = guard.protect(model.save_pretrained)
        save(tmp_path / "model")
        poison(model)
        assert save(tmp_path / "model") is False
    assert is_finite(Tiny.from_pretrained(tmp_path / "model").state_dict())
