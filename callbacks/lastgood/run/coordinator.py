"""Verdicts in; snapshots, rollbacks, checkpoints and incidents out."""

import logging
import time
from pathlib import Path
from typing import Any, NamedTuple

from lastgood.core import ladder
from lastgood.core.errors import TrainingHalted, check_format
from lastgood.core.incident import BadTensor, Incident
from lastgood.core.ladder import Decision, Failure, Ladder, Trouble
from lastgood.core.spikes import Sizes
from lastgood.diagnosis.inquiry import Batch, Finding, Inquiry, NoReplay, Replay
from lastgood.report import text
from lastgood.run.backend import Backend
from lastgood.run.blame import Blame
from lastgood.run.cadence import Cadence
from lastgood.run.past import Past
from lastgood.run.record import Record
from lastgood.run.rules import Rules
from lastgood.run.settings import Settings
from lastgood.run.trend import Measure
from lastgood.store.retention import Ancestor

FORMAT = 1
COLLAPSED_SCALE = 1.0  # a loss scale below this protects nothing, so its overflows are incidents
_LEVEL = 3  # recent spikes that may be a new level of the data, and no outliers
_NOT_FINITE = "the state is not finite"

log = logging.getLogger("lastgood")


class Verdict(NamedTuple):
    """A bad step. `undone` is False if the state from before it could not be put back."""

    tensors: tuple[BadTensor, ...]
    undone: bool = True
    remark: str = ""
    trouble: Trouble = "nonfinite"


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
        self.past = Past(backend, self.rules, self.record, settings.policy)
        self._saved_at = 0
        self._resumed: str | None = None
        self._claimed = self._fresh = False
        self._cadence = Cadence(settings.every_n_train_steps)
        self._blame = Blame()
        self._inquiry = Inquiry()
        self._unsettled: tuple[Incident, Decision] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy can still judge a save and journal a refusal, but has no live state."""
        return vars(self) | {"_backend": None, "past": None, "_blame": Blame()}

    @property
    def unsaved(self) -> bool:
        return self.step != self._saved_at

    def dump(self) -> dict[str, Any]:
        """The guard's own state, as plain data that goes into every checkpoint."""
        return {
            "format": FORMAT,
            "run": self.record.run.name if self.record.run else "",
            "step": self.step,
            "progress": self.past.progress,
            "trend": self.past.trend.dump(),
            "ladder": self.ladder._asdict() | {"recent": [list(f) for f in self.ladder.recent]},
            "counts": dict(self.record.counts),
            "lineage": [list(ancestor) for ancestor in self.record.lineage],
            "infinities": self.rules.dump(),
        }

    def load(self, stored: dict[str, Any]) -> None:
        check_format(stored.get("format"), FORMAT, "The guard's state in this checkpoint")
        self._resumed = stored["run"]
        self.step = self._saved_at = stored["step"]
        self.past.progress = stored["progress"]
        self.past.trend.load(stored["trend"])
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
        self.past.begin(self.step, resumed=not self._fresh)
        return True

    def rebase(self) -> None:
        """Starts the snapshots afresh, since older ones no longer fit the state."""
        self.rules.know(self._backend.survey())
        self.past.begin(self.step, resumed=False)

    def release(self) -> None:
        """Frees the memory of a run that has ended."""
        self.past.release()
        self._blame = Blame()
        self._inquiry.rewound()

    def room(self) -> int:
        """How many healthy steps may be reported at once, with nothing falling due among them."""
        due = self._cadence.steps_to_periodic(self.step), ladder.room(self.ladder)
        return min(filter(None, (self.past.room, self.past.trend.room, *due)))

    def screen(self, sizes: Sizes) -> Verdict | None:
        """Judges a step that is finite. Call it before the update if that can be done."""
        trend = self.past.trend
        alarm = trend.alarm(sizes)
        if alarm is None:
            return None
        if alarm.spike is None:
            return Verdict((), remark=alarm.evidence, trouble="collapse")
        failure = Failure(self.step, trouble="spike")
        escalates = ladder.failed(self.ladder, failure, self.settings.policy)[1].action != "skip"
        spikes = sum(
            f.trouble == "spike" and f.step > self.step - ladder.WINDOW for f in self.ladder.recent
        )
        if escalates and spikes >= _LEVEL and trend.could_be_the_data(alarm):
            log.warning(
                "At step %d %s. That has lasted while the weights are as they were, so it is taken "
                "for new data, and such steps are no longer skipped.",
                self.step,
                alarm.evidence,
            )
            trend.accept(sizes)
            return None
        return Verdict((), remark=alarm.evidence, trouble="spike")

    def passed(self, batch: Batch, sizes: Sizes, measure: Measure | None = None) -> None:
        scale, self.ladder = self.ladder.lr_scale, ladder.passed(self.ladder)
        # Lesser evidence may start another rollback, but never a halt.
        wary = scale < 1 and self.ladder.rollbacks < self.settings.policy.max_rollbacks
        self.past.trend.passed(self.step, sizes, measure, wary)
        self.step += 1
        self.past.progress += 1
        self.last_incident = None
        self._blame.passed(batch)
        self._inquiry.passed(sizes)
        if self.ladder.lr_scale != scale:
            log.warning(
                "The last %d steps were healthy. From step %d, updates are multiplied by %g.",
                self.ladder.healthy_since_rollback,
                self.step,
                self.ladder.lr_scale,
            )

    def failed(self, verdict: Verdict, batch: Batch, replay: Replay | NoReplay) -> None:
        failure = Failure(self.step, self._blame.failed(batch), verdict.undone, verdict.trouble)
        after, decision = ladder.failed(self.ladder, failure, self.settings.policy)
        finding, saved_batch = self._diagnose(verdict, batch, replay, decision.action == "halt")
        self.ladder = after
        self.step += 1
        restored = decision.restore and self.past.go_back(decision.restore == "confirmed")
        if restored:
            self._inquiry.rewound()
        elif decision.restore:
            decision = Decision("halt", f"{decision.reason}, and there is no snapshot to go to")
        self.past.trend.forgive()
        self.last_incident = Incident(
            failure.step,
            decision.action,
            cause="nonfinite" if verdict.trouble == "nonfinite" else "spike",
            tensors=verdict.tensors,
            restored_step=restored.step if restored else None,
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
        self.past.tend(self.step)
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
            self.record.commit(
                self.step,
                self.past.progress,
                self.past.calm,
                reason,
                confirmed,
                self._backend.write,
            )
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
        if (snapshot := self.past.newest) and snapshot.step > self._saved_at:
            log.warning("The state is not sound. Saving the one from step %d.", snapshot.step)
            self.past.go_back(confirmed=False)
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
        if not self.settings.diagnose or verdict.trouble != "nonfinite":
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
        if decision.diverged and self.past.newest and not failure:
            # Committed last, so that a requeued job does not start from a doomed state.
            with self.past.visiting_confirmed(self.step) as snapshot:
                if snapshot and not self.save("confirmed", confirmed=True):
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
