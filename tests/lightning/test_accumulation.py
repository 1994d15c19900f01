"""Gradients that wait for a later batch's update outlast a resume."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lastgood
from lastgood.lightning import LastGood
from tests.lightning.support import At, Crash, Module, crash, fit, state_of
from tests.support import actions
from tests.torch.support import assert_same, batches, without


class ByHand(Module):
    dropout = 0.2

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.update(batch_idx)

    def update(self, batch_idx):
        if batch_idx % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
            self.lr_schedulers().step()


class AtTwoPaces(ByHand):
    def update(self, batch_idx):
        for optimizer, interval in zip(self.optimizers(), (1, 2), strict=True):
            if (batch_idx + 1) % interval == 0:
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.net[:2], self.net[2:])]


def run(model, *callbacks, **options):
    # The fourth batch's gradients wait for the next epoch.
    return state_of(fit(model(), batches(4), *callbacks, max_epochs=2, **options))


@pytest.mark.parametrize(
    ("model", "options"), [(ByHand, {}), (AtTwoPaces, {}), (Module, {"accumulate_grad_batches": 3})]
)
def test_the_trainers_checkpoints_hold_them(model, options, tmp_path, said):
    class EachBatch(ModelCheckpoint):
        def on_train_batch_end(self, trainer, *args):
            trainer.save_checkpoint(tmp_path / f"{len([*tmp_path.glob('*.ckpt')])}.ckpt")

    expected = run(model, LastGood(tmp_path / "a"), EachBatch(tmp_path / "own"), **options)
    assert_same(expected, run(model, **options))
    for path in (tmp_path / "0.ckpt", tmp_path / "3.ckpt", *tmp_path.glob("own/*")):
        options["ckpt_path"] = path
        assert_same(run(model, LastGood(tmp_path / path.stem), **options), expected, path.name)
    assert not said("may not be exact")


@pytest.mark.parametrize(("hook", "count"), [("on_after_backward", 1), ("on_train_batch_start", 4)])
def test_a_crash_goes_back_to_where_they_are_known(hook, count, tmp_path, said):
    with pytest.raises(Crash):
        run(ByHand, LastGood(tmp_path), At(hook, count, crash))
    assert_same(run(ByHand, LastGood(tmp_path, resume=True)), run(ByHand))
    assert not said("may not be exact")


def test_a_resume_says_when_a_crash_has_overwritten_them(tmp_path, said):
    with pytest.raises(Crash):
        run(AtTwoPaces, LastGood(tmp_path), At("on_after_backward", 1, crash))
    run(AtTwoPaces, LastGood(tmp_path, resume=True))
    assert len(said("the gradients that were being accumulated")) == 1


def test_a_bad_batch_costs_its_whole_window(tmp_path):
    class Steady(ByHand):
        dropout = 0.0

    guarded = fit(Steady(), batches(9, bad=[4]), LastGood(tmp_path))
    assert_same(state_of(guarded), state_of(fit(Steady(), without(batches(9), [3, 4, 5]))))
    assert actions(tmp_path) == [(1, "skip")]
    assert (
        "gradients"
        not in torch.load(lastgood.latest(tmp_path))["callbacks"]["LastGood"]["ranks"][0][
            "position"
        ]
    )


def test_an_update_in_the_batchs_last_hook_is_guarded(tmp_path):
    class Afterwards(ByHand):
        dropout = 0.0

        def update(self, batch_idx):
            pass

        def on_train_batch_end(self, *args):
            super().update(2)

    guarded = fit(Afterwards(), batches(bad=[4]), LastGood(tmp_path))
    assert_same(state_of(guarded), state_of(fit(Afterwards(), without(batches(), [4]))))


def test_gradients_that_an_update_has_used_are_not_pending(tmp_path, said):
    class Adversarial(AtTwoPaces):
        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers()[: 1 if batch_idx % 3 else 2]:
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad(set_to_none=False)
                self.manual_backward(self.loss(batch))
                optimizer.step()
                self.untoggle_optimizer(optimizer)

    with pytest.raises(Crash):
        run(Adversarial, LastGood(tmp_path), At("on_after_backward", 5, crash))
    assert_same(run(Adversarial, LastGood(tmp_path, resume=True)), run(Adversarial))
    assert not said("may not be exact")
