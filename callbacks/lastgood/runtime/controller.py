"""Verdicts in; snapshots, rollbacks, checkpoints and incidents out."""

import logging
import signal
import time
from typing import Any

from lastgood.core.errors import CorruptState, TrainingHalted, check_format
from lastgood.core.incident import BadTensor, Incident
from lastgood.core.options import GuardOptions
from lastgood.detection.finite import FiniteChecker
from lastgood.detection.monitor import Measure
from lastgood.detection.spikes import StepStats
from lastgood.diagnosis.diagnoser import Batch, NoReplay, Replay
from lastgood.recovery import escalation
from lastgood.recovery.escalation import Decision, EscalationState, Failure
from lastgood.recovery.retention import Ancestor
from lastgood.runtime.checkpoint_writer import CheckpointWriter
from lastgood.runtime.checkpointing import CheckpointManager
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.history_writer import HistoryWriter
from lastgood.runtime.incidents import IncidentBuilder, Rejection, merged_tensors
from lastgood.runtime.protocols import Backend
from lastgood.runtime.rollback import SnapshotManager
from lastgood.runtime.run_directory import RunDirectory
from lastgood.runtime.signals import SignalHandler
from lastgood.runtime.step_flags import StepFlags
from lastgood.storage.folder import Folder

FORMAT = 1
COLLAPSED_SCALE = 1.0  # a loss scale below this protects nothing, so its overflows are incidents
PATIENCE = 30.0  # seconds

log = logging.getLogger("lastgood")


