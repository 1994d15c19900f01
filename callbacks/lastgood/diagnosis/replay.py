"""What a diagnosis needs of a framework: a failed step that it can run again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, Protocol

from lastgood.core.incident import Origin, Phase
from lastgood.diagnosis.budget import Budget
from lastgood.diagnosis.experiments import Change, WeightPeak
from lastgood.diagnosis.layout import Substitutes
from lastgood.diagnosis.provenance import HARMLESS, Cause
from lastgood.diagnosis.trail import Trail


class CannotTrace(Exception):
    """Why a step that can be run again cannot be run op by op."""


@dataclass
class Diagnosis:
    """What one rank found out about a bad step.

    Attributes:
        note: What kept the diagnosis from going further.
        new: The failure is of a new kind, so its batch is worth saving.
        began_here: This rank's own batch fails.
    """

    origin: Origin | None = None
    note: str | None = None
    new: bool = False
    began_here: bool = False


class Replay(Protocol):
    """A failed step that can be run again, with no effect on the run.

    Attributes:
        collective: All processes must run it at once.
        trace_only: It can be traced one time, to its end, and not be run in any other way.
        changed_state: Running it has changed the live state after all.
        origin: What an error has shown of it, with no replay.
        inexact: After a replay that did not fail, how that may have differed from the step.
        if_clean: For a replay of only a part of the step, what it means if that part passes.
        from_source: After `reproduce`, it starts from the batch's `source`.
        failed_micro_batch: After `reproduce`, its position. None if none stands out.
        narrow: After `trace`, the step computes something in a 16-bit dtype.
        elements: After `trace`, how many its operations have given.
        idle_weight: After `trace`, one that is bad although its gradient is all zeros.
        moved_by: After `trace`, the optimizer that had moved the weights when the step failed.
        device_axis: After `trace`, the batch has an axis of devices ahead of its rows.
    """

    collective: bool
    trace_only: bool
    changed_state: bool = False
    origin: Origin | None = None
    inexact: str | None = None
    if_clean: str | None = None
    from_source: bool = False
    failed_micro_batch: int | None = 0
    narrow: bool = False
    elements: int = 0
    idle_weight: str | None = None
    moved_by: str | None = None
    device_axis: bool = False

    @property
    def phase(self) -> Phase:
        """As far as is known without a trace."""

    def reproduce(self) -> bool:
        """Whether the step fails again. It settles which of the framework's hooks take part."""
        return self.fails({})

    def fails(self, substitutes: Substitutes) -> bool:
        """Runs the step as it ran before, but with these parts in the batch."""

    def passes_with(self, change: Change, budget: Budget) -> bool | None:
        """Whether the step is finite with a change. None if that change cannot be made."""

    def weight_peaks(self) -> Sequence[WeightPeak]: ...

    def trace(self, budget: Budget, unwritten: float = HARMLESS) -> Trail | None:
        """Runs it op by op, with that value in all new memory. None if it is clean that way."""

    def trace_compiled(self, budget: Budget) -> Cause | None:
        """Looks for the cause inside the compiled step, where a framework can."""
        return None

    def save(self, file: BinaryIO) -> None:
        """Writes the batch and the random state."""

    def for_this_rank(self, diagnosis: Diagnosis) -> Diagnosis:
        """What `diagnosis` means for this rank's own part of the batch."""
        return diagnosis


class NoReplay(NamedTuple):
    """Why a step cannot be run again, and what is known without that."""

    why: str
    phase: Phase | None = None
    origin: Origin | None = None
