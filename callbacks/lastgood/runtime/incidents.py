"""Merges what each rank saw of a bad step, and its diagnosis, into one `Incident`."""

import time
from typing import NamedTuple

from lastgood.core.batch import Batch
from lastgood.core.incident import Incident
from lastgood.core.stats import StepStats
from lastgood.detection.bad_data import BadDataDetector
from lastgood.detection.finite import merge_ranks
from lastgood.diagnosis.diagnoser import Diagnoser, Diagnosis, NoReplay, Replay
from lastgood.diagnosis.experiments import RunPast
from lastgood.recovery.escalation import Decision, Failure
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.incident_log import IncidentLog
from lastgood.runtime.verdict import Verdict

_REPLAY_TIMEOUT_S = 300.0  # for the other ranks, after a replay that all took part in


class FailureReport(NamedTuple):
    """A bad step, as all ranks saw it.

    Attributes:
        undone: On every rank.
        bad_data_ranks: Those whose batch is at fault.
        bad_loss_ranks: Those whose own loss was bad.
        repeat: Each batch at fault is made of data that has just failed.
        origin_ranks, diagnosis, batch_path: What `IncidentBuilder.diagnose` adds.
    """

    step: int
    verdict: Verdict
    undone: bool
    bad_data_ranks: list[int]
    bad_loss_ranks: list[int]
    repeat: bool
    origin_ranks: tuple[int, ...] = ()
    diagnosis: Diagnosis | None = None
    batch_path: str | None = None

    def failure(self) -> Failure:
        kind = self.verdict.cause or "nonfinite"
        bad_data = bool(self.bad_data_ranks)
        return Failure(self.step, bad_data, self.undone, kind, self.verdict.updaters, self.repeat)

    def incident(self, decision: Decision, restored_step: int | None, lr_scale: float) -> Incident:
        verdict = self.verdict
        diagnosis = self.diagnosis or Diagnosis()
        return Incident(
            self.step,
            decision.action,
            cause="nonfinite" if verdict.cause == "nonfinite" else "spike",
            tensors=verdict.tensors,
            restored_step=restored_step,
            reason=decision.reason + (f" ({verdict.remark})" if verdict.remark else ""),
            lr_scale=lr_scale,
            time=time.time(),
            origin=diagnosis.origin,
            diagnosis=diagnosis.note,
            batch=self.batch_path,
            ranks=self.origin_ranks,
        )


class IncidentBuilder:
    """Gathers the ranks' reports of a bad step, and finds out where it began."""

    def __init__(self, incident_log: IncidentLog, comm: Communicator, diagnose: bool) -> None:
        self._log = incident_log
        self._comm = comm
        self._diagnose = diagnose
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

    def gather(self, step: int, verdict: Verdict, undone: bool, batch: Batch) -> FailureReport:
        # NaN in the batch of a step that has come out finite has done no harm.
        at_fault = verdict.cause == "nonfinite" and self._bad_data.is_at_fault(batch)
        is_repeat = at_fault and self._bad_data.is_repeat(batch)
        reports = self._comm.all_gather((verdict, undone, at_fault, is_repeat))
        verdicts, each_undone, each_at_fault, repeats = zip(*reports, strict=True)
        merged = max(verdicts, key=lambda own: bool(own.remark))._replace(
            tensors=merge_ranks([own.tensors for own in verdicts])
        )
        bad_data_ranks = [rank for rank, blamed in enumerate(each_at_fault) if blamed]
        repeat = bool(bad_data_ranks) and all(repeats[rank] for rank in bad_data_ranks)
        bad_loss_ranks = [
            rank
            for rank, own in enumerate(verdicts)
            if own.local_loss and any(tensor.name == "loss" for tensor in own.tensors)
        ]
        return FailureReport(step, merged, all(each_undone), bad_data_ranks, bad_loss_ranks, repeat)

    def diagnose(
        self,
        report: FailureReport,
        batch: Batch,
        replay: Replay | NoReplay,
        halting: bool,
        past: RunPast,
    ) -> FailureReport:
        """`report`, with the diagnosis and the batch of the first rank where the failure began."""
        comm = self._comm
        own = Diagnosis()
        if self._diagnose and report.verdict.cause == "nonfinite":
            if not report.undone:
                replay = NoReplay("the state from before the step is gone, or was spoilt already")
            own = self._diagnose_locally(report, batch, replay, halting, past)
        diagnoses = comm.all_gather(own)
        began = [rank for rank, diagnosis in enumerate(diagnoses) if diagnosis.began_here]
        ranks = began or report.bad_data_ranks or report.bad_loss_ranks
        with_origin = [rank for rank, diagnosis in enumerate(diagnoses) if diagnosis.origin]
        first = (ranks or with_origin or [0])[0]
        path = None
        if not isinstance(replay, NoReplay) and own.new and comm.rank == first:
            path = self._log.save_batch(report.step, replay.save, always=halting)
        origin_ranks = tuple(ranks) if comm.world_size > 1 else ()
        return report._replace(
            origin_ranks=origin_ranks if comm.lone_rank is None else (comm.lone_rank,),
            diagnosis=diagnoses[first],
            batch_path=comm.all_gather(path)[first],
        )

    def _diagnose_locally(
        self,
        report: FailureReport,
        batch: Batch,
        replay: Replay | NoReplay,
        halting: bool,
        past: RunPast,
    ) -> Diagnosis:
        diagnosis = self._diagnoser.diagnose(
            report.step,
            report.verdict.tensors,
            replay,
            batch,
            healthy=self._bad_data.last_healthy,
            halting=halting,
            bad_data=self._comm.rank in report.bad_data_ranks,
            past=past,
        )
        if isinstance(replay, NoReplay):
            return diagnosis
        diagnosis = replay.for_this_rank(diagnosis)
        if replay.collective and not self._comm.barrier("replay", _REPLAY_TIMEOUT_S):
            raise RuntimeError(
                f"The processes fell out of step while they replayed step {report.step} "
                f"({diagnosis.note}). Resume the run with diagnose=False."
            )
        return diagnosis
