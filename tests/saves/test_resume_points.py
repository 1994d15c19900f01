"""A resume takes the right run, from its newest sound point, and leaves a finished one alone."""

import json
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import jax
import lightning.pytorch as pl
import orbax.checkpoint as ocp
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from transformers import TrainerCallback

import lastgood
from lastgood import flax as with_flax
from lastgood.cli.main import main
from lastgood.lightning import LastGood
from lastgood.torch import Guard
from lastgood.transformers import LastGood as TrainerLastGood
from tests.flax import support as flax
from tests.lightning import support as lightning
from tests.lightning.support import At, Crash, crash, fit
from tests.run.support import Line
from tests.saves.support import pushing_trainer
from tests.support import flip_a_bit
from tests.torch.support import assert_same, batches, network
from tests.transformers.support import At as AtStep

pytestmark = pytest.mark.slow

# A trainer's own checkpoints: one at every third step, and the guard's at every tenth.


def under_lightning(root, push, steps, killed=None, every=10):
    module = Line()
    guard = LastGood(root / "run", resume=True, every_n_train_steps=every)
    saver = ModelCheckpoint(root / "own", "{step}", every_n_train_steps=3, save_top_k=-1)
    kill = At("on_train_batch_start", 17 if killed else -9, lambda _: copy(root, killed))
    fit(module, list(torch.full((99,), push)), guard, saver, kill, max_steps=steps)
    return module.weight[0].item()


def under_trainer(root, push, steps, killed=None, every=10):
    kill = AtStep("on_step_begin", 17 if killed else -9, lambda _: copy(root, killed))
    made = pushing_trainer(root / "own", [push] * steps, kill, save_strategy="steps", save_steps=3)
    made.add_callback(TrainerLastGood(made, root / "run", resume=True, every_n_train_steps=every))
    made.train()
    return made.model.weight[0].item()


def copy(root, killed):
    """What a kill would leave now, moved to another place."""
    lastgood.latest(root / "run")  # waits for a save
    shutil.copytree(root, killed)


every_trainer = pytest.mark.parametrize("run", [under_lightning, under_trainer])


