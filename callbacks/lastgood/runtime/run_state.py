"""What the guard itself knows of a run. Every checkpoint carries it."""

from collections import Counter
from dataclasses import dataclass, field

from lastgood.core.incident import Action
from lastgood.core.settings import Settings
from lastgood.detection.finite import FiniteChecker
from lastgood.detection.monitor import DivergenceMonitor
from lastgood.detection.setbacks import SetbackWatch
from lastgood.recovery.escalation import EscalationState
from lastgood.recovery.retention import Ancestor


@dataclass
class RunState:
    """The state that the controller's parts share. It is the same on every rank.

    Attributes:
        step: The index of the next attempt.
        healthy_steps: Those that went into the live state. This count rewinds in a rollback.
        counts: The incidents so far, by action.
        lineage: The checkpoints that the live state descends from.
        way_back: The numbers of those that stand in for snapshots, after a resume.
        settings: The hyper-parameters in force, as plain values by name.
        setbacks: The loss since the best snapshot. Like the snapshots, it is in no checkpoint.
    """

    checker: FiniteChecker
    monitor: DivergenceMonitor
    step: int = 0
    healthy_steps: int = 0
    escalation: EscalationState = field(default_factory=EscalationState)
    counts: Counter[Action] = field(default_factory=Counter)
    lineage: list[Ancestor] = field(default_factory=list)
    way_back: list[int] = field(default_factory=list)
    settings: Settings = field(default_factory=dict)
    setbacks: SetbackWatch = field(default_factory=SetbackWatch)

    @property
    def sound_steps(self) -> int:
        """The count of healthy steps up to which the loss gave no cause for doubt."""
        return self.healthy_steps - self.monitor.doubtful_steps
