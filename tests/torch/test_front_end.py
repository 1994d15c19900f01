"""A whole PyTorch front end, as `step_guard.py` describes one: events and checkpoint IO."""

import signal
from functools import partial
from pathlib import Path

import pytest
import torch

import lastgood
from lastgood import Policy
from lastgood.core.options import validate_options
from lastgood.runtime.protocols import TrialSave
from lastgood.storage import runs
from lastgood.torch import distributed
from lastgood.torch.checkpoint import files, trial
from lastgood.torch.checkpoint.saves import SavePreparer
from lastgood.torch.state import TrainingState
from lastgood.torch.step.attempt import StepPhase
from lastgood.torch.step.step_guard import StepGuard
from lastgood.torch.window import RecordedCall, TorchWindow
from tests.support import DEVICE, actions
from tests.torch.support import assert_same, batches, network, without


class TinyTrainer:
    framework = "torch"

    def __init__(self, folder, policy=None):
        self.model = network()
        self.optimizer = torch.optim.Adam(self.model.parameters())
        state, comm = TrainingState({"": self.model}, [self.optimizer]), distributed.current()
        options = validate_options(policy, True, (), None, 3, None, False)
        self.saves = SavePreparer(comm)
        self.guard = StepGuard(runs.locate(folder), options, comm, lambda: state, self)

    def prepare_save(self, guard_state, background, snapshot):
        checkpoint = [self.model.state_dict(), self.optimizer.state_dict(), guard_state]
        return self.saves.as_file("tiny.pt", checkpoint, background, snapshot)

    def prepare_trial(self, guard_state, abridged):
        def read_back(entry):
            trial.require_same(self.model.state_dict(), files.read(entry)[0])

        return TrialSave(self.prepare_save(guard_state, True, None), read_back)

    def load_for_rollback(self, entry):
        model, optimizer, guard_state = files.read(entry)
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)
        return guard_state

    def step(self, batch):
        self.optimizer.zero_grad()
        (self.model(batch[0]) - batch[1]).square().mean().backward()
        self.optimizer.step()

    def begin(self):
        self.guard.begin(TorchWindow(self.guard.inventory, torch.device(DEVICE)))

    def fit(self, data):
        guard, run = self.guard, self.guard.run
        guard.open()
        try:
            if found := run.directory.resume_point():
                run.load_state_dict(self.load_for_rollback(Path(found.path)))
            guard.start()
            for batch in data[guard.step :]:
                self.begin()
                guard.observe_backward()
                call = RecordedCall(self.step, batch, "step", lambda: [("step", self.step)])
                guard.call(call, partial(self.step, batch))
                guard.finish()
                guard.end_step()
            guard.save_last("end")
        finally:
            guard.close()
        return self.model.state_dict()


def test_it_skips_and_diagnoses(tmp_path):
    guarded = TinyTrainer(tmp_path / "bad").fit(batches(bad=[3]))
    assert_same(guarded, TinyTrainer(tmp_path / "clean").fit(without(batches(), [3])))
    (incident,) = lastgood.incidents(tmp_path / "bad")
    assert (incident.action, incident.origin.phase, incident.origin.rows) == ("skip", "input", (2,))


def test_it_halts_resumes_and_rolls_back_from_disk(tmp_path):
    data = batches()
    for index in (3, 4):
        data[index][1].mul_(1e30)
    TinyTrainer(tmp_path).fit(data[:1])
    with pytest.raises(lastgood.TrainingHalted):
        TinyTrainer(tmp_path, Policy.halt()).fit(data)
    rolled_back = TinyTrainer(tmp_path, Policy(max_skips=0)).fit(data[:5])
    assert actions(tmp_path) == [(3, "halt"), (4, "rollback")]
    assert_same(rolled_back, TinyTrainer(tmp_path / "one step").fit(data[:1]))


def test_the_phases_of_a_step_and_when_a_signal_acts(tmp_path):
    made, seen = TinyTrainer(tmp_path), []
    guard = made.guard

    def interrupt(*_):
        seen.append(guard.phase)
        signal.raise_signal(signal.SIGINT)

    made.optimizer.register_step_post_hook(interrupt)
    guard.start()
    with guard.run.signals.installed([signal.SIGINT]):
        made.begin()
        with pytest.raises(KeyboardInterrupt):
            interrupt()
        made.step(batches()[0])
        seen.append(guard.phase)
        guard.finish()
        with pytest.raises(RuntimeError, match="the last is JUDGED"):
            made.begin()
        with pytest.raises(KeyboardInterrupt):
            guard.end_step()
    assert seen == [StepPhase.FORWARD_BACKWARD, StepPhase.UPDATING, StepPhase.UPDATED]
    assert (guard.phase, guard.step) == (StepPhase.IDLE, 1)
    guard.close()
