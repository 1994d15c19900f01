"""`Run`: decides what becomes of each step, alike on every rank."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from lastgood.core.batch import Batch
from lastgood.core.errors import CannotResume, CorruptState, SaveFailed, TrainingHalted
from lastgood.core.incident import Incident
from lastgood.core.options import GuardOptions
from lastgood.core.settings import LR
from lastgood.core.stats import GRADIENT_NORM, WeightNorm
from lastgood.detection.finite import FiniteChecker
from lastgood.detection.monitor import DivergenceMonitor
from lastgood.diagnosis.diagnoser import NoReplay, Replay
from lastgood.recovery import causes, escalation
from lastgood.recovery.causes import Vitals
from lastgood.recovery.escalation import Decision
from lastgood.report import publish, resume, text
from lastgood.runtime import state_dict
from lastgood.runtime.announcement import announce
from lastgood.runtime.checkpoint_writer import CheckpointWriter
from lastgood.runtime.checkpointing import CheckpointManager
from lastgood.runtime.collapse_review import CollapseReview
from lastgood.runtime.context import RunContext
from lastgood.runtime.deaths import Deaths
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.gate import Gate
from lastgood.runtime.history_writer import HistoryWriter
from lastgood.runtime.incident_log import IncidentLog
from lastgood.runtime.incidents import IncidentBuilder
from lastgood.runtime.patching import Patches
from lastgood.runtime.probes import ProbeRunner
from lastgood.runtime.proof import ResumeProof
from lastgood.runtime.protocols import CheckpointIO, GetProbe, Mend, StateBackend
from lastgood.runtime.rest import DueWork
from lastgood.runtime.rollback import SnapshotManager
from lastgood.runtime.run_directory import RunDirectory
from lastgood.runtime.run_state import RunState, RunStatus
from lastgood.runtime.signals import SignalHandler
from lastgood.runtime.spike_review import SpikeReview
from lastgood.runtime.verdict import StepPlan, Verdict
from lastgood.storage.folder import Folder
from lastgood.storage.schema import StoredGuard

log = logging.getLogger("lastgood")


class Run:
    """One run, from its start or resume to its close.

    A front end calls `start`. For each step it calls `plan`, `judge`, then `accept` or `reject`,
    and `end_step` where the run could be resumed. If its loop goes on to work on that step, it
    calls `rest` when that is done. It ends with `save_last` and `close`.

    Args:
        root: The folder for checkpoints and the journal. None in a dry run.
        patches: The front end's patches. They come off whenever the lock is given up: at a close,
            a halt or a failed start.

    Attributes:
        state: Its counts, its status and its last incident.
        directory: Its lock, and the way to its checkpoints.
        gate: For the user's own saves.
        signals: Holds them back while the state is in flux.
        saves, snapshots, due: Its own checkpoints and snapshots, and when the next falls due.
        deaths: What has ended its earlier processes.
        collapses, journal: For what a front end learns between two steps.
    """

    def __init__(
        self,
        root: Folder | None,
        options: GuardOptions,
        checker: FiniteChecker,
        comm: Communicator,
        backend: StateBackend,
        checkpoint_io: CheckpointIO,
        patches: Patches | None = None,
    ) -> None:
        state = self.state = RunState(checker, DivergenceMonitor(options.policy.spikes))
        directory = self.directory = RunDirectory(root, comm)
        self.journal = IncidentLog(state, directory, comm, options.on_incident)
        self.signals = SignalHandler(several_processes=comm.world_size > 1)
        context = RunContext(options, comm, backend, checkpoint_io, state, directory, self.journal)
        self.snapshots = SnapshotManager(context)
        self._writer = CheckpointWriter(context, self.snapshots)
        self.saves = CheckpointManager(context, self._writer, self.snapshots)
        self.gate = Gate(context, self.signals)
        self.deaths = Deaths(context, self.snapshots)
        self._history = HistoryWriter(context)
        self.due = DueWork(context, self.signals, self._writer, self.snapshots, self._history)
        probes = ProbeRunner(context)
        self.collapses = CollapseReview(context, self.snapshots, probes)
        self._spikes = SpikeReview(context, self.snapshots, probes)
        self._incidents = IncidentBuilder(context, self.snapshots)
        self._proof = ResumeProof(context)
        self._context = context
        self._options = options
        self._comm = comm
        self._backend = backend
        self._patches = patches or Patches()
        self._resumed_run: str | None = None
        self._resumed_step: int | None = None
        self._fresh_start = False
        self._is_announced = False
        self._warning: str | None = None  # for a step that is accepted all the same
        self._defect: str | None = None  # of the optimizer's state, as it was loaded
        self._agreed_signal: int | None = None
        self._unfinished: tuple[Incident, Decision] | None = None  # until `end_step`

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no live state. Its gate still checks a user's save."""
        return {"state": replace(self.state, status=RunStatus.CLOSED), "gate": self.gate}

    # Starting.

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Locks the folder for a block that starts the run, and leaves it free if that fails."""
        try:
            self.directory.lock()
            self._writer.wait()
            yield
        except BaseException:
            self._release_folder()
            raise

    def state_dict(self) -> StoredGuard:
        """The guard's own state, which goes into every checkpoint."""
        return state_dict.dump(self.state, self.directory.run_name, self._options.ignore)

    def load_state_dict(self, stored: StoredGuard) -> None:
        """Makes the next `start` a resume."""
        self._writer.wait()
        state_dict.load(self.state, stored)
        self._resumed_run = stored["run"]
        self._resumed_step = self.state.saved_step = self._writer.saved_step = self.state.step

    def start(self) -> None:
        """Begins the run from the live state. Raises `CorruptState` if that is not finite."""
        state = self.state
        self._fresh_start = self._resumed_run is None and state.step == 0
        with self.starting():
            self._check_starting_state()
            if not self.directory.choose_run(self._resumed_run):
                state.lineage = []
            self.deaths.start()
        state.status = RunStatus.STARTED
        state.pid = os.getpid()
        state.last_incident = None
        if self._resumed_run:
            self._history.due_at = 0.0  # so that a reader soon sees that the run has gone on
        self._resumed_run = None
        self._is_announced = False
        self._proof.reset()
        self.due.start()
        self.journal.start()
        self.saves.start()
        if state.escalation.lr_scale != 1:
            self._comm.warn("Resuming with updates multiplied by %g.", state.escalation.lr_scale)

    # One step.

    def plan(self, after_load: bool = False) -> StepPlan:
        """`after_load` says that the loop has given the optimizer another state."""
        state = self.state
        first = state.status is not RunStatus.RUNNING or not self.directory.locked
        if first:
            self._begin_first_step()
        elif after_load and self._comm.world_size == 1:  # other ranks may have loaded nothing
            self._warning = self._defect = self._find_defect()
        monitor = state.monitor
        return StepPlan(first, state.escalation.lr_scale, monitor.spike_limits, monitor.collapsed)

    def agree(self, verdict: Verdict) -> Verdict:
        """The step as all ranks have seen it. With several, this is a collective."""
        return self.due.all_reduce(verdict)

    def judge(
        self, verdict: Verdict, get_probe: GetProbe | None = None, can_undo: bool = False
    ) -> Verdict:
        """Tests a finite step for a spike or a collapse.

        Args:
            get_probe: Given once the update has been made.
            can_undo: The update is still to come, and can be put `on_trial`.
        """
        policy = self._options.policy
        if not policy.spikes:
            return verdict
        stats = verdict.stats
        monitor = self.state.monitor
        collapse = monitor.collapse.evidence
        spike = None if collapse else monitor.spikes.find(stats)
        if not (collapse or spike):
            return verdict
        if spike and can_undo and self._spikes.would_try(spike, stats):
            return verdict._replace(on_trial=True)
        if spike and self._spikes.forgives(spike, stats, get_probe):
            return verdict
        evidence = collapse or str(spike)
        if policy.spikes != "warn":
            return verdict._replace(cause="spike" if spike else "collapse", remark=evidence)
        instead = "have been skipped" if spike else "have been rolled back"
        self._warning = f"{evidence}. With spikes=True it would {instead}"
        if collapse:
            self.collapses.start_afresh()
        return verdict

    def accept(
        self,
        verdict: Verdict,
        batch: Batch,
        get_probe: GetProbe | None = None,
        weight_norms: Callable[[], list[WeightNorm]] | None = None,
    ) -> None:
        """Records a healthy step, and probes it if the run's course is in doubt.

        Args:
            get_probe: None if the state that this step left is gone, as within a compiled loop.
            weight_norms: Spares a read, if the step has taken them.
        """
        self._require(RunStatus.RUNNING)
        state = self.state
        stats = verdict.stats
        policy = self._options.policy
        is_first = not self._is_announced
        if is_first:
            self._announce(can_probe=get_probe is None or get_probe() is not None)
        if GRADIENT_NORM in stats:
            state.gradient_norm = stats[GRADIENT_NORM] * verdict.clipped_by
        old_scale = state.escalation.lr_scale
        state.escalation = escalation.after_success(state.escalation, updaters=verdict.updaters)
        ends_block = state.monitor.wants_weight_norms
        if policy.spikes:
            self.collapses.add_step(stats)
        state.monitor.add_step(stats)
        if ends_block or is_first or not state.healthy_steps:
            norms = (weight_norms or self._backend.weight_norms)()
            state.starvation.look(norms)
            state.weight_size = state.monitor.size_of(norms) or None
            if ends_block:
                self._end_block(norms)
        self._history.add_step(state.step, stats)
        self._incidents.add_healthy(batch, stats)
        state.last_incident = None
        state.step += 1
        state.healthy_steps += 1
        self.deaths.note_step()
        if self._warning:
            warning, self._warning = self._warning, None
            self.journal.record_warning(warning)
        if state.escalation.lr_scale != old_scale:
            self._comm.warn(
                "The last %d steps were healthy. From step %d, updates are multiplied by %g.",
                state.escalation.healthy_since_rollback,
                state.step,
                state.escalation.lr_scale,
            )
        if get_probe and self.collapses.is_due:
            probe = get_probe()
            if ends_block:
                self._spikes.keep_batch(probe, stats)
            self.collapses.review(probe)

    def reject(
        self,
        verdict: Verdict,
        undone: bool,
        batch: Batch,
        replay: Replay | NoReplay,
        get_probe: GetProbe | None = None,
        in_part: bool = False,
    ) -> bool:
        """Diagnoses and journals a bad step, and rolls back if the policy says so.

        Args:
            undone: The state from before the step has been put back, and shown to be.
            in_part: Only the bad part was left out, and the rest of the step is progress.

        Returns:
            Whether the step is undone on every rank.
        """
        self._require(RunStatus.RUNNING)
        state = self.state
        policy = self._options.policy
        if not self._is_announced:
            self._announce(can_probe=True)
        undone = undone and (in_part or not state.checker.find_bad(self._backend.suspects()))
        if verdict.cause == "spike":
            probe = get_probe() if get_probe and undone else None
            verdict = verdict.with_remark(self._spikes.explain(probe))
        verdict = verdict.with_remark(self.deaths.finding)
        report = self._incidents.gather(verdict, undone, batch)
        failure, finding = self.collapses.qualify(report.failure)
        if in_part:
            after = escalation.after_success(state.escalation)
            decision = Decision("skip", "part of it gave NaN or Inf, and the rest was kept")
            state.healthy_steps += 1
        else:
            after, decision = escalation.after_failure(state.escalation, failure, policy)
        incident = self._incidents.diagnose(report, batch, replay, decision.action)
        if any(self._comm.all_gather(not isinstance(replay, NoReplay) and replay.changed_state)):
            failure = failure._replace(undone=False)
            after, decision = escalation.after_failure(state.escalation, failure, policy)
        findings = [state.starvation.finding, finding]
        vitals = None if decision.action == "skip" else self._vitals()
        if vitals:
            now = (state.step, vitals.norms)
            self._history.add_norms(state.step, [*state.monitor.recent_norms, now])
        state.escalation = after
        state.step += 1
        decision, restored_step = self._roll_back(decision)
        if state.monitor.collapse.evidence:  # whoever goes on after a halt must not meet it again
            state.monitor.take_as_normal()
        remark = report.verdict.remark
        reason = f"{decision.reason} ({remark})" if remark else decision.reason
        if vitals and decision.action == "rollback":
            findings += [*causes.of_rollback(vitals, self._vitals()), self._defect or ""]
            reason = "; ".join(filter(None, [reason, *findings]))
        incident = replace(
            incident,
            action=decision.action,
            restored_step=restored_step,
            reason=reason,
            lr_scale=after.lr_scale,
            time=time.time(),
        )
        self.journal.record(incident)
        self.deaths.note_step()
        state.last_incident = incident
        self._unfinished = incident, decision
        return failure.undone

    def end_step(self, reason: str | None = None) -> None:
        """Takes the snapshot and the checkpoint that are due, and raises a halt if there is one.

        `reason` asks for a checkpoint that cannot wait. All ranks must pass the same.
        """
        self.state.pid = os.getpid()
        self.signals.cut_short = False
        if not (reason or self._unfinished or self.due.is_anything_due()):
            return
        self._require(RunStatus.RUNNING)
        due_save, signal = self.due.take()
        self.directory.create_run()
        if reason != "interrupt" and self._proof.is_due():
            self._prove_resume()
        self.snapshots.take_if_due()
        self._history.flush_if_due()
        reason = reason or due_save
        if self._unfinished:
            (incident, decision), self._unfinished = self._unfinished, None
            self._finish_incident(incident, decision, reason)
        elif reason:
            self.saves.request(reason)
        self._agreed_signal = signal or self._agreed_signal
        self.saves.save_deferred(only_overdue=self.saves.defers and reason != "interrupt")
        if not self.saves.has_deferred:
            self._deliver_agreed_signal()
            if not self._proof.is_due(steps_ahead=1):
                self.due.plan_ahead()

    def await_rest(self, awaits: bool) -> None:
        """Says whether saves, and signals that end the run, are to wait for `rest`."""
        self.saves.defers = self.signals.waits_for_loop = awaits

    def rest(self, changed: bool = False, last_of_pass: bool = False) -> None:
        """Call where the loop has done all its work on one step, and none on the next.

        Args:
            changed: That work was not foreseen, so a save as the step ended came too early.
            last_of_pass: This state is saved if the run is interrupted before the next rest.
        """
        self.saves.drop_reserve()
        if changed and self.saves.is_current:
            self.saves.request("periodic")
        if self.saves.has_deferred or last_of_pass:
            with self.signals:
                self.saves.save_deferred()
                if last_of_pass:
                    self._writer.reserve()
        self._deliver_agreed_signal()
        self.signals.release()

    # Ending.

    def save_last(
        self, reason: str, intact: bool = True, force: bool = False, mend: Mend | None = None
    ) -> bool:
        """Saves the last finite state, if there has been an attempt since the last save or `force`.

        `intact` is False if the live state was left half updated. Returns False if some rank did
        not come to save with the others. Raises `SaveFailed` if no try at it succeeds.
        """
        self._writer.wait()
        if self.state.status in (RunStatus.NEW, RunStatus.CLOSED):
            return True
        if self.signals.cut_short:
            self.saves.warn_of_no_save("A repeated signal left no time for a last save")
            return True
        by_error = reason == "interrupt" and not self.signals.has_delivered
        is_doomed = partial(self.deaths.note_ending, by_error, finished=reason == "end")
        return self.saves.save_last(reason, intact, force, mend, is_doomed)

    def close(self, finished: bool = False) -> None:
        """Frees the run's memory and its folder. A run that never started stays new.

        Args:
            finished: The loop has come to its end, with no error.
        """
        if finished and self._resumed_step == self.state.step > 0:
            self._resumed_step = None
            self._comm.warn(text.FINISHED, self.directory.root, self.state.step)
        if self.state.status is not RunStatus.NEW:
            self.state.status = RunStatus.CLOSED
        self.due.start()
        self.snapshots.release()
        self._backend.release()
        self.saves.drop_reserve()
        self._incidents.reset()
        self._spikes.drop_batch()
        self.collapses.drop_inquiry()
        self._release_folder()

    def _require(self, *allowed: RunStatus) -> None:
        status = self.state.status
        if status not in allowed:
            raise RuntimeError(f"The guard cannot take a step: its run is {status.name}.")

    def _begin_first_step(self) -> None:
        self._require(RunStatus.STARTED, RunStatus.RUNNING, RunStatus.HALTED)
        self.signals.adopt_handlers()
        with self.starting():
            if self.state.status is RunStatus.STARTED:
                # Checked again, since users load weights and add masks after the start.
                self._check_starting_state()
                self._warning = self._defect = self._find_defect()
                if not self.deaths.has_gone_back:
                    self.snapshots.reset(resumed=not self._fresh_start)
        self.state.status = RunStatus.RUNNING

    def _announce(self, can_probe: bool) -> None:
        self._is_announced = True
        if self._comm.is_rank_zero:
            announce(self._context, can_probe)

    def _check_starting_state(self) -> None:
        checker = self.state.checker
        suspects = self._backend.suspects()
        if self._fresh_start:
            checker.allow_infinities(suspects, self._comm.all_gather)

        def require_finite() -> None:
            bad = checker.find_bad(suspects)
            if bad:
                raise CorruptState(
                    f"The starting state is not finite: {text.tensors(bad)}. Start from finite "
                    "weights, or name tensors that hold NaN on purpose in `ignore=`."
                )

        self._comm.on_all_ranks(require_finite)
        checker.note_live_shapes(self._backend.shapes())

    def _end_block(self, norms: list[WeightNorm]) -> None:
        state = self.state
        policy = self._options.policy
        # Lesser evidence may start another rollback, but never a halt.
        wary = state.escalation.lr_scale < 1 and state.escalation.rollbacks < policy.max_rollbacks
        state.monitor.end_block(state.step, norms, self.due.weight_norm, wary)
        self._warning = self._warning or state.monitor.take_warning()
        if policy.spikes:
            self.collapses.end_block(self.due.is_starved)

    def _roll_back(self, decision: Decision) -> tuple[Decision, int | None]:
        """Does so if `decision` asks for it. Returns what came of that, and the restored step."""
        if not decision.restore:
            return decision, None
        self._writer.wait()
        restored = self.snapshots.restore(decision.restore)
        if restored is None:
            return Decision("halt", f"{decision.reason}, and there is no snapshot to go to"), None
        self._incidents.after_rollback()
        self.collapses.after_rollback()
        self._defect = self._defect and self._find_defect()
        if self._defect and self.state.escalation.rollbacks > 1:
            why = f"the state that it goes back to is the cause: {self._defect}"
            return Decision("halt", f"{decision.reason}, and {why}"), restored.step
        return decision, restored.step

    def _vitals(self) -> Vitals:
        return Vitals(self._backend.rate(), self._backend.weight_norms())

    def _find_defect(self) -> str | None:
        return next(filter(None, self._comm.all_gather(self._backend.defect())), None)

    def _deliver_agreed_signal(self) -> None:
        number, self._agreed_signal = self._agreed_signal, None
        if number:
            self.signals.deliver(number)

    def _prove_resume(self) -> None:
        """A run that is refused saves nothing, since that would hide the sound checkpoints."""
        try:
            self._proof.make()
        except (CannotResume, SaveFailed) as refusal:
            if not (self._unfinished and self._unfinished[1].action == "halt"):
                self._unfinished = None
                self.close()
                raise
            log.error("%s", refusal)

    def _finish_incident(self, incident: Incident, decision: Decision, due: str | None) -> None:
        halt = None
        if decision.action == "halt":
            halt = self._halt(incident, decision)
        else:
            self.saves.save_after(decision, due)
        self._comm.on_rank_zero(lambda: self.journal.notify(incident))
        if halt:
            raise halt

    def _halt(self, incident: Incident, decision: Decision) -> TrainingHalted:
        saved, checkpoint = self.saves.save_at_halt(incident, decision, self._proof.has_passed)
        self.state.status = RunStatus.HALTED
        self.deaths.end_in_good_order()
        # A loop with no `with` block never closes its guard, and its successor must not be refused.
        self._release_folder()
        framework = self._context.checkpoint_io.framework
        root = str(self.directory.root)
        code = resume.line(framework, root) if checkpoint else None
        slower = None
        if checkpoint and (decision.diverged or text.advises_lower_rate(incident)):
            slower = resume.line_with_lower_rate(framework, root, self.state.settings.get(LR))
        page = self._comm.on_rank_zero(lambda: publish.at_halt(self.directory.run, checkpoint))
        return TrainingHalted(text.halt(incident, saved, code, page, slower), incident, checkpoint)

    def _release_folder(self) -> None:
        """Takes the patches off, completes what is being written, and gives up the lock."""
        self._patches.remove()
        try:
            self._writer.wait()
            self.journal.flush(wait=True)
            self._history.flush()
            self.deaths.close()
        finally:
            self.directory.unlock()
