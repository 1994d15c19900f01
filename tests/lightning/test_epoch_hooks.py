"""What an epoch's first and last hooks do is neither lost nor repeated by a resume."""

import lightning.pytorch as L
import pytest

from lastgood.lightning import LastGood
from tests.lightning.support import At, Crash, Module, crash, fit, state_of
from tests.torch.support import assert_same, batches


def run(model, *callbacks, **options):
    return fit(model(), batches(4), *callbacks, max_epochs=3, **options)


def resume(model, folder, hook, count, callbacks=list, **options):
    with pytest.raises(Crash):
        run(model, *callbacks(), LastGood(folder), At(hook, count, crash), **options)
    return run(model, *callbacks(), LastGood(folder, resume=True), **options)


class SetsUpEachEpoch(Module):
    def on_train_epoch_start(self):
        self.factor = self.current_epoch + 1
        self.net[0].requires_grad_(self.current_epoch != 1)

    def training_step(self, batch, batch_idx):
        return self.factor * self.loss(batch)


class ChangesItsState(Module):
    epochs = 0

    def on_train_epoch_start(self):
        self.epochs += 1
        self.net[4].weight.data *= 0.9
        self.net[1].reset_running_stats()
        self.lr_schedulers().step()

    def training_step(self, batch, batch_idx):
        return self.epochs * self.loss(batch)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs"] = self.epochs

    def on_load_checkpoint(self, checkpoint):
        self.epochs = checkpoint["epochs"]


class RenewsItsOptimizer(Module):
    def on_train_epoch_start(self):
        self.trainer.strategy.setup_optimizers(self.trainer)


@pytest.mark.parametrize("model", [SetsUpEachEpoch, ChangesItsState, RenewsItsOptimizer])
def test_a_resumed_epoch_is_set_up_as_it_was(model, tmp_path, said):
    resumed = resume(model, tmp_path, "on_train_batch_end", 5)
    assert_same(state_of(resumed), state_of(run(model)))
    assert not said("may not be exact")


def test_a_resumed_epoch_keeps_its_scheduled_accumulation(tmp_path):
    def callbacks():
        return [L.callbacks.GradientAccumulationScheduler({1: 2})]

    resumed = resume(Module, tmp_path, "on_train_batch_end", 5, callbacks)
    assert_same(state_of(resumed), state_of(run(Module, *callbacks())))


def test_a_hook_that_cannot_run_twice_does_not_end_the_resume(tmp_path, said):
    class Once(Module):
        def on_train_epoch_start(self):
            (tmp_path / f"epoch-{self.current_epoch}").mkdir()

    resumed = resume(Once, tmp_path / "run", "on_train_batch_end", 5)
    assert_same(state_of(resumed), state_of(run(Module)))
    assert len(said("on_train_epoch_start has raised")) == 1
