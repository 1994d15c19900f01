"""The controller: the one object of the runtime that a front end calls."""

import logging
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

from lastgood.core.batch import Batch
from lastgood.core.errors import (
    CannotResume,
    CorruptState,
    FolderInUse,
    SaveFailed,
    TrainingHalted,
)
from lastgood.core.incident import BadTensor, Incident
from lastgood.core.options import GuardOptions
from lastgood.core.settings import LR, Settings
from lastgood.core.stats import StepStats, WeightNorm
from lastgood.detection.finite import FiniteChecker, Suspect, merge_ranks
from lastgood.detection.monitor import DivergenceMonitor
from lastgood.diagnosis.diagnoser import NoReplay, Replay
from lastgood.recovery import escalation
from lastgood.recovery.escalation import Decision
from lastgood.report import publish, resume, text
from lastgood.runtime import state_dict
from lastgood.runtime.checkpoint_writer import CheckpointWriter, CorruptSave
from lastgood.runtime.checkpointing import CheckpointManager
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.divergence import DivergenceJudge
from lastgood.runtime.history_writer import HistoryWriter
from lastgood.runtime.incident_log import IncidentLog
from lastgood.runtime.incidents import IncidentBuilder
from lastgood.runtime.patching import Patches
from lastgood.runtime.proof import ResumeProof
from lastgood.runtime.protocols import (
    CheckpointIO,
    GetProbe,
    Mend,
    PreparedSave,
    Rejection,
    StateBackend,
    StepCheck,
    StepPlan,
    TrialSave,
)
from lastgood.runtime.rank_sync import RankSync
from lastgood.runtime.rollback import SnapshotManager
from lastgood.runtime.run_directory import RunDirectory
from lastgood.runtime.run_state import RunState
from lastgood.runtime.signals import Handler, SignalHandler
from lastgood.storage.folder import Folder
from lastgood.storage.runs import ResumePoint
from lastgood.storage.schema import PassedSave, StoredGuard

_SAVE_BARRIER_TIMEOUT_S = 30.0

log = logging.getLogger("lastgood")


class RunStatus(Enum):
    """Where a run is in its life. A halted run may step again, and a closed one start again."""

    NEW = auto()
    STARTED = auto()  # and waiting for its first step
    RUNNING = auto()
    HALTED = auto()
    CLOSED = auto()


