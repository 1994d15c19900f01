"""One account of a bad step, from what each process saw of it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from lastgood.core.incident import BadTensor
from lastgood.detection.bad_data import BadDataDetector
from lastgood.diagnosis.diagnoser import Batch, Diagnoser, Diagnosis, NoReplay, Replay
from lastgood.recovery.escalation import Trouble
from lastgood.runtime.distributed import Communicator
from lastgood.runtime.run_directory import RunDirectory

_REPLAY = 300.0  # seconds to wait for the others after a replay that all took part in


class Rejection(NamedTuple):
    """A bad step. `undone` is False if the state from before it could not be put back.

    `own_loss` is False if the loss is one value for all processes.
    """

    tensors: tuple[BadTensor, ...]
    undone: bool = True
    remark: str = ""
    trouble: Trouble = "nonfinite"
    own_loss: bool = True


@dataclass
class Account:
    """`blamed` are the ranks whose batch is at fault, and `lost` those whose loss was bad."""

    verdict: Rejection
    blamed: list[int]
    lost: list[int]
    ranks: tuple[int, ...] = ()
    finding: Diagnosis = field(default_factory=Diagnosis)
    batch: str | None = None


class IncidentBuilder:
    def __init__(self, record: RunDirectory, team: Communicator, diagnose: bool) -> None:
        self.blame = BadDataDetector()
        self.inquiry = Diagnoser(lambda value: team.gather(value)[0])
        self._record = record
        self._team = team
        self._diagnose = diagnose

    def hear(self, verdict: Rejection, batch: Batch) -> Account:
        heard = self._team.gather((verdict, self.blame.failed(batch)))
        verdicts = [verdict for verdict, _ in heard]
        merged = max(verdicts, key=lambda v: bool(v.remark))._replace(
            tensors=merged_tensors([v.tensors for v in verdicts]),
            undone=all(v.undone for v in verdicts),
        )
        blamed = [rank for rank, (_, at_fault) in enumerate(heard) if at_fault]
        lost = [
            rank
            for rank, own in enumerate(verdicts)
            if own.own_loss and any(tensor.name == "loss" for tensor in own.tensors)
        ]
        return Account(merged, blamed, lost)

    def examine(
        self, step: int, account: Account, batch: Batch, replay: Replay | NoReplay, halting: bool
    ) -> None:
        """Fills in the rest of `account`, with the diagnosis of the first rank where it began."""
        verdict, team, finding, saved = account.verdict, self._team, Diagnosis(), None
        if self._diagnose and verdict.trouble == "nonfinite":
            if not verdict.undone:
                replay = NoReplay("the state from before the step is gone, or was spoilt already")
            healthy = self.blame.last_healthy
            blamed = team.rank in account.blamed
            finding = self.inquiry(step, verdict.tensors, replay, batch, healthy, halting, blamed)
            if not isinstance(replay, NoReplay):
                finding = replay.localized(finding)
                if replay.shared and not team.convene("replay", _REPLAY):
                    raise RuntimeError(
                        f"The processes fell out of step while they replayed step {step} "
                        f"({finding.note}). Resume the run with diagnose=False."
                    )
        findings = team.gather(finding)
        began = [rank for rank, found in enumerate(findings) if found.began_here]
        ranks = began or account.blamed or account.lost
        first = (ranks or [rank for rank, found in enumerate(findings) if found.origin] or [0])[0]
        if not isinstance(replay, NoReplay) and finding.new and team.rank == first:
            saved = self._record.keep_batch(step, replay.save, always=halting)
        account.finding, account.batch = findings[first], team.gather(saved)[first]
        account.ranks = tuple(ranks) if team.size > 1 else ()


def merged_tensors(each: list[tuple[BadTensor, ...]]) -> tuple[BadTensor, ...]:
    """Each bad tensor once, as the first rank that found it bad saw it. The loss comes first."""
    found: dict[str, BadTensor] = {}
    for tensor in (tensor for tensors in each for tensor in tensors):
        found.setdefault(tensor.name, tensor)
    return tuple(sorted(found.values(), key=lambda tensor: tensor.name != "loss"))