@every_trainer
@pytest.mark.parametrize("every", [10, 0])
def test_a_trainers_newer_checkpoint_is_resumed(run, every, tmp_path, capsys):
    run(tmp_path / "live", 1.0, 18, tmp_path / "killed", every)
    shutil.rmtree(tmp_path / "live")
    newest = Path(lastgood.latest(tmp_path / "killed" / "run"))
    assert (newest.parent, "15" in newest.name) == (tmp_path / "killed" / "own", True)
    capsys.readouterr()
    assert main(["status", str(tmp_path / "killed" / "run"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["resume"]["path"] == str(newest)
    assert run(tmp_path / "killed", 100.0, 16) == 115
    assert len(list(tmp_path.glob("killed/run/run-*"))) == 1


@every_trainer
@pytest.mark.parametrize("mishap", ["damaged", "removed"])
def test_one_that_is_not_sound_is_passed_over(run, mishap, tmp_path, said):
    run(tmp_path / "live", 1.0, 18, tmp_path / "killed")
    newest = Path(lastgood.latest(tmp_path / "killed" / "run"))
    if mishap == "damaged":
        flip_a_bit(newest / "model.safetensors" if newest.is_dir() else newest)
    else:
        newest.rename(tmp_path / "elsewhere")
    assert run(tmp_path / "killed", 100.0, 13) == 112
    assert len(said("damaged")) == (mishap == "damaged")


@every_trainer
def test_one_of_another_run_is_not_resumed(run, tmp_path):
    run(tmp_path / "live", 1.0, 18, tmp_path / "killed")
    shutil.rmtree(tmp_path / "killed" / "run")
    assert run(tmp_path / "killed", 100.0, 2) == 200


# A loop's own saves.


def torch_loop(root, steps, killed=None, protected=True):
    model = network(dropout=0.3)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    if (root / "own.pt").exists():
        for owner, state in zip((model, optimizer), torch.load(root / "own.pt"), strict=True):
            owner.load_state_dict(state)
    extra = {"scheduler": scheduler}
    with Guard(root / "run", model, optimizer, extra=extra, every_n_train_steps=4) as guard:
        guard.restore()
        first, save = guard.step, guard.protect(torch.save) if protected else torch.save
        for index, (x, y) in guard.steps(batches(steps)):
            optimizer.zero_grad()
            guard.watch((model(x) - y).square().mean()).backward()
            optimizer.step()
            scheduler.step()
            if index == 6:
                save([model.state_dict(), optimizer.state_dict()], root / "own.pt")
                if killed:
                    copy(root, killed)
    return first, {name: value.tolist() for name, value in model.state_dict().items()}


def flax_loop(root, steps, killed=None, protected=True):
    state = flax.linen_state()
    with (
        with_flax.Guard(root / "run", every_n_train_steps=4) as guard,
        ocp.CheckpointManager(root / "own") as manager,
    ):
        if manager.latest_step():
            state = manager.restore(7, args=ocp.args.StandardRestore(state))
        state, step = guard.restore(state), guard.wrap(flax.jitted_step)
        first, manager = guard.step, guard.protect(manager) if protected else manager
        for index, batch in guard.steps(flax.batches(9)[:steps]):
            state, _ = step(state, batch)
            if index == 6:
                manager.save(7, args=ocp.args.StandardSave(state))
                manager.wait_until_finished()
                if killed:
                    copy(root, killed)
    return first, flax.values(jax.device_get(state.params))


@pytest.mark.parametrize("loop", [torch_loop, flax_loop])
def test_a_loop_goes_on_from_its_own_newer_save(loop, tmp_path, said):
    _, whole = loop(tmp_path / "live", 9, tmp_path / "killed")
    assert (loop(tmp_path / "killed", 9), said()) == ((7, whole), [])
    assert loop(tmp_path / "killed", 9) == (9, whole)  # now the guard's own is the newer


@pytest.mark.parametrize("loop", [torch_loop, flax_loop])
def test_one_that_the_guard_has_not_passed_is_replaced_with_a_warning(loop, tmp_path, said):
    _, whole = loop(tmp_path / "live", 9, tmp_path / "killed", protected=False)
    assert loop(tmp_path / "killed", 9, protected=False) == (4, whole)
    assert said("replaces a state of 7 updates with the checkpoint's, which has 4")


def test_a_loop_that_loads_only_its_weights_gets_its_rate_back(tmp_path):
    def run(root, killed=None):
        model = torch.nn.ParameterDict({"weight": torch.zeros(1)})
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        extra = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)}
        if (root / "own.pt").exists():
            model.load_state_dict(torch.load(root / "own.pt"))
        with Guard(root / "run", model, optimizer, extra=extra) as guard:
            guard.restore()
            for index in range(guard.step, 4):
                optimizer.zero_grad()
                guard.watch(-model["weight"].sum()).backward()
                optimizer.step()
                extra["scheduler"].step()
                if index == 2 and killed:
                    guard.protect(torch.save)(model.state_dict(), root / "own.pt")
                    copy(root, killed)
        return model["weight"].item()

    assert run(tmp_path / "live", tmp_path / "killed") == run(tmp_path / "killed") == 1.875


# Finished runs.


class Scored(Line):
    def validation_step(self, batch):
        self.log("score", self.weight[0], batch_size=1)


def stopped_lightning(folder, stop, limit=9, by_path=False):
    stops = {
        "evaluation": EarlyStopping("score", patience=1),
        "step": At("on_train_batch_end", 2, lambda t: setattr(t, "should_stop", True)),
    }
    path = lastgood.latest(folder) if by_path else None
    callbacks = LastGood(folder, resume=not by_path), stops[stop]
    data = list(torch.ones(4))
    return fit(Scored(), data, *callbacks, val=data, max_epochs=limit, ckpt_path=path).global_step


class Stops(TrainerCallback):
    def __init__(self, hook, calls, action=lambda: None):
        def count(args, state, control, **kwargs):
            self.calls += 1
            if self.calls == calls:
                action()
                control.should_training_stop = True

        self.calls = 0
        setattr(self, hook, count)


def stopped_trainer(folder, stop, limit=9, by_path=False, action=lambda: None):
    stops = {"evaluation": Stops("on_evaluate", 2), "step": Stops("on_step_end", 3, action)}
    made = pushing_trainer("out", [1.0] * 4 * limit, stops[stop])
    made.eval_dataset, made.args.eval_strategy, made.args.eval_steps = [{"push": 1.0}], "steps", 4
    made.add_callback(TrainerLastGood(made, folder, resume=not by_path))
    return made.train(lastgood.latest(folder) if by_path else None).global_step


@pytest.mark.parametrize("run", [stopped_lightning, stopped_trainer])
@pytest.mark.parametrize(("stop", "end"), [("evaluation", 8), ("step", 3)])
def test_a_run_that_a_callback_has_stopped_is_finished(run, stop, end, tmp_path, said):
    assert [run(tmp_path, stop) for _ in range(3)] == [end] * 3
    assert len(said("counts as finished")) == 2
    by_path = run(tmp_path, stop, by_path=True)
    assert by_path == (end if stop == "evaluation" else 2 * end)
    assert run(tmp_path, stop, limit=10) > by_path


def test_a_run_that_a_signal_has_stopped_is_not(tmp_path):
    signal.signal(signal.SIGTERM, lambda *args: None)

    def signalled():
        signal.raise_signal(signal.SIGTERM)

    assert [stopped_trainer(tmp_path, "step", action=signalled) for _ in range(2)] == [3, 6]


def test_more_time_lets_a_run_go_on(tmp_path):
    def run(seconds):
        guard = LastGood(tmp_path, resume=True)
        options = {"max_time": {"seconds": seconds}, "max_epochs": 9, "min_epochs": 0}
        return fit(Line(), list(torch.ones(5)), guard, **options).global_step

    assert [run(1e-6), run(1e-6), run(999)] == [1, 1, 45]


# Trials.


class Trial(lightning.Regression, pl.LightningModule):
    def __init__(self, width=1):
        super().__init__()
        self.save_hyperparameters()
        self.steps, self.lr = 0, 0.01

    def on_train_batch_end(self, *args):
        self.steps += 1


def trial(root, version, width=1, seed=0, ends=True, **guard):
    """How many of its 8 steps it makes."""
    module = Trial(width)
    torch.manual_seed(seed)
    callbacks = LastGood(resume=True, **guard), At("on_train_batch_start", -9 if ends else 5, crash)
    with suppress(Crash):
        logger = version is not False and CSVLogger(root, version=version)
        fit(module, batches(8), *callbacks, default_root_dir=root, logger=logger)
    return module.steps


@pytest.mark.parametrize("other", [{"width": 2}, {"seed": 1}])
@pytest.mark.parametrize("versions", [(0, 1, 2), (None,) * 3, (False,) * 3])
def test_the_default_folder_resumes_a_restart_and_no_other_trial(other, versions, tmp_path, said):
    first, second, third = versions
    assert trial(tmp_path, first, ends=False) == 5
    assert trial(tmp_path, second, **other) == 8
    assert next(iter(other)) in said("has a new run")[0]
    assert trial(tmp_path, third) == 3


def test_a_new_rate_that_is_asked_for_makes_it_the_same_run(tmp_path):
    assert trial(tmp_path, None, ends=False) == 5
    assert trial(tmp_path, None, width=2, resume_lr=0.001) == 3


def test_the_tuners_trials_start_from_the_modules_own_weights(tmp_path, said):
    def job(folder):
        module, data = Trial(), lightning.loader(batches(8))
        made = lightning.trainer(LastGood(folder, resume=True), max_epochs=2)
        losses = Tuner(made).lr_find(module, data, num_training=5).results["loss"]
        made.fit(module, data)
        return losses, module.state_dict()

    fit(Trial(), batches(8), LastGood(tmp_path))
    whole = fit(Trial(), batches(8), max_epochs=2).lightning_module.state_dict()
    losses, resumed = job(tmp_path)
    assert (losses, said("finished")) == (job(tmp_path / "new")[0], [])
    assert_same(resumed, whole)
