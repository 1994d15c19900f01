"""Updates that fail, loss scalers, rollbacks and halts."""

import math
import pickle

import lightning.pytorch as L
import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

import lastgood
from lastgood import Policy
from lastgood.lightning import LastGood
from tests.lightning.support import At, Module, fit, is_finite_file, poison, state_of
from tests.support import DEVICE, actions, names
from tests.torch.support import assert_same, batches, is_finite, spoil_gradient, without


class Line(L.LightningModule):
    """Each step adds the square root of its batch to the weight."""

    def __init__(self, make=lambda weights: optim.SGD(weights, lr=1.0)):
        super().__init__()
        self.weight, self.make = nn.Parameter(torch.zeros(1)), make

    def training_step(self, batch, batch_idx):
        return -self.weight.sum() * batch.sqrt()

    def configure_optimizers(self):
        optimizer = self.make(self.parameters())
        scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def pushes(*values):
    return list(torch.tensor(values))


def test_a_rollback_rewinds_the_schedule_and_shrinks_the_update_for_good(tmp_path):
    data, module = pushes(*[1.0] * 270, *[-1.0] * 6, *[1.0] * 8), Line()
    trainer = fit(module, data, LastGood(tmp_path))
    rollback = lastgood.incidents(tmp_path)[-1]
    assert (rollback.step, rollback.action, rollback.restored_step) == (275, "rollback", 150)
    assert module.weight.item() == 150 + 8 * 0.25
    assert (trainer.global_step, trainer.lr_scheduler_configs[0].scheduler.last_epoch) == (284, 158)
    assert trainer.optimizers[0].param_groups[0]["lr"] == 1.0

    fit(module := Line(), data[:4], LastGood(tmp_path, resume=True), max_epochs=2)
    assert module.weight.item() == 153


class SetsItsRate(Line):
    def on_before_optimizer_step(self, optimizer):
        optimizer.param_groups[0]["lr"] = 1.0


@pytest.mark.parametrize("module", [SetsItsRate, lambda: Line(lambda w: optim.Rprop(w, lr=1.0))])
def test_no_loop_or_optimizer_can_erase_the_back_off(module, tmp_path):
    fit(module := module(), pushes(1.0, -1.0, 1.0), LastGood(tmp_path, policy=Policy(max_skips=0)))
    assert module.weight.item() == 0.25


def test_a_halt_after_divergence_resumes_from_the_confirmed_state(tmp_path):
    data, module = pushes(*[1.0] * 160, *[-1.0] * 6, *[1.0] * 20, *[-1.0] * 6, 1.0), Line()
    with pytest.raises(lastgood.TrainingHalted, match="1 rollback brought"):
        fit(module, data, LastGood(tmp_path, policy=Policy(max_rollbacks=1)))
    assert module.weight.item() == 50 + 20 * 0.25
    weights = [
        torch.load(p)["state_dict"]["weight"].item() for p in sorted(tmp_path.rglob("*.ckpt"))
    ]
    assert weights[-2:] == [55, 0]
    fit(module := Line(), data, LastGood(tmp_path, resume=True))
    assert module.weight.item() == 0.25


def test_a_group_added_later_does_not_break_a_rollback(tmp_path):
    extra = nn.Parameter(torch.zeros(1))
    add = At("on_train_batch_end", 1, lambda t: t.optimizers[0].add_param_group({"params": extra}))

    class Unscheduled(Line):
        def configure_optimizers(self):
            return self.make(self.parameters())

    guard, module = LastGood(tmp_path, policy=Policy(max_skips=0)), Unscheduled()
    fit(module, pushes(1.0, 1.0, 1.0, -1.0, 1.0), guard, add)
    assert (lastgood.incidents(tmp_path)[0].restored_step, module.weight.item()) == (2, 2.25)


def test_a_halt_says_what_happened_and_pickles(tmp_path, said):
    guard = LastGood(tmp_path, policy=Policy.halt())
    with pytest.raises(lastgood.TrainingHalted) as caught:
        fit(Module(), batches(bad=[3]), guard)
    halt = pickle.loads(pickle.dumps(caught.value))
    assert (halt.incident, halt.checkpoint) == (guard.last_incident, lastgood.latest(tmp_path))
    assert str(halt).startswith("Training halted at step 3")
    assert f"ckpt_path=lastgood.latest('{tmp_path}')" in str(halt)
    assert {"loss", "net.0.weight.grad", "net.1.running_mean"} <= set(names(halt.incident))
    assert len(said("halted")) == 1


def test_blame_is_taken_before_clipping_spreads_it(tmp_path):
    module = Module()
    module.net[4].bias.register_hook(lambda gradient: gradient * math.nan)
    fit(module, batches(1), LastGood(tmp_path), gradient_clip_val=1.0)
    assert names(lastgood.incidents(tmp_path)[0]) == ["net.4.bias.grad"]


def test_a_gradient_spoilt_by_a_later_hook_is_still_vetoed(tmp_path):
    spoil = At("on_before_optimizer_step", 3, lambda t: t.model.net[0].bias.grad.fill_(math.inf))
    guarded = fit(Module(), batches(), LastGood(tmp_path), spoil)
    assert_same(state_of(guarded), state_of(fit(Module(), without(batches(), [3]))))


