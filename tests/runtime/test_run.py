"""`Run`, under a front end whose whole state is one number."""

import json
import math
import signal
from types import SimpleNamespace

import numpy as np
import pytest

import lastgood
from lastgood import Policy
from lastgood.core.options import validate_options
from lastgood.core.stats import GRADIENT_NORM, LOSS, WeightNorm
from lastgood.detection.finite import FiniteChecker, Suspect
from lastgood.diagnosis.diagnoser import NoReplay
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.protocols import PreparedSave, TrialSave
from lastgood.runtime.run import Run
from lastgood.runtime.run_state import RunStatus
from lastgood.runtime.step_flags import StepFlags
from lastgood.runtime.verdict import Verdict
from lastgood.storage import runs
from tests.support import actions, saved_steps

BATCH = SimpleNamespace(nbytes=lambda: 0, nonfinite=frozenset, arrays=dict)


class Sum:
    """A backend and a checkpoint format in one. The weight is the sum of the pushes."""

    framework = "torch"

    def __init__(self, folder, policy=None, weight=0.0):
        self.weight = weight
        options = validate_options(policy, True, (), 0, 9, None, False)
        root = runs.locate(folder)
        self.run = Run(root, options, FiniteChecker(), Communicator(), self, self)

    def shapes(self):
        return [("weight", ())]

    def suspects(self):
        return [Suspect("weight", "float64", np.array(self.weight))]

    def weight_norms(self):
        return [WeightNorm("weight", 0, abs(self.weight))]

    def defect(self):
        return None

    def rate(self):
        return 0.0

    def nbytes(self):
        return 8

    def snapshot(self, file):
        return self.weight

    def restore(self, snapshot):
        self.weight = snapshot

    def release(self):
        pass

    def prepare_trial(self, guard_state, abridged):
        return TrialSave(self.prepare_save(guard_state, True, None), lambda entry: entry.stat())

    def prepare_save(self, guard_state, background, snapshot):
        text = json.dumps([self.weight, guard_state])
        return PreparedSave("state.json", lambda folder: (folder / "state.json").write_text(text))

    def load_for_rollback(self, entry):
        self.weight, guard_state = json.loads(entry.read_text())
        return guard_state

    def train(self, pushes):
        run = self.run
        if run.state.status is RunStatus.NEW:
            with run.starting():
                if found := run.directory.resume_point():
                    entry = found.checkpoint.folder.path / found.entry
                    run.load_state_dict(self.load_for_rollback(entry))
                run.start()
        for push in pushes:
            plan, stats = run.plan(), {LOSS: push}
            verdict = run.judge(Verdict(stats)) if math.isfinite(push) else Verdict({}, "nonfinite")
            if verdict.cause:
                run.reject(verdict, True, BATCH, NoReplay("there is no step"))
            else:
                self.weight += plan.lr_scale * push
                run.accept(verdict, BATCH)
            run.end_step()
        return self


def test_skip_rollback_halt_and_resume(tmp_path):
    policy = Policy(max_skips=1, max_rollbacks=1)
    run = Sum(tmp_path, policy).train([1.0] * 160 + [math.nan] * 2 + [1.0])
    assert run.weight == 50.25
    with pytest.raises(lastgood.TrainingHalted):
        run.train([math.nan] * 2)
    assert actions(tmp_path) == [(160, "skip"), (161, "rollback"), (163, "skip"), (164, "halt")]
    resumed = Sum(tmp_path, policy).train([4.0])
    assert (resumed.run.state.step, resumed.run.state.counts["rollback"]) == (166, 1)


def test_a_resumed_run_is_in_the_state_of_one_that_never_stopped(tmp_path):
    pushes = [2.0] * 12 + [0.5] * 40 + [math.nan, 1e9] + [1.5] * 23
    first = Sum(tmp_path / "a").train(pushes).run
    first.save_last("end")
    first.close()
    resumed = Sum(tmp_path / "a").train([1.5] * 15).run.state_dict()
    whole = Sum(tmp_path / "b").train(pushes + [1.5] * 15).run.state_dict()
    assert resumed["trend"]["collapse"]["doubt"] > 0
    assert resumed | {"run": "", "lineage": []} == whole | {"run": "", "lineage": []}


def test_with_spikes_off_a_huge_step_is_taken(tmp_path):
    run = Sum(tmp_path, Policy(spikes=False)).train([1.0] * 20 + [1e30])
    assert (run.weight, actions(tmp_path)) == (1e30, [])


def test_a_call_out_of_order_raises(tmp_path):
    run = Sum(tmp_path).run
    with pytest.raises(RuntimeError, match="NEW"):
        run.plan()
    run.start()
    with pytest.raises(RuntimeError, match="STARTED"):
        run.accept(Verdict({}), BATCH)
    run.close()
    with pytest.raises(RuntimeError, match="CLOSED"):
        run.plan()


def test_a_halted_run_frees_its_folder_and_may_step_again(tmp_path):
    run = Sum(tmp_path, Policy.halt())
    with pytest.raises(lastgood.TrainingHalted):
        run.train([1.0, math.nan])
    other = Sum(tmp_path).run
    other.directory.lock()
    with pytest.raises(lastgood.FolderInUse):
        run.train([1.0])
    other.close()
    assert (run.train([1.0]).weight, run.run.state.status) == (2, RunStatus.RUNNING)


def test_a_failed_start_frees_the_folder(tmp_path):
    failed = Sum(tmp_path, weight=math.nan)
    with pytest.raises(ValueError, match="starting state is not finite"):
        failed.train([])
    assert Sum(tmp_path).train([1.0]).weight == 1


def test_a_step_is_not_undone_if_the_state_is_still_bad(tmp_path):
    run = Sum(tmp_path).train([1.0])
    run.weight = math.inf
    assert (run.train([math.nan]).weight, actions(tmp_path)) == (0, [(1, "rollback")])


def test_a_held_signal_waits_for_the_outermost_block_and_asks_for_a_save(tmp_path):
    run, calls = Sum(tmp_path).train([1.0]), []
    previous = signal.signal(signal.SIGUSR1, lambda *_: calls.append("handler"))
    try:
        with run.run.signals.installed([signal.SIGUSR1]), run.run.signals:
            with run.run.signals:
                signal.raise_signal(signal.SIGUSR1)
            calls.append("still held")
    finally:
        signal.signal(signal.SIGUSR1, previous)
    run.train([1.0, 1.0])
    assert (calls, saved_steps(tmp_path)) == (["still held", "handler"], [2])


def test_summed_flags_give_the_means_of_the_ranks_that_measured():
    checks = [
        Verdict({LOSS: 1.0, GRADIENT_NORM: 1.0}, weight_norm=2.0),
        Verdict({LOSS: 3.0, GRADIENT_NORM: 7.0}, "nonfinite", weight_norm=8.0),
        Verdict({}),
    ]
    total = StepFlags(*map(sum, zip(*map(StepFlags().with_verdict, checks), strict=True)))
    means = {LOSS: 2, GRADIENT_NORM: 5}
    assert total.applied_to(checks[0]) == Verdict(means, "nonfinite", weight_norm=pytest.approx(4))
