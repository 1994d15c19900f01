"""Merges what each rank saw of a bad step, and its diagnosis, into one `Incident`."""

from typing import NamedTuple

from lastgood.core.batch import Batch
from lastgood.core.incident import Action, Incident
from lastgood.core.stats import StepStats
from lastgood.detection.bad_data import BadDataDetector
from lastgood.detection.finite import merge_ranks
from lastgood.diagnosis.diagnoser import Diagnoser, Diagnosis, NoReplay, Replay
from lastgood.recovery.escalation import Failure
from lastgood.runtime.context import RunContext, RunPart
from lastgood.runtime.rollback import SnapshotManager
from lastgood.runtime.verdict import Verdict

_REPLAY_TIMEOUT_S = 300.0  # for the other ranks, after a replay that all took part in


class FailureReport(NamedTuple):
    """A bad step, as all ranks saw it.

    Attributes:
        bad_data_ranks: Those whose batch is at fault.
        bad_loss_ranks: Those whose own loss was bad.
    """

    failure: Failure
    verdict: Verdict
    bad_data_ranks: list[int]
    bad_loss_ranks: list[int]


class IncidentBuilder(RunPart):
    """Gathers the ranks' reports of a bad step, and finds out where it began."""

    def __init__(self, context: RunContext, snapshots: SnapshotManager) -> None:
        super().__init__(context)
        self._snapshots = snapshots
        self.reset()

    def reset(self) -> None:
        """Forgets the run so far, and frees the batches that were kept."""
        self._bad_data = BadDataDetector()
        self._diagnoser = Diagnoser(lambda value: self._comm.all_gather(value)[0])

    def add_healthy(self, batch: Batch, stats: StepStats) -> None:
        self._bad_data.add_healthy(batch)
        self._diagnoser.add_step(stats)

    def after_rollback(self) -> None:
        self._diagnoser.forget_steps()

    def gather(self, verdict: Verdict, undone: bool, batch: Batch) -> FailureReport:
        # NaN in the batch of a step that has come out finite has done no harm.
        at_fault = verdict.cause == "nonfinite" and self._bad_data.is_at_fault(batch)
        is_repeat = at_fault and self._bad_data.is_repeat(batch)
        reports = self._comm.all_gather((verdict, undone, at_fault, is_repeat))
        verdicts, each_undone, each_at_fault, repeats = zip(*reports, strict=True)
        merged = max(verdicts, key=lambda own: bool(own.remark))._replace(
            tensors=merge_ranks([own.tensors for own in verdicts])
        )
        bad_data_ranks = [rank for rank, blamed in enumerate(each_at_fault) if blamed]
        bad_loss_ranks = [
            rank
            for rank, own in enumerate(verdicts)
            if own.local_loss and any(tensor.name == "loss" for tensor in own.tensors)
        ]
        failure = Failure(
            self._run.step,
            bad_data=bool(bad_data_ranks),
            undone=all(each_undone),
            kind=merged.cause or "nonfinite",
            updaters=merged.updaters,
            repeat=bool(bad_data_ranks) and all(repeats[rank] for rank in bad_data_ranks),
        )
        return FailureReport(failure, merged, bad_data_ranks, bad_loss_ranks)

    def diagnose(
        self, report: FailureReport, batch: Batch, replay: Replay | NoReplay, action: Action
    ) -> Incident:
        """The incident, with the diagnosis and the batch of the first rank where the failure began.

        `action` is the one that is planned. The caller adds what has come of it.
        """
        comm = self._comm
        step = report.failure.step
        is_nonfinite = report.verdict.cause == "nonfinite"
        halting = action == "halt"
        own = Diagnosis()
        if self._options.diagnose and is_nonfinite:
            if not report.failure.undone:
                replay = NoReplay("the state from before the step is gone, or was spoilt already")
            own = self._diagnose_locally(report, batch, replay, halting)
        diagnoses = comm.all_gather(own)
        began = [rank for rank, diagnosis in enumerate(diagnoses) if diagnosis.began_here]
        ranks = began or report.bad_data_ranks or report.bad_loss_ranks
        with_origin = [rank for rank, diagnosis in enumerate(diagnoses) if diagnosis.origin]
        first = (ranks or with_origin or [0])[0]
        path = None
        if not isinstance(replay, NoReplay) and own.new and comm.rank == first:
            path = self._journal.save_batch(step, replay.save, always=halting)
        origin_ranks = tuple(ranks) if comm.world_size > 1 else ()
        return Incident(
            step,
            action,
            cause="nonfinite" if is_nonfinite else "spike",
            tensors=report.verdict.tensors,
            origin=diagnoses[first].origin,
            diagnosis=diagnoses[first].note,
            batch=comm.all_gather(path)[first],
            ranks=origin_ranks if comm.lone_rank is None else (comm.lone_rank,),
        )

    def _diagnose_locally(
        self, report: FailureReport, batch: Batch, replay: Replay | NoReplay, halting: bool
    ) -> Diagnosis:
        diagnosis = self._diagnoser.diagnose(
            report.failure.step,
            report.verdict.tensors,
            replay,
            batch,
            healthy=self._bad_data.last_healthy,
            halting=halting,
            bad_data=self._comm.rank in report.bad_data_ranks,
            past=self._snapshots.past(),
        )
        if isinstance(replay, NoReplay):
            return diagnosis
        diagnosis = replay.for_this_rank(diagnosis)
        if replay.collective and not self._comm.barrier("replay", _REPLAY_TIMEOUT_S):
            raise RuntimeError(
                f"The processes fell out of step while they replayed step {report.failure.step} "
                f"({diagnosis.note}). Resume the run with diagnose=False."
            )
        return diagnosis
