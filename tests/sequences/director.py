"""Draws the events of a run, and checks the guard against a model of what it promises.

A state is the tuple of the attempts that have gone into it. A kill is a copy of the folder as it is
at that moment, from which the next life goes on. `benchmarks/soak.py` makes real ones.
"""

import errno
import json
import random
import shutil
import signal
from contextlib import suppress
from dataclasses import dataclass, field
from unittest import mock

import numpy as np

import lastgood
from lastgood.storage import atomic, runs
from tests.sequences.front_ends import SIZE, stored_weights

CONFIRM_STEPS = 100
LIVES = 5
EVENTS = ["nothing", "nothing", "saves fail", "saves work"]
ENDINGS = ["end", "error", "kill", "kill in a save", "signal", "signal in a step"]


class Stop(Exception):
    pass


@dataclass
class Run:
    """The model of one run's folder."""

    states: list = field(default_factory=lambda: [()])  # by the count of attempts
    proven: set = field(default_factory=lambda: {()})  # those that 100 healthy steps have followed
    durable: int = 0  # the attempts that a resume must not make again
    had_way_back: bool = False
    name: str | None = None


def state_of(weights):
    assert set(np.unique(weights)) <= {0.0, 1.0}, "an attempt was repeated, or is not finite"
    return tuple(np.flatnonzero(weights).tolist())


class Director:
    def __init__(self, seed, base):
        self.random = random.Random(seed)
        self.base = base
        self.folder = base / "0"
        self.log = []
        self.runs = []
        self.bad = set()
        for first in self.random.sample(range(1, SIZE), SIZE // 60):
            self.bad |= set(range(first, first + self.random.choice([1, 1, 2, 6])))
        self.loop_counts = self.random.random() < 0.5
        self.options = {
            "policy": lastgood.Policy(max_rollbacks=SIZE, lr_factor=1.0, spikes=False),
            "every_n_train_steps": self.random.choice([0, 17, 40, 110]),
            "keep": self.random.choice([1, 2, 3]),
            "diagnose": False,
        }
        self.saves_fail = False
        self.syncs_to_kill = None
        self.read = {}

    def play(self, front_end):
        real = atomic.sync
        with mock.patch.object(atomic, "sync", lambda path: self.sync(real, path)):
            for life in range(LIVES):
                self.live(front_end, life)

    def live(self, front_end, life):
        self.resumes = life == 0 or self.random.random() < 0.85
        self.events = [*self.random.choices(EVENTS, k=self.random.randrange(3)), None]
        self.ending = self.random.choice(ENDINGS)
        self.log.append(("resume" if self.resumes else "fresh start", *self.events, self.ending))
        self.remains = None
        self.signal_due = False
        self.is_ending = False
        self.saves_fail = False
        with suppress(Stop, SystemExit):
            front_end(self, self.folder, self.resumes, self.options)
        self.syncs_to_kill = None
        if self.remains:
            self.folder = self.remains
        elif not self.saves_fail:
            self.run.durable = len(self.run.states) - 1
        self.check(is_live=False)

    # The front end's calls.

    def started(self, step, weights):
        saved = [run for run in self.runs if self.checkpoints(run)]
        if self.resumes and saved:
            self.run = saved[-1]
            self.runs = self.runs[: self.runs.index(self.run) + 1]
            assert step >= self.run.durable, "saved attempts were lost"
            assert state_of(weights) == self.run.states[step]
            del self.run.states[step + 1 :]
        else:
            assert (step, state_of(weights)) == (0, ())
            self.run = Run()
            self.runs.append(self.run)
        self.next_event = step + self.stretch()

    def before(self, index):
        """Says whether the loop should go on."""
        self.wait()
        if self.remains:
            raise Stop
        assert index == len(self.run.states) - 1, "a batch was left out, or came twice"
        self.index = index
        self.name_run()
        if index in self.bad:
            found = self.checkpoints(self.run)
            self.offers_way_back = self.has_confirmed(found, self.run.states[-1])
        if self.is_ending and self.syncs_to_kill is not None and index > self.next_event + 45:
            self.kill()
        if index < self.next_event or self.is_ending:
            return True
        self.check(is_live=True)
        event = self.events.pop(0)
        if event:
            self.saves_fail = {"saves fail": True, "saves work": False}.get(event, self.saves_fail)
            self.next_event = index + self.stretch()
            return True
        self.is_ending = True
        if self.ending == "error":
            raise Stop
        if self.ending == "kill":
            self.kill()
        if self.ending == "kill in a save":
            self.syncs_to_kill = self.random.randrange(9)
        if self.ending == "signal":
            signal.raise_signal(signal.SIGTERM)
        self.signal_due = self.ending == "signal in a step"
        return self.ending != "end"

    def inside(self):
        if self.signal_due:
            self.signal_due = False
            signal.raise_signal(signal.SIGTERM)

    def after(self, weights, incident):
        run = self.run
        live = run.states[-1]
        assert (incident is not None) == (self.index in self.bad)
        if incident is None:
            live = (*live, self.index)
        elif incident.action == "rollback":
            target = run.states[incident.restored_step]
            assert target == live[: len(target)], "it went to a state that is no ancestor"
            assert target in run.proven or not self.offers_way_back
            live = target
        assert state_of(weights) == live
        run.states.append(live)
        run.proven.add(live[: max(len(live) - CONFIRM_STEPS, 0)])

    # The checks.

    def check(self, is_live):
        run = self.run
        self.name_run()
        found = self.checkpoints(run)
        for step, state in found:
            assert state == run.states[step]
        if found:
            newest_step, newest = found[-1]
            assert newest_step >= run.durable, "a checkpoint was removed with no successor"
            run.durable = newest_step
            assert lastgood.latest(self.folder).split("/")[-2].endswith(f"step-{newest_step}")
            assert any(state in run.proven for _, state in found) or not run.had_way_back
            run.had_way_back |= self.has_confirmed(found, newest)
        if run.name:
            journaled = [i.step for i in lastgood.incidents(self.folder / run.name)]
            made = len(run.states) - 1 if is_live or not self.remains else run.durable
            assert len(journaled) == len(set(journaled)), "an incident is counted twice"
            assert set(journaled) <= self.bad
            assert {step for step in self.bad if step < made} <= set(journaled)

    def name_run(self):
        """Its folder is made with its first step."""
        if self.run.name is None and len(self.run.states) > 1:
            self.run.name = max(self.folder.glob("run-*")).name

    def has_confirmed(self, found, live):
        return any(s == live[: len(s)] and len(live) - len(s) >= CONFIRM_STEPS for _, s in found)

    def checkpoints(self, run):
        """The step and the state of each, oldest first."""
        found = []
        for manifest in sorted(self.folder.glob(f"{run.name}/checkpoint-*/manifest.json")):
            content = manifest.read_text()
            if content not in self.read:
                self.read[content] = state_of(stored_weights(manifest.parent))
            found.append((json.loads(content)["step"], self.read[content]))
        return found

    # The events.

    def stretch(self):
        return self.random.choice([2, 10, 30, 70]) + self.random.randrange(8)

    def wait(self):
        for thread in list(runs.saving):
            thread.join()

    def kill(self):
        self.leave_remains()
        raise Stop

    def leave_remains(self):
        self.syncs_to_kill = None
        self.remains = shutil.copytree(self.folder, self.base / str(len(self.log)))

    def sync(self, real, path):
        if self.syncs_to_kill == 0:
            self.leave_remains()
        elif self.syncs_to_kill:
            self.syncs_to_kill -= 1
        if self.saves_fail and "checkpoint-" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(path)