class Controller:
    """Decides what becomes of each step of one run, alike on every rank.

    A front end calls `open` and `start`. For each step it calls `begin_step`, then `accept` and
    `review`, or `reject`, and then `checkpoint_boundary` at a point from which the run could be
    resumed. It ends with `save_last` and `close`. A call out of order is a `RuntimeError`.

    Args:
        root: The folder for checkpoints and the journal. None in a dry run.
        patches: The front end's patches. They come off whenever the lock is given up: at a close,
            a halt or a failed start.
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
        run = RunState(checker, DivergenceMonitor(options.policy.spikes))
        directory = RunDirectory(root, comm)
        self._run = run
        self._directory = directory
        self._options = options
        self._comm = comm
        self._backend = backend
        self._checkpoint_io = checkpoint_io
        self._patches = patches or Patches()
        self._log = IncidentLog(run, directory, comm, options.on_incident)
        self._incidents = IncidentBuilder(self._log, comm, options.diagnose)
        self._history = HistoryWriter(directory, comm)
        self._signals = SignalHandler(several_processes=comm.world_size > 1)
        self._writer = CheckpointWriter(run, directory, comm, options)
        self._snapshots = SnapshotManager(
            run, backend, checkpoint_io, directory, comm, options.policy
        )
        self._checkpoints = CheckpointManager(
            run,
            backend,
            self._prepare_save,
            directory,
            self._writer,
            self._snapshots,
            self._log,
            comm,
        )
        self._proof = ResumeProof(run, directory, comm, self._prepare_trial)
        self._sync = RankSync(run, comm, self._signals, self._writer, self._snapshots)
        self._divergence = DivergenceJudge(
            run, self._snapshots, comm, options.policy, backend.weight_norms
        )
        self._status = RunStatus.NEW
        self._resumed_run: str | None = None
        self._resumed_step: int | None = None
        self._fresh_start = False
        self._pid = os.getpid()  # of the process that trains
        self._agreed_signal: int | None = None
        self._last_incident: Incident | None = None
        self._awaiting_boundary: tuple[Incident, Decision] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no live state. It can still check a user's save, and journal a refusal."""
        kept = {name: vars(self)[name] for name in ("_run", "_directory", "_log", "_comm")}
        return kept | {"_status": RunStatus.CLOSED}

    @property
    def status(self) -> RunStatus:
        return self._status

    @property
    def step(self) -> int:
        """The index of the next attempt. Rejected ones count."""
        return self._run.step

    @property
    def last_incident(self) -> Incident | None:
        """The incident of the last attempt, or None if that was healthy."""
        return self._last_incident

    def counters(self) -> dict[str, float]:
        """The run's figures for a dashboard."""
        counts = self._run.counts
        return {
            "skips": counts["skip"],
            "rollbacks": counts["rollback"],
            "refused_saves": counts["refuse_save"],
            "lr_scale": self._run.escalation.lr_scale,
        }

    def metrics(self) -> dict[str, float]:
        """`counters`, under the names that loggers get."""
        return {f"lastgood/{name}": value for name, value in self.counters().items()}

    # Starting.

    def open(self) -> None:
        """Takes the lock on the folder, if it is not held. Patches may go on after this."""
        self._directory.lock()

    def allow_takeover(self, close: Callable[[], None] | None) -> None:
        """Gives the method by which a later guard of this folder closes this one, or None."""
        self._directory.allow_takeover(None if close is None else weakref.WeakMethod(close))

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Opens the folder for a block that starts the run, and leaves it free if that fails."""
        try:
            self.open()
            self._writer.wait()
            yield
        except BaseException:
            self._release_folder()
            raise

    def resume_point(self) -> ResumePoint | None:
        """The newest sound checkpoint in the folder."""
        return self._directory.resume_point()

    def passed_notes(self, digest: Callable[[], int]) -> str | None:
        """What `note_passed` was given for a state with this digest, if no checkpoint is newer."""
        return self._directory.passed_notes(digest)

    def state_dict(self) -> StoredGuard:
        """The guard's own state, which goes into every checkpoint."""
        return state_dict.dump(self._run, self._directory.run_name, self._options.ignore)

    def load_state_dict(self, stored: StoredGuard) -> None:
        """Makes the next `start` a resume."""
        self._writer.wait()
        state_dict.load(self._run, stored)
        self._resumed_run = stored["run"]
        self._resumed_step = self._run.step
        self._writer.saved_step = self._run.step

    def note_settings(self, settings: Settings) -> None:
        """Takes the hyper-parameters in force, for checkpoints and for a halt's advice."""
        self._run.settings = settings

    def start(self) -> None:
        """Begins the run from the live state. Raises `CorruptState` if that is not finite."""
        self._fresh_start = self._resumed_run is None and self._run.step == 0
        with self.starting():
            self._check_starting_state()
            if not self._directory.choose_run(self._resumed_run):
                self._run.lineage = []
            self._writer.start()
        self._status = RunStatus.STARTED
        self._pid = os.getpid()
        self._proof.reset()
        self._sync.start()
        self._log.start()
        self._checkpoints.forget_deferred()
        self._last_incident = None
        self._resumed_run = None
        lr_scale = self._run.escalation.lr_scale
        if lr_scale != 1:
            self._comm.warn("Resuming with updates multiplied by %g.", lr_scale)

    def handle_signals(
        self, numbers: Sequence[int], replacements: Mapping[int, Handler] | None = None
    ) -> AbstractContextManager[None]:
        """A block in which these signals act only where the run can be saved, on all ranks alike.

        One with no handler unwinds the stack. `replacements` take the place of some handlers.
        """
        return self._signals.installed(numbers, replacements or {})

    # One step.

    def begin_step(self) -> StepPlan:
        first = self._status is not RunStatus.RUNNING or not self._directory.locked
        if first:
            self._begin_first_step()
        monitor = self._run.monitor
        return StepPlan(
            first,
            self._run.escalation.lr_scale,
            monitor.spike_limits,
            monitor.collapsed,
            monitor.wants_weight_norms,
        )

    def steps_until_boundary(self) -> int:
        """How many healthy steps a compiled loop may run on one plan, with nothing falling due."""
        run = self._run
        limits = (
            self._snapshots.steps_until_due,
            self._writer.schedule.steps_until_due(run.step),
            run.monitor.steps_until_limits,
            self._divergence.steps_until_probe,
            escalation.steps_until_lr_change(run.escalation),
        )
        return min(filter(None, limits))

    def expects_boundary_work(self) -> bool:
        """Whether a snapshot, a save or its trial falls due if one more step is accepted."""
        due = self._snapshots.steps_until_due == 1 or self._proof.is_due(steps_ahead=1)
        return due or self._checkpoints.has_deferred or self._sync.expects_work()

    def count_attempts(self, count: int) -> None:
        """Adds attempts that get no verdict of their own: the micro-batches ahead of an update."""
        self._run.step += count

    def reset_snapshots(self) -> None:
        """Call when the state has gained or lost a tensor, so that older snapshots do not fit."""
        self._run.checker.note_live_shapes(self._backend.shapes())
        self._snapshots.reset()

    def hold_signals(self) -> AbstractContextManager[None]:
        """A block that no signal cuts short. It should last from the update to the boundary."""
        return self._signals

    def hold_handlers(self) -> AbstractContextManager[None]:
        """A block for a whole step, in which signal handlers that might save it have to wait."""
        return self._signals.holding_handlers()

    def all_reduce(self, check: StepCheck) -> StepCheck:
        """What all ranks have seen of the step. With several, this is a collective."""
        return self._sync.all_reduce(check)

    def judge(self, stats: StepStats, get_probe: GetProbe | None = None) -> Rejection | None:
        """Tests a finite step for a spike or a collapse.

        That can be done before the update, with no probe, unless `would_try` says otherwise.
        """
        return self._divergence.judge(stats, get_probe)

    def would_try(self, stats: StepStats) -> bool:
        """Whether this is a spike that is best judged after its update, if that can be undone."""
        return self._divergence.would_try(stats)

    def review(self, get_probe: GetProbe) -> None:
        """Probes the step that was accepted last, if the run's course is in doubt."""
        self._divergence.review(get_probe)

    def note_edit(self) -> None:
        """Call ahead of a step if the loop has changed the trained weights since the last one."""
        self._divergence.note_edit()

    def note_first_norms(self) -> None:
        """For a front end that learns which tensors are weights only after `begin_step`."""
        self._snapshots.note_first_norms()

    def size_of(self, norms: Sequence[WeightNorm]) -> float:
        """The weights' size on this rank, for a `StepCheck`."""
        return self._run.monitor.size_of(norms)

    @property
    def loss_has_fallen(self) -> bool:
        return self._run.monitor.loss_has_fallen

    def dismiss_collapse(self) -> None:
        """For a front end that knows better than `judge`. The step is then accepted."""
        self._divergence.dismiss_collapse()

    def would_skip(self) -> bool:
        """Whether the policy would do no more than skip this step, if it gave NaN."""
        failure = escalation.Failure(self._run.step)
        _, decision = escalation.after_failure(self._run.escalation, failure, self._options.policy)
        return decision.action == "skip"

    def accept(
        self,
        batch: Batch,
        stats: StepStats,
        weight_norms: Callable[[], list[WeightNorm]] | None = None,
        updaters: tuple[str, ...] = (),
    ) -> None:
        """Records a healthy step, in which the optimizers named `updaters` have stepped.

        `weight_norms` spares a read, if the step has taken them.
        """
        self._require(RunStatus.RUNNING)
        run = self._run
        old_scale = run.escalation.lr_scale
        run.escalation = escalation.after_success(run.escalation, updaters=updaters)
        norms = weight_norms or self._backend.weight_norms
        self._divergence.add_step(stats, norms, self._sync.weight_norm)
        self._history.add_step(run.step, stats)
        self._incidents.add_healthy(batch, stats)
        self._last_incident = None
        run.step += 1
        run.healthy_steps += 1
        self._record_warning()
        if run.escalation.lr_scale != old_scale:
            self._comm.warn(
                "The last %d steps were healthy. From step %d, updates are multiplied by %g.",
                run.escalation.healthy_since_rollback,
                run.step,
                run.escalation.lr_scale,
            )

    def accept_in_part(self, rejection: Rejection, batch: Batch, replay: Replay | NoReplay) -> None:
        """Diagnoses and journals a step whose bad part was left out. The rest is progress."""
        self._require(RunStatus.RUNNING)
        run = self._run
        report = self._incidents.gather(run.step, rejection, batch)
        report = self._incidents.diagnose(report, batch, replay, False, self._snapshots.past())
        decision = Decision("skip", "part of it gave NaN or Inf, and the rest was kept")
        run.escalation = escalation.after_success(run.escalation)
        run.step += 1
        run.healthy_steps += 1
        incident = report.incident(decision, None, run.escalation.lr_scale)
        self._log.record(incident)
        self._last_incident = incident
        self._awaiting_boundary = incident, decision

    def record_skip(self, skipped: Rejection) -> None:
        """Journals updates that the user's own compiled code has left out, between two attempts."""
        self._directory.create_run()
        self._log.record_skip(skipped.tensors, skipped.remark)

    def reject(
        self,
        rejection: Rejection,
        batch: Batch,
        replay: Replay | NoReplay,
        get_probe: GetProbe | None = None,
    ) -> bool:
        """Diagnoses and journals a bad step, and rolls back if the policy says so.

        Call it once the step is undone, as far as that can be done. Says whether it was, on every
        rank.
        """
        self._require(RunStatus.RUNNING)
        run = self._run
        if rejection.undone and run.checker.find_bad(self._backend.suspects()):
            rejection = rejection._replace(undone=False)
        rejection = self._divergence.explain(rejection, get_probe)
        report = self._incidents.gather(run.step, rejection, batch)
        failure, finding = self._divergence.qualify(report.failure())
        policy = self._options.policy
        after, decision = escalation.after_failure(run.escalation, failure, policy)
        halting = decision.action == "halt"
        report = self._incidents.diagnose(report, batch, replay, halting, self._snapshots.past())
        if any(self._comm.all_gather(not isinstance(replay, NoReplay) and replay.changed_state)):
            failure = failure._replace(undone=False)
            after, decision = escalation.after_failure(run.escalation, failure, policy)
        if decision.action != "skip":
            now = (run.step, self._backend.weight_norms())
            self._history.add_norms(run.step, [*run.monitor.recent_norms, now])
        run.escalation = after
        run.step += 1

        restored = None
        if decision.restore:
            self._writer.wait()
            restored = self._snapshots.restore(decision.restore)
            if restored:
                self._incidents.after_rollback()
                self._divergence.after_rollback()
            else:
                decision = Decision("halt", f"{decision.reason}, and there is no snapshot to go to")
        run.monitor.forget_collapse()
        incident = report.incident(decision, restored.step if restored else None, after.lr_scale)
        if finding and decision.action == "rollback":
            incident = replace(incident, reason=f"{incident.reason}; {finding}")
        self._log.record(incident)
        self._last_incident = incident
        self._awaiting_boundary = incident, decision
        return failure.undone

    def checkpoint_boundary(self, reason: str | None = None) -> None:
        """Takes the snapshot and the checkpoint that are due, and raises a halt if there is one.

        `reason` asks for a checkpoint that cannot wait. All ranks must pass the same.
        """
        self._require(RunStatus.RUNNING)
        self._pid = os.getpid()
        self._signals.cut_short = False
        due = self._sync.at_boundary()
        self._directory.create_run()
        if reason != "interrupt" and self._proof.is_due():
            self._prove_resume()
        self._snapshots.take_if_due()
        self._history.flush_if_due()
        reason = reason or due.save_reason
        if self._awaiting_boundary:
            incident, decision = self._awaiting_boundary
            self._awaiting_boundary = None
            self._finish_incident(incident, decision, reason)
        elif reason:
            self._checkpoints.request(reason)
        self._agreed_signal = due.signal or self._agreed_signal
        self._checkpoints.save_deferred(
            only_overdue=self._checkpoints.defers and reason != "interrupt"
        )
        if not self._checkpoints.has_deferred:
            self._deliver_agreed_signal()

    # For a loop that changes the state between two steps.

    def defer_saves(self, defers: bool) -> None:
        """Makes saves, and signals that end the run, wait for `loop_boundary`."""
        self._checkpoints.defers = defers
        self._signals.waits_for_loop = defers

    @property
    def has_deferred_save(self) -> bool:
        return self._checkpoints.has_deferred

    def saved_at_this_step(self) -> bool:
        """Whether a save of the last attempt has begun. All ranks give the same answer."""
        return self._writer.begun_step == self._run.step

    def save_again(self) -> None:
        """Asks for a save in place of one that has turned out to come too early."""
        self._checkpoints.request("periodic")

    def loop_boundary(self, reserve: bool = False) -> None:
        """Call where the loop has done all its work on one step, and none on the next.

        With `reserve`, this state is saved if the run is interrupted before the next such call.
        """
        self._writer.drop_reserve()
        if self._checkpoints.has_deferred or reserve:
            with self._signals:
                self._checkpoints.save_deferred()
                if reserve:
                    self._checkpoints.reserve()
        self._deliver_agreed_signal()
        self._signals.release()

    def reserve(self) -> None:
        """Has `save_last` take this state after an interruption, until `drop_reserve`."""
        if not self.saved_at_this_step():
            with self._signals:
                self._checkpoints.reserve()

    def drop_reserve(self) -> None:
        self._writer.drop_reserve()

    @property
    def has_reserve(self) -> bool:
        return self._writer.has_reserve

    # Saving and ending.

    def all_ranks_save(self) -> bool:
        """For a save of shards: whether the other ranks come to make it too."""
        barrier = f"save-{self._directory.run_name}-{self._run.step}"
        return self._comm.barrier(barrier, _SAVE_BARRIER_TIMEOUT_S)

    def check_user_save(
        self,
        suspects: Iterable[Suspect],
        target: str,
        together: bool = False,
        otherwise_bad: Callable[[], tuple[BadTensor, ...]] = tuple,
    ) -> tuple[BadTensor, ...]:
        """What is corrupt in a save of the user's. If anything is, the refusal is journaled.

        Args:
            together: All ranks are making this save.
            otherwise_bad: Gives other grounds to refuse a save whose tensors are sound.

        Raises:
            FolderInUse: This run has lost its folder, and would write over its successor's files.
        """
        directory = self._directory
        if directory.is_lost() if together else directory.has_lost_lease():
            raise FolderInUse(directory.root, "another run, which has taken this one for dead")
        bad = self._run.checker.find_bad_in_save(suspects)
        if together:
            bad = merge_ranks(self._comm.all_gather(bad))
        bad = bad or otherwise_bad()
        if bad:
            self._log.record_refusal(bad, target)
        return bad

    def note_passed(self, save: Path | PassedSave) -> None:
        """Makes a save of the user's a resume point. Call it between two steps.

        Args:
            save: A trainer's checkpoint that has the guard's state in it, or for a loop's own save
                the digest of the state and the guard's notes.
        """
        if self._status is RunStatus.RUNNING:
            self._directory.record_passed(self._run.step, self._writer.last_number, save)

    @property
    def cut_short(self) -> bool:
        """Whether a repeated signal has ended the run where its state may be half made."""
        return "_signals" in vars(self) and self._signals.cut_short  # a copy has none

    @property
    def was_signalled(self) -> bool:
        """Whether a signal's handler has run, and so may be what stops the run."""
        return self._signals.has_delivered

    @property
    def in_forked_child(self) -> bool:
        """Whether this is a copy of the process that trains, which must leave the run alone."""
        return self._pid != os.getpid()

    def warn_if_nothing_was_trained(self) -> None:
        """Call when the run ends with no error."""
        if self._resumed_step == self._run.step and self._run.step:
            self._comm.warn(text.FINISHED, self._directory.root, self._run.step)
        self._resumed_step = None

    def is_saved(self) -> bool:
        """Whether there has been no attempt since the newest checkpoint."""
        self._writer.wait()
        return self._writer.saved_step == self._run.step

    def latest_checkpoint(self) -> str | None:
        """This run's newest sound checkpoint, for a message."""
        return self._directory.latest_checkpoint()

    def save_last(
        self, reason: str, intact: bool = True, force: bool = False, mend: Mend | None = None
    ) -> bool:
        """Saves the last finite state, if there has been an attempt since the last save or `force`.

        `intact` is False if the live state was left half updated. Returns False if some rank did
        not come to save with the others. Raises `SaveFailed` if no try at it succeeds.
        """
        self._writer.wait()
        if self._status in (RunStatus.NEW, RunStatus.CLOSED):
            return True
        if self.cut_short:
            self._checkpoints.warn_of_no_save("A repeated signal left no time for a last save")
            return True
        has_stepped = self._status is RunStatus.RUNNING
        return self._checkpoints.save_last(reason, intact, force, has_stepped, mend)

    def close(self) -> None:
        """Frees the run's memory and its folder. A run that never started stays new."""
        if self._status is not RunStatus.NEW:
            self._status = RunStatus.CLOSED
        self._snapshots.release()
        self._backend.release()
        self._writer.drop_reserve()
        self._incidents.reset()
        self._release_folder()

    def _require(self, *allowed: RunStatus) -> None:
        if self._status not in allowed:
            raise RuntimeError(f"The guard cannot take a step: its run is {self._status.name}.")

    def _deliver_agreed_signal(self) -> None:
        number = self._agreed_signal
        self._agreed_signal = None
        if number:
            self._signals.deliver(number)

    def _record_warning(self) -> None:
        warning, self._divergence.warning = self._divergence.warning, None
        if warning:
            self._directory.create_run()
            self._log.record_warning(warning)

    def _begin_first_step(self) -> None:
        self._require(RunStatus.STARTED, RunStatus.RUNNING, RunStatus.HALTED)
        self._signals.adopt_handlers()
        with self.starting():
            if self._status is RunStatus.STARTED:
                # Checked again, since users load weights and add masks after the start.
                self._check_starting_state()
                self._snapshots.reset(resumed=not self._fresh_start)
        self._status = RunStatus.RUNNING

    def _check_starting_state(self) -> None:
        checker = self._run.checker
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

    def _prepare_save(self, background: bool) -> PreparedSave:
        snapshot = self._snapshots.just_taken()
        save = self._checkpoint_io.prepare_save(self.state_dict(), background, snapshot)
        bad = self._run.checker.find_bad_in_save(save.suspects)
        if bad:
            raise CorruptSave(bad)
        return save

    def _prepare_trial(self, abridged: bool) -> TrialSave:
        return self._checkpoint_io.prepare_trial(self.state_dict(), abridged)

    def _prove_resume(self) -> None:
        """A run that is refused saves nothing, since that would hide the sound checkpoints."""
        try:
            self._proof.make()
        except (CannotResume, SaveFailed) as refusal:
            if not (self._awaiting_boundary and self._awaiting_boundary[1].action == "halt"):
                self._awaiting_boundary = None
                self.close()
                raise
            log.error("%s", refusal)

    def _finish_incident(self, incident: Incident, decision: Decision, due: str | None) -> None:
        halt = None
        if decision.action == "halt":
            halt = self._halt(incident, decision)
        else:
            self._checkpoints.save_after(decision, due)
        self._comm.on_rank_zero(lambda: self._log.notify(incident))
        if halt:
            raise halt

    def _halt(self, incident: Incident, decision: Decision) -> TrainingHalted:
        saved, checkpoint = self._checkpoints.save_at_halt(
            incident, decision, self._proof.has_passed
        )
        self._status = RunStatus.HALTED
        # A loop with no `with` block never closes its guard, and its successor must not be refused.
        self._release_folder()
        root = self._directory.root
        framework = self._checkpoint_io.framework
        code = resume.line(framework, str(root)) if checkpoint else None
        slower = None
        if checkpoint and (decision.diverged or text.advises_lower_rate(incident)):
            slower = resume.line_with_lower_rate(framework, str(root), self._run.settings.get(LR))
        page = self._comm.on_rank_zero(lambda: publish.at_halt(self._directory.run, checkpoint))
        return TrainingHalted(text.halt(incident, saved, code, page, slower), incident, checkpoint)

    def _release_folder(self) -> None:
        """Takes the patches off, completes what is being written, and gives up the lock."""
        self._patches.remove()
        try:
            self._writer.wait()
            self._log.flush(wait=True)
            self._history.flush()
        finally:
            self._directory.unlock()
