"""A rollback takes back what helpers derive from the weights, and lets the rest of them move on."""

import os

import lightning.pytorch as pl
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import lastgood
from lastgood import Policy
from lastgood.lightning import LastGood
from lastgood.torch import Guard
from tests.lightning.support import fit
from tests.run.support import Line
from tests.support import actions
from tests.transformers import support as hugging_face

AT_ONCE = {"policy": Policy(max_skips=0), "diagnose": False}


class Shadow:
    """An average that is no module, under a name that does not give it away."""

    def __init__(self):
        self.values = [torch.zeros(5000)]

    def follow(self, weight):
        self.values[0].copy_(weight.detach())

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = [value.clone() for value in state["values"]]


class Stopper:
    def __init__(self):
        self.best, self.wait, self.steps_seen = 0.0, 0, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("restarts", [False, True])
def test_helpers_in_extra_go_back_as_far_as_they_follow_the_weights(restarts, tmp_path):
    def run(pushes):
        model, shadow, stopper = Line(), Shadow(), Stopper()
        optimizer = model.configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max")

        def step(push):
            optimizer.zero_grad()
            model.training_step(torch.tensor(push)).backward()
            optimizer.step()

        extra = {"shadow": shadow, "stopper": stopper, "plateau": plateau}
        options = AT_ONCE | {"extra": extra, "every_n_train_steps": 50}
        with Guard(tmp_path, model, optimizer, **options) as guard:
            guard.restore()
            guarded = guard.wrap(step)
            for _, push in guard.steps(pushes):
                guarded(push)
                stopper.steps_seen += 1
                if push > 0:
                    shadow.follow(model.weight)
                    stopper.best = stopper.wait = model.weight[0].item()
                    plateau.step(stopper.best)
        return model.weight[0].item(), shadow.values[0][0].item(), stopper, plateau

    if restarts:
        run([1.0] * 260)
    weight, average, stopper, plateau = run([1.0] * 270 + [-1.0])
    assert weight == 150  # a snapshot is taken ahead of the loop's own work on that step
    assert average == stopper.best == stopper.wait == plateau.best == 149 + restarts
    assert stopper.steps_seen == 271


class Scored(Line):
    def validation_step(self, _):
        self.log("score", self.weight[0].item())


class ShadowCallback(Shadow, pl.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.follow(module.weight)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("kept", [1, -1])
def test_lightnings_scores_and_averages_go_back(restarts, kept, tmp_path):
    def run(steps):
        best = ModelCheckpoint(tmp_path / "own", monitor="score", mode="max", save_top_k=kept)
        stopper, shadow = EarlyStopping("score", mode="max", patience=2), ShadowCallback()
        guard = LastGood(tmp_path / "run", resume=True, every_n_train_steps=50, **AT_ONCE)
        data = list(torch.tensor([1.0] * 270 + [-1.0] + [1.0] * 999))
        options = {"max_steps": steps, "val_check_interval": 20, "num_sanity_val_steps": 0}
        trainer = fit(Scored(), data, guard, best, stopper, shadow, val=data[:1], **options)
        return trainer, best, stopper, shadow

    if restarts:
        run(260)
    trainer, best, stopper, shadow = run(360)
    assert actions(tmp_path / "run") == [(270, "rollback")]
    weight = trainer.lightning_module.weight[0].item()
    assert trainer.global_step == 360 and weight < 200
    assert stopper.best_score == best.best_model_score == weight
    assert os.path.exists(best.best_model_path) and abs(shadow.values[0][0] - weight) < 1


@pytest.mark.slow
@pytest.mark.parametrize("limit", [1, None])
def test_the_trainers_best_checkpoint_and_patience_go_back(limit, tmp_path):
    scores = iter([5.0, 1.0, 0.5, 4.0, 3.0, 2.0])

    class Scripted(transformers.Trainer):
        def evaluation_loop(self, *args, **kwargs):
            output = super().evaluation_loop(*args, **kwargs)
            output.metrics["eval_loss"] = next(scores)
            return output

    data = hugging_face.samples(12 * hugging_face.BATCH, bad=hugging_face.in_steps(6), gain=-1.0)
    stopper = transformers.EarlyStoppingCallback(2)
    options = hugging_face.BEST | {"eval_steps": 2, "save_steps": 2, "save_total_limit": limit}
    trainer = hugging_face.guarded(tmp_path, data, stopper, guard=AT_ONCE, kind=Scripted, **options)
    trainer.train()
    assert [incident.restored_step for incident in lastgood.incidents(tmp_path / "run")] == [0]
    state = trainer.state
    assert (state.global_step, state.best_metric) == (12, 2.0)
    assert state.best_model_checkpoint.endswith("checkpoint-12")