class Controller:
    """Runs the ladder for one guard, alike in each of the run's processes.

    Each attempt is reported by `passed` or `failed`, which leave the live state sound. `settle`
    follows at a point from which the run could be resumed, and does the slow work.
    """

    def __init__(
        self, root: Folder | None, settings: GuardOptions, backend: Backend, team: Communicator
    ) -> None:
        self.settings = settings
        self.team = team
        self.backend = backend
        self.rules = FiniteChecker(settings.ignore)
        self.record = RunDirectory(root, settings, team)
        self.saves = CheckpointWriter(self.record, settings, team)
        self.past = SnapshotManager(
            backend, self.rules, self.record, self.saves, settings.policy, team
        )
        self.endings = CheckpointManager(self)
        self.signals = SignalHandler(shared=team.size > 1)
        self.diary = HistoryWriter()
        self.step = 0
        self.ladder = EscalationState()
        self.last_incident: Incident | None = None
        self.started = False
        self.awaits_first_step = True
        self._inquest = IncidentBuilder(self.record, team, settings.diagnose)
        self._resumed: str | None = None
        self._claimed = self._fresh = False
        self._agreed = StepFlags()
        self._unsettled: tuple[Incident, Decision] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy can still judge a save and journal a refusal, but has no live state."""
        return {name: vars(self)[name] for name in ("rules", "record", "team", "step", "ladder")}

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
            "lineage": [list(ancestor) for ancestor in self.saves.lineage],
            "infinities": self.rules.dump(),
            "ignore": list(self.settings.ignore),
        }

    def load(self, stored: dict[str, Any]) -> None:
        check_format(stored.get("format"), FORMAT, "The guard's state in this checkpoint")
        self.saves.wait()
        self._resumed = stored["run"]
        self.step = self.saves.saved_at = stored["step"]
        self.past.progress = stored["progress"]
        self.past.trend.load(stored["trend"])
        recent = tuple(Failure(*failure) for failure in stored["ladder"]["recent"])
        self.ladder = EscalationState(**stored["ladder"] | {"recent": recent})
        self.record.counts.update(stored["counts"])
        self.saves.lineage = [Ancestor(*ancestor) for ancestor in stored["lineage"]]
        self.rules.load(stored["infinities"])

    def start(self) -> None:
        """Refuses a corrupt starting state. Call `load` first for a resume."""
        self._fresh = self._resumed is None and self.step == 0
        self._vet_start()
        self.record.lock()
        self.saves.wait()
        self._claimed = self.record.open(self._resumed)
        self.saves.open(continued=self._claimed)
        self.started = self.awaits_first_step = True
        self.last_incident = None
        self._resumed = None
        if self.ladder.lr_scale != 1:
            self.warn("Resuming with updates multiplied by %g.", self.ladder.lr_scale)

    def before_step(self) -> bool:
        """Ahead of the first step, takes the state anew: users load weights and add masks late.

        Says whether this was the first step.
        """
        if not self.record.locked:
            self.record.lock()
        if not self.awaits_first_step:
            return False
        self._vet_start()
        self.awaits_first_step = False
        self.past.begin(self.step, resumed=not self._fresh)
        return True

    def rebase(self) -> None:
        """Starts the snapshots afresh, since older ones no longer fit the state."""
        self.rules.know(self.backend.survey())
        self.past.begin(self.step, resumed=False)

    def release(self) -> None:
        """Frees the memory and the folder of a run that has ended."""
        self.past.release()
        self._inquest = IncidentBuilder(self.record, self.team, self.settings.diagnose)
        self.endings.let_go()

    def room(self) -> int:
        """How many healthy steps may be reported at once, with nothing falling due among them."""
        due = self.saves.cadence.steps_to_periodic(self.step), escalation.room(self.ladder)
        return min(filter(None, (self.past.room, self.past.trend.room, *due)))

    def agree(
        self, sizes: StepStats, bad: bool = False, risky: bool = False, size: float = 0
    ) -> StepFlags:
        """With several processes: the one collective of a step. `size` is the weights'."""
        own = StepFlags(
            bad,
            risky,
            save=self.team.leads and self._timed_save_is_due(),
            terminate=self.signals.waiting == signal.SIGTERM,
            interrupt=self.signals.waiting == signal.SIGINT,
            large=self.past.on_disk,
        )
        ballot = own.showing(sizes, size).counted(self.team)
        self._agreed = ballot._replace(save=ballot.save or self._agreed.save)
        self.past.sparse = bool(ballot.large)
        return ballot

    def screen(self, sizes: StepStats) -> Rejection | None:
        """Judges a step that is finite. Call it before the update if that can be done."""
        trend = self.past.trend
        alarm = trend.alarm(sizes)
        if alarm is None:
            return None
        if alarm.spike is None:
            return Rejection((), remark=alarm.evidence, trouble="collapse")
        lasting = escalation.spikes_have_lasted(self.ladder, self.step, self.settings.policy)
        if lasting and all(self.team.gather(trend.could_be_the_data(alarm))):
            self.warn(
                "At step %d %s. That has lasted while the weights are as they were, so it is taken "
                "for new data, and such steps are no longer skipped.",
                self.step,
                alarm.evidence,
            )
            trend.accept(sizes)
            return None
        return Rejection((), remark=alarm.evidence, trouble="spike")

    def passed(self, batch: Batch, sizes: StepStats, measure: Measure | None = None) -> None:
        scale, self.ladder = self.ladder.lr_scale, escalation.passed(self.ladder)
        # Lesser evidence may start another rollback, but never a halt.
        wary = scale < 1 and self.ladder.rollbacks < self.settings.policy.max_rollbacks
        self.past.trend.passed(self.step, sizes, wary, measure, self._agreed.size)
        self.diary.passed(self.step, sizes)
        self.step += 1
        self.past.progress += 1
        self.last_incident = None
        self._inquest.blame.passed(batch)
        self._inquest.inquiry.passed(sizes)
        if self.ladder.lr_scale != scale:
            self.warn(
                "The last %d steps were healthy. From step %d, updates are multiplied by %g.",
                self.ladder.healthy_since_rollback,
                self.step,
                self.ladder.lr_scale,
            )

    def failed(self, verdict: Rejection, batch: Batch, replay: Replay | NoReplay) -> bool:
        """Says whether every process had undone the step."""
        account = self._inquest.hear(verdict, batch)
        verdict = account.verdict
        failure = Failure(self.step, bool(account.blamed), verdict.undone, verdict.trouble)
        after, decision = escalation.failed(self.ladder, failure, self.settings.policy)
        self._inquest.examine(self.step, account, batch, replay, decision.action == "halt")
        if decision.action != "skip":
            self.diary.trouble(self.step, self.past.trend.course(self.step))
        self.ladder = after
        self.step += 1
        restored = decision.restore and self.past.go_back(decision.restore == "confirmed")
        if restored:
            self._inquest.inquiry.rewound()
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
            origin=account.finding.origin,
            diagnosis=account.finding.note,
            batch=account.batch,
            ranks=account.ranks,
        )
        self.record.note(self.last_incident)
        self._unsettled = self.last_incident, decision
        return verdict.undone

    def settle(self, urgent: str | None = None) -> None:
        """Takes the snapshot and the checkpoint that are due, and raises the halt if there is one.

        `urgent` is the reason for a checkpoint that cannot wait. All processes must pass the same.
        """
        if not self._claimed:
            self._claimed = True
            self.record.claim()
        self.past.tend(self.step)
        self.diary.tend(self.record.run if self.team.leads else None)
        agreed, self._agreed = self._agreed, StepFlags()
        stop = signal.SIGTERM if agreed.terminate else signal.SIGINT if agreed.interrupt else None
        due = bool(agreed.save) or self.saves.cadence.by_count(self.step)
        due = due or (self.team.size == 1 and self._timed_save_is_due())
        signalled = stop or self.signals.take_request()
        reason = urgent or ("stop" if signalled else "periodic" if due else None)
        if self._unsettled:
            self._settle_incident(*self._unsettled, reason)
        elif reason:
            self.endings.save(reason)
        if stop:
            self.signals.deliver(stop)

    def refuse(self, bad: tuple[BadTensor, ...], what: str) -> None:
        self.record.refuse(self.step, bad, what, self.ladder.lr_scale)

    def shared_verdict(self, bad: tuple[BadTensor, ...]) -> tuple[BadTensor, ...]:
        """For a user's save of shards, which all processes most likely make, but need not."""
        run = self.record.run.name if self.record.run else ""
        met = self.team.convene(f"save-{run}-{self.step}", PATIENCE)
        return merged_tensors(self.team.gather(bad)) if met else bad

    def warn(self, message: str, *args: object) -> None:
        """For what every process has to say alike."""
        if self.team.leads:
            log.warning(message, *args)

    def _timed_save_is_due(self) -> bool:
        return not self.saves.busy and self.saves.cadence.by_time()

    def _settle_incident(self, incident: Incident, decision: Decision, due: str | None) -> None:
        self._unsettled = None
        halt: TrainingHalted | None = None
        if decision.action == "halt":
            halt = self.endings.halt(incident, decision)
        elif decision.action == "rollback":
            self.endings.save("rollback", confirmed=decision.restore == "confirmed")
        elif self.ladder.streak == 1 and self.team.lead(
            lambda: self.saves.cadence.after_skip(self.step)
        ):
            self.endings.save("skip")
        elif due:
            self.endings.save(due)
        self.team.lead(lambda: self.record.notify(incident))
        if halt:
            raise halt

    def _vet_start(self) -> None:
        suspects = self.backend.suspects()
        if self._fresh:
            self.rules.begin(suspects, self.team)
        try:
            self.team.each(lambda: self.rules.require_clean(suspects, "The starting state"))
        except CorruptState:
            self.record.unlock()
            raise
        self.rules.know(self.backend.survey())
