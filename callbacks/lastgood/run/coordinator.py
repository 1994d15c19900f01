"""Verdicts in; snapshots, rollbacks, checkpoints and incidents out."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from lastgood.core import ladder, snapshots
from lastgood.core.errors import TrainingHalted, check_format
from lastgood.core.incident import BadTensor, Incident
from lastgood.core.ladder import Decision, Failure, Ladder
from lastgood.core.snapshots import Snapshot, Snapshots
from lastgood.diagnosis.inquiry import Batch, Finding, Inquiry, NoReplay, Replay
from lastgood.report import text
from lastgood.run.blame import Blame
from lastgood.run.cadence import Cadence
from lastgood.run.record import Record
from lastgood.run.rules import Rules, Suspect
from lastgood.run.settings import Settings
from lastgood.store.retention import Ancestor

FORMAT = 1
COLLAPSED_SCALE = 1.0  # a loss scale below this protects nothing, so its overflows are incidents
_NOT_FINITE = "the state is not finite"

log = logging.getLogger("lastgood")


class Backend(Protocol):
    """A framework's live training state."""

    def survey(self) -> list[tuple[str, tuple[int, ...]]]:
        """Takes stock of a state that is new or has changed shape: each tensor's name and shape."""

    def suspects(self) -> list[Suspect]:
        """The tensors that may be corrupt."""

    def snapshot(self) -> Any:
        """A copy on the host."""

    def restore(self, snapshot: Any) -> None:
        """Brings a copy back, and leaves it fit to be brought back again."""

    def write(self, folder: Path) -> str:
        """Saves the state with `Coordinator.dump()`, and names the file that a resume opens."""

    def resume_line(self, root: Path) -> str:
        """The code that resumes the run."""


class Verdict(NamedTuple):
    """A bad step. `undone` is False if the state from before it could not be put back."""

    tensors: tuple[BadTensor, ...]
    undone: bool = True
    remark: str = ""


