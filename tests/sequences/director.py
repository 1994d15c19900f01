"""Draws the events of a run, and checks the guard against a model of what it promises.

A state is the tuple of the attempts that have gone into it. A kill is a copy of the folder as it is
at that moment, from which the next life goes on. `benchmarks/soak.py` makes real ones.

In some sequences NaN kills the process, as it does in some of a GPU's kernels.

The user makes saves of their own and leaves notes in the guard's folders, and none may be lost.
"""

import errno
import json
import random
import shutil
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import lastgood
from lastgood.storage import atomic, runs
from tests.sequences.front_ends import SIZE, stored_weights
from tests.torch.support import linear_guard

CONFIRM_STEPS = 100
LIVES = 5
EVENTS = ["nothing", "nothing", "saves fail", "saves work", "second job", "notes"]
ENDINGS = ["end", "error", "kill", "kill in a save", "signal", "signal in a step"]
ENDINGS += ["end with no room", "end in an outage"]
NAMES = ["plain", "layers=[64,64]", "a b*?", "déjà {vu} 100%", "#1 'x' & $HOME", "tab\there"]


class Stop(Exception):
    pass


@dataclass
class Run:
    """The model of one run's folder."""

    states: list = field(default_factory=lambda: [()])  # by the count of attempts
    proven: set = field(default_factory=lambda: {()})  # those that 100 healthy steps have followed
    durable: int = 0  # the attempts that a resume must not make again
    own: tuple = (0, None)  # the step and the name of the user's newest save
    had_way_back: bool = False
    name: str | None = None


def state_of(weights):
    assert set(np.unique(weights)) <= {0.0, 1.0}, "an attempt was repeated, or is not finite"
    return tuple(np.flatnonzero(weights).tolist())