def test_the_random_streams_move_on_over_a_rejected_step(tmp_path):
    class Dropping(Module):
        dropout = 0.5

    class ThrowsAway(Dropping):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 3:
                F.dropout(torch.ones(6, 8, device=DEVICE), 0.5)

    guarded = fit(Dropping(), batches(bad=[3]), LastGood(tmp_path))
    assert_same(state_of(guarded), state_of(fit(ThrowsAway(), without(batches(), [3]))))


def test_a_gradient_whose_square_overflows_is_undone(tmp_path):
    class Huge(Module):
        def loss(self, batch):
            output = self.net(batch[0])
            return F.mse_loss(spoil_gradient(output, 1e25) if len(batch) > 2 else output, batch[1])

    data = batches()
    data[4] = (*data[4], "huge")
    guarded = fit(Huge(), data, LastGood(tmp_path))
    assert_same(state_of(guarded), state_of(fit(Huge(), without(data, [4]))))
    assert "net.0.weight.exp_avg_sq" in names(lastgood.incidents(tmp_path)[0])


def test_a_complex_rnn_that_overflows_adam_is_undone_at_that_step(tmp_path):
    class ComplexRNN(L.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.rnn = nn.RNN(100, 100, batch_first=True, dtype=torch.cfloat)

        def training_step(self, batch, batch_idx):
            return F.l1_loss(self.rnn(batch)[0], batch)

        def configure_optimizers(self):
            return optim.Adam(self.parameters())

    generator = torch.Generator().manual_seed(1)
    data = list(torch.rand(60, 8, 30, 100, dtype=torch.cfloat, generator=generator))
    with pytest.raises(lastgood.TrainingHalted) as halt:
        fit(ComplexRNN(), data, LastGood(tmp_path, policy=Policy.halt()))
    incident, saved = halt.value.incident, torch.load(halt.value.checkpoint)
    assert incident.restored_step is None
    assert not any(name.endswith(".grad") for name in names(incident))
    before = state_of(fit(ComplexRNN(), data[: incident.step]))
    assert_same([dict(saved["state_dict"]), saved["optimizer_states"]], list(before.values())[:2])
    assert not is_finite(state_of(fit(ComplexRNN(), data[: incident.step + 1])))


def test_adam_in_float16_halts_with_the_starting_state(tmp_path):
    module = Module()
    with pytest.raises(lastgood.TrainingHalted, match="no step has ever succeeded") as halt:
        fit(module, batches(), LastGood(tmp_path), precision="16-true")
    assert_same(module.state_dict(), Module().half().state_dict())
    assert is_finite_file(halt.value.checkpoint)


def test_an_unforeseen_failure_goes_back_to_the_newest_snapshot(tmp_path):
    def hook(trainer):
        trainer.optimizers[0].register_step_post_hook(
            lambda *_: trainer.global_step in (60, 65) and spoil()
        )

    def spoil():
        module.weight.data.fill_(math.nan)

    module = Line()
    fit(module, pushes(*[1.0] * 70), LastGood(tmp_path), At("on_train_start", 0, hook))
    # Once bitten, the guard copies ahead of each update.
    assert actions(tmp_path) == [(60, "rollback"), (65, "skip")]
    assert module.weight.item() == 50 + 8 * 0.25


def test_a_state_spoilt_after_the_last_step_is_not_saved(tmp_path):
    fit(Module(), batches(60), LastGood(tmp_path), At("on_train_epoch_end", 0, poison))
    assert actions(tmp_path) == [(59, "refuse_save")]
    assert is_finite_file(lastgood.latest(tmp_path))


def scaled(scale):
    return {
        "plugins": [
            L.plugins.MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, scale))
        ]
    }


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_that_settles_is_left_alone(fused, tmp_path, said):
    class Scaled(Module):
        def optimizer(self):
            return optim.Adam(self.parameters(), fused=fused)

    guarded = fit(Scaled(), batches(30), LastGood(tmp_path), **scaled(2.0**30))
    assert guarded.precision_plugin.scaler.get_scale() < 2.0**20
    assert_same(state_of(guarded), state_of(fit(Scaled(), batches(30), **scaled(2.0**30))))
    assert said() == []


def test_a_collapsing_scale_is_an_incident(tmp_path):
    module = Module()
    module.net[4].bias.register_hook(lambda gradient: gradient * math.nan)
    with pytest.raises(lastgood.TrainingHalted, match="loss scale has collapsed") as halt:
        fit(module, batches(60), LastGood(tmp_path), **scaled(4.0))
    assert actions(tmp_path)[0] == (3, "skip")
    assert names(halt.value.incident) == ["net.4.bias.grad"]


def test_a_half_precision_loss_may_overflow_when_it_is_scaled(tmp_path):
    class HalfLoss(Module):
        def loss(self, batch):
            return (super().loss(batch) + 100).half().reshape(1)

    guarded = fit(HalfLoss(), batches(), LastGood(tmp_path), **scaled(1024.0))
    assert_same(state_of(guarded), state_of(fit(HalfLoss(), batches(), **scaled(1024.0))))


def test_a_quantization_observer_may_start_infinite_and_is_put_back(tmp_path):
    class Observed(Module):
        def __init__(self):
            super().__init__()
            self.net.insert(0, torch.ao.quantization.MovingAverageMinMaxObserver())

    guarded = fit(Observed(), batches(bad=[0, 4], value=math.inf), LastGood(tmp_path))
    assert_same(state_of(guarded), state_of(fit(Observed(), without(batches(), [0, 4]))))