class Coordinator:
    """Runs the ladder for one guard.

    Each attempt is reported by `passed` or `failed`, which leave the live state sound. `settle`
    follows at a point from which the run could be resumed, and does the slow work.
    """

    def __init__(self, root: Path | None, settings: Settings, backend: Backend) -> None:
        self.settings = settings
        self.rules = Rules(settings.ignore)
        self.record = Record(root, settings)
        self.step = 0
        self.ladder = Ladder()
        self.last_incident: Incident | None = None
        self.started = False
        self.awaits_first_step = True
        self._backend = backend
        self._progress = 0
        self._saved_at = 0
        self._resumed: str | None = None
        self._claimed = self._fresh = False
        self._cadence = Cadence(settings.every_n_train_steps)
        self._blame = Blame()
        self._inquiry = Inquiry()
        self._snapshots: Snapshots | None = None
        self._snapshot_due = 0
        self._unsettled: tuple[Incident, Decision] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy can still judge a save and journal a refusal, but has no live state."""
        return vars(self) | {"_backend": None, "_snapshots": None, "_blame": Blame()}

    @property
    def unsaved(self) -> bool:
        return self.step != self._saved_at

    def dump(self) -> dict[str, Any]:
        """The guard's own state, as plain data that goes into every checkpoint."""
        return {
            "format": FORMAT,
            "run": self.record.run.name if self.record.run else "",
            "step": self.step,
            "progress": self._progress,
            "ladder": self.ladder._asdict() | {"recent": [list(f) for f in self.ladder.recent]},
            "counts": dict(self.record.counts),
            "lineage": [list(ancestor) for ancestor in self.record.lineage],
            "infinities": self.rules.dump(),
        }

    def load(self, stored: dict[str, Any]) -> None:
        check_format(stored.get("format"), FORMAT, "The guard's state in this checkpoint")
        self._resumed = stored["run"]
        self.step = self._saved_at = stored["step"]
        self._progress = stored["progress"]
        recent = tuple(Failure(*failure) for failure in stored["ladder"]["recent"])
        self.ladder = Ladder(**stored["ladder"] | {"recent": recent})
        self.record.counts.update(stored["counts"])
        self.record.lineage = [Ancestor(*ancestor) for ancestor in stored["lineage"]]
        self.rules.load(stored["infinities"])

    def start(self) -> None:
        """Refuses a corrupt starting state. Call `load` first for a resume."""
        self._fresh = self._resumed is None and self.step == 0
        self._vet_start()
        self._claimed = self.record.open(self._resumed)
        self.started = self.awaits_first_step = True
        self.last_incident = None
        self._resumed = None
        if self.ladder.lr_scale != 1:
            log.warning("Resuming with updates multiplied by %g.", self.ladder.lr_scale)

    def before_step(self) -> bool:
        """Ahead of the first step, takes the state anew: users load weights and add masks late.

        Says whether this was the first step.
        """
        if not self.awaits_first_step:
            return False
        self._vet_start()
        self.awaits_first_step = False
        self.rebase()
        return True

    def rebase(self) -> None:
        """Starts the snapshots afresh, since older ones no longer fit the state."""
        self.rules.know(self._backend.survey())
        self._snapshots = None
        self._take_snapshot()

    def release(self) -> None:
        """Frees the memory of a run that has ended."""
        self._snapshots = None
        self._blame = Blame()
        self._inquiry.rewound()

    def room(self) -> int:
        """How many healthy steps may be reported at once without missing a snapshot or a save."""
        room = max(self._snapshot_due - self._progress, 1)
        return min(room, self._cadence.steps_to_periodic(self.step) or room)

    def passed(self, batch: Batch, *sizes: dict[str, Any]) -> None:
        """Reports healthy steps: each one's loss and such, and the last one's batch."""
        steps = len(sizes)
        self.step += steps
        self._progress += steps
        self.ladder = ladder.passed(self.ladder, steps)
        self.last_incident = None
        self._blame.passed(batch)
        for step_sizes in sizes:
            self._inquiry.passed(step_sizes)

    def failed(self, verdict: Verdict, batch: Batch, replay: Replay | NoReplay) -> None:
        failure = Failure(self.step, self._blame.failed(batch), verdict.undone)
        after, decision = ladder.failed(self.ladder, failure, self.settings.policy)
        finding, saved_batch = self._diagnose(verdict, batch, replay, decision.action == "halt")
        self.ladder = after
        self.step += 1
        restored = None
        if decision.restore and self._snapshots is None:
            decision = Decision("halt", f"{decision.reason}, and there is no snapshot to go to")
        elif decision.restore and self._snapshots:
            newest = decision.restore == "newest"
            snapshot = self._snapshots.newest if newest else self._snapshots.fall_back()
            self._go_back(snapshot)
            self._inquiry.rewound()
            restored = snapshot.step
        self.last_incident = Incident(
            failure.step,
            decision.action,
            tensors=verdict.tensors,
            restored_step=restored,
            reason=decision.reason + (f" ({verdict.remark})" if verdict.remark else ""),
            lr_scale=self.ladder.lr_scale,
            time=time.time(),
            origin=finding.origin,
            diagnosis=finding.note,
            batch=saved_batch,
        )
        self.record.note(self.last_incident)
        self._unsettled = self.last_incident, decision

    def settle(self, urgent: bool = False) -> None:
        """Takes the snapshot and the checkpoint that are due, and raises the halt if there is one.

        `urgent` makes a checkpoint due, as after SIGTERM.
        """
        if not self._claimed:
            self._claimed = True
            self.record.claim()
        if self._progress >= self._snapshot_due:
            self._take_snapshot()
        due = urgent or self._cadence.periodic(self.step)
        if self._unsettled is None:
            if due:
                self.save("periodic")
            return

        (incident, decision), self._unsettled = self._unsettled, None
        halt = None
        if decision.action == "halt":
            halt = self._halt(incident, decision)
        elif decision.action == "rollback":
            self.save("rollback", confirmed=decision.restore == "confirmed")
        elif self.ladder.streak == 1 and self._cadence.after_skip(self.step):
            self.save("skip")
        elif due:
            self.save("periodic")
        self.record.notify(incident)
        if halt:
            raise halt

    def save(self, reason: str, confirmed: bool = False) -> str | None:
        """Commits the live state. Returns None, or why it could not: that is logged, not raised."""
        if self.record.run is None:
            return "this run writes no checkpoints"
        if not self._fit_to_save():
            return _NOT_FINITE
        began = time.monotonic()
        try:
            self.record.commit(self.step, self._progress, reason, confirmed, self._backend.write)
        except Exception as error:
            log.error("Could not save a checkpoint in %s: %r", self.record.run, error)
            return repr(error)
        finally:
            self._cadence.tried(self.step, reason, time.monotonic() - began)
        self._saved_at = self.step
        return None

    def refuse(self, bad: tuple[BadTensor, ...], what: str) -> None:
        self.record.refuse(self.step, bad, what, self.ladder.lr_scale)

    def finish(self, reason: str, intact: bool = True, force: bool = False) -> None:
        """Saves the last finite state, if there has been an attempt since the last save or `force`.

        `intact` is False if the live state was left half updated.
        """
        if not (self.unsaved or force):
            return
        if intact and self.save(reason) != _NOT_FINITE:
            return
        if self._snapshots and self._snapshots.newest.step > self._saved_at:
            snapshot = self._snapshots.newest
            log.warning("The state is not sound. Saving the one from step %d.", snapshot.step)
            self._go_back(snapshot)
            self.save(reason)

    def _vet_start(self) -> None:
        suspects = self._backend.suspects()
        if self._fresh:
            self.rules.begin(suspects)
        self.rules.require_clean(suspects, "The starting state")
        self.rules.know(self._backend.survey())

    def _diagnose(
        self, verdict: Verdict, batch: Batch, replay: Replay | NoReplay, halting: bool
    ) -> tuple[Finding, str | None]:
        """Also saves the batch, if it shows something new, and gives its path."""
        if not self.settings.diagnose:
            return Finding(), None
        if not verdict.undone:
            replay = NoReplay("the state from before the step is gone, or was spoilt already")
        healthy = self._blame.last_healthy
        finding = self._inquiry(self.step, verdict.tensors, replay, batch, healthy, halting)
        if isinstance(replay, NoReplay) or not finding.new:
            return finding, None
        return finding, self.record.keep_batch(self.step, replay.save, always=halting)

    def _fit_to_save(self) -> bool:
        bad = self.rules.judge(self._backend.suspects())
        if bad and self.record.refused_at != self.step:
            self.refuse(bad, "the guard's own checkpoint")
        return not bad

    def _halt(self, incident: Incident, decision: Decision) -> TrainingHalted:
        failure = self.save("halt")
        saved = "the state before that step"
        if incident.restored_step is not None:
            saved = f"the state before step {incident.restored_step}"
        if decision.diverged and self._snapshots and not failure:
            # Committed last, so that a requeued job does not start from a doomed state.
            with self._visiting(snapshot := self._snapshots.fall_back()):
                if not self.save("confirmed", confirmed=True):
                    saved += (
                        f", then the confirmed state before step {snapshot.step} to resume from"
                    )
        root, checkpoint = self.record.root, self.record.latest()
        if failure:
            saved = f"nothing: {failure}. The newest checkpoint is {checkpoint or 'none at all'}"
        else:
            saved += f", finite and verified, in {root}"
        resume = self._backend.resume_line(root) if root and checkpoint else None
        return TrainingHalted(text.halt(incident, saved, resume), incident, checkpoint)

    @contextmanager
    def _visiting(self, snapshot: Snapshot) -> Iterator[None]:
        here = Snapshot(self.step, self._progress, self._backend.snapshot())
        self._go_back(snapshot)
        try:
            yield
        finally:
            self._go_back(here)

    def _go_back(self, snapshot: Snapshot) -> None:
        self._backend.restore(snapshot.state)
        self.record.rewind(self._progress, snapshot.progress)
        self._progress = snapshot.progress
        self._snapshot_due = self._progress + snapshots.EVERY

    def _take_snapshot(self) -> None:
        self._snapshot_due = self._progress + snapshots.EVERY
        if self.rules.judge(self._backend.suspects()):
            return  # spoilt from outside a step: the next attempt fails, and reports it
        if self._snapshots:
            self._snapshots.confirm(self._progress)
        try:
            snapshot = Snapshot(self.step, self._progress, self._backend.snapshot())
        except Exception as error:
            log.error("Could not take a snapshot to roll back to: %r", error)
            return
        if self._snapshots:
            self._snapshots.add(snapshot)
        else:
            self._snapshots = Snapshots(snapshot)