class Director:
    def __init__(self, seed, base):
        self.random = random.Random(seed)
        self.base = base / self.random.choice(NAMES)
        self.folder = self.base / "0"
        self.has_lease = self.random.random() < 0.25  # as on a mounted bucket
        self.own_saves = set(self.random.sample(range(SIZE), self.random.choice([0, SIZE // 25])))
        self.users_files = set()  # their contents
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
        # Behind a lease the record of a death stays on the machine, and a copy would lack it.
        self.nan_kills = not self.has_lease and self.random.random() < 0.5
        self.deaths = Counter()  # by attempt
        self.saves_fail = False
        self.syncs_to_kill = None
        self.read = {}

    def play(self, front_end):
        real = atomic.sync
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(atomic, "sync", lambda p: self.sync(real, p)))
            if self.has_lease:
                stack.enter_context(mock.patch.object(runs, "_renames_folders", lambda _: False))
            for life in range(LIVES + 3 * self.nan_kills):
                self.live(front_end, life)

    def live(self, front_end, life):
        self.resumes = life == 0 or self.random.random() < 0.85
        self.events = [*self.random.choices(EVENTS, k=self.random.randrange(3)), None]
        self.ending = self.random.choice(ENDINGS + ["taken over"] * 2 * self.has_lease)
        self.log.append(("resume" if self.resumes else "fresh start", *self.events, self.ending))
        self.remains = None
        self.loaded_own = 0
        self.signal_due = False
        self.is_ending = False
        self.saves_fail = False
        self.failures_left = None
        self.left_to_successor = None
        error = None
        try:
            front_end(self, self.folder, self.resumes, self.options)
        except (Stop, SystemExit, OSError, lastgood.FolderInUse) as raised:
            error = raised
        self.syncs_to_kill = None
        if self.left_to_successor:
            assert self.contents() == self.left_to_successor, "it wrote after it lost its lease"
            (self.folder / ".lock").unlink()
            self.remains = self.folder
        elif isinstance(error, OSError | lastgood.FolderInUse):
            assert self.saves_fail and "last state could not be saved" in str(error)
        assert max(self.deaths.values(), default=0) <= 2, "every restart dies on one step"
        if self.remains:
            self.folder = self.remains
        elif error is None or not self.saves_fail:
            self.run.durable = len(self.run.states) - 1
        if not (self.remains or error):
            self.deaths.clear()  # as a run that finishes does
        self.check(is_live=False)

    # The front end's calls.

    def own_save_to_load(self):
        """The newest run's last one, as a loop with its own resume would load it."""
        run = self.runs[-1] if self.resumes and self.runs else None
        self.loaded_own = run.own[0] if run and self.random.random() < 0.7 else 0
        return self.folder / "own" / run.own[1] if self.loaded_own else None

    def save_own(self, save, is_resume_point):
        """`save(folder)` returns the name of what it has made, if the saver has not refused."""
        if self.index not in self.own_saves or not self.index:  # the run has no folder yet
            return
        self.wait()
        (self.folder / "own").mkdir(exist_ok=True)
        name = save(self.folder / "own")
        self.name_run()
        if name and not self.remains:
            self.users_files.add((self.folder / "own" / name).read_bytes())
            if is_resume_point:
                self.run.own = self.index + 1, name

    def started(self, step, weights, finds_own_saves=False):
        if run := self.run_to_resume():
            self.run = run
            assert step >= (run.own[0] if finds_own_saves else self.loaded_own), "it went back"
            if run.own[0] > step:
                run.own = 0, None
            self.runs = self.runs[: self.runs.index(self.run) + 1]
            assert step >= self.run.durable, "saved attempts were lost"
            assert state_of(weights) == self.run.states[step]
            del self.run.states[step + 1 :]
        else:
            assert (step, state_of(weights)) == (0, ())
            self.run = Run()
            self.runs.append(self.run)
        self.deaths = Counter({at: count for at, count in self.deaths.items() if at >= step})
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
        if self.left_to_successor and index > self.next_event + 45:
            return False
        if index < self.next_event or self.is_ending:
            return True
        self.check(is_live=True)
        event = self.events.pop(0)
        if event == "second job":
            self.start_second_job()
        if event == "notes":
            self.leave_notes()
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
        if self.ending == "taken over":
            (self.folder / ".lock").write_text(json.dumps({"token": "successor"}))
            self.left_to_successor = self.contents()
        if self.ending in ("end with no room", "end in an outage"):
            self.saves_fail = True
            self.failures_left = 3 if self.ending == "end in an outage" else None
        self.signal_due = self.ending == "signal in a step"
        return not self.ending.startswith("end")

    def inside(self):
        if self.signal_due:
            self.signal_due = False
            signal.raise_signal(signal.SIGTERM)

    def kernel(self, value):
        """Is handed the number that a bad attempt makes NaN."""
        if self.nan_kills and np.isnan(value) and not self.remains:
            self.deaths[self.index] += 1
            self.log[-1] += (f"killed by NaN at {self.index}",)
            self.leave_remains()
        return value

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
        self.check_users_files()
        found = self.checkpoints(run)
        for step, state in found:
            assert state == run.states[step]
        if found:
            newest_step, newest = found[-1]
            assert newest_step >= run.durable, "a checkpoint was removed with no successor"
            run.durable = newest_step
            latest = Path(lastgood.latest(self.folder))
            if latest.parent.name == "own":
                assert int(latest.stem.rpartition("-")[2]) > newest_step
            else:
                assert latest.parent.name.endswith(f"step-{newest_step}")
            assert any(state in run.proven for _, state in found) or not run.had_way_back
            run.had_way_back |= self.has_confirmed(found, newest)
        if run.name:
            journaled = [i.step for i in lastgood.incidents(self.folder / run.name)]
            made = len(run.states) - 1 if is_live or not self.remains else run.durable
            assert len(journaled) == len(set(journaled)), "an incident is counted twice"
            assert set(journaled) <= self.bad
            assert {step for step in self.bad if step < made} <= set(journaled)

    def check_users_files(self):
        """They may have been moved aside. A folder that is saved over is all old or all new."""
        own = self.folder / "own"
        paths = [*own.rglob("*"), *self.folder.rglob("notes-*")]
        there = {path.read_bytes() for path in paths if path.is_file()}
        assert self.users_files <= there, "a file of the user's is lost"
        assert len({path.read_bytes() for path in own.glob("last/*")}) <= 1

    def run_to_resume(self):
        def has_saved(run):
            notes = self.folder / str(run.name) / "passed.json"
            return self.checkpoints(run) or (notes.exists() and self.offers_own_save(run, notes))

        saved = [run for run in self.runs if self.resumes and has_saved(run)]
        return saved[-1] if saved else None

    def offers_own_save(self, run, notes):
        """A Trainer's is found by the guard. A loop's counts only if the loop loads it."""
        return "stored" in notes.read_text() or (self.loaded_own and run is self.runs[-1])

    def contents(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}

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

    def start_second_job(self):
        before = self.contents().keys()
        with ThreadPoolExecutor() as thread, pytest.raises(lastgood.FolderInUse):
            thread.submit(linear_guard, self.folder).result()
        assert self.contents().keys() == before

    def leave_notes(self):
        manifests = self.folder.glob("run-*/checkpoint-*/manifest.json")
        for folder in (self.folder, *self.folder.glob("run-*"), *(m.parent for m in manifests)):
            content = self.random.randbytes(8)
            (folder / f"notes-{content.hex()}").write_bytes(content)
            self.users_files.add(content)

    def kill(self):
        self.leave_remains()
        raise Stop

    def leave_remains(self):
        self.syncs_to_kill = None
        self.remains = shutil.copytree(self.folder, self.base / str(len(self.log)))
        if self.has_lease:
            (self.remains / ".lock").unlink()  # or the next life would wait for it to lapse

    def sync(self, real, path):
        if self.syncs_to_kill == 0:
            self.leave_remains()
        elif self.syncs_to_kill:
            self.syncs_to_kill -= 1
        if self.saves_fail and "checkpoint-" in str(path):
            if self.failures_left is not None:
                self.failures_left -= 1
                self.saves_fail = self.failures_left > 0
            raise OSError(errno.ENOSPC, "No space left on device")
        real(path)
