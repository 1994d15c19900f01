"""Where a step is, from its forward pass to the checkpoint boundary."""

from contextlib import ExitStack
from enum import Enum, auto

from lastgood.runtime.run import Run


class StepPhase(Enum):
    """The phases of a step, in their usual order."""

    IDLE = auto()  # between steps
    FORWARD_BACKWARD = auto()  # no optimizer has changed anything yet
    UPDATING = auto()  # inside an optimizer's step, so the state is half updated
    UPDATED = auto()  # an optimizer has stepped, and another may follow
    JUDGED = auto()  # from the verdict to the checkpoint boundary


# Any phase may also go back to IDLE, when an exception cuts the step short.
_NEXT = {
    StepPhase.IDLE: (StepPhase.FORWARD_BACKWARD,),
    StepPhase.FORWARD_BACKWARD: (StepPhase.UPDATING, StepPhase.JUDGED),
    StepPhase.UPDATING: (StepPhase.UPDATING, StepPhase.UPDATED, StepPhase.JUDGED),
    StepPhase.UPDATED: (StepPhase.UPDATING, StepPhase.UPDATED, StepPhase.JUDGED),
    StepPhase.JUDGED: (),
}


class PhaseTracker:
    """Holds a step's phase. Signals wait from the end of FORWARD_BACKWARD until it is IDLE."""

    def __init__(self, run: Run) -> None:
        self.current = StepPhase.IDLE
        self._run = run
        self._held_signals = ExitStack()

    def advance(self, phase: StepPhase) -> None:
        if phase not in _NEXT[self.current]:
            raise RuntimeError(
                f"A guarded step cannot go from {self.current.name} to {phase.name}."
            )
        if self.current is StepPhase.FORWARD_BACKWARD:
            self._held_signals.enter_context(self._run.signals)
        self.current = phase

    def reopen(self) -> None:
        """Goes back to the end of the update, for a verdict that was left unread."""
        self._held_signals.enter_context(self._run.signals)
        self.current = StepPhase.UPDATED

    def end_step(self) -> None:
        """Goes back to IDLE. A signal that was waiting acts now, and may raise."""
        self.current = StepPhase.IDLE
        self._held_signals.close()
